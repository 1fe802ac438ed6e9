"""Changing a module's class in place, which keeps its parameters, hooks and keys."""

import functools
from typing import Any

from torch import nn

from octavo.conversion.adapters import qualified_name
from octavo.conversion.wrappers import redirect
from octavo.nn.layer import RecipeLayer
from octavo.nn.linear import Linear

_FSDP_MODULE = "torch.distributed.fsdp.FSDPModule"


@functools.cache
def _converted_class(original: type, mixin: type) -> type[nn.Module]:
    """It has the original's name, which wrap policies match on."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_layer, (original, mixin), self.__getstate__()

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)`, as PEFT builds its adapters, gives a new plain layer."""
        self.__class__ = original
        self.__init__(*args, **kwargs)

    namespace: dict[str, Any] = {"__init__": __init__, "__reduce_ex__": __reduce_ex__}
    namespace |= {"__module__": __name__, "_octavo_original": original}
    bases = (mixin, original)
    if getattr(mixin, "goes_beneath_subclasses", False) and original not in mixin.__mro__:
        bases = (original, mixin)
    return type(original.__name__, bases, namespace)


def _blank_layer(original: type, mixin: type) -> nn.Module:
    """Pickles name this function, so it keeps its name and place."""
    return object.__new__(_converted_class(original, mixin))


def split_off_fsdp(cls: type) -> tuple[type | None, Any]:
    """FSDP2 wraps a class as (FSDPModule, class) and relies on that order."""
    if len(cls.__bases__) == 2 and qualified_name(cls.__bases__[0]) == _FSDP_MODULE:
        return cls.__bases__[0], cls.__bases__[1]
    return None, cls


def rewrapped(module: nn.Module, inner: type[nn.Module]) -> type[nn.Module]:
    outer = type(module)
    fsdp, _ = split_off_fsdp(outer)
    return inner if fsdp is None else type(outer.__name__, (fsdp, inner), dict(vars(outer)))


def class_with(module: nn.Module, mixin: type) -> type[nn.Module]:
    if isinstance(module, RecipeLayer):
        return type(module)
    return rewrapped(module, _converted_class(split_off_fsdp(type(module))[1], mixin))


def class_without(module: nn.Module) -> type[nn.Module] | None:
    """The plain class of a low-precision layer. A user's subclass of one has none."""
    _, inner = split_off_fsdp(type(module))
    original = nn.Linear if inner is Linear else vars(inner).get("_octavo_original")
    return None if original is None else rewrapped(module, original)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    former = type(module).forward
    module.__class__ = cls
    if cls.forward is not former:
        redirect(module, former, cls.forward)
