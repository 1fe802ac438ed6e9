"""CPU kernels for LayerNorm and RMSNorm. `kernels/reference/norm.py` has the formulas and rounding points.

A row of [rows, cols] is read from memory once, and its later passes find it in cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common.fused import ConsumerCast, Norm, NormResult, normalised_scale
from octavo.kernels.cpu import e4m3, simd
from octavo.kernels.cpu.arithmetic import lane_sum, multiply_add, splat, square_root
from octavo.kernels.cpu.elements import Codes, bits_of
from octavo.kernels.cpu.epilogue import Epilogue, EpilogueSpec, EpilogueWriter
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.rows import Rows, Span, as_float32, float_argument, for_kernel, kernel_dtype, spans
from octavo.kernels.cpu.simd import F32, LANES, Array, Value, Variable

_BANDS = 16  # each band of rows has its own partial sums, so the thread count changes no bit


class _Variant(NamedTuple):
    dtype: torch.dtype  # of the input
    centred: bool
    save_fp8: bool
    residual: bool
    ragged: bool


def _gain(weight: Tensor | None, norm: Norm, like: Tensor) -> Tensor:
    if weight is None:
        return like.new_ones(like.shape[1], dtype=torch.float32)
    return weight.float() + 1 if norm.zero_centred else weight.float()


@Kernel
def _normalise(options: tuple[_Variant, bool, EpilogueSpec], assigned: TaskRange, *arguments: Value) -> Value:
    variant, has_bias, epilogue_spec = options
    cols, eps, saved_scale, moments_at, saved_at = arguments[:5]
    x, residual, total = (Rows(address, variant.dtype, cols) for address in arguments[5:8])
    gain, bias = (Rows(address, torch.float32, 0) for address in arguments[8:10])
    writer, saved = EpilogueWriter(epilogue_spec, cols, arguments[10:]), Codes(saved_at, E4M3, cols, False)
    source, moments, width = total if variant.residual else x, Array(moments_at, F32), cols.to(F32)
    for row in simd.loop(assigned.first, assigned.last):
        running = Variable(splat(0.0))
        for span in spans(cols, variant.ragged):
            values = x.load(row, span)
            if variant.residual:
                values = total.rounded(values + residual.load(row, span))
                total.store(row, span, values)
            running.set(
                running.get() + values if variant.centred else multiply_add(values, values, running.get())
            )
        mean_high = mean_low = simd.constant(0.0, F32)
        variance = lane_sum(running.get()) / width
        if variant.centred:
            # Squares are taken around a first estimate of the mean, so that a large mean cannot cancel them.
            mean_high, offsets, squares = variance, Variable(splat(0.0)), Variable(splat(0.0))
            for span in spans(cols, variant.ragged):
                offset = span.only(source.load(row, span) - mean_high, 0.0)
                offsets.set(offsets.get() + offset)
                squares.set(multiply_add(offset, offset, squares.get()))
            mean_low = lane_sum(offsets.get()) / width
            variance = _at_least_zero(lane_sum(squares.get()) / width - mean_low * mean_low)
        rstd = 1.0 / square_root(variance + float_argument(eps))
        moments[row * 3], moments[row * 3 + 1], moments[row * 3 + 2] = mean_high, mean_low, rstd
        for span in spans(cols, variant.ragged):
            x.prefetch(row + 2, span)
            values = source.load(row, span)
            normalised = (values - mean_high - mean_low if variant.centred else values) * rstd
            if variant.save_fp8:
                saved.store(
                    row, span.col, e4m3.rounded_codes(normalised, float_argument(saved_scale)), span.left
                )
            y = normalised * gain.load(row, span)
            writer.write(row, span, y + bias.load(row, span) if has_bias else y)
    return writer.amax_bits()


def _at_least_zero(x: Value) -> Value:
    """Clamp at zero, and let NaN pass."""
    return simd.where(x < 0.0, 0.0, x)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    consumer: ConsumerCast | None,
) -> NormResult:
    rows, cols = x.shape
    total = None if residual is None else torch.empty_like(x)
    if x.dtype == torch.float16 and residual is not None:  # the sum is rounded before it is normalised
        x, residual = torch.add(x, residual, out=total), None
    moments, output = x.new_empty((rows, 3), dtype=torch.float32), Epilogue(x, norm.dtype, consumer)
    saved = torch.empty_like(x, dtype=torch.uint8) if norm.save_fp8 else None
    variant = _Variant(
        kernel_dtype(x.dtype), norm.centred, norm.save_fp8, residual is not None, cols % LANES != 0
    )
    constants = variant, bias is not None, output.epilogue_spec
    numbers = cols, bits_of(norm.eps), bits_of(normalised_scale(cols))
    tensors = moments, saved, for_kernel(x), residual, total, _gain(weight, norm, x), as_float32(bias)
    amax = _normalise.over_rows(constants, rows, cols, *numbers, *tensors, *output.arguments)
    y, operands = output.finish(amax)
    return NormResult(y, total, moments, saved, operands)


@Kernel
def _backward(options: tuple[_Variant, torch.dtype], assigned: TaskRange, *arguments: Value) -> None:
    """Compute the input's gradient for some bands of rows, and each band's sums of g · x_hat and of g."""
    variant, g_dtype = options
    rows, cols, bands, unscale, moments_at, gain_at, sums_at, g_at = arguments[:8]
    saved_input, g_total, grad = (Rows(address, variant.dtype, cols) for address in arguments[8:])
    g = Rows(g_at, g_dtype, cols)
    gain = Rows(gain_at, torch.float32, 0)
    sums = Rows(sums_at, torch.float32, cols)
    codes, moments, width = Codes(arguments[8], E4M3, cols, False), Array(moments_at, F32), cols.to(F32)

    def normalised(row: Value, span: Span, moment: list[Value]) -> Value:
        if variant.save_fp8:
            # A row that was not finite has no finite deviation, which makes this scale NaN.
            scale = multiply_add(1.0 / moment[2], 0.0, float_argument(unscale))
            return e4m3.finite_values(codes.load(row, span.col, span.left), scale)
        values = saved_input.load(row, span)
        return span.only((values - moment[0] - moment[1] if variant.centred else values) * moment[2], 0.0)

    for band in simd.loop(assigned.first, assigned.last):
        for row in simd.loop(band * rows // bands, (band + 1) * rows // bands):
            moment = [moments[row * 3 + index] for index in range(3)]
            projection, g_mean = Variable(splat(0.0)), Variable(splat(0.0))
            for span in spans(cols, variant.ragged):
                g_row, x_hat = g.load(row, span), normalised(row, span, moment)
                sums.store(band * 2, span, multiply_add(g_row, x_hat, sums.load(band * 2, span)))
                sums.store(band * 2 + 1, span, g_row + sums.load(band * 2 + 1, span))
                g_hat = g_row * gain.load(row, span)
                projection.set(multiply_add(g_hat, x_hat, projection.get()))
                g_mean.set(g_mean.get() + g_hat)
            against, mean = 0.0 - lane_sum(projection.get()) / width, lane_sum(g_mean.get()) / width
            for span in spans(cols, variant.ragged):
                g.prefetch(row + 2, span)
                grad.prefetch(row + 1, span)
                g_hat = multiply_add(
                    normalised(row, span, moment), against, g.load(row, span) * gain.load(row, span)
                )
                result = (g_hat - mean if variant.centred else g_hat) * moment[2]
                grad.store(row, span, result + g_total.load(row, span) if variant.residual else result)


def backward(
    g: Tensor, g_total: Tensor | None, saved_input: Tensor, moments: Tensor, weight: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    (rows, cols), dtype = g.shape, kernel_dtype(norm.dtype)
    bands = min(rows, _BANDS * (1 + rows // 4096))
    grad, sums = torch.empty_like(g, dtype=dtype), moments.new_zeros((bands, 2, cols))
    variant = _Variant(dtype, norm.centred, norm.save_fp8, g_total is not None, cols % LANES != 0)
    numbers = rows, cols, bands, bits_of(1 / normalised_scale(cols))
    tensors = moments, _gain(weight, norm, g), sums, *map(for_kernel, (g, saved_input, g_total)), grad
    _backward((variant, kernel_dtype(g.dtype)), bands, worker_count(bands, rows * cols), *numbers, *tensors)
    return grad.to(norm.dtype), sums.sum(0)
