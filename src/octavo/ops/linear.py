"""The three GEMMs of a linear layer, for x [tokens, in], w [out, in] and g [tokens, out].

    forward:      y  = x · wᵀ + bias
    grad_input:   dx = g · w
    grad_weight:  dw = gᵀ · x

`w` may be several weights stacked row-wise, which then act as one layer with one set of scales.

To torch.compile each pass is one opaque op. So the compiler cannot merge backward's weight cast with
forward's and save it, which would undo FSDP's resharding, and a back end is free to pick its operands'
layouts.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec, as_saved_spec, plan_for
from octavo.core.recipe import Recipe
from octavo.kernels.common.operands import CastRequest, CastState, Operand, Restorer
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import load_backend
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import (
    cast_state,
    count_backward,
    empty_as_none,
    flat_parts,
    made_contiguous,
    none_as_empty,
    source_dtype,
)
from octavo.ops.fp8_operands import plan_operand
from octavo.ops.fp8_weight import Fp8Weight, reads_fp8_weights
from octavo.ops.library import Arguments, register
from octavo.ops.matmul import plan_gemm
from octavo.ops.quantize import plan_cast
from octavo.ops.weight_cache import is_reusable, is_reusing, reused

Saved = Sequence[Any]  # a matrix's codes, scales and tensor scale, or else the matrix itself


class LinearProblem(NamedTuple):
    """Everything that a linear layer's plan depends on."""

    recipe: str
    backend: str
    device: torch.device
    tokens: int
    in_features: int
    heights: tuple[int, ...]  # each weight's out features
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    dtype: torch.dtype  # of y and g
    needs_grad: tuple[bool, bool, bool]  # of x, w and the bias
    keeps_codes: bool  # backward reads x's codes, and not x
    keeps_weight_cast: bool  # the same for w
    fp8_weight: bool = False  # w is held as codes, and is not cast


def can_keep_weight_cast(recipe: str) -> bool:
    """Whether forward can make backward's weight codes. Stochastic rounding must wait for backward."""
    cast = plan_for(recipe).w_for_input.cast
    return cast is not None and not cast.stochastic


