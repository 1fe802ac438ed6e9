"""Registers Octavo's ops with PyTorch."""

import torch

from octavo.kernels.runtime.registry import Kernel

_library = torch.library.Library("octavo", "FRAGMENT")


def register(name: str, schema: str, function: Kernel, shapes: Kernel) -> None:
    _library.define(name + schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octavo::{name}", shapes, lib=_library)
