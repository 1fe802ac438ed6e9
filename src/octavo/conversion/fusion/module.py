"""The base of all fused modules. Each is the original object, with a mixin's `forward` and a `Fusion`."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from octavo.conversion.fusion.dependencies import Absent, Dependencies
from octavo.conversion.fusion.guard import Guard, Inputs
from octavo.conversion.fusion.probe import probing
from octavo.conversion.swap import rewrapped, split_off_fsdp
from octavo.nn.fused.consumers import Consumers, behind_other_code, consumers_of, prequantized, quantises
from octavo.nn.merged import with_merged_outputs
from octavo.nn.transformers_internals import can_read_code

# The attribute that holds (kind, reason) on a module that is not fused, or only in part.
REFUSAL_ATTRIBUTE = "_octavo_not_fused"
_MOST_PROBES = 16  # a module that changes at every step must not be probed at every step
# The names that released pickles use for the fields of `Fusion`.
_PICKLED_FIELDS = {"found": "config", "readers": "consumers", "compact": "save_fp8"}


class CannotFuse(Exception):
    """Raised with the reason why a module that looks fusable is left alone."""


@dataclass(frozen=True)
class Fusion:
    """How one module is fused.

    Attributes:
        config: What the probe established. Each mixin has its own type for it.
        consumers: The layers that consume a norm's or an activation's output, or the input of attention or an
            MLP.
        save_fp8: Whether the fused op saves its input for backward in FP8.
        merge: Whether the consumers of the module's input run as one GEMM.
    """

    config: Any
    consumers: tuple[nn.Module, ...] = ()
    save_fp8: bool = False
    merge: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_PICKLED_FIELDS.get(name, name): value for name, value in state.items()})

    def output_consumers(self, module: nn.Module) -> Consumers:
        """Describe the consumers of the module's output, for the fused op that casts it."""
        save_fp8 = self.save_fp8 and (
            len(self.consumers) == 0 or any(quantises(own) for own in self.consumers)
        )
        return behind_other_code(consumers_of(self.consumers, save_fp8), len(module._forward_hooks) > 0)

    def shared_input(self, module: nn.Module, x: Tensor, may_merge: bool = True) -> Tensor:
        """Return `x` with the merged GEMM's outputs attached, or else with one cast for all consumers."""
        x = unless_hooked(module, x)
        ready = with_merged_outputs(x, self.consumers) if self.merge and may_merge else None
        return prequantized(x, consumers_of(self.consumers)) if ready is None else ready


def unless_hooked(module: nn.Module, x: Tensor) -> Tensor:
    """Return `x`, without its attached codes if a hook may have changed it in place unnoticed."""
    return x.view_as(x) if torch.compiler.is_compiling() and len(module._forward_pre_hooks) > 0 else x


