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
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.nn.delayed import advance


@dataclass
class _Watch:
    """What the clock knows of a layer. It is kept here, so that copies and pickles do not inherit it."""

    order: int  # ranks must reduce their layers in one order
    optimizer: weakref.ref[torch.optim.Optimizer] | None = None
    weight_stamp: tuple[int, int] | None = None


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
_watches_lock = threading.Lock()
_orders = itertools.count()


def watch(layer: nn.Module) -> None:
    _install_hook()
    with _watches_lock:
        _watches[layer] = _Watch(next(_orders))
    accept_weight(layer)


def unwatch(layer: nn.Module) -> None:
    with _watches_lock:
        _watches.pop(layer, None)


def own_weight(layer: nn.Module) -> Tensor | None:
    """Reading `.weight` would run a parametrization, and some have side effects."""
    return layer._parameters.get("weight")


def step_layers(layers: Sequence[Any]) -> None:
    with torch.no_grad():
        advance([layer._scaling for layer in layers])
    for layer in layers:
        accept_weight(layer)


def accept_weight(layer: nn.Module) -> None:
    """The scales belong to the weight as it is now."""
    if (entry := _watches.get(layer)) is not None:
        entry.weight_stamp = _stamp(own_weight(layer))


def weight_changed(layer: nn.Module, weight: Tensor | None) -> bool:
    """Whether `weight` is another tensor than the scales belong to, or was written since with no step."""
    entry = _watches.get(layer)
    before, now = entry.weight_stamp if entry else None, _stamp(weight)
    if before is None or now is None or before == now:
        return False
    # FSDP swaps a gathered copy in for every pass.
    return before[0] == now[0] or not getattr(layer, "_is_fsdp_managed_module", False)


def start_afresh(layer: Any) -> None:
    """New weights: the history no longer applies."""
    layer._scaling.forget()
    layer._scaling.advance_forward_stream()
    accept_weight(layer)


def _stamp(weight: Tensor | None) -> tuple[int, int] | None:
    return None if weight is None else (id(weight), 0 if weight.is_inference() else weight._version)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    with _watches_lock:
        watched = sorted(_watches.items(), key=lambda item: item[1].order)
    if not watched:
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    due = []
    for layer, entry in watched:
        if (weight := own_weight(layer)) is None:
            continue
        if id(weight) in trained:
            entry.optimizer = weakref.ref(optimizer)
            due.append(layer)
            if not layer.training:  # its backward passes did not count, so the step must
                layer._scaling.advance_backward_stream()
        elif not weight.requires_grad or (entry.optimizer is not None and entry.optimizer() is None):
            # No optimizer will come for it, yet its inputs and gradients still drift.
            if weight_changed(layer, weight):
                start_afresh(layer)
            due.append(layer)
    step_layers(due)
