"""The GPU's layouts in plain PyTorch. Triton's casts are checked against these, and fall back to them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.core.formats import E4M3
from octavo.core.recipe import Product
from octavo.kernels import reference
from octavo.kernels.common.operands import (
    FLOAT32_MAX,
    CastRequest,
    CastResult,
    CastState,
    Dense,
    Operand,
    Quantized,
    codes_dtype,
)
from octavo.kernels.common.precision import float32_matmul
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.layout import GemmOperand, Layout, layout_for
from octavo.kernels.reference.elements import decode, encode, pack, unpack
from octavo.kernels.reference.scales import divide, scale_values


def reference_cast(x: Tensor, request: CastRequest, state: CastState) -> CastResult:
    operands, sums = reference.reference_cast(x, request, state)
    for index, (operand, spec) in enumerate(zip(operands, request.specs, strict=True)):
        if isinstance(operand, Quantized):
            layout = layout_for(spec, request.plain_dtype, gpu.architecture(x.device))
            operands[index] = _arranged(operand, layout) if layout.for_gemm else operand
    return operands, sums


def _padded(matrix: Tensor, shape: tuple[int, int]) -> Tensor:
    return pad(matrix, (0, shape[1] - matrix.shape[1], 0, shape[0] - matrix.shape[0])).contiguous()


def _arranged(matrix: Quantized, layout: Layout) -> GemmOperand:
    """Rearrange a reference cast into `layout`."""
    element = matrix.cast.element

    def oriented(part: Tensor) -> Tensor:
        return part if matrix.axis == 1 or part.ndim == 0 else part.T

    codes = oriented(unpack(matrix.codes, element.bits, matrix.shape[1]))
    shape = rows, cols = codes.shape
    if layout.content == "values":
        folded = replace(matrix, scales=None if layout.outer_scaled else matrix.scales, tensor_scale=None)
        data = _padded(oriented(reference.dequantize(folded)), layout.padded(rows, cols)).to(
            layout.values_dtype
        )
    elif layout.content == "e4m3":
        data = _padded(encode(decode(codes, element), E4M3), layout.padded(rows, cols))
    else:
        data = pack(_padded(codes, layout.padded(rows, cols)), element.bits).view(codes_dtype(matrix.cast))
    return with_arranged_scales(matrix, data, layout, shape)


def with_arranged_scales(
    matrix: Quantized, data: Tensor, layout: Layout, shape: tuple[int, ...]
) -> GemmOperand:
    """Return an operand from `data`, which is already in `layout`, and the scales of `matrix`."""
    scales, (rows, cols) = None, shape
    if layout.has_scales:
        scales = data.new_ones((), dtype=torch.float32) if matrix.scales is None else matrix.scales
        scales = scales.T if matrix.axis == 0 and scales.ndim else scales
        scales = _arranged_scales(scales, layout, rows, cols) if scales.ndim else scales
    tensor_scale = None if matrix.tensor_scale is None else divide(1.0, matrix.tensor_scale)
    return GemmOperand(data, scales, tensor_scale, layout, tuple(shape))


def _arranged_scales(scales: Tensor, layout: Layout, rows: int, cols: int) -> Tensor:
    assert layout.cast.block is not None
    grid = bands, blocks = layout.scale_grid(rows, cols)
    if layout.scale_order != "swizzled":
        padded = _padded(scales.view(torch.uint8) if scales.element_size() == 1 else scales, grid).view(
            scales.dtype
        )
        return padded.T.contiguous() if layout.scale_order == "columns" else padded
    per_row = _padded(scales.view(torch.uint8).repeat_interleave(layout.cast.block[0], 0)[:rows], grid)
    return per_row.view(bands // 128, 4, 32, blocks // 4, 4).transpose(1, 3).reshape(grid).view(scales.dtype)


def _scale_per_element(operand: GemmOperand, scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    layout, factors = operand.layout, scale_values(scales)
    if factors.ndim == 0:
        return factors
    if layout.scale_order == "swizzled":
        bands, blocks = factors.shape
        factors = factors.view(bands // 128, blocks // 4, 32, 4, 4).transpose(1, 3).reshape(bands, blocks)
    elif layout.scale_order == "columns":
        factors = factors.T
    spread = factors.repeat_interleave(layout.rows_per_scale, 0).repeat_interleave(
        layout.cols_per_scale or shape[1], 1
    )
    return _padded(spread, (shape[0], shape[1]))


def values(operand: Operand) -> Tensor:
    """Return an operand's float32 values. The summed axis is padded to 128, so that any two fit together."""
    if not isinstance(operand, GemmOperand):
        result = reference.values(operand)
    else:
        layout, result = operand.layout, operand.data
        if layout.content == "values":
            result = result.float()
        else:
            element = E4M3 if layout.content == "e4m3" else layout.cast.element
            result = decode(unpack(result, element.bits, layout.padded(*operand.shape)[1]), element)
        if operand.scales is not None:
            result = result * _scale_per_element(operand, operand.scales, result.shape)
        if operand.tensor_scale is not None:
            result = result * operand.tensor_scale
        result = result.clamp(-FLOAT32_MAX, FLOAT32_MAX)
        # A NaN scale may reach its block's padding, where it spoils no sum that it did not spoil already.
        result[operand.shape[0] :].nan_to_num_()
        result[:, operand.shape[1] :].nan_to_num_()
    return pad(result, (0, -result.shape[1] % 128)) if isinstance(operand, GemmOperand | Dense) else result


def reference_gemm(
    lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    a, b = (
        values(operand)[: operand.shape[1 - operand.axis], : operand.shape[operand.axis]]
        for operand in (lhs, rhs)
    )
    result = float32_matmul(a, b.T)
    return (result if bias is None else result.add_(bias)).to(dtype)
