"""The definition of a product."""

import torch
from torch import Tensor

from octavo.core.recipe import Product
from octavo.kernels.operands import Operand, Quantized
from octavo.kernels.precision import float32_product
from octavo.kernels.reference.dequantize import dequantize


def matmul(lhs: Operand, rhs: Operand, product: Product, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sum the operands along their axes in float32: [lhs's other axis, rhs's other axis]."""
    a, b = (dequantize(side) if isinstance(side, Quantized) else side.values.float() for side in (lhs, rhs))
    result = float32_product(a if lhs.axis == 1 else a.T, b if rhs.axis == 0 else b.T)
    if bias is not None:
        result += bias
    return result.to(dtype)
