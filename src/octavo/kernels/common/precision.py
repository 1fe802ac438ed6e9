"""The types in which rounded values are multiplied, and guards against PyTorch's precision switches."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.recipe import Product

_switch_lock = threading.Lock()


def scale_follows_gemm(cast: Cast) -> bool:
    """Whether the scale multiplies the GEMM's result instead of the operand's values.

    Values times a float32 scale would not fit BF16, and a tensor's or a row's scale is constant along the
    sum.
    """
    return cast.scale == "float32" and cast.block in (None, (1, -1))


def fits_bf16(cast: Cast) -> bool:
    """Whether a code times the scale that is folded into it fits BF16's eight significant bits."""
    if cast.scale == "e4m3":
        return not cast.element.is_integer
    return cast.scale != "float32" or scale_follows_gemm(cast)


def gemm_fits_bf16(product: Product, plain: torch.dtype | None) -> bool:
    """Whether BF16 holds both operands exactly. `plain` is the type of unquantised operands."""
    return all(fits_bf16(cast) if cast else plain == torch.bfloat16 for cast in (product.lhs, product.rhs))


@functools.cache
def has_bf16_instructions() -> bool:
    """Whether the CPU multiplies BF16 itself. oneDNN also accepts BF16 where it must emulate it."""
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(
        features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
    )


def float32_matmul(a: Tensor, b: Tensor, precision: str = "ieee") -> Tensor:
    """Return `a @ b` whatever the user's TF32 settings. `precision="bf16"` uses a CPU's BF16 units."""
    result = a.new_empty((a.shape[0], b.shape[1]))
    backends: Any = torch.backends
    switch = (backends.cuda if a.is_cuda else backends.mkldnn).matmul
    # PyTorch has only a process-wide switch, so it is held for this one GEMM.
    with _switch_lock:
        before = switch.fp32_precision
        if precision != ("ieee" if before == "none" else before):
            switch.fp32_precision = precision
            try:
                return torch.mm(a, b, out=result)
            finally:
                switch.fp32_precision = "none"  # what was read may only have been inherited
                if switch.fp32_precision != before:
                    switch.fp32_precision = before
        if a.is_cpu and has_bf16_instructions():  # another thread's GEMM may set the switch to BF16
            return torch.mm(a, b, out=result)
    return torch.mm(a, b, out=result)  # autocast leaves `out=` calls alone


@contextlib.contextmanager
def float32_partial_sums(dtype: torch.dtype) -> Iterator[None]:
    """Stop cuBLAS from adding the parts of a split-K 16-bit GEMM in 16 bits, as it may by default."""
    name = f"allow_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    with _switch_lock:
        allowed = getattr(torch.backends.cuda.matmul, name)
        if allowed:
            setattr(torch.backends.cuda.matmul, name, False)
        try:
            yield
        finally:
            if allowed:
                setattr(torch.backends.cuda.matmul, name, True)


@contextlib.contextmanager
def float32_convolutions(device: torch.device) -> Iterator[None]:
    """Run convolutions in true float32. cuDNN uses TF32 by default, and autocast uses less."""
    backends: Any = torch.backends
    switch = (backends.cudnn if device.type == "cuda" else backends.mkldnn).conv
    with _switch_lock, torch.autocast(device.type, enabled=False):
        before = switch.fp32_precision
        if before in ("none", "ieee"):
            yield
            return
        switch.fp32_precision = "ieee"
        try:
            yield
        finally:
            switch.fp32_precision = "none"  # what was read may only have been inherited
            if switch.fp32_precision != before:
                switch.fp32_precision = before


@contextlib.contextmanager
def autocast_disabled() -> Iterator[None]:
    """Turn autocast off on every kind of device."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
