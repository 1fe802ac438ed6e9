"""The GPU back end: Triton casts and tensor-core GEMMs. What a GPU lacks is emulated, and reported so.

Start with `layout.py`, which picks the kind of GEMM and its operands' layouts, and then `quantize.py`. In
Triton code, upper-case names are compile-time constants, a program is a CUDA block, and `place` is a tile's
top row and left column followed by the matrix's rows and columns.
"""

import math
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from octavo.core.errors import UsageError
from octavo.kernels.common.operands import Restorer

if find_spec("triton") is None:
    raise UsageError(
        "The cuda back end needs Triton, which comes with PyTorch's CUDA builds for Linux; "
        "install it, or set OCTAVO_BACKEND=reference."
    )

from octavo.core.operand_plan import OperandSpec
from octavo.kernels.common.operands import Operand, Parts
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.layout import GemmOperand, gemm_shape, layout_for
from octavo.kernels.cuda.layout_reference import reference_cast, reference_gemm, values
from octavo.kernels.cuda.matmul import describe

__all__ = ["describe", "reference_cast", "reference_gemm", "values"]


def to_parts(operand: Operand) -> Parts:
    return operand.parts


def empty_saved(shape: Sequence[int], spec: OperandSpec, device: torch.device) -> Parts:
    return empty_parts(shape, spec, None, device)


def empty_parts(
    shape: Sequence[int], spec: OperandSpec, plain: torch.dtype | None, device: torch.device
) -> Parts:
    buffers = layout_for(spec, plain, gpu.architecture(device)).buffers(*gemm_shape(tuple(shape), spec))
    if buffers.scales and buffers.scales[0]:
        buffers = buffers._replace(scales=((math.prod(buffers.scales[0]),), buffers.scales[1]))
    return buffers.empty(device)


def restorer(shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device) -> Restorer:
    layout, oriented = layout_for(spec, plain, gpu.architecture(device)), gemm_shape(tuple(shape), spec)
    buffer = layout.buffers(*oriented).scales

    def restore(data: Tensor, scales: Tensor | None, tensor_scale: Tensor | None) -> Operand:
        if buffer and scales is not None and scales.shape != buffer[0]:
            scales = scales.view(buffer[0])
        return tuple.__new__(GemmOperand, (data, scales, tensor_scale, layout, oriented))

    return restore
