"""Triton kernels for y = softmax(x · scale + mask) over the rows of [batch, heads, queries, keys].

    grad = (g − sum(g · y)) · y · scale

The arithmetic is float32, and each result is rounded once. A program holds a row in registers, so memory is
read once, and what a causal mask hides is not read at all.
"""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.operands import FLOAT32_MAX
from octavo.kernels.cuda.elements import Tensor
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.rows import row_options

LOWEST = tl.constexpr(-FLOAT32_MAX)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def under_mask(scores: Tensor, mask: tl.tuple, place: tl.tuple, col: Tensor, visible: Tensor) -> Tensor:
    """Add a float mask, and set hidden scores to −inf. `place` is the sample, head and query."""
    if mask is not None:
        data, lowest, sample_step, head_step, query_step = mask
        sample, head, query = place
        entry = tl.load(data + sample * sample_step + head * head_step + query * query_step + col, visible, 0)
        if data.dtype.element_ty == tl.uint8:
            visible &= entry != 0
        else:
            scores += entry.to(tl.float32)
            visible &= ~(entry.to(tl.float32) <= lowest)
    return tl.where(visible, scores, HIDDEN)


def mask_arguments(mask: torch.Tensor | None) -> tuple[object, ...] | None:
    """Return a mask as kernels take it: its data, its type's lowest number and three strides."""
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        return mask.view(torch.uint8), 0.0, *mask.stride()[:3]
    return mask, torch.finfo(mask.dtype).min, *mask.stride()[:3]


@triton.jit
def _scores(x: Tensor, scale: Tensor, mask: tl.tuple, place: tl.tuple, col: Tensor, ends: tl.tuple) -> Tensor:
    """Load part of a row's scaled and masked scores. `ends` is the row's length and last visible column."""
    cols, last = ends
    # Whole vectors are loaded or skipped, so that the loads stay wide.
    read = (col < cols) & (col // 16 <= last // 16)
    scores = under_mask(tl.load(x + col, read, 0.0).to(tl.float32) * scale, mask, place, col, read)
    return tl.where(col <= last, scores, HIDDEN)


@triton.jit(do_not_specialize=["heads", "queries"])
def softmax_kernel(
    x: Tensor,
    y: Tensor,
    mask: tl.tuple,
    heads: Tensor,
    queries: Tensor,
    cols: Tensor,
    scale: Tensor,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """A program takes one row. The part of a `LONG` row beyond `BLOCK` goes through an online softmax."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    place = (row // queries // heads, row // queries % heads, row % queries)
    ends = (cols, (row % queries).to(tl.int32) if CAUSAL else cols)
    x, y = x + row * cols, y + row * cols
    head = _scores(x, scale, mask, place, col, ends)
    # A finite maximum makes a row that is all hidden give zeros, not NaN.
    row_max = tl.maximum(tl.max(head), LOWEST)
    total = tl.sum(tl.exp(head - row_max))
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            scores = _scores(x, scale, mask, place, left + col, ends)
            new_max = tl.maximum(row_max, tl.max(scores))
            total, row_max = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max)), new_max
    inverse = tl.where(total == 0, 0.0, 1 / total)
    tl.store(y + col, (tl.exp(head - row_max) * inverse).to(y.dtype.element_ty), col < cols)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            probs = tl.exp(_scores(x, scale, mask, place, left + col, ends) - row_max) * inverse
            tl.store(y + left + col, probs.to(y.dtype.element_ty), left + col < cols)


@triton.jit
def _pair(g: Tensor, y: Tensor, col: Tensor, cols: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    read = (col < cols) & (col // 16 <= last // 16)
    return tl.load(g + col, read, 0.0).to(tl.float32), tl.load(y + col, read, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["queries"])
def softmax_backward_kernel(
    g: Tensor,
    y: Tensor,
    grad: Tensor,
    queries: Tensor,
    cols: Tensor,
    scale: Tensor,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """A program takes one row of g and y, and writes the same row of the gradient."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    last = (row % queries).to(tl.int32) if CAUSAL else cols
    g, y, grad = g + row * cols, y + row * cols, grad + row * cols
    grad_y, probs = _pair(g, y, col, cols, last)
    mean = tl.sum(grad_y * probs)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            far_grad_y, far_probs = _pair(g, y, left + col, cols, last)
            mean += tl.sum(far_grad_y * far_probs)
    tl.store(grad + col, ((grad_y - mean) * probs * scale).to(grad.dtype.element_ty), col < cols)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            far_grad_y, far_probs = _pair(g, y, left + col, cols, last)
            result = (far_grad_y - mean) * far_probs * scale
            tl.store(grad + left + col, result.to(grad.dtype.element_ty), left + col < cols)


def forward(
    x: torch.Tensor, mask: torch.Tensor | None, scale: float, causal: bool, dtype: torch.dtype
) -> torch.Tensor:
    y, (_, heads, queries, cols) = torch.empty_like(x, dtype=dtype), x.shape
    run = launcher(softmax_kernel, x.device, causal, **row_options(cols))
    run(x.numel() // cols, x, y, mask_arguments(mask), heads, queries, cols, scale)
    return y


def backward(
    g: torch.Tensor, y: torch.Tensor, scale: float, causal: bool, dtype: torch.dtype
) -> torch.Tensor:
    grad, (queries, cols) = torch.empty_like(y, dtype=dtype), y.shape[2:]
    run = launcher(softmax_backward_kernel, y.device, causal, **row_options(cols))
    run(y.numel() // cols, g, y, grad, queries, cols, scale)
    return grad
