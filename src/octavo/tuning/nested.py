"""Tensors inside arguments and outputs of any shape: tuples, dicts, dataclasses and key-value caches."""

import copy
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Tensor], done: dict[int, Any] | None = None) -> Any:
    """A copy of `value` with each tensor changed. What was one object stays one object."""
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, Tensor):
        return done.setdefault(id(value), change(value))
    if isinstance(value, tuple):
        items = [map_tensors(item, change, done) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    duplicate = done[id(value)] = _shallow_copy(value)
    if duplicate is value:
        return value
    if isinstance(value, list):
        duplicate[:] = [map_tensors(item, change, done) for item in value]
    elif isinstance(value, dict):
        for key, item in value.items():
            duplicate[key] = map_tensors(item, change, done)
    else:
        vars(duplicate).update({name: map_tensors(item, change, done) for name, item in vars(value).items()})
    return duplicate


def tensors_in(value: object) -> list[Tensor]:
    """Each tensor once, in order."""
    tensors: dict[int, Tensor] = {}
    map_tensors(value, lambda tensor: tensors.setdefault(id(tensor), tensor))
    return list(tensors.values())


def detached_copy(tensor: Tensor) -> Tensor:
    """A copy that shares neither memory nor a graph with `tensor`."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def signature_of(value: object) -> object:
    """Equal for arguments that make the same work. Other objects count by type: a cache fills as it goes."""
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape), value.dtype, value.device, value.requires_grad
    if isinstance(value, tuple | list):
        return tuple(signature_of(item) for item in value)
    if isinstance(value, Mapping):
        return tuple((key, signature_of(item)) for key, item in value.items())
    return value if isinstance(value, bool | str) else type(value)


def _shallow_copy(value: Any) -> Any:
    """`value` itself if it is not data: a module, function or class, or a handle such as a file."""
    is_record = hasattr(value, "__dict__") and not isinstance(value, enum.Enum | types.ModuleType)
    if callable(value) or not (is_record or isinstance(value, list | dict)):
        return value
    try:
        return copy.copy(value)
    except TypeError:
        return value
