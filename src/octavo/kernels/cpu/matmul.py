"""GEMMs of rounded values on a CPU: out [m, n] = a · bᵀ · scales + bias, with float32 sums, rounded once.

BF16 holds the values of most recipes exactly, so BF16 instructions are used where the CPU has them.
"""

import functools

import torch
from torch import Tensor

from octavo.core.recipe import Product
from octavo.kernels.common import precision
from octavo.kernels.common.operands import Operand
from octavo.kernels.common.precision import float32_matmul
from octavo.kernels.cpu import simd, tiled_gemm
from octavo.kernels.cpu.bf16_range import sums_are_exact
from octavo.kernels.cpu.dense import as_dense
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.simd import F32, F64, LANES, Array, Value
from octavo.kernels.runtime.registry import Kernel as Function

_NARROWEST_TILED = 32  # below this size, packing costs more than it saves


@Kernel
def _finish_rows(variant: tuple[int, int, bool, bool], assigned: TaskRange, *arguments: Value) -> None:
    """Apply the outer scales and the bias in place. Two scales could underflow float32, hence float64."""
    row_scales, col_scales, has_bias, ragged = variant  # a count of scales: none, one, or 2 for many
    sums, by_row, by_col, bias = (Array(address, F32) for address in arguments[:4])
    cols = arguments[4]
    for row in simd.loop(assigned.first, assigned.last):
        scale = by_row[row if row_scales > 1 else 0].to(F64) if row_scales else simd.constant(1.0, F64)
        if col_scales == 1:
            scale = scale * by_col[0].to(F64)
        for col in simd.loop(0, cols, LANES):
            count = cols - col if ragged else None
            vector = sums.load(row * cols + col, count)
            factor = scale * by_col.load(col, count).to(F64) if col_scales > 1 else scale
            vector = (vector.to(F64) * factor).to(F32)
            sums.store(row * cols + col, vector + bias.load(col, count) if has_bias else vector, count)


def _blas_matmul(
    instructions: str, lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    a, b = as_dense(lhs), as_dense(rhs)
    if instructions == "bf16" and (product.lhs or product.rhs):  # a baseline keeps PyTorch's own sums
        a_bounds, b_bounds = getattr(a, "bounds", None), getattr(b, "bounds", None)
        instructions = instructions if sums_are_exact(a.values, a_bounds, b.values, b_bounds) else "ieee"
    sums = float32_matmul(
        a.values if a.axis == 1 else a.values.T, b.values if b.axis == 0 else b.values.T, instructions
    )
    if a.scale is not None or b.scale is not None or bias is not None:
        rows, cols = sums.shape
        row_scales, col_scales = (
            0 if operand.scale is None else min(operand.scale.numel(), 2) for operand in (a, b)
        )
        variant = (row_scales, col_scales, bias is not None, cols % LANES != 0)
        addend = None if bias is None else bias.float().contiguous()
        _finish_rows.over_rows(variant, rows, cols, sums, a.scale, b.scale, addend, cols)
    return sums.to(dtype)


def _tiled_matmul(
    lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if min(*lhs.shape, *rhs.shape) < _NARROWEST_TILED:
        return _blas_matmul("ieee", lhs, rhs, product, bias, dtype)
    a, b, addend = as_dense(lhs), as_dense(rhs), None if bias is None else bias.float().contiguous()
    values = a.values.contiguous(), b.values.contiguous()
    return tiled_gemm.gemm(*values, (a.axis, b.axis), (a.scale, b.scale), addend).to(dtype)


def _in_bf16(product: Product, plain: torch.dtype | None) -> bool:
    return precision.has_bf16_instructions() and precision.gemm_fits_bf16(product, plain)


def kernels(
    product: Product, plain: torch.dtype, dtype: torch.dtype, device: torch.device
) -> dict[str, Function]:
    bf16 = {"bf16": functools.partial(_blas_matmul, "bf16")} if _in_bf16(product, plain) else {}
    blas = {"float32": functools.partial(_blas_matmul, "ieee")}
    if tiled_gemm.preference() is None or not (product.lhs or product.rhs):  # a baseline keeps PyTorch's sums
        return {**bf16, **blas}
    tiled = {"numba": _tiled_matmul}
    return {**bf16, **tiled, **blas} if tiled_gemm.preference() == "first" else {**bf16, **blas, **tiled}


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    if _in_bf16(product, dtype):
        return False, "BF16 instructions on the rounded values"
    if precision.has_bf16_instructions():
        return False, "float32 GEMMs, as the values do not fit BF16"
    return False, "float32 GEMMs, as this CPU has no BF16 instructions"
