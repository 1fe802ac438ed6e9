"""Each row's loss, and its gradient in place of the logits."""

import math

import torch
from torch import Tensor

from octavo.kernels.common.fused import Targets
from octavo.kernels.cpu.arithmetic import exponential, filled, lane_sum, logarithm
from octavo.kernels.cpu.elements import bits_of
from octavo.kernels.cpu.launch import Kernel, Share, worker_count
from octavo.kernels.cpu.rows import Rows, Span, float_argument, kernel_dtype, spans
from octavo.kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    Array,
    Value,
    Variable,
    constant,
    largest_lane,
    loop,
    maximum,
    where,
)


@Kernel
def _losses(variant: tuple[torch.dtype, bool, bool, bool], share: Share, *arguments: Value) -> None:
    dtype, ragged, smoothed, gradient = variant
    cols, ignored, smoothing_word, logits_at, target_at, losses_at = arguments
    logits, losses, smoothing = (
        Rows(logits_at, dtype, cols),
        Array(losses_at, F32),
        float_argument(smoothing_word),
    )
    for row in loop(share.first, share.last):
        target = Array(target_at, I64)[row]
        known, skipped = (target >= 0) & (target < cols), target.equals(ignored)
        largest, total, level = (Variable(filled(start)) for start in (-math.inf, 0.0, 0.0))
        for span in spans(cols, ragged):
            largest.set(maximum(span.only(logits.load(row, span), -math.inf), largest.get()))
        top = largest_lane(largest.get())
        for span in spans(cols, ragged):
            below = logits.load(row, span) - top
            total.set(total.get() + span.only(exponential(below, at_most_zero=True), 0.0))
            if smoothed:
                level.set(level.get() + span.only(below, 0.0))
        whole = where(known, lane_sum(total.get()), math.nan)
        chosen = logits.load(row, Span(where(known, target, 0), constant(1, I64))).lane(0) - top
        loss = (
            logarithm(whole) - (1.0 - smoothing) * chosen - smoothing * lane_sum(level.get()) / cols.to(F32)
        )
        losses[row] = where(skipped, 0.0, loss)
        inverse, floor = 1.0 / whole, smoothing / cols.to(F32)
        for span in spans(cols, ragged) if gradient else ():
            slope = exponential(logits.load(row, span) - top, at_most_zero=True) * inverse - floor
            is_target = constant(list(range(LANES)), I32).equals((target - span.col).to(I32))
            logits.store(row, span, where(skipped, 0.0, where(is_target, slope - (1.0 - smoothing), slope)))


def forward(logits: Tensor, target: Tensor, how: Targets) -> Tensor:
    (rows, cols), source = logits.shape, logits.to(kernel_dtype(logits.dtype))
    losses = logits.new_empty(rows, dtype=torch.float32)
    _losses(
        (source.dtype, cols % LANES != 0, how.smoothing != 0, how.gradient),
        rows,
        worker_count(rows, rows * cols),
        *(cols, how.ignore_index, bits_of(how.smoothing), source, target, losses),
    )
    if how.gradient and source is not logits:
        logits.copy_(source)
    return losses
