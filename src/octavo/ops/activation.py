"""The fused bias and activation. `kernels/reference/activation.py` has the formula."""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import (
    Activation,
    ActivationGradient,
    FusedProblem,
    FusedResult,
    empty_gradients,
    empty_saved_inputs,
    halves,
)
from octavo.kernels.common.operands import CastState
from octavo.kernels.reference import activation as definition
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import prequantize
from octavo.ops.casts import made_contiguous, none_as_empty
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused, sample_of
from octavo.ops.library import Arguments, register
from octavo.ops.self_check import check_row_width


def _adapt_forward(function: Kernel, problem: FusedProblem) -> Kernel:
    def forward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        done = function(*tensors, problem.options, prequantize.consumer_of(problem, states))
        return FusedResult((done.y,), (done.codes, done.scales), done.operands and [(done.operands, None)])

    return forward


def _adapt_backward(function: Kernel, problem: FusedProblem) -> Kernel:
    def backward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        grad, grad_up = function(*tensors, *problem.options)
        return FusedResult((grad,) if grad_up is None else (grad, grad_up))

    return backward


def _shrink(problem: FusedProblem, rows: int) -> FusedProblem:
    return problem._replace(shape=(rows, check_row_width(problem.shape[1])))


def _forward_sample(problem: FusedProblem) -> tuple[Any, ...]:
    (rows, cols), gated = problem.shape, problem.options.gated
    packed = gated and problem.dtypes[1] is None
    x = sample_of(problem, 0, rows, cols * (1 + packed))
    return x, sample_of(problem, 1, rows, cols), sample_of(problem, 2, cols * (1 + gated))


def _backward_sample(problem: FusedProblem) -> tuple[Any, ...]:
    (kind, packed), (dtype, *_, bias_dtype) = problem.options, problem.dtypes
    dtypes = (dtype, dtype if kind.gated and not packed else None, bias_dtype)
    first, second, bias = _forward_sample(problem._replace(dtypes=dtypes, options=kind))
    if kind.save_fp8:
        _, first, second, _ = definition.forward(first, second, bias, kind, None)
    return sample_of(problem, 0, *problem.shape).flip(0), first, second, bias


# It takes x, `up` and the bias. Its extras are the saved codes and scales.
FORWARD = FusedOp(("activation", "forward"), _adapt_forward, _shrink, _forward_sample)
# It takes the output's gradient, the saved codes and scales or else the inputs, and the bias.
BACKWARD = FusedOp(("activation", "backward"), _adapt_backward, _shrink, _backward_sample)


def _forward(
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    function: str,
    gated: bool,
    save_fp8: bool,
    backend: str,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str | None,
    layer_dtype: torch.dtype,
    keep: bool,
    materialize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the saved codes and scales, y, and the six parts of y's cast."""
    cast = prequantize.CastArguments(scales, amax, rng, recipe, layer_dtype, keep, materialize)
    output = (len(x), x.shape[1] // (1 + (gated and up is None))), x.dtype
    kind = Activation(function, gated, save_fp8)
    return prequantize.run_for_consumers(FORWARD, backend, (x, up, bias), output, kind, cast)


def _backward(
    g: Tensor,
    first: Tensor,
    second: Tensor | None,
    bias: Tensor | None,
    function: str,
    gated: bool,
    save_fp8: bool,
    backend: str,
    packed: bool,
) -> tuple[Tensor, Tensor]:
    """Return the inputs' gradients. `first` and `second` are the saved codes and scales, or the inputs."""
    tensors = tuple(made_contiguous((g, first, second, bias)))
    options = ActivationGradient(Activation(function, gated, save_fp8), packed)
    problem = FusedProblem((len(g), g.shape[1]), g.device, dtypes_of(tensors), options)
    return none_as_empty((*plan_fused(BACKWARD, backend, problem)(tensors).outputs, None)[:2], g)


def _forward_shapes(op: Arguments) -> Any:
    y = op.x.new_empty(halves(op.x, op.up, op.gated)[0].shape)
    saved = empty_saved_inputs(y, op.gated) if op.save_fp8 else (None, None)
    return *none_as_empty(saved, y), *prequantize.output_shapes(op, y)


def _backward_shapes(op: Arguments) -> Any:
    return none_as_empty(empty_gradients(op.g, op.gated, op.packed), op.g)


forward = register("activation_forward_v3", _forward, _forward_shapes, ("amax",))
backward = register("activation_backward_v1", _backward, _backward_shapes)
