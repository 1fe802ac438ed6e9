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
    twin = done[id(value)] = _shallow_copy(value)
    if twin is value:
        return value
    if isinstance(value, list):
        twin[:] = [map_tensors(item, change, done) for item in value]
    elif isinstance(value, dict):
        for key, item in value.items():
            twin[key] = map_tensors(item, change, done)
    else:
        vars(twin).update({name: map_tensors(item, change, done) for name, item in vars(value).items()})
    return twin


def tensors_in(value: object) -> list[Tensor]:
    """Each tensor once, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def cut_off(tensor: Tensor) -> Tensor:
    """A copy that shares neither memory nor a graph with `tensor`."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def outline(value: object) -> object:
    """Equal for arguments that make the same work. Other objects count by type: a cache fills as it goes."""
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape), value.dtype, value.device, value.requires_grad
    if isinstance(value, tuple | list):
        return tuple(outline(item) for item in value)
    if isinstance(value, Mapping):
        return tuple((key, outline(item)) for key, item in value.items())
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
