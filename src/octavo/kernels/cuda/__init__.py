"""Triton casts and tensor-core GEMMs. What a GPU lacks is emulated, and reported so."""

import math
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from octavo.core.errors import UsageError

if find_spec("triton") is None:
    raise UsageError(
        "The cuda back end needs Triton, which comes with PyTorch's CUDA builds for Linux; "
        "install it, or set OCTAVO_BACKEND=reference."
    )

from octavo.core.plan import OperandSpec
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


def restore(parts: Parts, shape: Sequence[int], spec: OperandSpec) -> Operand:
    return from_parts(parts, shape, spec, None)


def empty_parts(
    shape: Sequence[int], spec: OperandSpec, plain: torch.dtype | None, device: torch.device
) -> Parts:
    buffers = layout_for(spec, plain, gpu.architecture(device)).buffers(*gemm_shape(tuple(shape), spec))
    flat = None if buffers.scales is None else ((math.prod(buffers.scales[0]),), buffers.scales[1])
    return buffers._replace(scales=flat).empty(device)


def from_parts(parts: Parts, shape: Sequence[int], spec: OperandSpec, plain: torch.dtype | None) -> Operand:
    data, scales, tensor_scale = parts
    layout, oriented = layout_for(spec, plain, gpu.architecture(data.device)), gemm_shape(tuple(shape), spec)
    if scales is not None and (buffers := layout.buffers(*oriented).scales):
        scales = scales.view(buffers[0])
    return GemmOperand(data, scales, tensor_scale, layout, oriented)
