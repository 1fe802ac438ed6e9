"""Reads and writes a single-process run's checkpoint: one safetensors file with a version and a checksum."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from octavo.core.errors import UsageError, reason

VERSION = 1
# One key, because safetensors writes several in no fixed order, and equal runs should give equal files.
HEADER_KEY = "octavo"


@dataclass(frozen=True)
class Checkpoint:
    """The state after `step` steps. `run` is the `Record.identity()` of the run that it belongs to."""

    step: int
    run: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    header = {"version": VERSION, "step": checkpoint.step, "run": checkpoint.run}
    header["sha256"] = _checksum(header, tensors)
    save_file(tensors, path, metadata={HEADER_KEY: json.dumps(header, sort_keys=True)})


def read_checkpoint(path: Path) -> Checkpoint:
    """Returns a checkpoint whose tensors are mapped from the file, so copy what must outlive the file.

    Raises:
        UsageError: The file is unreadable, damaged or of another format version.
    """
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            version, checksum = header["version"], header["sha256"]
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {reason(error)}.") from error
    except (SafetensorError, RuntimeError) as error:
        raise _damaged(path, "it is cut short, or not a safetensors file") from error
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, "it has no readable Octavo header") from error
    if version != VERSION:
        raise UsageError(
            f"The checkpoint {path} has format version {version!r} and this Octavo reads {VERSION}; "
            "upgrade Octavo."
        )
    del header["sha256"]
    if checksum != _checksum(header, tensors):
        raise _damaged(path, "its checksum does not match")
    return Checkpoint(header["step"], header["run"], tensors)


def _checksum(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damaged(path: Path, how: str) -> UsageError:
    return UsageError(
        f"The checkpoint {path} is damaged: {how}. "
        "Restore a copy, or delete it to repeat the run from step 1."
    )