class FusedModule(nn.Module):
    """The base of the mixins, each of which goes before the class whose `forward` it replaces."""

    kind: ClassVar[str]
    weight_names: ClassVar[tuple[str, ...]] = ()  # the parameters that the fused op reads
    _stock_class: ClassVar[Any]
    _fusion: Fusion
    _octavo_guard: Guard | None = None

    @staticmethod
    def examine(module: Any, before: Any) -> tuple[Any, Inputs | None]:
        """Probe a module, and return its `Fusion.config` and the inputs for which that is verified.

        `before` is the previous config. It raises `CannotFuse` if the fused op would compute something else.
        """
        raise NotImplementedError

    @staticmethod
    def dependencies(module: Any) -> Dependencies:
        """Return what the result of `examine` depends on."""
        return Dependencies(module, stock_class(module))

    def fusion_for(self, x: Any, eager: bool = False) -> Fusion | None:
        """Return the fusion if it is valid for the input `x`, or None if the module's own code must run.

        A module that has changed is probed again, and then has a new `Fusion`. Compiled code cannot probe,
        and gets None. Hooks and wrappers on the module itself, and on the layers that it calls, run in either
        case and are not checked.

        This runs in every step, so it is written out with no Python calls while nothing has changed. The one
        exception asks whether torch.compile is tracing, and a caller that knows it is not passes
        `eager=True`.
        """
        guard, attributes = self._octavo_guard, self.__dict__
        if guard is None:
            return self._probe_again(x)
        if not eager and torch.compiler.is_dynamo_compiling():
            if not guard.holds_by_paths(self):
                return None
        else:
            for name, value in guard.own:
                if attributes.get(name, Absent) is not value:
                    return self._probe_again(x)
            for owner, name, value in guard.attributes:
                if getattr(owner, name, Absent) is not value:
                    return self._probe_again(x)
            for table, name, value in guard.entries:
                if table.get(name, Absent) is not value:
                    return self._probe_again(x)
            for live, copy in guard.lists:
                if live != copy:
                    return self._probe_again(x)
            if any(guard.hooks):
                return None
        for name, shape in guard.shapes:
            weight = self._parameters.get(name)
            if weight is None:  # pruning and DataParallel make it a plain attribute
                weight = attributes.get(name)
            if getattr(weight, "shape", None) != shape:
                return self._probe_again(x)
            if hasattr(weight, "placements"):  # a DTensor, as in sequence parallelism, needs PyTorch's own op
                return None
        if guard.inputs is not None:
            ranks, dtypes, ending = guard.inputs
            if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
                return None
            if x.ndim not in ranks or x.dtype not in dtypes or hasattr(x, "placements"):
                return None
            for axis, size in ending:
                if x.shape[axis] != size:
                    return None
        return self._fusion if guard.refusal is None else None

    def _probe_again(self, x: Any) -> Fusion | None:
        """Probe the module as it is now, replace its guard, and then answer as `fusion_for` does."""
        if torch.compiler.is_compiling():
            return None
        probes = 0 if self._octavo_guard is None else self._octavo_guard.probes + 1
        if probes >= _MOST_PROBES:
            self._octavo_guard = Guard(refusal="it changes too often to be probed each time")
            return None
        try:
            config, guard = examined(self, type(self), self._fusion.config, probes)
            self._fusion = replace(self._fusion, config=config)
        except CannotFuse as reason:
            dependencies = self.dependencies(self) if can_read_code() else None
            guard = Guard(self, dependencies, self.weight_names, None, str(reason), probes)
        self._octavo_guard = guard
        return self.fusion_for(x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._octavo_guard = None
        # Probe now, since the first call may be a compiled one, which cannot. In a reference cycle a child
        # may not be restored yet, and then the first call probes.
        with contextlib.suppress(AttributeError, KeyError):
            self._probe_again(None)


def examined(module: nn.Module, mixin: type[FusedModule], before: Any, probes: int = 0) -> tuple[Any, Guard]:
    """Probe a module, and return its config and the guard for that. It may raise `CannotFuse`."""
    if not can_read_code():
        raise CannotFuse("its code cannot be inspected in this version of Python")
    with probing():
        config, inputs = mixin.examine(module, before)
    return config, Guard(module, mixin.dependencies(module), mixin.weight_names, inputs, None, probes)


@functools.cache
def _fused_class(original: Any, mixin: Any) -> type[nn.Module]:
    """Return the subclass of `original` whose `forward` is that of `mixin`.

    It keeps the original's name, module and `forward` signature, because trainers read all three.
    """

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_module, (original, mixin), self.__getstate__()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, mixin):  # a caller kept this function, and the module was reverted since
            return type(self).forward(self, *args, **kwargs)
        return mixin.forward(self, *args, **kwargs)

    # torch.compile counts recompilations by code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    functools.update_wrapper(forward, original.forward, updated=())
    # Accelerate takes its wrapper off by following `__wrapped__` to the end, which would undo the fusion.
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = inspect.signature(original.forward)
    namespace = {
        "forward": forward,
        "_fused_forward": forward,
        "__reduce_ex__": __reduce_ex__,
        "__module__": original.__module__,
        "_stock_class": original,
    }
    return type(original.__name__, (mixin, original), namespace)


def _blank_module(original: type, mixin: type) -> nn.Module:
    """Create an empty fused module for unpickling. Pickles name this function and the mixins."""
    return object.__new__(_fused_class(original, mixin))


def require_one_input(module: nn.Module) -> None:
    """Raise `CannotFuse` unless the module's `forward` takes exactly one argument."""
    if len(inspect.signature(stock_class(module).forward).parameters) != 2:
        raise CannotFuse("its forward takes more than the input")


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's only argument, or None if it has more or fewer, which no fused op takes."""
    given = (*args, *kwargs.values())
    return given[0] if len(given) == 1 else None


def stock_class(module: nn.Module) -> Any:
    """Return the module's class without any fusion mixin and without FSDP2's wrapper class."""
    return module._stock_class if isinstance(module, FusedModule) else split_off_fsdp(type(module))[1]


def class_for(module: nn.Module, mixin: type | None) -> type[nn.Module]:
    """Return the class that the module has when fused with `mixin`, or when unfused if that is None."""
    if mixin is None and not isinstance(module, FusedModule):
        return type(module)
    stock = stock_class(module)
    cls = stock if mixin is None else _fused_class(stock, mixin)
    if isinstance(module, FusedModule) and parametrize.is_parametrized(module):
        # Parametrized weights are properties of a class made for this one module, which must be rebuilt.
        return type(type(module).__name__, (cls,), dict(vars(type(module))))
    return rewrapped(module, cls)


def probe_clone(module: nn.Module, mixin: type | None = None, fusion: Fusion | None = None) -> Any:
    """Return a shallow copy without hooks, whose parameters and children a probe may replace freely.

    With `mixin` and `fusion` the copy is fused. Otherwise it runs the module's own code.
    """
    stock = stock_class(module)
    clone = object.__new__(stock if mixin is None else _fused_class(stock, mixin))
    vars(clone).update(vars(module))
    vars(clone).update(vars(nn.Module()), _fusion=fusion, _octavo_guard=Guard())
    for table in ("_parameters", "_buffers", "_modules"):
        vars(clone)[table].update(vars(module)[table])
    for name in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
        vars(clone).pop(name, None)
    return clone
