"""CPU kernels for the softmax and its gradient. `kernels/reference/softmax.py` has the formulas.

The arithmetic is float32, and each result is rounded once. A row's scores wait in a scratch row that stays in
cache. Under a causal mask, the hidden part of a row is neither read nor computed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common.fused import PROBABILITY_BITS
from octavo.kernels.common.operands import FLOAT32_MAX, round_up
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.arithmetic import ceiling, exponential, lane_sum, multiply_add, splat
from octavo.kernels.cpu.elements import bits_of, round_to
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.rows import Rows, Span, float_argument, for_kernel, kernel_dtype, spans
from octavo.kernels.cpu.simd import F32, I8, I32, LANES, Array, Value, Variable


class _Variant(NamedTuple):
    source: torch.dtype
    target: torch.dtype
    causal: bool
    ragged: bool
    mask: torch.dtype | None = None
    rounded: bool = False  # FP8 attention's probabilities


class _Row:
    """Knows which of a row's vectors, and which of their lanes, a causal mask leaves visible."""

    def __init__(self, variant: _Variant, row: Value, queries: Value, cols: Value) -> None:
        self._variant = variant
        self._visible = simd.minimum(row % queries + 1, cols) if variant.causal else cols
        self.live = simd.minimum((self._visible + (LANES - 1)) & -LANES, cols)
        self._cols = cols

    def only_visible(self, span: Span, vector: Value, filler: float) -> Value:
        if not self._variant.causal:
            return span.only(vector, filler)
        return simd.where(
            simd.constant(list(range(LANES)), I32) < (self._visible - span.col).to(I32), vector, filler
        )

    def zero_hidden(self, target: Rows, row: Value) -> None:
        if self._variant.causal:
            for col in simd.loop(self.live, self._cols, LANES):
                target.store(row, Span(col, self._cols - col if self._variant.ragged else None), splat(0.0))


@Kernel
def _softmax(variant: _Variant, assigned: TaskRange, *arguments: Value) -> None:
    heads, queries, cols, scale, x_at, y_at, scratch_at, pitch, mask_at, lowest, *strides = arguments
    x, y = Rows(x_at, variant.source, cols), Rows(y_at, variant.target, cols)
    scratch = Array(scratch_at + assigned.worker * pitch * 4, F32)

    def masked(scores: Value, start: Value, span: Span) -> Value:
        if variant.mask is None:
            return scores
        if variant.mask == torch.bool:
            return simd.where(Array(mask_at, I8).load(start + span.col, span.left) > 0, scores, -math.inf)
        addend = Rows(mask_at, variant.mask, 1).load(start, span)
        return simd.where(addend <= float_argument(lowest), -math.inf, scores + addend)

    for row in simd.loop(assigned.first, assigned.last):
        place, head = _Row(variant, row, queries, cols), row // queries
        mask_start = head // heads * strides[0] + head % heads * strides[1] + row % queries * strides[2]
        largest, total = Variable(splat(-FLOAT32_MAX)), Variable(splat(0.0))
        for span in spans(place.live, variant.ragged):
            scores = masked(x.load(row, span) * float_argument(scale), mask_start, span)
            scratch[span.col] = scores = place.only_visible(span, scores, -math.inf)
            largest.set(simd.maximum(scores, largest.get()))
        row_max = simd.largest_lane(largest.get())
        if variant.rounded:
            row_max = simd.maximum(ceiling(row_max / math.log(2)) * math.log(2), row_max)
        for col in simd.loop(0, place.live, LANES):
            x.prefetch(row + 1, Span(col, None))
            weights = exponential(scratch.load(col) - row_max, at_most_zero=True)
            if variant.rounded:  # NaN must pass
                weights = multiply_add(weights, 0.0, round_to(weights * 2.0**PROBABILITY_BITS, E4M3)[1])
            scratch[col] = weights
            total.set(total.get() + weights)
        whole = lane_sum(total.get())
        inverse = simd.where(whole.equals(0.0), 0.0, 1.0 / whole)
        for span in spans(place.live, variant.ragged):
            y.store(row, span, scratch.load(span.col) * inverse)
        place.zero_hidden(y, row)


def forward(
    x: Tensor, mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype, rounded: bool = False
) -> Tensor:
    _, heads, queries, cols = x.shape
    rows, pitch, y = x.numel() // cols, round_up(cols, LANES), torch.empty_like(x, dtype=kernel_dtype(dtype))
    workers, lowest, strides = worker_count(rows, x.numel()), 0.0, (0, 0, 0)
    if mask is not None:
        lowest = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        # A broadcast axis has no memory of its own.
        own = mask[tuple(slice(None) if step else slice(1) for step in mask.stride()[:3])]
        mask = own.to(kernel_dtype(mask.dtype)).contiguous()
        strides = mask.expand(x.shape).stride()[:3]  # type: ignore[assignment]
    mask_dtype = None if mask is None else mask.dtype
    variant = _Variant(kernel_dtype(x.dtype), y.dtype, causal, cols % LANES != 0, mask_dtype, rounded)
    numbers = heads, queries, cols, bits_of(scale)
    tensors = for_kernel(x), y, x.new_empty((workers, pitch), dtype=torch.float32)
    _softmax(variant, rows, workers, *numbers, *tensors, pitch, mask, bits_of(lowest), *strides)
    return y.to(dtype)


@Kernel
def _backward(variant: _Variant, assigned: TaskRange, *arguments: Value) -> None:
    queries, cols, scale, g_at, y_at, grad_at = arguments
    g, y = Rows(g_at, variant.source, cols), Rows(y_at, variant.source, cols)
    grad = Rows(grad_at, variant.target, cols)
    for row in simd.loop(assigned.first, assigned.last):
        place, total = _Row(variant, row, queries, cols), Variable(splat(0.0))
        for span in spans(place.live, variant.ragged):
            total.set(multiply_add(g.load(row, span), y.load(row, span), total.get()))
        mean = lane_sum(total.get())
        for span in spans(place.live, variant.ragged):
            g.prefetch(row + 1, span)
            y.prefetch(row + 1, span)
            grad.store(row, span, (g.load(row, span) - mean) * y.load(row, span) * float_argument(scale))
        place.zero_hidden(grad, row)


def backward(g: Tensor, y: Tensor, scale: float, causal: bool, dtype: torch.dtype) -> Tensor:
    queries, cols = y.shape[2:]
    rows, grad = y.numel() // cols, torch.empty_like(y, dtype=kernel_dtype(dtype))
    variant = _Variant(kernel_dtype(y.dtype), grad.dtype, causal, cols % LANES != 0)
    _backward.over_rows(variant, rows, cols, queries, cols, bits_of(scale), *map(for_kernel, (g, y)), grad)
    return grad.to(dtype)
