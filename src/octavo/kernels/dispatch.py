"""Which back end runs an op."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from octavo.core.errors import UsageError, require_choice
from octavo.core.plan import Use
from octavo.core.recipe import Product
from octavo.kernels.operands import CastState, Operand, Quantized

BACKENDS = ("reference", "cpu", "cuda")

# A plain global: torch.compile cannot read a ContextVar, and autograd recomputes on its own threads.
_forced: str | None = None


class Backend(Protocol):
    """What each back-end package provides. Every tensor is a contiguous matrix."""

    def quantize(self, x: Tensor, use: Use, state: CastState) -> Quantized:
        """Codes and scales in the one layout that all back ends agree on."""

    def dequantize(self, matrix: Quantized) -> Tensor: ...

    def prepare(self, x: Tensor, uses: Sequence[Use], state: CastState, dtype: torch.dtype) -> list[Operand]:
        """`x` for each use, in the form that `matmul` reads fastest. Unquantised uses round to `dtype`."""

    def matmul(
        self, lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def kept_layout(
        self, shape: tuple[int, ...], use: Use, device: torch.device
    ) -> tuple[tuple[int, ...], int]:
        """The shape and axis of the `Quantized` that `prepare` gives for a kept use."""

    def empty_kept_codes(self, shape: tuple[int, ...], use: Use, device: torch.device) -> Tensor: ...

    def is_native(self, product: Product, device: torch.device) -> bool:
        """Whether the hardware multiplies this product's codes itself."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run on the named back end inside the block, whatever OCTAVO_BACKEND says. It holds for all threads."""
    global _forced
    require_choice("back end", name, BACKENDS)
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def backend_name(device: torch.device) -> str:
    name = _forced or os.environ.get("OCTAVO_BACKEND")
    if not name:
        return device.type if device.type in BACKENDS else "reference"
    if name not in BACKENDS:
        require_choice("OCTAVO_BACKEND", name, BACKENDS)
    interpreted = name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != "reference" and device.type not in (name, "meta") and not interpreted:
        raise UsageError(
            f"The {name!r} back end is forced, but the tensors are on {device.type!r}; "
            "move them, or drop OCTAVO_BACKEND and octavo.backend(...)."
        )
    return name


@functools.cache
def load_backend(name: str) -> Backend:
    """Imported on first use, since Numba and Triton are slow to import."""
    return cast(Backend, importlib.import_module(f"octavo.kernels.{name}"))


def process_rank() -> int:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
