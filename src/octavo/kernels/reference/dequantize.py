"""The definition of dequantisation."""

from torch import Tensor

from octavo.kernels.common.operands import FLOAT32_MAX, Quantized
from octavo.kernels.reference.elements import decode, unpack
from octavo.kernels.reference.quantize import spread
from octavo.kernels.reference.scales import scale_values


def dequantize(matrix: Quantized) -> Tensor:
    """Return `code · scale / tensor_scale` in float32. A value that rounded up past float32 saturates."""
    element = matrix.cast.element
    rows, cols = matrix.shape
    values = decode(unpack(matrix.codes[:rows], element.bits, cols), element)
    if matrix.scales is not None:
        values = values * spread(scale_values(matrix.scales), matrix.cast, matrix.shape, matrix.axis)
    if matrix.tensor_scale is not None:
        values = values / matrix.tensor_scale
    return values.clamp(-FLOAT32_MAX, FLOAT32_MAX)
