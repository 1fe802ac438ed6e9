"""The CPU kernel of cross-entropy. `kernels/reference/cross_entropy.py` has the formula.

The arithmetic is float32, and the gradient is rounded once as it overwrites the logits, [rows, classes]. A
row is passed over three times, of which only the first reads memory and not cache.
"""

import math

import torch
from torch import Tensor

from octavo.kernels.common.fused import LossOptions
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.arithmetic import exponential, lane_sum, logarithm, splat
from octavo.kernels.cpu.elements import bits_of
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.rows import Rows, Span, float_argument, kernel_dtype, spans
from octavo.kernels.cpu.simd import F32, I32, I64, LANES, Array, Value, Variable


@Kernel
def _losses(variant: tuple[torch.dtype, bool, bool, bool], assigned: TaskRange, *arguments: Value) -> None:
    dtype, ragged, smoothed, gradient = variant
    cols, ignored, smoothing_word, logits_at, target_at, losses_at = arguments
    logits = Rows(logits_at, dtype, cols)
    losses = Array(losses_at, F32)
    smoothing = float_argument(smoothing_word)
    for row in simd.loop(assigned.first, assigned.last):
        target = Array(target_at, I64)[row]
        known, skipped = (target >= 0) & (target < cols), target.equals(ignored)
        largest, total, logit_sum = (Variable(splat(start)) for start in (-math.inf, 0.0, 0.0))
        for span in spans(cols, ragged):
            largest.set(simd.maximum(span.only(logits.load(row, span), -math.inf), largest.get()))
        row_max = simd.largest_lane(largest.get())
        for span in spans(cols, ragged):
            below = logits.load(row, span) - row_max
            total.set(total.get() + span.only(exponential(below, at_most_zero=True), 0.0))
            if smoothed:
                logit_sum.set(logit_sum.get() + span.only(below, 0.0))
        whole = simd.where(known, lane_sum(total.get()), math.nan)
        chosen = logits.load(row, Span(simd.where(known, target, 0), simd.constant(1, I64))).lane(0) - row_max
        mean = smoothing * lane_sum(logit_sum.get()) / cols.to(F32)
        loss = logarithm(whole) - (1.0 - smoothing) * chosen - mean
        losses[row] = simd.where(skipped, 0.0, loss)
        inverse, floor = 1.0 / whole, smoothing / cols.to(F32)
        for span in spans(cols, ragged) if gradient else ():
            grad_row = exponential(logits.load(row, span) - row_max, at_most_zero=True) * inverse - floor
            is_target = simd.constant(list(range(LANES)), I32).equals((target - span.col).to(I32))
            logits.store(
                row,
                span,
                simd.where(skipped, 0.0, simd.where(is_target, grad_row - (1.0 - smoothing), grad_row)),
            )


def forward(logits: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    (rows, cols), source = logits.shape, logits.to(kernel_dtype(logits.dtype))
    losses = logits.new_empty(rows, dtype=torch.float32)
    variant = source.dtype, cols % LANES != 0, options.smoothing != 0, options.gradient
    numbers = cols, options.ignore_index, bits_of(options.smoothing)
    _losses.over_rows(variant, rows, cols, *numbers, source, target, losses)
    if options.gradient and source is not logits:
        logits.copy_(source)
    return losses
