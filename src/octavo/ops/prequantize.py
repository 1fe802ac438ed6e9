"""An input that is cast once, ahead of the layers that consume it.

Its two operands travel between ops as six tensors: the forward GEMM's three, then the three that the
weight gradient keeps. An absent part is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import plan_for
from octavo.kernels.common.fused import ConsumerCast, Fused, Problem
from octavo.kernels.common.operands import CastRequest, CastState, Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.ops.casts import as_saved, as_source, cast_state, filled, made_contiguous, source_dtype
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
    real: bool = True  # whether to write the unquantised output too

    def for_source(self, dtype: torch.dtype) -> ConsumerCast | None:
        if self.recipe is None:
            return None
        plan = plan_for(self.recipe)
        specs = (plan.x_forward, plan.x_for_weight)[: 1 + self.keep]
        request = CastRequest(specs, source_dtype(dtype), plan.dtype or source_dtype(self.layer_dtype))
        return ConsumerCast(request, cast_state(self.scales, self.amax, self.rng), self.real)


def consumer_of(problem: Problem, states: tuple[CastState, ...]) -> ConsumerCast | None:
    """The cast, as the CPU's kernels are told of it."""
    return problem.request and ConsumerCast(problem.request, states[0], problem.real)


def run_for_consumers(
    op: FusedOp,
    backend: str,
    tensors: Sequence[Tensor | None],
    output: tuple[tuple[int, int], torch.dtype],
    options: Any,
    cast: CastArguments,
) -> Any:
    """The op's extras, its output or an empty tensor if nobody wants it, and then the six parts."""
    given, (shape, dtype) = tuple(made_contiguous(tensors)), output
    like, consumer = given[0], cast.for_source(dtype)
    problem = Problem(shape, like.device, dtypes_of(given), options)
    if consumer is None:
        done: Fused = plan_fused(op, backend, problem)(given)
        return filled((*done.extras, *done.outputs, *[None] * 6), like)
    problem = problem._replace(request=consumer.request, real=consumer.real)
    done = plan_fused(op, backend, problem)(given, (consumer.state,))
    assert done.casts is not None
    y = done.outputs[0] if consumer.real else None
    return *filled((*done.extras, y), like), *_six_parts(backend, done.casts[0][0], like)


def _six_parts(backend: str, operands: list[Operand], like: Tensor) -> Any:
    rowwise = load_backend(backend).to_parts(operands[0])
    return *as_saved(rowwise, like), *as_saved(operands[1].parts if len(operands) > 1 else None, like)


def output_shapes(op: Arguments, y: Tensor) -> Any:
    """Return the fake tensors for the end of what `run_for_consumers` gives, for an output like `y`."""
    if op.recipe is None:
        return filled((y, *[None] * 6), y)
    plan, ops = plan_for(op.recipe), load_backend(op.backend)
    rowwise = ops.empty_parts(y.shape, plan.x_forward, plan.dtype or source_dtype(op.layer_dtype), y.device)
    saved = ops.empty_saved(y.shape, plan.x_for_weight, y.device) if op.keep else (None,) * 3
    return filled((y if op.real else None, *rowwise, *saved), y)


def _cast_input(
    x: Tensor,
    backend: str,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str | None,
    layer_dtype: torch.dtype,
    keep: bool,
    real: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    consumer = CastArguments(scales, amax, rng, recipe, layer_dtype, keep, real).for_source(x.dtype)
    assert consumer is not None
    return _six_parts(backend, cast_matrix(backend, as_source(x), consumer.request, consumer.state)[0], x)


cast_input = register("cast_input_v3", _cast_input, lambda op: output_shapes(op, op.x)[1:], ("amax",))
