"""Convolutions on a CPU: oneDNN's float32 convolution of the rounded values, with the result rounded once.

The operands are decoded a few samples at a time, so their values stay in cache and only codes are held whole.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec, as_saved_spec
from octavo.kernels.common import convolution as windows
from octavo.kernels.common.convolution import OPERANDS, ConvolutionGemm
from octavo.kernels.common.operands import (
    HADAMARD_SIZE,
    Dense,
    Operand,
    Quantized,
    block_extent,
    ceil_div,
    round_up,
)
from octavo.kernels.cpu.dequantize import dequantize
from octavo.kernels.cpu.hadamard import hadamard
from octavo.kernels.cpu.transpose import TILE, transpose_into
from octavo.kernels.reference.convolution import describe, float32_convolution
from octavo.kernels.runtime.registry import Kernel

__all__ = ["adapted", "describe", "kernels", "pixel_matrix"]

_ELEMENTS_PER_THREAD = 1 << 18  # as float32, they stay in the cache between decoding and convolving
_ELEMENTS_PER_WEIGHT = 4  # every call reorders the weight, which must stay the smaller part


def adapted(spec: OperandSpec, device: torch.device) -> OperandSpec:
    return as_saved_spec(spec)


def kernels(gemm: ConvolutionGemm, device: torch.device) -> dict[str, Kernel]:
    return {"float32": _convolve}


def _convolve(gemm: ConvolutionGemm, lhs: Operand, rhs: Operand, bias: Tensor | None) -> Tensor:
    geometry, names = gemm.geometry, OPERANDS[gemm.role]
    budget = max(_ELEMENTS_PER_THREAD * torch.get_num_threads(), _ELEMENTS_PER_WEIGHT * math.prod(geometry.w))
    batch = geometry.x[0]
    at_once = max(1, budget // max(math.prod(geometry.x[1:]), math.prod(geometry.g[1:])))
    runs = [(first, min(first + at_once, batch)) for first in range(0, batch, at_once)]

    def samples(index: int, first: int, last: int) -> Tensor:
        _, channels, height, width = getattr(geometry, names[index])
        rows = _rows((lhs, rhs)[index], gemm.specs[index], first * height * width, last * height * width)
        return geometry.from_matrix(names[index], rows[:, :channels])

    result = gemm.empty_result(lhs.device)
    if gemm.role == "grad_weight":
        parts = (float32_convolution(gemm, samples(0, *run), samples(1, *run)) for run in runs)
        return result.copy_(functools.reduce(Tensor.add_, parts))
    weight = samples(1, 0, geometry.out_channels).contiguous(memory_format=torch.channels_last)
    for first, last in runs:
        _copy_samples(result[first:last], float32_convolution(gemm, samples(0, first, last), weight, bias))
    return result


def pixel_matrix(x: Tensor) -> Tensor:
    if not _is_transposable(x):
        return windows.pixel_matrix(x)
    return transpose_into(x.new_empty((x.numel() // x.shape[1], x.shape[1])), x.flatten(2))


def _copy_samples(target: Tensor, source: Tensor) -> None:
    if _is_transposable(target) and source.is_contiguous(memory_format=torch.channels_last):
        transpose_into(target, source.flatten(2).mT)
    else:
        target.copy_(source)


def _is_transposable(x: Tensor) -> bool:
    plain = x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() and not x.is_neg()
    return plain and min(x.shape[1], x.shape[2] * x.shape[3]) >= TILE


def _rows(operand: Operand, spec: OperandSpec, first: int, last: int) -> Tensor:
    """Return the float32 values of some rows, by decoding the whole blocks and transforms around them."""
    height = block_extent(spec.cast, operand.shape, spec.axis)[0] if spec.cast and spec.cast.block else 0
    height = height if height < operand.shape[0] else 0  # 0 where all rows share their scales
    step = math.lcm(height or 1, HADAMARD_SIZE if spec.product.rotate and spec.axis == 0 else 1)
    top, bottom = first // step * step, min(round_up(last, step), operand.shape[0])
    if isinstance(operand, Dense):
        values = operand.values[top:bottom].float()
    else:
        assert isinstance(operand, Quantized)
        scales = operand.scales
        if scales is not None and height:
            scales = scales[top // height : ceil_div(bottom, height)]
        shape = (bottom - top, operand.shape[1])
        values = dequantize(replace(operand, codes=operand.codes[top:bottom], scales=scales, shape=shape))
    if spec.product.rotate:
        values = hadamard(values.contiguous(), spec.axis, inverse=True)
    return values[first - top : last - top]
