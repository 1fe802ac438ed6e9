"""Bias and activation. `kernels/reference/activation.py` has the formula."""

from typing import Any

from torch import Tensor

from octavo.kernels.common.fused import (
    Activation,
    ActivationGradient,
    Fused,
    Problem,
    empty_gradients,
    empty_saved_inputs,
    halves,
)
from octavo.kernels.common.operands import CastState
from octavo.kernels.reference import activation as definition
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import prequantize
from octavo.ops.casts import filled, made_contiguous
from octavo.ops.fused import FusedOp, check_width, dtypes_of, plan_fused, sample_of
from octavo.ops.library import register

_OPTIONS = "str function, bool gated, bool compact, str backend"


def _adapt_forward(function: Kernel, problem: Problem) -> Kernel:
    def forward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        done = function(*tensors, problem.options, prequantize.consumer_of(problem, states))
        return Fused((done.y,), (done.codes, done.scales), done.operands and [(done.operands, None)])

    return forward


def _adapt_backward(function: Kernel, problem: Problem) -> Kernel:
    def backward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        grad, grad_up = function(*tensors, *problem.options)
        return Fused((grad,) if grad_up is None else (grad, grad_up))

    return backward


def _shrink(problem: Problem, rows: int) -> Problem:
    return problem._replace(shape=(rows, check_width(problem.shape[1])))


def _forward_sample(problem: Problem) -> tuple[Any, ...]:
    (rows, cols), gated = problem.shape, problem.options.gated
    packed = gated and problem.dtypes[1] is None
    x = sample_of(problem, 0, rows, cols * (1 + packed))
    return x, sample_of(problem, 1, rows, cols), sample_of(problem, 2, cols * (1 + gated))


def _backward_sample(problem: Problem) -> tuple[Any, ...]:
    (how, packed), (dtype, *_, bias_dtype) = problem.options, problem.dtypes
    dtypes = (dtype, dtype if how.gated and not packed else None, bias_dtype)
    first, second, bias = _forward_sample(problem._replace(dtypes=dtypes, options=how))
    if how.compact:
        _, first, second, _ = definition.forward(first, second, bias, how, None)
    return sample_of(problem, 0, *problem.shape).flip(0), first, second, bias


# From x, `up` and the bias. Its extras are the saved codes and scales.
FORWARD = FusedOp(("activation", "forward"), _adapt_forward, _shrink, _forward_sample)
# From the output's gradient, the saved codes and scales or else the inputs, and the bias.
BACKWARD = FusedOp(("activation", "backward"), _adapt_backward, _shrink, _backward_sample)


def _forward(x: Tensor, up: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    how, backend = Activation(*rest[:3]), rest[3]
    output = (len(x), x.shape[1] // (1 + (how.gated and up is None))), x.dtype
    return prequantize.run_for_consumers(FORWARD, backend, (x, up, bias), output, how, rest[4:])


def _backward(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    tensors, (backend, packed) = tuple(made_contiguous((g, *rest[:3]))), rest[6:]
    options = ActivationGradient(Activation(*rest[3:6]), packed)
    done = plan_fused(
        BACKWARD, backend, Problem((len(g), g.shape[1]), g.device, dtypes_of(tensors), options)
    )(tensors)
    return filled((*done.outputs, None)[:2], g)


def _forward_shapes(x: Tensor, up: Tensor | None, _: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    how = Activation(*rest[:3])
    y = x.new_empty(halves(x, up, how.gated)[0].shape)
    saved = empty_saved_inputs(y, how.gated) if how.compact else (None, None)
    return *filled(saved, x), *prequantize.output_shapes(rest[4:], rest[3], y)


def _backward_shapes(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return filled(empty_gradients(g, Activation(*rest[3:6]).gated, rest[7]), g)


forward = register(
    "activation_forward_v2",
    f"(Tensor x, Tensor? up, Tensor? bias, {_OPTIONS}, {prequantize.ARGUMENTS})"
    f" -> (Tensor, Tensor, Tensor, {prequantize.PARTS})",
    _forward,
    _forward_shapes,
)
backward = register(
    "activation_backward_v1",
    f"(Tensor g, Tensor first, Tensor? second, Tensor? bias, {_OPTIONS}, bool packed) -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
