"""The definition of a GEMM: dequantise, multiply and add the bias in float32, and round once."""

import torch
from torch import Tensor

from octavo.core.recipe import Product
from octavo.kernels.common.operands import Dense, Operand, Quantized
from octavo.kernels.common.precision import float32_matmul
from octavo.kernels.reference.dequantize import dequantize


def values(operand: Operand) -> Tensor:
    """Return an operand's values in float32, with the summed axis last."""
    if isinstance(operand, Quantized):
        matrix = dequantize(operand)
    else:
        assert isinstance(operand, Dense)
        matrix = operand.values.float() if operand.scale is None else operand.values * operand.scale
    return matrix if operand.axis == 1 else matrix.T


def matmul(lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = float32_matmul(values(lhs), values(rhs).T)
    if bias is not None:
        result += bias
    return result.to(dtype)
