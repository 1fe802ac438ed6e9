"""The CPU's GEMM operands: rounded values in float32, with the scale that is still to multiply the result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.common.operands import Dense, Operand, Quantized
from octavo.kernels.common.precision import scale_follows_gemm
from octavo.kernels.cpu.bf16_range import Bounds, bounds_from_scales
from octavo.kernels.cpu.dequantize import dequantize


@dataclass(frozen=True, eq=False)
class Rounded(Dense):
    """An operand whose bounds are known without reading its values."""

    bounds: Bounds | None = None


def rounded_operand(
    values: Tensor, cast: Cast, scales: Tensor | None, tensor_scale: Tensor | None, axis: int
) -> Dense:
    """Wrap rounded values, which include their block scales but not the scale that follows the GEMM."""
    bounds = bounds_from_scales(cast, scales)
    if tensor_scale is not None:
        return Rounded(values, axis, tensor_scale.reciprocal(), bounds)
    return Rounded(values, axis, scales if scale_follows_gemm(cast) else None, bounds)


def as_dense(operand: Operand) -> Dense:
    """Return any operand as float32 values, decoding it if it was saved as codes."""
    if isinstance(operand, Dense):
        return (
            operand if operand.values.dtype == torch.float32 else Dense(operand.values.float(), operand.axis)
        )
    assert isinstance(operand, Quantized)
    values = dequantize(operand, for_gemm=True)
    return rounded_operand(values, operand.cast, operand.scales, operand.tensor_scale, operand.axis)
