"""The fused RoPE, on matrices of [tokens, heads · head size]. `kernels/reference/rotary.py` has the formula.

The cosine and sine tables are contiguous, and their rows repeat from sample to sample.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import FusedProblem, FusedResult, Rope
from octavo.kernels.common.operands import CastState
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import made_contiguous
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused, sample_of
from octavo.ops.library import register


def _apply_rope(function: Kernel, rope: Rope, tensors: tuple[Any, ...], transposed: bool) -> list[Tensor]:
    cos, sin, *matrices = tensors
    for index, x in enumerate(matrices[: rope.rope_count]):
        period = cos.numel() // rope.table_width
        by_head = x.contiguous().view(
            len(x) // max(period, 1), period, x.shape[1] // rope.head_size, rope.head_size
        )
        tables = cos.view(1, period, rope.table_width), sin.view(1, period, rope.table_width)
        matrices[index] = function(by_head, *tables, transposed).resize_(x.shape)
    return matrices


def _adapt_forward(function: Kernel, problem: FusedProblem) -> Kernel:
    def forward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        (cos, sin, x), rope = tensors, problem.options
        parts = _apply_rope(function, rope, (cos, sin, *x.split_with_sizes(rope.widths, 1)), False)
        # A view would keep the whole of x until backward.
        return FusedResult(
            (*parts[: rope.rope_count], *[part.contiguous() for part in parts[rope.rope_count :]])
        )

    return forward


def _adapt_backward(function: Kernel, problem: FusedProblem) -> Kernel:
    def backward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        parts = _apply_rope(function, problem.options, tensors, True)
        return FusedResult((parts[0] if len(parts) == 1 else torch.cat(parts, 1),))

    return backward


def _shrink(problem: FusedProblem, rows: int) -> FusedProblem:
    return problem._replace(shape=(rows, problem.shape[1]))


def _sample(problem: FusedProblem) -> tuple[Any, ...]:
    (rows, cols), rope = problem.shape, problem.options
    tables = [sample_of(problem, index, rows // 2, rope.table_width) for index in (0, 1)]
    widths = rope.widths if len(problem.dtypes) > 3 else (cols,)
    return *tables, *[sample_of(problem, index, rows, width) for index, width in enumerate(widths, 2)]


# It takes the two tables and one matrix that holds all parts, and returns each part. A matrix of several
# parts is overwritten.
FORWARD = FusedOp(("rotary", "forward"), _adapt_forward, _shrink, _sample)
# It takes the two tables, or Nones, and each part's gradient, and returns one matrix that holds them all.
BACKWARD = FusedOp(("rotary", "backward"), _adapt_backward, _shrink, _sample)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, backend: str) -> Tensor:
    """Apply RoPE, or its transpose for the gradient, to [batch, tokens, heads, head size]."""
    batch, tokens, heads, head_size = x.shape
    shape, tables = (batch * tokens, heads * head_size), made_contiguous((cos, sin))
    if x.numel() == 0:
        return x.new_empty(x.shape)
    tensors = (*tables, x.contiguous().view(shape))
    problem = FusedProblem(shape, x.device, dtypes_of(tensors), Rope(shape[1:], 1, head_size, cos.shape[2]))
    (y,) = plan_fused(BACKWARD if transposed else FORWARD, backend, problem)(tensors).outputs
    return y.resize_(x.shape)  # a view that is made inside an autograd function cannot be changed in place


rotary = register("rotary_v1", _rope, lambda op: op.x.new_empty(op.x.shape))
