"""Finds where a step's first infinity or NaN appeared, without waiting for the device."""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from octavo.nn.module_names import named_modules
from octavo.nn.shards import is_dtensor


@dataclass(frozen=True)
class Overflow:
    """Where a step's first infinity or NaN appeared.

    Attributes:
        layer: The layer's name, which is empty for the model itself.
        tensor: "output", "output gradient" or "parameter gradient".
    """

    layer: str
    tensor: str

    def __str__(self) -> str:
        return f"the {self.tensor} of {self.layer or 'the model'}"


_UNSEEN = Overflow("a layer on another rank", "parameter gradient")


@dataclass(frozen=True)
class _Observation:
    """The extreme values of one tensor, which stay on its device until an overflow must be located."""

    place: Overflow
    order: tuple[int, int, int]  # the pass, the layer's position in it, and outputs before parameters
    extremes: tuple[Tensor, ...]


class _Hook:
    """A forward hook that holds its `Trace` weakly. In a copy or a pickle of the model it does nothing."""

    def __init__(self, trace: "Trace | None" = None, name: str = "") -> None:
        self._trace, self._name = trace and weakref.ref(trace), name

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        # Reentrant checkpointing runs a training pass without gradients.
        if torch.compiler.is_compiling() or not (module.training or torch.is_grad_enabled()):
            return
        if self._trace and (trace := self._trace()):
            trace.see_output(self._name, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Trace:
    """Records a step's parameter gradients and, given a model, each layer's output and its gradient.

    Its hooks are removed when it is garbage collected.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._call_order: dict[str, int] = {}
        self._outputs: dict[Overflow, _Observation] = {}
        self._gradients: list[_Observation] = []
        for module, name in self._layers().items():
            weakref.finalize(self, module.register_forward_hook(_Hook(self, name)).remove)

    def _layers(self) -> dict[nn.Module, str]:
        """Map each module that has parameters of its own to its first name."""
        paths: dict[nn.Module, str] = {}
        for name, module in [] if self._model is None else named_modules(self._model):
            if any(value is not None for value in module._parameters.values()):
                paths.setdefault(module, name)
        return paths

    def see_output(self, name: str, output: object) -> None:
        """Record a layer's outputs, and hook them to record their gradients."""
        position = self._call_order.setdefault(name, len(self._call_order))
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.is_nested:
                self._see(Overflow(name, "output"), (0, position, 0), tensor)
                if tensor.requires_grad:
                    place = Overflow(name, "output gradient")
                    tensor.register_hook(functools.partial(self._see, place, (1, -position, 0)))

    def _see(self, place: Overflow, order: tuple[int, int, int], tensor: Tensor | None) -> None:
        """Record a tensor's extremes. A layer that runs several times in a step keeps one entry."""
        if tensor is None or (local := _local(tensor)).numel() == 0:
            return
        low, high = torch.aminmax(local)
        if (earlier := self._outputs.get(place)) is not None:
            low, high = low.minimum(earlier.extremes[0]), high.maximum(earlier.extremes[1])
        self._outputs[place] = _Observation(place, order, (low, high))

    def see_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Record the largest magnitude in each of the optimizer's gradients."""
        owners = {id(each): name for own, name in self._layers().items() for each in own._parameters.values()}
        names, grads = [], []
        for number, group in enumerate(optimizer.param_groups):
            given = group.get("param_names")
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None and (grad := _local(parameter.grad)).numel():
                    unowned = given[index] if given else f"parameter {index} of group {number}"
                    names.append(owners.get(id(parameter), unowned))
                    grads.append(grad)
        # Layers that no hook saw, as in compiled code, are taken to run in the order of their definition.
        defined = {name: position for position, name in enumerate(dict.fromkeys([*owners.values(), *names]))}
        for name, largest in zip(names, torch._foreach_norm(grads, math.inf) if grads else (), strict=True):
            order = (1, -self._call_order.get(name, defined[name]), 1)
            self._gradients.append(_Observation(Overflow(name, "parameter gradient"), order, (largest,)))

    def finish_step(self) -> list[_Observation]:
        """Return this step's observations, and start afresh."""
        observations = self.observations()
        self._call_order, self._outputs, self._gradients = {}, {}, []
        return observations

    def observations(self) -> list[_Observation]:
        return [*self._outputs.values(), *self._gradients]


def first_overflow(observations: list[_Observation]) -> Overflow:
    """Return the earliest place with an infinity or NaN. If none has one, it was on another rank."""
    for observation in sorted(observations, key=lambda observation: observation.order):
        if not all(math.isfinite(extreme.item()) for extreme in observation.extremes):
            return observation.place
    return _UNSEEN


def _local(tensor: Any) -> Tensor:
    """Return the values that this rank holds, as a dense tensor without a graph."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._values()
    return tensor.to_local() if is_dtensor(tensor) else tensor
