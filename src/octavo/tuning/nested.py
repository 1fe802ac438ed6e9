"""Finds the tensors in arguments and outputs of any form: tuples, dicts, dataclasses and KV caches."""

import copy
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Tensor], done: dict[int, Any] | None = None) -> Any:
    """Return a copy of `value` with `change` applied to each tensor. Shared objects stay shared."""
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
    """Return each tensor in `value` once, in order."""
    tensors: dict[int, Tensor] = {}
    map_tensors(value, lambda tensor: tensors.setdefault(id(tensor), tensor))
    return list(tensors.values())


def detached_copy(tensor: Tensor) -> Tensor:
    """Return a copy that shares neither memory nor an autograd graph with `tensor`."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def signature_of(value: object) -> object:
    """Return a key that is equal for arguments that cause the same work.

    Other objects count only by their type, since a KV cache differs at every layer as it fills.
    """
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape), value.dtype, value.device, value.requires_grad
    if isinstance(value, tuple | list):
        return tuple(signature_of(item) for item in value)
    if isinstance(value, Mapping):
        return tuple((key, signature_of(item)) for key, item in value.items())
    return value if isinstance(value, bool | str) else type(value)


def _shallow_copy(value: Any) -> Any:
    """Copy a container or a record. A module, function, class or open file is returned as it is."""
    is_record = hasattr(value, "__dict__") and not isinstance(value, enum.Enum | types.ModuleType)
    if callable(value) or not (is_record or isinstance(value, list | dict)):
        return value
    try:
        return copy.copy(value)
    except TypeError:
        return value
