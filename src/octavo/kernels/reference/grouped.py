"""The definition of a grouped layer's ops: padding the groups, scaling their columns, and the GEMM."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.common.grouped import GroupedGemm, GroupedOperand, Groups
from octavo.kernels.common.operands import Operand
from octavo.kernels.common.precision import float32_matmul
from octavo.kernels.reference.scales import block_scales, scale_values


def pad_groups(x: Tensor, groups: Groups) -> Tensor:
    padded = x.new_zeros((groups.height, x.shape[1]))
    for first, top, size in groups.spans():
        padded[top : top + size] = x[first : first + size]
    return padded


def scale_groups(padded: Tensor, groups: Groups, cast: Cast) -> tuple[Tensor, Tensor]:
    """Give each column of each group its own scale. Return the float32 values to round, and the scales."""
    scaled = padded.to(torch.float32, copy=True)
    parts = [scaled[top:][: -(-size // groups.multiple) * groups.multiple] for _, top, size in groups.spans()]
    amax = torch.stack([part.abs().amax(0) if len(part) else part.sum(0) for part in parts])
    multipliers, stored, tensor_scale = block_scales(amax, cast)
    for part, multiplier, void in zip(parts, multipliers, multipliers.isnan(), strict=True):
        part.mul_(multiplier).masked_fill_(void, 0.0)
    scales = scale_values(stored)
    return scaled, scales if tensor_scale is None else scales / tensor_scale


def matmul(
    values: Callable[[Operand], Tensor], gemm: GroupedGemm, lhs: GroupedOperand, rhs: GroupedOperand
) -> Tensor:
    """Multiply group by group in float32. `values` decodes the operands of the back end that cast them."""
    a, b = values(lhs.matrix), values(rhs.matrix)
    result = a.new_zeros(gemm.result_shape)
    for group, target, *windows in gemm.pieces():
        left, right = (
            matrix[window] if operand.scales is None else matrix[window] * operand.scales[group, :, None]
            for matrix, operand, window in zip((a, b), (lhs, rhs), windows, strict=True)
        )
        result[target] = float32_matmul(left, right.T)
    return result.to(gemm.dtype)
