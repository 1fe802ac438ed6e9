"""The fused LayerNorm and RMSNorm. `kernels/reference/norm.py` has the formula."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import FusedProblem, FusedResult, Norm, NormGradient
from octavo.kernels.common.operands import CastState
from octavo.kernels.reference import norm as definition
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import prequantize
from octavo.ops.casts import made_contiguous, none_as_empty
from octavo.ops.fused import FusedOp, dtypes_of, plan_fused, sample_of
from octavo.ops.library import Arguments, register
from octavo.ops.self_check import check_row_width


def _adapt_forward(function: Kernel, problem: FusedProblem) -> Kernel:
    def forward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        x, residual, weight, bias = tensors
        residual = None if residual is None else residual.to(x.dtype)
        done = function(x, residual, weight, bias, problem.options, prequantize.consumer_of(problem, states))
        return FusedResult((done.y,), done[1:4], done.operands and [(done.operands, None)])

    return forward


def _adapt_backward(function: Kernel, problem: FusedProblem) -> Kernel:
    norm, *dtypes, rounds_first = problem.options

    def backward(tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        g_total, saved, moments, weight, *incoming = tensors
        g = functools.reduce(torch.add, incoming)
        grad, sums = function(g, None if rounds_first else g_total, saved, moments, weight, norm)
        if rounds_first and g_total is not None:
            grad += g_total
        # Copies, since an optimizer may take a gradient's memory for its own.
        return FusedResult(
            (grad,), tuple([dtype and sums[index].to(dtype, copy=True) for index, dtype in enumerate(dtypes)])
        )

    return backward


def _shrink_forward(problem: FusedProblem, rows: int) -> FusedProblem:
    options = problem.options._replace(eps=0.1)
    return problem._replace(shape=(rows, check_row_width(problem.shape[1])), options=options)


def _shrink_backward(problem: FusedProblem, rows: int) -> FusedProblem:
    options = problem.options._replace(norm=problem.options.norm._replace(eps=4.0))
    return problem._replace(shape=(rows, check_row_width(problem.shape[1])), options=options)


def _forward_sample(problem: FusedProblem) -> tuple[Any, ...]:
    x, residual = (sample_of(problem, index, *problem.shape) for index in (0, 1))
    return x + 1, residual, sample_of(problem, 2, problem.shape[1]), sample_of(problem, 3, problem.shape[1])


def _backward_sample(problem: FusedProblem) -> tuple[Any, ...]:
    norm, weight = problem.options.norm, sample_of(problem, 3, problem.shape[1])
    incoming = [sample_of(problem, index, *problem.shape) for index in range(4, len(problem.dtypes))]
    x = sample_of(problem, 2, *problem.shape).to(norm.dtype) + 1
    done = definition.forward(x, None, weight, None, norm, None)
    saved = done.saved if norm.save_fp8 else x
    return sample_of(problem, 0, *problem.shape), saved, done.moments, weight, *incoming


# It takes x, the residual, the weight and the bias. Its extras are the sum, the moments and the saved codes.
FORWARD = FusedOp(("norm", "forward"), _adapt_forward, _shrink_forward, _forward_sample, outliers=0.002)
# It takes the sum's gradient, the saved input, the moments, the weight, and then the gradient from each
# consumer. Its extras are the gradients of the weight and the bias.
BACKWARD = FusedOp(("norm", "backward"), _adapt_backward, _shrink_backward, _backward_sample)


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    zero_centred: bool,
    dtype: torch.dtype,
    save_fp8: bool,
    backend: str,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str | None,
    layer_dtype: torch.dtype,
    keep: bool,
    materialize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `x + residual`, the moments, the saved codes, y, and the six parts of y's cast."""
    cast = prequantize.CastArguments(scales, amax, rng, recipe, layer_dtype, keep, materialize)
    norm, output = Norm(eps, centred, zero_centred, dtype, save_fp8), ((len(x), x.shape[1]), dtype)
    return prequantize.run_for_consumers(FORWARD, backend, (x, residual, weight, bias), output, norm, cast)


def _backward(
    g: Tensor,
    g_total: Tensor | None,
    saved: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    eps: float,
    centred: bool,
    zero_centred: bool,
    dtype: torch.dtype,
    save_fp8: bool,
    backend: str,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias. `g_total` is that of `x + residual`."""
    tensors = tuple(made_contiguous((g_total, saved, moments, weight, g)))
    options = NormGradient(Norm(eps, centred, zero_centred, dtype, save_fp8), weight_dtype, bias_dtype)
    problem = FusedProblem((len(g), g.shape[1]), g.device, dtypes_of(tensors), options)
    done = plan_fused(BACKWARD, backend, problem)(tensors)
    return none_as_empty((*done.outputs, *done.extras), g)


def _forward_shapes(op: Arguments) -> Any:
    x = op.x
    total = None if op.residual is None else x.new_empty(x.shape)
    moments = x.new_empty((x.shape[0], 3), dtype=torch.promote_types(x.dtype, torch.float32))
    extras = none_as_empty(
        (total, moments, x.new_empty(x.shape, dtype=torch.uint8) if op.save_fp8 else None), x
    )
    return *extras, *prequantize.output_shapes(op, x.new_empty(x.shape, dtype=op.dtype))


def _backward_shapes(op: Arguments) -> Any:
    g, dtypes = op.g, (op.weight_dtype, op.bias_dtype)
    for_parameters = [dtype and g.new_empty(g.shape[1], dtype=dtype) for dtype in dtypes]
    return none_as_empty((g.new_empty(g.shape, dtype=op.dtype), *for_parameters), g)


forward = register("norm_forward_v3", _forward, _forward_shapes, ("amax",))
backward = register("norm_backward_v2", _backward, _backward_shapes)
