"""The definition of a convolution's three GEMMs."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.convolution import OPERANDS, ConvolutionGemm, empty_result
from octavo.kernels.common.operands import HADAMARD_SIZE, NEGATIVE_SIGN_BITS, Operand, round_up
from octavo.kernels.common.precision import float32_convolutions
from octavo.kernels.reference.hadamard import hadamard


def inverse_hadamard(transformed: Tensor, axis: int) -> Tensor:
    """Undo a Hadamard transform. A window shifts one operand, so two transforms would not cancel."""
    negative = (NEGATIVE_SIGN_BITS >> torch.arange(HADAMARD_SIZE, device=transformed.device)) & 1
    signs = (1 - 2 * negative).float().repeat(transformed.shape[axis] // HADAMARD_SIZE).unsqueeze(1 - axis)
    return hadamard(transformed * signs, axis).mul_(signs)


def float32_convolution(gemm: ConvolutionGemm, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute one of the three GEMMs from two tensors, for as many samples as they hold."""
    geometry = gemm.geometry
    output_padding = geometry.output_padding or (0,) * (a.ndim - 2)
    options = (*geometry.window[1:], geometry.transposed, output_padding, geometry.groups)
    with float32_convolutions(a.device):
        if gemm.role == "forward":
            return torch.ops.aten.convolution(a, b, None if bias is None else bias.float(), *options)
        for_input = gemm.role == "grad_input"
        shape = (len(a), *geometry.x[1:]) if for_input else geometry.w
        unread = empty_result(shape, a.dtype, a.device, channels_last=True)
        x, w = (unread, b) if for_input else (b, unread)
        wanted = (for_input, not for_input, False)
        return torch.ops.aten.convolution_backward(a, x, w, None, *options, wanted)[0 if for_input else 1]


def rounded_tensors(
    values: Callable[[Operand], Tensor], gemm: ConvolutionGemm, *operands: Operand
) -> list[Tensor]:
    """Return the operands' values as 4-D or 5-D tensors. `values` decodes the back end's operands."""
    tensors = []
    for name, spec, operand in zip(OPERANDS[gemm.role], gemm.specs, operands, strict=True):
        shape = gemm.geometry.matrix_shape(name)
        matrix, summed = values(operand)[: shape[1 - spec.axis]], shape[spec.axis]
        if spec.product.rotate:
            matrix = inverse_hadamard(matrix[:, : round_up(summed, HADAMARD_SIZE)], 1)
        matrix = matrix[:, :summed]
        tensors.append(gemm.geometry.from_matrix(name, matrix if spec.axis == 1 else matrix.T))
    return tensors


def convolve(
    values: Callable[[Operand], Tensor],
    gemm: ConvolutionGemm,
    lhs: Operand,
    rhs: Operand,
    bias: Tensor | None,
) -> Tensor:
    a, b = rounded_tensors(values, gemm, lhs, rhs)
    return gemm.empty_result(a.device).copy_(float32_convolution(gemm, a, b, bias))


def adapted(spec: OperandSpec, device: torch.device) -> OperandSpec:
    """Return a spec with the same rounding, but the layout that this back end's convolution reads."""
    return spec


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    return False, "float32 convolutions of the rounded values"
