"""When scales advance: after the optimizer step that trains their layer."""

import functools
import itertools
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
_orders = itertools.count()


def watch(layer: nn.Module) -> None:
    _install_hook()
    _watches[layer] = _Watch(next(_orders))


def unwatch(layer: nn.Module) -> None:
    _watches.pop(layer, None)


def step_layers(layers: Sequence[Any]) -> None:
    with torch.no_grad():
        advance([layer._scaling for layer in layers])
    for layer in layers:
        accept_weight(layer)


def accept_weight(layer: Any) -> None:
    """The scales belong to the weight as it is now."""
    if (entry := _watches.get(layer)) is not None:
        entry.weight_stamp = _stamp(layer.weight)


def forget_if_weight_was_written(layer: Any, weight: Tensor) -> None:
    """A write that no step accounts for is like loading new weights: the history no longer applies."""
    if (entry := _watches.get(layer)) is None:
        return
    before, now = entry.weight_stamp, _stamp(weight)
    entry.weight_stamp = now
    # Another tensor is no evidence: FSDP swaps a gathered weight in for every pass.
    if before is not None and now is not None and before[0] == now[0] and before[1] != now[1]:
        layer._scaling.forget()
        layer._scaling.advance_forward_stream()


def _stamp(weight: Tensor) -> tuple[int, int] | None:
    return None if weight.is_inference() else (id(weight), weight._version)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _watches:
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    due = []
    for layer, entry in sorted(_watches.items(), key=lambda item: item[1].order):
        if id(layer.weight) in trained:
            entry.optimizer = weakref.ref(optimizer)
            due.append(layer)
        elif not layer.weight.requires_grad or (entry.optimizer is not None and entry.optimizer() is None):
            due.append(layer)  # no optimizer will come for it, yet its inputs and gradients still drift
    step_layers(due)
