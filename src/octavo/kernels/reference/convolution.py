"""The definition of a convolution's three GEMMs."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.convolution import OPERANDS, Task
from octavo.kernels.common.operands import HADAMARD_SIZE, NEGATIVE_SIGN_BITS, Operand, round_up
from octavo.kernels.common.precision import float32_convolutions
from octavo.kernels.reference.hadamard import hadamard


def inverse_hadamard(rotated: Tensor, axis: int) -> Tensor:
    """A window shifts one operand against the other, so their two transforms would not cancel."""
    negative = (NEGATIVE_SIGN_BITS >> torch.arange(HADAMARD_SIZE, device=rotated.device)) & 1
    signs = (1 - 2 * negative).float().repeat(rotated.shape[axis] // HADAMARD_SIZE).unsqueeze(1 - axis)
    return hadamard(rotated * signs, axis).mul_(signs)


def float32_convolution(task: Task, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The GEMM of two 4-D tensors, for as many samples as they hold."""
    geometry = task.geometry
    options = (*geometry.window[1:], False, (0, 0), geometry.groups)
    with float32_convolutions(a.device):
        if task.product == "forward":
            return torch.ops.aten.convolution(a, b, None if bias is None else bias.float(), *options)
        for_input = task.product == "grad_input"
        shape = (len(a), *geometry.x[1:]) if for_input else geometry.w
        unread = torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=torch.channels_last)
        x, w = (unread, b) if for_input else (b, unread)
        wanted = (for_input, not for_input, False)
        return torch.ops.aten.convolution_backward(a, x, w, None, *options, wanted)[0 if for_input else 1]


def rounded_tensors(values: Callable[[Operand], Tensor], task: Task, *operands: Operand) -> list[Tensor]:
    """What the operands stand for. `values` reads those of the back end that cast them."""
    tensors = []
    for name, spec, operand in zip(OPERANDS[task.product], task.specs, operands, strict=True):
        shape = task.geometry.matrix_shape(name)
        matrix, summed = values(operand)[: shape[1 - spec.axis]], shape[spec.axis]
        if spec.product.rotate:
            matrix = inverse_hadamard(matrix[:, : round_up(summed, HADAMARD_SIZE)], 1)
        matrix = matrix[:, :summed]
        tensors.append(task.geometry.from_matrix(name, matrix if spec.axis == 1 else matrix.T))
    return tensors


def convolve(
    values: Callable[[Operand], Tensor], task: Task, lhs: Operand, rhs: Operand, bias: Tensor | None
) -> Tensor:
    a, b = rounded_tensors(values, task, lhs, rhs)
    return task.empty_result(a.device).copy_(float32_convolution(task, a, b, bias))


def adapted(spec: OperandSpec, device: torch.device) -> OperandSpec:
    """A spec with the same rounding, whose result lies as the back end's convolution reads it."""
    return spec


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    return False, "float32 convolutions of the rounded values"
