"""An input that is cast once, ahead of the layers that consume it.

Its two operands travel between ops as six tensors: the forward GEMM's three, then the three that the
weight gradient keeps. An absent part is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import plan_for
from octavo.kernels.common.fused import ConsumerCast, Fused, Problem
from octavo.kernels.common.operands import CastRequest, CastState, Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.ops.casts import as_saved, as_source, cast_state, filled, made_contiguous, source_dtype
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused
from octavo.ops.library import register
from octavo.ops.quantize import cast_matrix

# As in a linear layer's forward pass, the write to `amax` is not declared.
ARGUMENTS = (
    "Tensor? scales, Tensor? amax, Tensor? rng, str? recipe, ScalarType layer_dtype, bool keep, bool real"
)
PARTS = ", ".join(["Tensor"] * 6)


def _consumer(arguments: Sequence[Any], source: torch.dtype) -> ConsumerCast | None:
    *state, recipe, dtype, keep, real = arguments
    if recipe is None:
        return None
    plan = plan_for(recipe)
    specs, plain = (plan.x_forward, plan.x_for_weight)[: 1 + keep], plan.dtype or source_dtype(dtype)
    return ConsumerCast(CastRequest(specs, source_dtype(source), plain), cast_state(*state), real)


def consumer_of(problem: Problem, states: tuple[CastState, ...]) -> ConsumerCast | None:
    """The cast, as the CPU's kernels are told of it."""
    return problem.request and ConsumerCast(problem.request, states[0], problem.real)


def run_for_consumers(
    op: FusedOp,
    backend: str,
    tensors: Sequence[Tensor | None],
    output: tuple[tuple[int, int], torch.dtype],
    options: Any,
    arguments: Sequence[Any],
) -> tuple[Tensor, ...]:
    """The op's extras, its output or an empty tensor if nobody wants it, and then the six parts."""
    given, (shape, dtype) = tuple(made_contiguous(tensors)), output
    like, consumer = given[0], _consumer(arguments, dtype)
    problem = Problem(shape, like.device, dtypes_of(given), options)
    if consumer is None:
        done: Fused = plan_fused(op, backend, problem)(given)
        return filled((*done.extras, *done.outputs, *[None] * 6), like)
    problem = problem._replace(request=consumer.request, real=consumer.real)
    done = plan_fused(op, backend, problem)(given, (consumer.state,))
    assert done.casts is not None
    y = done.outputs[0] if consumer.real else None
    return *filled((*done.extras, y), like), *_six_parts(backend, done.casts[0][0], like)


def _six_parts(backend: str, operands: list[Operand], like: Tensor) -> tuple[Tensor, ...]:
    rowwise = load_backend(backend).to_parts(operands[0])
    return *as_saved(rowwise, like), *as_saved(operands[1].parts if len(operands) > 1 else None, like)


def output_shapes(arguments: Sequence[Any], backend: str, y: Tensor) -> tuple[Tensor, ...]:
    """The end of what `run_for_consumers` gives, for an output like `y`."""
    *_, recipe, dtype, keep, real = arguments
    if recipe is None:
        return filled((y, *[None] * 6), y)
    plan, ops = plan_for(recipe), load_backend(backend)
    rowwise = ops.empty_parts(y.shape, plan.x_forward, plan.dtype or source_dtype(dtype), y.device)
    saved = ops.empty_saved(y.shape, plan.x_for_weight, y.device) if keep else (None,) * 3
    return filled((y if real else None, *rowwise, *saved), y)


def _cast_input(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    consumer = _consumer(arguments, x.dtype)
    assert consumer is not None
    return _six_parts(backend, cast_matrix(backend, as_source(x), consumer.request, consumer.state)[0], x)


def _cast_input_shapes(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    return output_shapes(arguments, backend, x)[1:]


cast_input = register(
    "cast_input_v2", f"(Tensor x, str backend, {ARGUMENTS}) -> ({PARTS})", _cast_input, _cast_input_shapes
)
