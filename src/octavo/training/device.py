"""Turns `--device` into a device that exists."""

import re

import torch

from octavo.core.errors import UsageError


def find_device(name: str) -> torch.device:
    """Returns the device for "auto", "cpu", "cuda" or "cuda:N". Raises UsageError if there is none."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    cuda = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if not cuda:
        raise UsageError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    index, count = int(cuda[1] or 0), torch.cuda.device_count()
    if index >= count:
        way_out = f"use cuda:0 to cuda:{count - 1}" if count else "use --device cpu"
        raise UsageError(f"There is no device {name}: PyTorch sees {count} CUDA devices; {way_out}.")
    return torch.device("cuda", index)
