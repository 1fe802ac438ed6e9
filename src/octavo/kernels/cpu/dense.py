"""GEMMs of rounded values: in BF16 instructions where the CPU has them, else in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.recipe import Product
from octavo.kernels.common.operands import Dense, Operand, Quantized
from octavo.kernels.common.precision import float32_matmul, scale_follows_gemm
from octavo.kernels.cpu.bf16_range import Bounds, bounds_from_scales, sums_are_exact
from octavo.kernels.cpu.dequantize import dequantize
from octavo.kernels.cpu.launch import Kernel, Share, worker_count
from octavo.kernels.cpu.simd import F32, F64, LANES, Array, Value, constant, loop


@dataclass(frozen=True, eq=False)
class Rounded(Dense):
    """Values whose bounds are known without reading them."""

    bounds: Bounds | None = None


def rounded_operand(
    values: Tensor, cast: Cast, scales: Tensor | None, tensor_scale: Tensor | None, axis: int
) -> Dense:
    """Wrap values that lack the scale that follows the GEMM."""
    bounds = bounds_from_scales(cast, scales)
    if tensor_scale is not None:
        return Rounded(values, axis, tensor_scale.reciprocal(), bounds)
    return Rounded(values, axis, scales if scale_follows_gemm(cast) else None, bounds)


def as_dense(operand: Operand) -> Dense:
    if isinstance(operand, Dense):
        return (
            operand if operand.values.dtype == torch.float32 else Dense(operand.values.float(), operand.axis)
        )
    assert isinstance(operand, Quantized)
    values = dequantize(operand, for_gemm=True)
    return rounded_operand(values, operand.cast, operand.scales, operand.tensor_scale, operand.axis)


@Kernel
def _finish_rows(variant: tuple[int, int, bool, bool], share: Share, *arguments: Value) -> None:
    """Scale and add the bias in place. Two scales can underflow float32 together, so they meet in float64."""
    row_scales, col_scales, has_bias, ragged = variant  # a count of scales: none, one, or 2 for many
    sums, by_row, by_col, bias = (Array(address, F32) for address in arguments[:4])
    cols = arguments[4]
    for row in loop(share.first, share.last):
        scale = by_row[row if row_scales > 1 else 0].to(F64) if row_scales else constant(1.0, F64)
        if col_scales == 1:
            scale = scale * by_col[0].to(F64)
        for col in loop(0, cols, LANES):
            count = cols - col if ragged else None
            vector = sums.load(row * cols + col, count)
            factor = scale * by_col.load(col, count).to(F64) if col_scales > 1 else scale
            vector = (vector.to(F64) * factor).to(F32)
            sums.store(row * cols + col, vector + bias.load(col, count) if has_bias else vector, count)


def matmul(
    precision: str, lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    a, b = as_dense(lhs), as_dense(rhs)
    if precision == "bf16" and (product.lhs or product.rhs):  # a baseline keeps PyTorch's own sums
        a_bounds, b_bounds = getattr(a, "bounds", None), getattr(b, "bounds", None)
        precision = precision if sums_are_exact(a.values, a_bounds, b.values, b_bounds) else "ieee"
    sums = float32_matmul(
        a.values if a.axis == 1 else a.values.T, b.values if b.axis == 0 else b.values.T, precision
    )
    if a.scale is not None or b.scale is not None or bias is not None:
        rows, cols = sums.shape
        row_scales, col_scales = (0 if side.scale is None else min(side.scale.numel(), 2) for side in (a, b))
        variant = (row_scales, col_scales, bias is not None, cols % LANES != 0)
        addend = None if bias is None else bias.float().contiguous()
        _finish_rows(variant, rows, worker_count(rows, rows * cols), sums, a.scale, b.scale, addend, cols)
    return sums.to(dtype)
