"""The Triton kernel of cross-entropy, on logits z of [rows, classes].

    loss = logsumexp(z) − (1 − smoothing) · z[target] − smoothing · mean(z)
    gradient = softmax(z) − smoothing / classes − (1 − smoothing) · onehot(target)

The arithmetic is float32, and the gradient is rounded once to the logits' type. It overwrites the logits,
which are the largest tensor of a step.
"""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import LossOptions
from octavo.kernels.cuda.elements import Tensor, nan
from octavo.kernels.cuda.launch import launcher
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
    """A program takes one row, in two passes, since a vocabulary does not fit in registers."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, target = logits + row * cols, tl.load(targets + row)
    known = (target >= 0) & (target < cols)
    chosen = tl.load(logits + target, known, 0.0).to(tl.float32)
    row_max = tl.full((), LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    logit_sum = tl.zeros((), tl.float32)
    # An online softmax finds the maximum and the sum in one read.
    for left in range(0, cols, BLOCK):
        values = tl.load(logits + left + col, left + col < cols, 0.0).to(tl.float32)
        if SMOOTHED:
            logit_sum += tl.sum(tl.where(left + col < cols, values - chosen, 0.0))
        values = tl.where(left + col < cols, values, HIDDEN)
        new_max = tl.maximum(row_max, tl.max(values))
        total, row_max = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max)), new_max
    total = tl.where(known, total, nan())
    loss = tl.log(total) + (row_max - chosen) - smoothing * logit_sum / cols
    tl.store(losses + row, tl.where(target == ignored, 0.0, loss))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        inverse, floor = 1 / total, smoothing / cols
        for left in range(0, cols, BLOCK):
            values = tl.load(logits + left + col, left + col < cols, 0.0).to(tl.float32)
            hit = tl.where(left + col == target, 1 - smoothing, 0.0)
            grad_row = tl.exp(values - row_max) * inverse - floor - hit
            grad_row = tl.where(target == ignored, 0.0, grad_row)
            tl.store(logits + left + col, grad_row.to(logits.dtype.element_ty), left + col < cols)


def forward(logits: torch.Tensor, target: torch.Tensor, options: LossOptions) -> torch.Tensor:
    (rows, cols), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    constants = options.smoothing != 0, options.gradient
    run = launcher(cross_entropy_kernel, logits.device, *constants, **row_options(cols))
    run(rows, logits, target, losses, cols, options.ignore_index, options.smoothing)
    return losses
