"""Quantises an input once, ahead of all the layers that consume it.

Its two operands pass between ops as six tensors: the three parts of the rowwise one, for the forward GEMM,
and the three of the columnwise one, for the weight gradient. An absent part is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import plan_for
from octavo.kernels.common.fused import ConsumerCast, FusedProblem, FusedResult
from octavo.kernels.common.operands import CastRequest, CastState, Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.ops.casts import as_saved, as_source, cast_state, made_contiguous, none_as_empty, source_dtype
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused
from octavo.ops.library import Arguments, register
from octavo.ops.quantize import cast_matrix


class CastArguments(NamedTuple):
    """The arguments with which a registered op is told to cast its output for the layers that follow."""

    scales: Tensor | None = None
    amax: Tensor | None = None
    rng: Tensor | None = None
    recipe: str | None = None  # None asks for no cast
    layer_dtype: torch.dtype = torch.float32
    keep: bool = False  # whether to make the weight gradient's operand too
    materialize: bool = True  # whether to write the unquantised output too

    def for_source(self, dtype: torch.dtype) -> ConsumerCast | None:
        if self.recipe is None:
            return None
        plan = plan_for(self.recipe)
        specs = (plan.x_forward, plan.x_for_weight)[: 1 + self.keep]
        request = CastRequest(specs, source_dtype(dtype), plan.dtype or source_dtype(self.layer_dtype))
        return ConsumerCast(request, cast_state(self.scales, self.amax, self.rng), self.materialize)


def consumer_of(problem: FusedProblem, states: tuple[CastState, ...]) -> ConsumerCast | None:
    """Return the cast of a problem's output, in the form that the CPU's kernels take."""
    return problem.request and ConsumerCast(problem.request, states[0], problem.materialize)


def run_for_consumers(
    op: FusedOp,
    backend: str,
    tensors: Sequence[Tensor | None],
    output: tuple[tuple[int, int], torch.dtype],
    options: Any,
    cast: CastArguments,
) -> Any:
    """Run a fused op. Return its extras, its output (empty unless it is wanted) and the six parts."""
    given, (shape, dtype) = tuple(made_contiguous(tensors)), output
    like, consumer = given[0], cast.for_source(dtype)
    problem = FusedProblem(shape, like.device, dtypes_of(given), options)
    if consumer is None:
        done: FusedResult = plan_fused(op, backend, problem)(given)
        return none_as_empty((*done.extras, *done.outputs, *[None] * 6), like)
    problem = problem._replace(request=consumer.request, materialize=consumer.materialize)
    done = plan_fused(op, backend, problem)(given, (consumer.state,))
    assert done.casts is not None
    y = done.outputs[0] if consumer.materialize else None
    return *none_as_empty((*done.extras, y), like), *_six_parts(backend, done.casts[0][0], like)


def _six_parts(backend: str, operands: list[Operand], like: Tensor) -> Any:
    rowwise = load_backend(backend).to_parts(operands[0])
    return *as_saved(rowwise, like), *as_saved(operands[1].parts if len(operands) > 1 else None, like)


def output_shapes(op: Arguments, y: Tensor) -> Any:
    """Return the fake tensors for the end of what `run_for_consumers` gives, for an output like `y`."""
    if op.recipe is None:
        return none_as_empty((y, *[None] * 6), y)
    plan, ops = plan_for(op.recipe), load_backend(op.backend)
    rowwise = ops.empty_parts(y.shape, plan.x_forward, plan.dtype or source_dtype(op.layer_dtype), y.device)
    saved = ops.empty_saved(y.shape, plan.x_for_weight, y.device) if op.keep else (None,) * 3
    return none_as_empty((y if op.materialize else None, *rowwise, *saved), y)


def _cast_input(
    x: Tensor,
    backend: str,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str | None,
    layer_dtype: torch.dtype,
    keep: bool,
    materialize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    consumer = CastArguments(scales, amax, rng, recipe, layer_dtype, keep, materialize).for_source(x.dtype)
    assert consumer is not None
    return _six_parts(backend, cast_matrix(backend, as_source(x), consumer.request, consumer.state)[0], x)


cast_input = register("cast_input_v3", _cast_input, lambda op: output_shapes(op, op.x)[1:], ("amax",))
