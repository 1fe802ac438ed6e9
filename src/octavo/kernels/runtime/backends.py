"""Which back end runs an op."""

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
    """How a back end lays its operands out, and the cast and GEMM of that layout in plain PyTorch."""

    def reference_cast(self, x: Tensor, request: CastRequest, state: CastState) -> CastResult: ...

    def reference_gemm(
        self, lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def values(self, operand: Operand) -> Tensor:
        """What an operand stands for, padding included: float32, with the summed axis last."""

    def empty_saved(self, shape: Sequence[int], spec: OperandSpec, device: torch.device) -> Parts:
        """Tensors like those that a matrix of `shape` is kept in for backward, with flat scales."""

    def to_parts(self, operand: Operand) -> Parts:
        """A forward operand as tensors of its own, so that it can pass from one op to others."""

    def empty_parts(
        self, shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device
    ) -> Parts:
        """Tensors like those that `to_parts` gives, with flat scales."""

    def restorer(
        self, shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device
    ) -> Restorer:
        """Makes an operand of its saved parts, or of those that `to_parts` gave. The scales may be flat."""

    def describe(self, product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
        """Whether the hardware multiplies the GEMM's codes itself, and in a phrase what it runs on."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run on the named back end inside the block, whatever OCTAVO_BACKEND says. It holds for all threads."""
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


@functools.cache
def op_module(backend: str, op: str) -> Any:
    """A back end's file for an op."""
    return importlib.import_module(f"octavo.kernels.{backend}.{op}")


def kernels_of(backend: str, op: str, *subject: Any) -> Mapping[str, Callable[..., Any]]:
    """The kernels that a back end offers for an op, best first. `reference` is only the definition."""
    return {} if backend == "reference" else op_module(backend, op).kernels(*subject)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def process_rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
