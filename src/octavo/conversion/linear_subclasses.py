"""Decides whether the `forward` of a subclass of `nn.Linear` is only `x·wᵀ + b`, by running it on symbols.

The symbols support only the few ways to write that formula, and the placeholder for the layer has only a
weight and a bias. So a `forward` that does more, or could do more in another mode, raises and is refused.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from octavo.nn.layer import RecipeLayer
from octavo.nn.linear_maps import CastingLinearForward, SubclassLinearForward

_INPUT_DTYPE = object()


@dataclass(frozen=True, eq=False)
class _Symbol:
    """Stands for a tensor, and records the formula that gave it. Any unknown operation raises."""

    formula: str
    casts_weight: bool = False

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> "_Symbol":
        return _FUNCTIONS[function](*args, **kwargs or {})

    @property
    def dtype(self) -> object:
        return {"x": _INPUT_DTYPE}[self.formula]

    @property
    def T(self) -> "_Symbol":
        return replace(self, formula={"w": "wT"}[self.formula])

    def t(self) -> "_Symbol":
        return self.T

    def transpose(self, dim0: int, dim1: int) -> "_Symbol":
        return {1: self.T}[(dim0 + dim1) % 2]

    def to(self, dtype: object) -> "_Symbol":
        if dtype is not _INPUT_DTYPE and getattr(dtype, "formula", None) != "x":
            raise TypeError("another dtype than the input's")
        return replace(self, casts_weight=self.casts_weight or self.formula in ("w", "wT"))

    type_as = to

    def __matmul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"({self.formula} @ {other.formula})", self.casts_weight or other.casts_weight)

    def __add__(self, other: "_Symbol") -> "_Symbol":
        formula = " + ".join(sorted((self.formula, other.formula)))
        return _Symbol(formula, self.casts_weight or other.casts_weight)

    matmul = __matmul__

    def __bool__(self) -> bool:
        raise TypeError("a branch on a tensor")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a comparison")


def _linear(input: _Symbol, weight: _Symbol, bias: _Symbol | None = None) -> _Symbol:
    return input @ weight.T if bias is None else input @ weight.T + bias


_FUNCTIONS: dict[Callable[..., Any], Callable[..., _Symbol]] = {
    nn.functional.linear: _linear,
    torch.matmul: _Symbol.__matmul__,
    torch.add: _Symbol.__add__,
}


@functools.cache
def equivalent_mixin(cls: type[nn.Module], has_bias: bool) -> type[RecipeLayer] | None:
    """Return the mixin that computes the same as `cls.forward`, or None if there is none."""
    known = {"weight": _Symbol("w"), "bias": _Symbol("b") if has_bias else None}
    try:
        if len(inspect.signature(cls.forward).parameters) != 2 or _branches_on_more(cls):
            return None
        symbolic_class = type(cls.__name__, (cls,), {"__getattribute__": lambda _, name: known[name]})
        result = cls.forward(object.__new__(symbolic_class), _Symbol("x"))
    except Exception:  # whatever the user's code raises, it is not the plain map
        return None
    if not isinstance(result, _Symbol) or result.formula != "(x @ wT)" + " + b" * has_bias:
        return None
    return CastingLinearForward if result.casts_weight else SubclassLinearForward


def _branches_on_more(cls: type[nn.Module]) -> bool:
    """Whether `forward` names anything unknown, such as a global switch, which one run cannot rule out."""
    allowed = {*vars(_Symbol), "weight", "bias", "forward", "super", "torch", "nn", "F", "functional"}
    allowed |= {"linear", "add", "Linear", *(base.__name__ for base in cls.__mro__)}
    own = [
        vars(base)["forward"]
        for base in cls.__mro__
        if issubclass(base, nn.Linear) and "forward" in vars(base)
    ]
    return any(not set(forward.__code__.co_names) <= allowed for forward in own)
