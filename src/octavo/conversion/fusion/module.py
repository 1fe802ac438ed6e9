"""What every fused module is: its old self, with a mixin's forward pass and a note of what was found."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from octavo.conversion.swap import rewrapped, split_off_fsdp
from octavo.nn.fused.feeding import Feeding, exposed, feeding_for, quantises, shared

REFUSAL_ATTRIBUTE = "_octavo_not_fused"


class Unfit(Exception):
    """Why a module that looks fusable is left alone."""


@dataclass(frozen=True)
class Fusion:
    """`found` is what the probe settled, in the mixin's own terms."""

    found: Any
    readers: tuple[nn.Module, ...] = ()  # the layers that read the module's output, or an attention's input
    compact: bool = False
    merge: bool = False  # the readers of the module's input are one GEMM

    def feeding(self, module: nn.Module) -> Feeding:
        compact = self.compact and (len(self.readers) == 0 or any(quantises(own) for own in self.readers))
        return exposed(feeding_for(self.readers, compact), len(module._forward_hooks) > 0)

    def shared_input(self, module: nn.Module, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and len(module._forward_pre_hooks) > 0:
            x = x.view_as(x)  # without its codes, as the hook may have changed it in place
        return shared(x, feeding_for(self.readers))


class FusedModule(nn.Module):
    """A mixin that goes before the class whose forward pass it replaces."""

    kind: ClassVar[str]
    _stock_class: ClassVar[Any]
    _fusion: Fusion


@functools.cache
def _fused_class(original: Any, mixin: Any) -> type[nn.Module]:
    """It keeps the original's name and module, and its forward's signature: trainers read all three."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_module, (original, mixin), self.__getstate__()

    def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    # torch.compile counts recompilations by code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    namespace = {
        "forward": functools.update_wrapper(forward, original.forward, updated=()),
        "__reduce_ex__": __reduce_ex__,
        "__module__": original.__module__,
        "_stock_class": original,
    }
    return type(original.__name__, (mixin, original), namespace)


def _blank_module(original: type, mixin: type) -> nn.Module:
    """Pickles name this function and the mixins, so they keep their names and places."""
    return object.__new__(_fused_class(original, mixin))


def stock_class(module: nn.Module) -> Any:
    """Without fusion, and without FSDP's wrapper."""
    return module._stock_class if isinstance(module, FusedModule) else split_off_fsdp(type(module))[1]


def class_for(module: nn.Module, mixin: type | None) -> type[nn.Module]:
    if mixin is None and not isinstance(module, FusedModule):
        return type(module)
    stock = stock_class(module)
    return rewrapped(module, stock if mixin is None else _fused_class(stock, mixin))


def stand_in(module: nn.Module, mixin: type | None = None, fusion: Fusion | None = None) -> Any:
    """A twin with no hooks, whose parameters and children a probe may swap without touching the module."""
    stock = stock_class(module)
    twin = object.__new__(stock if mixin is None else _fused_class(stock, mixin))
    vars(twin).update(vars(module))
    vars(twin).update(vars(nn.Module()), _fusion=fusion)
    for table in ("_parameters", "_buffers", "_modules"):
        vars(twin)[table].update(vars(module)[table])
    for name in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
        vars(twin).pop(name, None)
    return twin
