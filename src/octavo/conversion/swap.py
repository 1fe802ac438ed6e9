"""Changes a module's class in place, which keeps its parameters, hooks and `state_dict` keys."""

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
    """Return the subclass of `original` with `mixin`. It keeps the name, which wrap policies match on."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_layer, (original, mixin), self.__getstate__()

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """Build a plain layer when `type(layer)(...)` is called, as PEFT does for its adapters."""
        self.__class__ = original
        self.__init__(*args, **kwargs)

    namespace: dict[str, Any] = {"__init__": __init__, "__reduce_ex__": __reduce_ex__}
    namespace |= {"__module__": __name__, "_octavo_original": original}
    bases = (mixin, original)
    # Such a mixin replaces only the base class's method, and the subclass's own code still runs around it.
    if getattr(mixin, "goes_beneath_subclasses", False) and original not in mixin.__mro__:
        bases = (original, mixin)
    return type(original.__name__, bases, namespace)


def _blank_layer(original: type, mixin: type) -> nn.Module:
    """Create an empty converted layer for unpickling. Pickles name this function, so it must stay here."""
    return object.__new__(_converted_class(original, mixin))


def split_off_fsdp(cls: type) -> tuple[type | None, Any]:
    """Return (`FSDPModule`, inner class) for a class that FSDP2 has wrapped, and otherwise (None, cls)."""
    if len(cls.__bases__) == 2 and qualified_name(cls.__bases__[0]) == _FSDP_MODULE:
        return cls.__bases__[0], cls.__bases__[1]
    return None, cls


def rewrapped(module: nn.Module, inner: type[nn.Module]) -> type[nn.Module]:
    """Return `inner`, wrapped by FSDP2 if the module's class is. FSDP2 relies on being the first base."""
    outer = type(module)
    fsdp, _ = split_off_fsdp(outer)
    return inner if fsdp is None else type(outer.__name__, (fsdp, inner), dict(vars(outer)))


def class_with(module: nn.Module, mixin: type) -> type[nn.Module]:
    """Return the module's class with `mixin` added. A converted layer keeps the class that it has."""
    if isinstance(module, RecipeLayer):
        return type(module)
    return rewrapped(module, _converted_class(split_off_fsdp(type(module))[1], mixin))


def class_without(module: nn.Module) -> type[nn.Module] | None:
    """Return the plain class of a low-precision layer, or None for a user's subclass of one."""
    _, inner = split_off_fsdp(type(module))
    original = nn.Linear if inner is Linear else vars(inner).get("_octavo_original")
    return None if original is None else rewrapped(module, original)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Give `module` the class `cls`, and point any wrappers of its `forward` at the new method."""
    former = type(module).forward
    module.__class__ = cls
    if cls.forward is not former:
        redirect(module, former, cls.forward)