class LinearPlan:
    """A linear layer's casts and GEMMs. Each is planned at its first use, and is a plain attribute after."""

    def __init__(self, problem: LinearProblem) -> None:
        self.problem, self.specs = problem, plan_for(problem.recipe)
        specs, (self.input_grad, self.weight_grad, bias_grad) = self.specs, problem.needs_grad
        self.plain = specs.dtype or source_dtype(problem.dtype)
        self.keeps_codes = self.weight_grad and problem.keeps_codes
        self.keeps_weight_cast = self.input_grad and problem.keeps_weight_cast
        self._w_for_input = as_saved_spec(specs.w_for_input) if self.keeps_weight_cast else specs.w_for_input
        self._weight_source = _HeldWeight if problem.fp8_weight else _WeightCast
        self._x_shape = problem.tokens, problem.in_features
        self._w_shape = sum(problem.heights), problem.in_features
        self._g_shape = problem.tokens, self._w_shape[0]
        x_specs = (specs.x_forward, specs.x_for_weight)[: 1 + self.keeps_codes]
        g_specs = (specs.g_for_input,) * self.input_grad + (specs.g_for_weight,) * self.weight_grad
        self.input_request = CastRequest(x_specs, source_dtype(problem.x_dtype), self.plain)
        sums_dtype = problem.bias_dtype if bias_grad else None
        self.gradient_request = CastRequest(g_specs, source_dtype(problem.dtype), self.plain, sums_dtype)

    def forward(
        self, x: Operand, weights: Sequence[Tensor], bias: Tensor | None, state: CastState, amax: Any = None
    ) -> tuple[Tensor, Saved]:
        """Return y and, with `keeps_weight_cast`, the weight's codes. `amax` is the weight's workspace."""
        w = self.cast_weight(weights, state, amax)
        # [tokens, in] · [out, in]ᵀ
        return self.forward_gemm(x, w[0], bias), flat_parts(w[1].parts) if self.keeps_weight_cast else ()

    def grad_input(self, g: Operand, w: Saved, state: CastState, amax: Any = None) -> Tensor:
        if self.keeps_weight_cast:
            operand = self._restore_weight(*made_contiguous(w))
        else:
            (operand,) = self.cast_weight_again(w, state, amax)
        return self.grad_input_gemm(g, operand, None)  # [tokens, out] · [out, in]

    def grad_weight(self, g: Operand, x: Saved, state: CastState, amax: Any = None) -> Any:
        # [tokens, out]ᵀ · [tokens, in]
        if state.wide_grads is None:
            return self._grad_weight_gemm(g, self.columnwise_input(x, state, amax), None)
        state.wide_grads[:] = [self._wide_grad_weight_gemm(g, self.columnwise_input(x, state, amax), None)]
        return None

    def columnwise_input(self, x: Saved, state: CastState, amax: Any = None) -> Operand:
        """Return x as the weight gradient's operand, from its saved codes or by casting it now."""
        if self.keeps_codes:
            return self._restore_input(*made_contiguous(x))
        return self._cast_input_again(x[0].contiguous(), state, amax)[0][0]

    def cast_weight_for_both(self, weights: Sequence[Tensor], state: CastState) -> tuple[Operand, Any]:
        """Return the weight's operand for forward, and for the input's gradient if that is needed."""
        w, *columnwise = self.cast_weight(weights, state)
        if columnwise:
            return w, self._restore_weight(*flat_parts(columnwise[0].parts))
        return w, self.cast_weight_again(weights, state)[0] if self.input_grad else None

    def backward(
        self, g: Tensor, w: Saved, x: Saved, state: CastState, amax: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the gradients of x, w and the bias, or None for each that is not needed."""
        operands, grad_bias = self.cast_gradient(g.contiguous(), state)
        grad_x = self.grad_input(operands[0], w, state, amax) if self.input_grad else None
        return grad_x, self.grad_weight(operands[-1], x, state) if self.weight_grad else None, grad_bias

    def find_weight_amax(self, weights: Sequence[Tensor]) -> Tensor | None:
        """Return an amax workspace for both of the weight's casts, unless those are reused anyway."""
        return None if is_reusing() else self.cast_weight.cast.find_amax(_source(weights))  # type: ignore[attr-defined]

    @cached_property
    def casts_weight_twice(self) -> bool:
        """Whether both passes cast the weight and need its amax, so that one amax pass can serve both."""
        again = self.input_grad and not self.keeps_weight_cast
        return again and self.cast_weight.takes_amax and self.cast_weight_again.takes_amax

    def plan_activation_cast(self, request: CastRequest, cols: int, dtype: torch.dtype) -> Kernel:
        return plan_cast(
            self.problem.backend, request, (self.problem.tokens,), cols, self.problem.device, dtype
        )

    @cached_property
    def cast_input(self) -> Kernel:
        return self.plan_activation_cast(self.input_request, self._x_shape[1], self.problem.x_dtype)

    @cached_property
    def cast_gradient(self) -> Kernel:
        return self.plan_activation_cast(self.gradient_request, self._g_shape[1], self.problem.dtype)

    @cached_property
    def _cast_input_again(self) -> Kernel:
        dtype = self.specs.dtype or self.problem.dtype
        request = CastRequest((self.specs.x_for_weight,), source_dtype(dtype), self.plain)
        return self.plan_activation_cast(request, self._x_shape[1], dtype)

    @cached_property
    def cast_weight(self) -> "_WeightCast":
        return self._weight_source(
            self, (self.specs.w_forward, self._w_for_input)[: 1 + self.keeps_weight_cast]
        )

    @cached_property
    def cast_weight_again(self) -> "_WeightCast":
        return self._weight_source(self, (self._w_for_input,))

    @cached_property
    def restore_rowwise_input(self) -> Restorer:
        return self._restorer(self._x_shape, self.specs.x_forward)

    @cached_property
    def _restore_input(self) -> Restorer:
        return self._restorer(self._x_shape, self.specs.x_for_weight)

    @cached_property
    def _restore_weight(self) -> Restorer:
        return self._restorer(self._w_shape, self._w_for_input)

    def _restorer(self, shape: tuple[int, int], spec: OperandSpec) -> Restorer:
        return load_backend(self.problem.backend).restorer(shape, spec, self.plain, self.problem.device)

    @cached_property
    def forward_gemm(self) -> Kernel:
        specs, problem = (self.specs.x_forward, self.specs.w_forward), self.problem
        return self._gemm(specs, (self._x_shape, self._w_shape), problem.dtype, problem.bias_dtype)

    @cached_property
    def grad_input_gemm(self) -> Kernel:
        specs = self.specs.g_for_input, self._w_for_input
        return self._gemm(specs, (self._g_shape, self._w_shape), self.problem.x_dtype)

    @cached_property
    def _grad_weight_gemm(self) -> Kernel:
        return self.plan_grad_weight_gemm(self.problem.w_dtype)

    @cached_property
    def _wide_grad_weight_gemm(self) -> Kernel:
        return self.plan_grad_weight_gemm(torch.float32)

    def plan_grad_weight_gemm(self, dtype: torch.dtype) -> Kernel:
        return self._gemm(
            (self.specs.g_for_weight, self.specs.x_for_weight), (self._g_shape, self._x_shape), dtype
        )

    def _gemm(
        self, specs: Any, shapes: Any, dtype: torch.dtype, bias_dtype: torch.dtype | None = None
    ) -> Kernel:
        dtypes = (self.plain, dtype, bias_dtype)
        return plan_gemm(self.problem.backend, specs, shapes, dtypes, self.problem.device)


class _WeightCast:
    """Casts a layer's weights, or finds their cast from an earlier micro-batch."""

    def __init__(self, plan: LinearPlan, specs: tuple[OperandSpec, ...]) -> None:
        backend, device, _, cols, heights, _, dtype = plan.problem[1:8]
        request = CastRequest(specs, source_dtype(dtype), plan.plain)
        self.cast = plan_cast(backend, request, heights, cols, device, dtype)
        self._purpose = (backend, request) if is_reusable(request) else None
        self.takes_amax: bool = getattr(self.cast, "takes_amax", False)

    def __call__(self, weights: Sequence[Tensor], state: CastState, amax: Any = None) -> list[Operand]:
        if self._purpose and is_reusing():
            return reused(self._purpose, weights, state, lambda: self.cast(_source(weights), state, amax))[0]
        return self.cast(_source(weights), state, amax)[0]


class _HeldWeight(_WeightCast):
    """Hands a GEMM the codes of a weight that is held as FP8.

    Where the GEMM cannot read them, or a saved-tensor hook has decoded them, the values are cast. A recipe
    that `reads_fp8_weights` makes that cast give the same values again. Any other always casts them.
    """

    def __init__(self, plan: LinearPlan, specs: tuple[OperandSpec, ...]) -> None:
        problem, (spec,), self.takes_amax = plan.problem, specs, False
        shape = problem.heights[0], problem.in_features
        self._operand = None
        if reads_fp8_weights(Recipe.from_json(problem.recipe)):
            self._operand = plan_operand(problem.backend, spec, shape, plan.plain, problem.device)
        self._plan_cast = cache(partial(_WeightCast, plan, specs))

    def __call__(self, weights: Sequence[Tensor], state: CastState, amax: Any = None) -> list[Operand]:
        (weight,) = weights
        if type(weight) is Fp8Weight:
            if self._operand is not None:
                return [self._operand(weight.matrix)]
            weight = weight.decoded()
        return self._plan_cast().cast(weight.contiguous(), state, None)[0]


def _source(weights: Sequence[Tensor]) -> Any:
    return weights[0].contiguous() if len(weights) == 1 else tuple([w.contiguous() for w in weights])


@registry.planner
def plan_linear(*fields: Any) -> LinearPlan:
    """Return the plan for a `LinearProblem`'s fields. All layers of one kind share it."""
    return LinearPlan(LinearProblem(*fields))


def _forward(
    x: Tensor,
    codes: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    sibling_amaxes: list[Tensor],
    sibling_scales: list[Tensor],
    recipe: str,
    backend: str,
    dtype: torch.dtype,
    keep: bool,
    keep_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return y, the three parts of x's codes with `keep`, and those of the weight's with `keep_weight`.

    `codes` holds the three parts of x if it was quantised already, and is empty otherwise.
    """
    sizes = (*x.shape, tuple([len(w) for w in weights]))
    dtypes = (x.dtype, weights[0].dtype, None if bias is None else bias.dtype, dtype)
    needs_grad = keep_weight, keep, False
    plan = plan_linear(recipe, backend, x.device, *sizes, *dtypes, needs_grad, keep, keep_weight)
    state = cast_state(scales, amax, rng, sibling_amaxes, sibling_scales)
    if codes:
        operands = [plan.restore_rowwise_input(*empty_as_none(codes))]
    else:
        operands, _ = plan.cast_input(x.contiguous(), state)
    y, saved_weight = plan.forward(operands[0], weights, bias, state)
    if is_reusing():  # the compiler may write over an op's output
        saved_weight = [None if part is None else part.clone() for part in saved_weight]
    saved_input = flat_parts(operands[1].parts) if keep else (None,) * 3
    return none_as_empty((y, *saved_input, *(saved_weight or (None,) * 3)), x)


def _backward(
    g: Tensor,
    w: list[Tensor | None],
    x: list[Tensor | None],
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    sibling_amaxes: list[Tensor],
    sibling_scales: list[Tensor],
    recipe: str,
    backend: str,
    in_features: int,
    heights: list[int],
    x_dtype: torch.dtype,
    w_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    keep_weight: bool,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, w and the bias.

    Each is computed only if `w` (the weights or their codes), `x` (the input or its codes) or `bias_dtype` is
    given, in that order.
    """
    sizes, dtypes = (len(g), in_features, tuple(heights)), (x_dtype, w_dtype, bias_dtype, g.dtype)
    needs_grad = (bool(w), bool(x), bias_dtype is not None)
    plan = plan_linear(recipe, backend, g.device, *sizes, *dtypes, needs_grad, len(x) == 3, keep_weight)
    state = cast_state(scales, amax, rng, sibling_amaxes, sibling_scales)
    grads = plan.backward(g, empty_as_none(w) if keep_weight else w, empty_as_none(x), state)
    if training:
        count_backward(state)
    return none_as_empty(grads, g)


def _forward_shapes(op: Arguments) -> Any:
    x, specs, empty_saved = op.x, plan_for(op.recipe), load_backend(op.backend).empty_saved
    w_shape, absent = (sum(w.shape[0] for w in op.weights), x.shape[1]), (None,) * 3
    saved_input = empty_saved(x.shape, specs.x_for_weight, x.device) if op.keep else absent
    saved_weight = (
        empty_saved(w_shape, as_saved_spec(specs.w_for_input), x.device) if op.keep_weight else absent
    )
    return none_as_empty(
        (x.new_empty((x.shape[0], w_shape[0]), dtype=op.dtype), *saved_input, *saved_weight), x
    )


def _backward_shapes(op: Arguments) -> Any:
    g = op.g
    grad_x = g.new_empty((g.shape[0], op.in_features), dtype=op.x_dtype) if op.w else None
    grad_w = g.new_empty((g.shape[1], op.in_features), dtype=op.w_dtype) if op.x else None
    return none_as_empty((grad_x, grad_w, op.bias_dtype and g.new_empty(g.shape[1], dtype=op.bias_dtype)), g)


linear_forward = register("linear_forward_v3", _forward, _forward_shapes, ("amax", "sibling_amaxes"))
linear_backward = register(
    "linear_backward_v3", _backward, _backward_shapes, ("amax", "rng", "sibling_amaxes")
)
