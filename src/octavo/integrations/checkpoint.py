"""Distributed checkpoints of a model, its optimizer and its scaling state, for any number of ranks."""

import contextlib
import copy
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from octavo.core.errors import OctavoError, UsageError
from octavo.integrations.storage import Reader, Writer
from octavo.kernels.runtime.backends import is_distributed, process_rank
from octavo.nn.module_names import named_modules
from octavo.nn.scaling.model_state import load_scaling_state, merged_scaling_state, scaling_state
from octavo.optim import AdamW
from octavo.optim.adamw_state import portable_state

Tensors = dict[str, Tensor]
Folder = str | os.PathLike[str]


def save_checkpoint(
    folder: Folder, model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Save the model's weights, its scaling state and the optimizer's state. Call it on every rank.

    The checkpoint consists of safetensors files and a JSON index. It replaces an earlier checkpoint in
    `folder`, and a save that fails leaves that one intact. It also works without `torch.distributed`.

    Args:
        folder: The folder to write, which all ranks must share. It is created if needed.
        model: The model, which may be sharded or wrapped.
        optimizer: The optimizer whose state to save, if any.
        extra: Anything that JSON can hold, such as the step and a scheduler's state. Rank 0's value is saved.

    Raises:
        UsageError: If the folder cannot be written, JSON cannot hold `extra`, a weight is on the meta device,
            or the optimizer has parameters that are not the model's.
        OctavoError: On every rank, if the save fails on one for another reason.
    """
    path = _as_path(folder)
    tensors = {f"model.{name}": weight for name, weight in _weights(model).items()}
    fields = {"ranks": _rank_count(), "extra": extra, "optimizer": None}
    if optimizer is not None:
        moments, fields["optimizer"] = _optimizer_contents(model, optimizer)
        tensors |= moments
    # Ranks see different data, so each saves its own scaling state. One entry a rank keeps the index small.
    packed = safetensors.torch.save({key: each.cpu() for key, each in scaling_state(model).items()})
    tensors[f"scaling.{process_rank()}"] = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
    try:
        json.dumps(fields)
    except (TypeError, ValueError) as error:
        raise UsageError(f"extra and the optimizer's options are stored as JSON, but: {error}.") from error
    with _as_one_error(f"Cannot save a checkpoint in {path}"):
        dcp.save(tensors, storage_writer=Writer(path, fields), no_dist=not is_distributed())


def load_checkpoint(folder: Folder, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Load what `save_checkpoint` saved, in place. Call it on every rank.

    The number of ranks and the sharding may differ from those at the save. With another number of ranks, the
    saved ranks' scaling states are merged. A load that fails leaves the model as it was.

    Args:
        folder: The checkpoint's folder.
        model: A model that is built and converted as the saved one was.
        optimizer: An optimizer of the saved class with the same parameter groups, or None to load only the
            model.

    Returns:
        The `extra` that was saved.

    Raises:
        UsageError: If the checkpoint is missing, damaged or from a newer Octavo, or does not fit the model or
            the optimizer.
        OctavoError: On every rank, if the load fails on one for another reason.
    """
    reader, weights = Reader(_as_path(folder)), _weights(model)
    _require_same_weights(reader, weights)
    tensors = {f"model.{name}": torch.empty_like(weight) for name, weight in weights.items()}
    if optimizer is not None:
        tensors |= _moment_buffers(reader, model, optimizer)
    saved_ranks = reader.fields["ranks"]
    ranks = [process_rank()] if saved_ranks == _rank_count() else range(saved_ranks)
    scaling_keys = [f"scaling.{rank}" for rank in ranks]
    tensors |= {key: _buffer_for(reader, key) for key in scaling_keys}
    with _as_one_error(f"Cannot load the checkpoint {folder}"):
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        dcp.load(tensors, storage_reader=reader, planner=planner, no_dist=not is_distributed())

    states = [safetensors.torch.load(tensors[key].numpy().tobytes()) for key in scaling_keys]
    scaling = merged_scaling_state(states)
    before = scaling_state(model)
    with warnings.catch_warnings(action="ignore"):
        load_scaling_state(model, scaling)  # so that a mismatch raises before the weights change
    try:
        if optimizer is not None:
            optimizer.load_state_dict(_optimizer_state(reader, tensors, model, optimizer))
    except BaseException:
        load_scaling_state(model, before)
        raise
    set_model_state_dict(model, {name: tensors[f"model.{name}"] for name in weights})
    load_scaling_state(model, scaling)  # again, since loading weights empties the amax history
    return reader.fields["extra"]


def _as_path(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise UsageError(f"A checkpoint needs a folder's name, not {folder!r}.")
    return Path(folder)


def _rank_count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def _weights(model: nn.Module) -> dict[str, Any]:
    """Return the model's state dict, with keys that no wrapper changes."""
    named_modules(model)  # raises unless it is a module
    weights = get_model_state_dict(model)
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.is_meta:
            raise UsageError(
                f"The model's {name!r} is not a tensor with memory, and a checkpoint holds nothing else; "
                "call to_empty() on a model that was built on the meta device."
            )
    return weights


def _require_same_weights(reader: Reader, weights: Mapping[str, Tensor]) -> None:
    """Raise UsageError unless the checkpoint and the model have the same weight names and shapes."""
    stored = {
        key.removeprefix("model."): list(entry.size)
        for key, entry in reader.tensors.items()
        if key.startswith("model.")
    }
    own = {name: list(weight.shape) for name, weight in weights.items()}
    for name in sorted(stored.keys() | own.keys()):
        if stored.get(name) != own.get(name):
            raise UsageError(
                f"{name!r} is {stored.get(name, 'missing')} in the checkpoint and {own.get(name, 'missing')} "
                "in the model; build the model as the saved one was built."
            )


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Return the parameters of each of the optimizer's groups, under names that no wrapper changes."""
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"The optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    names: dict[Tensor, str] = {}
    for prefix, module in named_modules(model):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            names.setdefault(parameter, name)
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError(
            "The optimizer has parameters that the model has not; build it from this model, after sharding."
        )
    return [{names[each]: each for each in group["params"]} for group in optimizer.param_groups]


def _optimizer_contents(model: nn.Module, optimizer: Optimizer) -> tuple[Tensors, dict[str, Any]]:
    """Split the optimizer's state into tensors, and the JSON values that go into the index."""
    tensors, others, groups = {}, defaultdict[str, dict[str, Any]](dict), []
    for group, parameters in zip(optimizer.param_groups, _named_groups(model, optimizer), strict=True):
        options = {key: each.tolist() if isinstance(each, Tensor) else each for key, each in group.items()}
        groups.append(options | {"params": list(parameters)})
        for name, parameter in parameters.items():
            state = optimizer.state.get(parameter, {})
            if state and isinstance(optimizer, AdamW):
                state = portable_state(state, parameter)
            for field, value in state.items():
                if isinstance(value, Tensor):
                    tensors[f"optimizer.{name}.{field}"] = value
                else:
                    others[name][field] = value
    return tensors, {"kind": type(optimizer).__name__, "groups": groups, "others": others}


def _buffer_for(reader: Reader, key: str, parameter: Tensor | None = None) -> Tensor:
    """Allocate the tensor to load `key` into. One of the parameter's shape is sharded like the parameter."""
    entry = reader.tensors[key]
    if parameter is not None and entry.size == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.properties.dtype)
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


def _moment_keys(reader: Reader) -> Iterator[tuple[str, str, str]]:
    """Yield (key, parameter name, field) for each stored tensor of the optimizer's state."""
    for key in reader.tensors:
        if key.startswith("optimizer."):
            name, _, field = key.removeprefix("optimizer.").rpartition(".")
            yield key, name, field


def _moment_buffers(reader: Reader, model: nn.Module, optimizer: Optimizer) -> Tensors:
    """Check that the optimizer matches the saved one, and allocate the tensors to load its state into."""
    stored, groups = reader.fields["optimizer"], _named_groups(model, optimizer)
    if stored is None:
        raise UsageError("This checkpoint was saved without an optimizer; load it without one.")
    if stored["kind"] != type(optimizer).__name__:
        raise UsageError(
            f"The checkpoint holds the state of another kind of optimizer, {stored['kind']}; "
            "use that, or load the model alone."
        )
    if [set(group["params"]) for group in stored["groups"]] != [set(group) for group in groups]:
        raise UsageError(
            "The optimizer's groups hold other parameters than the checkpoint's; "
            "build it as the saved one was built."
        )
    parameters = {name: parameter for group in groups for name, parameter in group.items()}
    return {
        key: _buffer_for(reader, key, None if field == "step" else parameters[name])
        for key, name, field in _moment_keys(reader)
    }


def _optimizer_state(reader: Reader, tensors: Tensors, model: nn.Module, optimizer: Optimizer) -> Any:
    """Assemble the loaded tensors and the index's values into an optimizer state dict."""
    stored, named = reader.fields["optimizer"], _named_groups(model, optimizer)
    state = defaultdict(dict, copy.deepcopy(stored["others"]))
    for key, name, field in _moment_keys(reader):
        state[name][field] = tensors[key]
    groups = [
        {key: _typed_like(own.get(key), value) for key, value in group.items()} | {"params": list(names)}
        for own, group, names in zip(optimizer.param_groups, stored["groups"], named, strict=True)
    ]
    return {"state": dict(state), "param_groups": groups}


def _typed_like(own: object, stored: Any) -> Any:
    """Turn a stored option back into a tensor or a tuple if `own` is one, since JSON has neither."""
    if isinstance(own, Tensor):
        return own.new_tensor(stored)
    return tuple(stored) if isinstance(own, tuple) else stored


@contextlib.contextmanager
def _as_one_error(what: str) -> Iterator[None]:
    """Turn PyTorch's `CheckpointException`, which is not an `Exception`, into the lowest rank's error."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as failures:
        error, _ = failures.failures[min(failures.failures)]
        if isinstance(error, OSError | SafetensorError):
            raise UsageError(f"{what}: {getattr(error, 'strerror', None) or error}.") from error
        raise error if isinstance(error, OctavoError) else OctavoError(f"{what}: {error!r}") from None
