"""Triton: each row's loss, and its gradient in place of the logits."""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import Targets
from octavo.kernels.cuda.elements import Tensor, nan
from octavo.kernels.cuda.launch import launch
from octavo.kernels.cuda.rows import row_options
from octavo.kernels.cuda.softmax import HIDDEN, LOWEST


@triton.jit(do_not_specialize=["ignored"])
def cross_entropy_kernel(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    cols: Tensor,
    ignored: Tensor,
    smoothing: Tensor,
    SMOOTHED: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, target = logits + row * cols, tl.load(targets + row)
    known = (target >= 0) & (target < cols)
    chosen = tl.load(logits + target, known, 0.0).to(tl.float32)
    top, total, level = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for left in range(0, cols, BLOCK):
        values = tl.load(logits + left + col, left + col < cols, 0.0).to(tl.float32)
        if SMOOTHED:
            level += tl.sum(tl.where(left + col < cols, values - chosen, 0.0))
        values = tl.where(left + col < cols, values, HIDDEN)
        higher = tl.maximum(top, tl.max(values))
        total, top = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher)), higher
    total = tl.where(known, total, nan())
    loss = tl.log(total) + (top - chosen) - smoothing * level / cols
    tl.store(losses + row, tl.where(target == ignored, 0.0, loss))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        inverse, floor = 1 / total, smoothing / cols
        for left in range(0, cols, BLOCK):
            values = tl.load(logits + left + col, left + col < cols, 0.0).to(tl.float32)
            slope = (
                tl.exp(values - top) * inverse - floor - tl.where(left + col == target, 1 - smoothing, 0.0)
            )
            slope = tl.where(target == ignored, 0.0, slope)
            tl.store(logits + left + col, slope.to(logits.dtype.element_ty), left + col < cols)


def forward(logits: torch.Tensor, target: torch.Tensor, how: Targets) -> torch.Tensor:
    (rows, cols), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    arguments = (
        logits,
        target,
        losses,
        cols,
        how.ignore_index,
        how.smoothing,
        how.smoothing != 0,
        how.gradient,
    )
    launch(cross_entropy_kernel, rows, logits.device, *arguments, **row_options(cols))
    return losses
