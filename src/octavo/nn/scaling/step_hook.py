"""The step hook, which advances a layer's scales after each step of the optimizer that trains it.

It also notices weights that change in any other way, since the amax history then no longer fits them.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from octavo.nn.scaling.delayed import advance, clear_idle_histories
from octavo.nn.shards import local_part
from octavo.ops.process_hooks import Listener, after_step, before_setting_submodule

_UNSEEN = torch.empty(0, device="cpu")


@dataclass
class _Registration:
    """What the step hook knows of a layer. It is kept here, so that copies and pickles do not inherit it."""

    order: int  # ranks must reduce their layers in one order
    listeners: list[Listener]  # the process-wide hooks go when the last registered layer does
    optimizer: weakref.ref[torch.optim.Optimizer] | None = None
    weight_stamps: Sequence[tuple[int, int] | None] = ()
    trained: bool = False  # an optimizer has stepped it since `octavo.step` last did
    # The norms of its model's parameters at the last `octavo.step`. None if it trained up to that step.
    norms: Tensor | None = field(default_factory=lambda: _UNSEEN)


_registrations: weakref.WeakKeyDictionary[Any, _Registration] = weakref.WeakKeyDictionary()
_registry_lock = threading.RLock()  # while it is held, no other thread can revert a registered layer
_orders = itertools.count()


def _shared_listeners() -> list[Listener]:
    for entry in _registrations.values():
        return entry.listeners
    return [
        after_step.add(torch.compiler.disable(_after_optimizer_step)),
        before_setting_submodule.add(_before_replacing_child),
    ]


def register(layer: nn.Module) -> None:
    with _registry_lock:
        _registrations[layer] = _Registration(next(_orders), _shared_listeners())
    accept_weight(layer)


def unregister(layer: nn.Module) -> None:
    with _registry_lock:
        _registrations.pop(layer, None)


@contextlib.contextmanager
def set_aside(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Unregister some layers for a `with` block, and then restore what the step hook knew of them."""
    with _registry_lock:
        before = {module: _registrations.pop(module) for module in modules if module in _registrations}
    try:
        yield
    finally:
        with _registry_lock:
            for module in modules:
                _registrations.pop(module, None)
            _registrations.update(before)


def own_weights(layer: Any) -> list[Tensor | None]:
    """Return each linear map's weight, without running a parametrization as `.weight` would."""
    return [layer._parameters.get(name) for name in layer._linear_maps(layer).values()]


def step_layers(layers: Sequence[Any]) -> None:
    _advance(layers, [scaling for layer in layers for scaling in layer._scalings])


def _advance(layers: Sequence[Any], scalings: Sequence[Any]) -> None:
    with torch.no_grad():
        advance(scalings)
    with _registry_lock:
        for layer in layers:
            accept_weight(layer)


def notice_update(model: nn.Module, layers: Sequence[Any]) -> None:
    """Before `octavo.step`, empty the histories of layers whose weights changed with no training pass.

    An EMA copy is such a model. It is updated through `.data`, which leaves no trace but the values, so the
    norms of its parameters are compared from step to step.
    """
    entries = {
        layer: entry for layer in layers if layer._scaling.slots and (entry := _registrations.get(layer))
    }
    scalings = [scaling for layer in entries for scaling in layer._scalings]
    norms = None
    if any(own.ran for own in scalings) or any(entry.trained for entry in entries.values()):
        clear_idle_histories([own for layer in entries if not layer.training for own in layer._scalings])
    elif entries:
        norms, before = _norms(model, scalings[0].device), next(iter(entries.values())).norms
        if any(map(own_weights_changed, entries)) or (before is not None and before.shape != norms.shape):
            clear_idle_histories(scalings, together=True)
        elif before is not None:
            clear_idle_histories(scalings, (norms != before.to(norms.device)).any(), together=True)
    for entry in entries.values():
        entry.trained, entry.norms = False, norms
    for scaling in scalings:
        scaling.ran = False


def _norms(model: nn.Module, device: torch.device) -> Tensor:
    parts = [local_part(own, own).detach() for own in model.parameters() if not nn.parameter.is_lazy(own)]
    norms = [
        torch.linalg.vector_norm(own, dtype=torch.promote_types(own.dtype, torch.float32)).to(device)
        for own in parts
        if own.is_floating_point() and own.element_size() > 1 and not own.is_meta
    ]
    return torch.stack(norms) if norms else _UNSEEN


def accept_weight(layer: nn.Module) -> None:
    """Note that the layer's scales belong to its weights as they are now."""
    if (entry := _registrations.get(layer)) is not None:
        entry.weight_stamps = [_stamp(weight) for weight in own_weights(layer)]


def own_weights_changed(layer: nn.Module) -> bool:
    return any(weight_changed(layer, weight, index) for index, weight in enumerate(own_weights(layer)))


def weight_changed(layer: nn.Module, weight: Tensor | None, index: int) -> bool:
    """Whether `weight` is another tensor than the scales belong to, or was written since with no step."""
    entry = _registrations.get(layer)
    before, now = entry.weight_stamps[index] if entry and entry.weight_stamps else None, _stamp(weight)
    if before is None or now is None or before == now:
        return False
    # FSDP swaps a gathered copy in for every pass.
    return before[0] == now[0] or not getattr(layer, "_is_fsdp_managed_module", False)


def reset_history(layer: Any) -> None:
    """Empty the layer's histories, since it has new weights."""
    for scaling in layer._scalings:
        scaling.clear_history()
        scaling.advance_forward_rng()
    accept_weight(layer)


def _stamp(weight: Tensor | None) -> tuple[int, int] | None:
    return None if weight is None else (id(weight), 0 if weight.is_inference() else weight._version)


def _before_replacing_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Reset the layers that PEFT has merged an adapter into, as it puts them in their wrappers' place.

    The merge itself writes through `.data`, which leaves no trace.
    """
    if child is None or name not in parent._modules:  # TorchScript's table has no `get`
        return
    if getattr(parent._modules[name], "__dict__", {}).get("merged_adapters"):
        for layer in child.modules():
            if layer in _registrations:
                reset_history(layer)


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    with _registry_lock:
        due = _layers_due(optimizer) if _registrations else []
        scalings = [scaling for layer in due for scaling in layer._scalings]
    if due:
        _advance(due, scalings)


def _layers_due(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return the layers to advance: those that `optimizer` trains, and those that nothing trains."""
    watched = sorted(_registrations.items(), key=lambda item: item[1].order)
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    due = []
    for layer, entry in watched:
        if not (weights := [weight for weight in own_weights(layer) if weight is not None]):
            continue
        if any(id(weight) in trained for weight in weights):
            entry.optimizer, entry.trained = weakref.ref(optimizer), True
            due.append(layer)
            if not layer.training:  # its backward passes did not count, so the step must
                for scaling in layer._scalings:
                    scaling.advance_backward_rng()
                clear_idle_histories(layer._scalings)
        elif not any(weight.requires_grad for weight in weights) or (
            entry.optimizer is not None and entry.optimizer() is None
        ):
            # No optimizer will come for it, yet its inputs and gradients still drift.
            if own_weights_changed(layer):
                reset_history(layer)
            due.append(layer)
    return due


def scalings_stepped_by(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return the state of the layers that `optimizer` trains, and of those that nothing trains."""
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    scalings: list[Any] = []
    with _registry_lock:
        for layer in list(_registrations):
            training = [own for own in own_weights(layer) if own is not None and own.requires_grad]
            if not training or any(id(weight) in trained for weight in training):
                scalings += layer._scalings
    return scalings
