"""Chooses the back end that runs an op, and loads its modules."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from octavo.core.errors import UsageError, require_choice
from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand, Parts, Restorer

BACKENDS = ("reference", "cpu", "cuda")

# A plain global: torch.compile cannot read a ContextVar, and autograd recomputes on its own threads.
_forced: str | None = None
_open_blocks: dict[object, str] = {}
_blocks_lock = threading.Lock()


class Backend(Protocol):
    """What a back end's package provides: its operand layouts, and a plain PyTorch cast and GEMM for them."""

    def reference_cast(self, x: Tensor, request: CastRequest, state: CastState) -> CastResult: ...

    def reference_gemm(
        self, lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def values(self, operand: Operand) -> Tensor:
        """Return an operand's values in float32, with its padding and with the summed axis last."""

    def empty_saved(self, shape: Sequence[int], spec: OperandSpec, device: torch.device) -> Parts:
        """Allocate the parts in which a matrix of `shape` is saved for backward, with flat scales."""

    def to_parts(self, operand: Operand) -> Parts:
        """Return a forward operand as separate tensors, which can pass from one op to another."""

    def empty_parts(
        self, shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device
    ) -> Parts:
        """Allocate parts like those that `to_parts` returns, with flat scales."""

    def restorer(
        self, shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device
    ) -> Restorer:
        """Return a function that rebuilds an operand from saved parts, or from those of `to_parts`."""

    def describe(self, product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
        """Return whether the hardware multiplies the GEMM's codes itself, and a phrase for summaries."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run all ops on one back end inside a `with` block, in all threads, whatever OCTAVO_BACKEND says.

    Args:
        name: "reference" (plain PyTorch, on any device), "cpu" (Numba) or "cuda" (Triton and cuBLASLt).

    Raises:
        OctavoError: If the name is unknown, or an op in the block gets tensors that the back end cannot read.
    """
    global _forced
    require_choice("back end", name, BACKENDS)
    block = object()
    with _blocks_lock:
        _open_blocks[block] = _forced = name
    try:
        yield
    finally:
        with _blocks_lock:  # threads may leave their blocks in any order
            del _open_blocks[block]
            _forced = next(reversed(_open_blocks.values()), None)


def backend_name(device: torch.device) -> str:
    """Return the back end for tensors on `device`: the forced one, or else the device's own."""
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
    """Import a back end's package. This waits until first use, since Numba and Triton import slowly."""
    return cast(Backend, importlib.import_module(f"octavo.kernels.{name}"))


@functools.cache
def op_module(backend: str, op: str) -> Any:
    """Import a back end's file for an op."""
    return importlib.import_module(f"octavo.kernels.{backend}.{op}")


def kernels_of(backend: str, op: str, *subject: Any) -> Mapping[str, Callable[..., Any]]:
    """Return a back end's kernels for an op, best first. `reference` has none beside its definition."""
    return {} if backend == "reference" else op_module(backend, op).kernels(*subject)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def process_rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
