"""Gives a model's modules temporary state for a benchmark, and their own state back afterwards.

The modules stay the same objects, so hooks, closures and bound methods see the temporary state too.
"""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from octavo.core.errors import UsageError
from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling import step_hook
from octavo.tuning.nested import detached_copy


class Snapshot:
    """Saves the classes and attribute dicts of some modules, which continue with shallow copies."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        self._saved = [(module, type(module), vars(module)) for module in self.modules]
        for module, _, attributes in self._saved:
            object.__setattr__(module, "__dict__", dict(attributes))

    def restore(self) -> None:
        for module, cls, attributes in self._saved:
            object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", attributes)


@contextlib.contextmanager
def temporary_state(model: nn.Module) -> Iterator[None]:
    """Undo whatever the `with` block does to the model's classes, modes, gradients, buffers and scales."""
    modules = list(model.modules())
    _require_ordinary(modules)
    # The step hook's records are set aside, since they describe the real weights.
    with step_hook.set_aside(modules), contextlib.ExitStack() as stack:
        stack.callback(Snapshot(modules).restore)
        copies = {id(own): nn.Parameter(own.data, own.requires_grad) for own in _only_read(modules)}
        for module in modules:
            vars(module).update({name: _temporary_copy(own, copies) for name, own in vars(module).items()})
            if isinstance(module, RecipeLayer):
                module._attach(*copy.deepcopy(module._scalings))
        yield


@contextlib.contextmanager
def rng_state_restored(model: nn.Module) -> Iterator[None]:
    """Restore the RNG states of Python, NumPy and PyTorch after the `with` block."""
    gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _require_ordinary(modules: list[nn.Module]) -> None:
    """Raise UsageError if a module is lazy, sharded, scripted or on the meta device."""
    for module in modules:
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(nn.parameter.is_lazy(tensor) for tensor in own):
            raise UsageError("The model has lazy layers; run a batch through it, then tune.")
        if any(tensor.is_meta for tensor in own):
            raise UsageError(
                "The model has weights on the meta device, which cannot be timed; load them first."
            )
        if any(type(tensor).__name__ in ("DTensor", "FlatParameter") for tensor in own):
            raise UsageError(
                "The model is sharded, so timing it would need every rank; tune it first, then shard it."
            )
        if own and isinstance(module, torch.jit.ScriptModule):
            raise UsageError("The model holds TorchScript weights; tune it first, then script it.")


def _only_read(modules: list[nn.Module]) -> Iterator[nn.Parameter]:
    """Yield the weights that no forward pass writes. They are most of a model, and need not be copied."""
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    renormalised = {id(table.weight) for table in tables if table.max_norm is not None}
    for module in modules:
        if isinstance(module, RecipeLayer) or type(module) in (nn.Linear, nn.Embedding):
            for weight in module.parameters(recurse=False):
                if type(weight) is nn.Parameter and id(weight) not in renormalised:
                    yield weight


def _temporary_copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the tensors, generators and plain containers in `value`. `copies` holds those made so far."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, nn.Parameter):
        copies[id(value)] = copy.deepcopy(value)
    elif isinstance(value, Tensor):
        copies[id(value)] = detached_copy(value)
    elif isinstance(value, torch.Generator):
        copies[id(value)] = value.clone_state()
    elif type(value) in (dict, list, set, OrderedDict, defaultdict):
        duplicate = copies[id(value)] = copy.copy(value)
        if not isinstance(value, set):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                duplicate[key] = _temporary_copy(item, copies)
    return copies.get(id(value), value)
