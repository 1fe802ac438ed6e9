"""Kernel timings on disk: one small file for each key, device and set of library versions."""

import functools
import hashlib
import json
import math
from importlib import metadata

import torch

from octavo.kernels.runtime.cache import read_entry, source_digest, write_entry

FORMAT_VERSION = 1


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _libraries() -> tuple[str | None, ...]:
    compilers = map(installed_version, ("triton", "numba"))
    return torch.__version__, torch.version.cuda, *compilers, source_digest()


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return repr((torch.cuda.get_device_name(device), _libraries()))
    return repr((sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads(), _libraries()))


def _entry(key: str, device: torch.device) -> str:
    machine, name = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in (_machine(device), key))
    return f"timings-v{FORMAT_VERSION}/{machine}/{name}"


def load_seconds(key: str, device: torch.device) -> dict[str, float]:
    """Return the stored seconds for each kernel, or nothing if the entry is missing or damaged."""
    try:
        seconds = json.loads(read_entry(_entry(key, device)) or b"")["seconds"]
        return seconds if all(0 < value < math.inf for value in seconds.values()) else {}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def store_seconds(key: str, device: torch.device, seconds: dict[str, float]) -> None:
    write_entry(_entry(key, device), json.dumps({"key": key, "seconds": seconds}).encode())
