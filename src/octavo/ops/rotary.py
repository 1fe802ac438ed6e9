"""RoPE, on matrices of [tokens, heads · head size]. `kernels/reference/rotary.py` has the formula.

The tables are contiguous, and their rows repeat from sample to sample.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import Fused, Problem, Rope
from octavo.kernels.common.operands import CastState
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import made_contiguous
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused, sample_of
from octavo.ops.library import register


def _turned(function: Kernel, rope: Rope, tensors: tuple[Any, ...], transposed: bool) -> list[Tensor]:
    cos, sin, *matrices = tensors
    for index, x in enumerate(matrices[: rope.rotated]):
        period = cos.numel() // rope.table_width
        by_head = x.contiguous().view(
            len(x) // max(period, 1), period, x.shape[1] // rope.head_size, rope.head_size
        )
        tables = cos.view(1, period, rope.table_width), sin.view(1, period, rope.table_width)
        matrices[index] = function(by_head, *tables, transposed).resize_(x.shape)
    return matrices


def _adapt_forward(function: Kernel, problem: Problem) -> Kernel:
    def forward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        (cos, sin, x), rope = tensors, problem.options
        parts = _turned(function, rope, (cos, sin, *x.split_with_sizes(rope.widths, 1)), False)
        # A view would keep the whole of x until backward.
        return Fused((*parts[: rope.rotated], *[part.contiguous() for part in parts[rope.rotated :]]))

    return forward


def _adapt_backward(function: Kernel, problem: Problem) -> Kernel:
    def backward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        parts = _turned(function, problem.options, tensors, True)
        return Fused((parts[0] if len(parts) == 1 else torch.cat(parts, 1),))

    return backward


def _shrink(problem: Problem, rows: int) -> Problem:
    return problem._replace(shape=(rows, problem.shape[1]))


def _sample(problem: Problem) -> tuple[Any, ...]:
    (rows, cols), rope = problem.shape, problem.options
    tables = [sample_of(problem, index, rows // 2, rope.table_width) for index in (0, 1)]
    widths = rope.widths if len(problem.dtypes) > 3 else (cols,)
    return *tables, *[sample_of(problem, index, rows, width) for index, width in enumerate(widths, 2)]


# From the two tables and one matrix that holds all; it gives each part. A matrix of several is overwritten.
FORWARD = FusedOp(("rotary", "forward"), _adapt_forward, _shrink, _sample)
# From the two tables, or Nones, and each part's gradient; it gives one matrix that holds all.
BACKWARD = FusedOp(("rotary", "backward"), _adapt_backward, _shrink, _sample)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, backend: str) -> Tensor:
    """x is [batch, tokens, heads, head size]."""
    batch, tokens, heads, head_size = x.shape
    shape, tables = (batch * tokens, heads * head_size), made_contiguous((cos, sin))
    if x.numel() == 0:
        return x.new_empty(x.shape)
    tensors = (*tables, x.contiguous().view(shape))
    problem = Problem(shape, x.device, dtypes_of(tensors), Rope(shape[1:], 1, head_size, cos.shape[2]))
    (y,) = plan_fused(BACKWARD if transposed else FORWARD, backend, problem)(tensors).outputs
    return y.resize_(x.shape)  # a view that is made inside an autograd function cannot be changed in place


rotary = register("rotary_v1", _turn, lambda op: op.x.new_empty(op.x.shape))
