"""When scales advance: after the optimizer step that trains their layer."""

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.nn.delayed import advance


@dataclass
class _Watch:
    """What the clock knows of a layer. It is kept here, so that copies and pickles do not inherit it."""

    order: int  # ranks must reduce their layers in one order
    optimizer: weakref.ref[torch.optim.Optimizer] | None = None
    weight_stamps: Sequence[tuple[int, int] | None] = ()


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
_watches_lock = threading.Lock()
_orders = itertools.count()


def watch(layer: nn.Module) -> None:
    _install_hooks()
    with _watches_lock:
        _watches[layer] = _Watch(next(_orders))
    accept_weight(layer)


def unwatch(layer: nn.Module) -> None:
    with _watches_lock:
        _watches.pop(layer, None)


def own_weights(layer: Any) -> list[Tensor | None]:
    """One for each linear map. Reading `.weight` would run a parametrization, and some have side effects."""
    return [layer._parameters.get(name) for name in layer._linear_maps(layer).values()]


def step_layers(layers: Sequence[Any]) -> None:
    with torch.no_grad():
        advance([scaling for layer in layers for scaling in layer._scalings])
    for layer in layers:
        accept_weight(layer)


def accept_weight(layer: nn.Module) -> None:
    """The scales belong to the weights as they are now."""
    if (entry := _watches.get(layer)) is not None:
        entry.weight_stamps = [_stamp(weight) for weight in own_weights(layer)]


def own_weights_changed(layer: nn.Module) -> bool:
    return any(weight_changed(layer, weight, index) for index, weight in enumerate(own_weights(layer)))


def weight_changed(layer: nn.Module, weight: Tensor | None, index: int) -> bool:
    """Whether `weight` is another tensor than the scales belong to, or was written since with no step."""
    entry = _watches.get(layer)
    before, now = entry.weight_stamps[index] if entry and entry.weight_stamps else None, _stamp(weight)
    if before is None or now is None or before == now:
        return False
    # FSDP swaps a gathered copy in for every pass.
    return before[0] == now[0] or not getattr(layer, "_is_fsdp_managed_module", False)


def start_afresh(layer: Any) -> None:
    """New weights: the history no longer applies."""
    for scaling in layer._scalings:
        scaling.forget()
        scaling.advance_forward_stream()
    accept_weight(layer)


def _stamp(weight: Tensor | None) -> tuple[int, int] | None:
    return None if weight is None else (id(weight), 0 if weight.is_inference() else weight._version)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))
    register_module_module_registration_hook(_before_replacing_child)


def _before_replacing_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT merges through `.data`, which leaves no trace, and then puts the layer in its wrapper's place."""
    if child is None or name not in parent._modules:  # TorchScript's table has no `get`
        return
    if getattr(parent._modules[name], "__dict__", {}).get("merged_adapters"):
        for layer in child.modules():
            if layer in _watches:
                start_afresh(layer)


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    with _watches_lock:
        watched = sorted(_watches.items(), key=lambda item: item[1].order)
    if not watched:
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    due = []
    for layer, entry in watched:
        if not (weights := [weight for weight in own_weights(layer) if weight is not None]):
            continue
        if any(id(weight) in trained for weight in weights):
            entry.optimizer = weakref.ref(optimizer)
            due.append(layer)
            if not layer.training:  # its backward passes did not count, so the step must
                for scaling in layer._scalings:
                    scaling.advance_backward_stream()
        elif not any(weight.requires_grad for weight in weights) or (
            entry.optimizer is not None and entry.optimizer() is None
        ):
            # No optimizer will come for it, yet its inputs and gradients still drift.
            if own_weights_changed(layer):
                start_afresh(layer)
            due.append(layer)
    step_layers(due)


def scalings_stepped_by(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The state of the layers that `optimizer` trains, and of those that nothing trains."""
    with _watches_lock:
        layers = list(_watches)
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    scalings: list[Any] = []
    for layer in layers:
        training = [weight for weight in own_weights(layer) if weight is not None and weight.requires_grad]
        if not training or any(id(weight) in trained for weight in training):
            scalings += layer._scalings
    return scalings
