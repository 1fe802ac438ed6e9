"""Convolutions on a CPU: oneDNN's float32 convolution of the rounded values, with the result rounded once.

The operands are decoded a few samples at a time, so their values stay in cache and only codes are held whole.
A video that is too large for that is decoded a few frames at a time.
"""

import functools
import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec, as_saved_spec
from octavo.kernels.common import convolution as windows
from octavo.kernels.common.convolution import (
    OPERANDS,
    RESULTS,
    ConvolutionGemm,
    Geometry,
    Window,
    channels_last_format,
)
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
    batch, sample_size = geometry.x[0], max(math.prod(geometry.x[1:]), math.prod(geometry.g[1:]))
    if len(geometry.x) == 5 and sample_size > budget:
        return _convolve_frames(gemm, (lhs, rhs), bias, budget)
    runs = _runs(batch, budget // sample_size)

    def samples(index: int, first: int, last: int) -> Tensor:
        return _samples(geometry, names[index], (lhs, rhs)[index], gemm.specs[index], first, last)

    result = gemm.empty_result(lhs.device)
    if gemm.role == "grad_weight":
        parts = (float32_convolution(gemm, samples(0, *run), samples(1, *run)) for run in runs)
        return result.copy_(functools.reduce(Tensor.add_, parts))
    weight = samples(1, 0, geometry.out_channels).contiguous(memory_format=channels_last_format(geometry.w))
    for first, last in runs:
        _copy_samples(result[first:last], float32_convolution(gemm, samples(0, first, last), weight, bias))
    return result


def _convolve_frames(
    gemm: ConvolutionGemm, operands: tuple[Operand, Operand], bias: Tensor | None, budget: int
) -> Tensor:
    """Run a 3-D convolution as sums of 2-D ones, one for each tap in depth, on a few frames at a time.

    Given one whole video, PyTorch may unfold it once for each tap of the window.
    """
    whole, names, for_weight = gemm.geometry, OPERANDS[gemm.role], gemm.role == "grad_weight"
    window = Window(*[field[1:] for field in whole.window])
    flat = whole._replace(x=whole.x[:2] + whole.x[3:], window=window, output_padding=whole.output_padding[1:])
    flat_gemm, result = gemm._replace(geometry=flat), gemm.empty_result(operands[0].device)
    # The loop walks the frames of one tensor, and reads those of the other that the taps connect them with.
    walked, read = ("g", "x") if for_weight else (RESULTS[gemm.role], names[0])
    depth = getattr(whole, walked)[2]

    def frames(name: str, sample: int, first: int, last: int) -> Tensor:
        index, start = names.index(name), sample * getattr(whole, name)[2]
        return _samples(flat, name, operands[index], gemm.specs[index], start + first, start + last)

    if for_weight:
        sums = torch.zeros(whole.w, dtype=torch.float32, device=result.device)
    else:
        weight = _samples(whole, "w", operands[1], gemm.specs[1], 0, whole.out_channels)
        weights = [own.contiguous(memory_format=torch.channels_last) for own in weight.unbind(2)]
    runs = _runs(depth, budget // max(math.prod(flat.x[1:]), math.prod(flat.g[1:])))
    for sample, (first, last) in itertools.product(range(whole.x[0]), runs):
        span, links = _frame_links(whole, walked, range(first, last))
        sources = frames(read, sample, *span)
        if for_weight:
            g = frames("g", sample, first, last)
            for tap, own, other in links:
                sums[:, :, tap] += float32_convolution(flat_gemm, g[own], sources[other])
            continue
        shape = last - first, *getattr(flat, walked)[1:]
        sums = windows.empty_result(shape, torch.float32, result.device, channels_last=True)
        sums[:] = 0 if bias is None else bias[:, None, None]
        for tap, own, other in links:
            sums[own] += float32_convolution(flat_gemm, sources[other], weights[tap])
        result[sample, :, first:last] = sums.transpose(0, 1)
    return result.copy_(sums) if for_weight else result


def _frame_links(
    geometry: Geometry, name: str, frames: range
) -> tuple[tuple[int, int], list[tuple[int, slice, slice]]]:
    """Find the frames of x that `frames` of g meet, or the reverse. `name` says whose `frames` are.

    Return the span of those frames, and for each tap that has any, the matching slices of both.
    """
    size, stride, padding, dilation = (field[0] for field in geometry.window)
    depth, found = (geometry.x if name == "g" else geometry.g)[2], dict[int, list[tuple[int, int]]]()
    for tap, frame in itertools.product(range(size), frames):
        if (name == "g") != geometry.transposed:
            other, rest = frame * stride - padding + tap * dilation, 0
        else:
            other, rest = divmod(frame + padding - tap * dilation, stride)
        if 0 <= other < depth and not rest:
            found.setdefault(tap, []).append((frame - frames.start, other))
    others = [other for pairs in found.values() for _, other in pairs] or [0]
    first = min(others)
    return (first, max(others) + 1), [
        (tap, _as_slice([own for own, _ in pairs]), _as_slice([other - first for _, other in pairs]))
        for tap, pairs in found.items()
    ]


def _as_slice(evenly_spaced: list[int]) -> slice:
    first, *rest = evenly_spaced
    return slice(first, evenly_spaced[-1] + 1, rest[0] - first if rest else 1)


def _runs(count: int, at_once: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*range(0, count, max(1, at_once)), count]))


def _samples(
    geometry: Geometry, name: str, operand: Operand, spec: OperandSpec, first: int, last: int
) -> Tensor:
    """Decode some samples of x or g, or the whole weight, whose out channels count as its samples."""
    pixels, channels = math.prod(getattr(geometry, name)[2:]), geometry.matrix_shape(name)[1]
    return geometry.from_matrix(name, _rows(operand, spec, first * pixels, last * pixels)[:, :channels])


def pixel_matrix(x: Tensor) -> Tensor:
    if not _is_transposable(x):
        return windows.pixel_matrix(x)
    return transpose_into(x.new_empty((x.numel() // x.shape[1], x.shape[1])), x.flatten(2))


def _copy_samples(target: Tensor, source: Tensor) -> None:
    if _is_transposable(target) and source.is_contiguous(memory_format=channels_last_format(source.shape)):
        transpose_into(target, source.flatten(2).mT)
    else:
        target.copy_(source)


def _is_transposable(x: Tensor) -> bool:
    plain = x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() and not x.is_neg()
    return plain and min(x.shape[1], math.prod(x.shape[2:])) >= TILE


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
