"""The GEMM of two cast operands."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.kernels.common.operands import (
    CastRequest,
    Operand,
    hadamard_shape,
)
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import Backend, kernels_of, load_backend
from octavo.kernels.runtime.registry import Entry, Kernel, dtype_names, size_class, size_name
from octavo.ops import self_check

Shape = tuple[int, int]


def matmul(
    backend: str,
    operands: tuple[Operand, Operand],
    specs: tuple[OperandSpec, OperandSpec],
    bias: Tensor | None,
    plain: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Sum two operands along their axes, in float32. The result is [lhs's other axis, rhs's other axis]."""
    lhs, rhs = operands
    shapes: Any = tuple(
        [own.shape[:: 1 if own.axis == spec.axis else -1] for own, spec in zip(operands, specs, strict=True)]
    )
    dtypes = (plain, dtype, None if bias is None else bias.dtype)
    return plan_gemm(backend, specs, shapes, dtypes, lhs.device)(lhs, rhs, bias)


@registry.planner
def plan_gemm(
    backend: str,
    specs: tuple[OperandSpec, OperandSpec],
    shapes: tuple[Shape, Shape],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None],
    device: torch.device,
) -> Kernel:
    """Return `gemm(lhs, rhs, bias)`. `shapes` are those of the matrices before they were cast.

    `dtypes` are those of unquantised operands, of the result and of the bias.
    """
    (plain, dtype, _), product, (lhs, rhs) = dtypes, specs[0].product, specs
    summed = (hadamard_shape(shapes[0], lhs.axis) if product.rotate else shapes[0])[lhs.axis]
    extents = (shapes[0][1 - lhs.axis], shapes[1][1 - rhs.axis], summed)
    if 0 in extents:
        return functools.partial(_only_bias, extents[:2], dtype, device)
    size, width = size_class(*extents), self_check.check_width(math.gcd(extents[1], 16))

    def describe() -> Entry:
        ops = load_backend(backend)
        operands = f"{lhs} by {rhs}{', fast' * product.fast_accumulate}"
        variant = f"{backend}, {dtype_names(*dtypes)}, aligned to {width - 128}, {operands}"
        kernels = kernels_of(backend, "matmul", product, plain, dtype, device)
        check = functools.partial(_check_gemm, ops, specs, dtypes, width, device)
        return Entry("GEMM", variant, device, kernels, ops.reference_gemm, check, size=size_name(size))

    kernel: Any = registry.lookup((backend, specs, dtypes, device, size, width), describe)
    if hasattr(kernel, "plan"):
        return kernel.plan(specs, shapes, plain, dtype, device)
    return lambda a, b, bias: kernel(a, b, product, bias, dtype)


def _only_bias(
    shape: Shape, dtype: torch.dtype, device: torch.device, a: Operand, b: Operand, bias: Tensor | None
) -> Tensor:
    zeros = torch.zeros(shape, dtype=dtype, device=device)
    return zeros if bias is None else zeros.add_(bias)


def _check_gemm(
    backend: Backend,
    specs: Sequence[OperandSpec],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None],
    cols: int,
    device: torch.device,
    kernel: Kernel,
) -> None:
    """Compare a kernel with the float64 GEMM of its operands' values."""
    plain, dtype, bias_dtype = dtypes
    operands = []
    for spec, rows in zip(specs, (self_check.ROWS, cols), strict=True):
        x = self_check.check_matrix(
            *((rows, 400) if spec.axis == 1 else (400, rows)), torch.float32, device, spread=1
        )
        operands += backend.reference_cast(
            x, CastRequest((spec,), torch.float32, plain), self_check.check_state(0.0, device)
        )[0]
    bias = None if bias_dtype is None else self_check.check_matrix(33, cols, bias_dtype, device)[-1].clone()
    a, b = (backend.values(operand).cpu().double() for operand in operands)
    a, b = a[: self_check.ROWS], b[:cols]
    addend = torch.zeros_like(b[:, 0]) if bias is None else bias.cpu().double()
    expected = a @ b.T + addend
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = (a.abs() @ b.abs().T + addend.abs()) * 2**-9 + (expected.abs() + addend.abs()) * torch.finfo(
        dtype
    ).eps
    result = kernel(*operands, specs[0].product, bias, dtype)
    self_check.require_close("sums", result.cpu().double(), expected, allowed)
