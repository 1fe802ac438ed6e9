"""Gives an attention class the fused rotary op, where it calls a function of its own module for that."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from octavo.conversion.fusion.probe import agree, probing, random_values
from octavo.nn.fused.rotary import apply_rope, can_apply_rope
from octavo.nn.transformers_internals import Function, globals_named


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = apply_rope(x, cos, sin)
    # Under autocast the wider type would only be narrowed again by the next product.
    narrowed = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return y if narrowed else y.to(torch.promote_types(x.dtype, cos.dtype))


def _for_both(stock: Function, *args: Any, **kwargs: Any) -> Any:
    """transformers' form: queries, keys and two tables."""
    if (
        len(args) != 4
        or kwargs
        or not all(can_apply_rope(x, *args[2:]) and x.shape[3] == args[2].shape[2] for x in args[:2])
    ):
        return stock(*args, **kwargs)
    return _turned(args[0], *args[2:]), _turned(args[1], *args[2:])


def _for_one(stock: Function, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One tensor, and tables of half its width that all samples share."""
    fits = can_apply_rope(x, cos[None], sin[None]) and x.shape[3] == 2 * cos.shape[1]
    return _turned(x, cos[None], sin[None]) if fits else stock(x, cos, sin)


# For each function's name: its replacement, its tables' shape in a probe, and how a probe calls it.
_FORMS: dict[str, tuple[Function, tuple[int, ...], Function]] = {
    "apply_rotary_pos_emb": (
        _for_both,
        (2, 5, 8),
        lambda turn, x, *tables: torch.cat(turn(x, x.flip(0), *tables)),
    ),
    "_rotate": (_for_one, (5, 4), lambda turn, x, *tables: turn(x, *tables)),
}


class _Turning(nn.Module):
    """A rotary function and its tables, as a module for the probe."""

    def __init__(self, call: Function, turn: Function, tables: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.call, self.turn, self.tables = call, turn, tables

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.turn, x, *self.tables)


def rotary_functions(cls: type[nn.Module]) -> dict[str, Function]:
    """Those that the class's `forward` calls, as they are now."""
    return globals_named(cls.forward, _FORMS)


def fused_rotary(cls: type[nn.Module]) -> dict[str, Function]:
    """The rotary function that the class calls, by name, if the fused op equals it on a probe."""
    for name, stock in rotary_functions(cls).items():
        replacement, shape, call = _FORMS[name]
        fused = functools.partial(replacement, stock)
        with probing():
            tables, x = (random_values(*shape), random_values(*shape)), random_values(2, 3, 5, 8)
            same = agree(_Turning(call, stock, tables), _Turning(call, fused, tables), x, modes=[True])
        return {name: fused} if same else {}
    return {}
