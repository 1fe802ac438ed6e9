"""The three GEMMs of a linear layer, as registered ops.

Each pass is one opaque op. So torch.compile cannot merge backward's weight cast with forward's and save
it, which would undo FSDP's resharding, and a back end is free to pick its operands' layouts.
The compiler's disk cache knows an op only by name, so the names' number must rise when saved shapes change.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.core.plan import OperandSpec, plan_for
from octavo.kernels.common.operands import Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.ops.casts import Casts, as_saved, as_source, filled
from octavo.ops.library import register
from octavo.ops.matmul import matmul


class _Pass(Casts):
    """The ops, bound to one pass of one layer."""

    def weight(self, w: Tensor, spec: OperandSpec) -> Operand:
        return self.cast_weight(w, as_source(w), spec)

    def saved_input(self, saved: list[Tensor], shape: tuple[int, int], spec: OperandSpec) -> Operand:
        """`saved` is the three parts of its codes, or else the input itself."""
        return (
            self.cast(as_source(saved[0]), (spec,))[0][0]
            if len(saved) == 1
            else self.restore(saved, shape, spec)
        )

    def matmul(
        self,
        a: Operand,
        b: Operand,
        specs: tuple[OperandSpec, OperandSpec],
        dtype: torch.dtype,
        bias: Tensor | None = None,
    ) -> Tensor:
        return matmul(self.backend, (a, b), specs, bias, self.plain, dtype)


def linear_forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """y and, with `keep`, the codes, scales and tensor scale of x for the weight gradient."""
    *state, recipe, backend, dtype, keep = rest
    plan = plan_for(recipe)
    run = _Pass(plan, backend, dtype, *state)
    x_cast, _ = run.cast(as_source(x), (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,))
    # [tokens, in] · [out, in]ᵀ
    y = run.matmul(x_cast[0], run.weight(w, plan.w_forward), (plan.x_forward, plan.w_forward), dtype, bias)
    return y, *as_saved(x_cast[1].parts if keep else None, x)


def linear_from_codes(x: list[Tensor], w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """y from an input that was cast ahead. If a sibling recorded its amax, this layer gets it too."""
    scales, amax, rng, caster_amax, tokens, recipe, backend, dtype = rest
    plan = plan_for(recipe)
    run, specs = _Pass(plan, backend, dtype, scales, amax, rng), (plan.x_forward, plan.w_forward)
    if amax is not None and caster_amax is not None:
        for slot in {plan.x_forward.slot, plan.x_for_weight.slot} - {None}:
            own = amax.data[slot]
            torch.maximum(own, caster_amax[slot], out=own)
    scale, tensor_scale = (None if part.shape == (0,) else part for part in x[1:])
    x_cast = load_backend(backend).from_parts(
        (x[0], scale, tensor_scale), (tokens, w.shape[1]), specs[0], run.plain
    )
    return run.matmul(x_cast, run.weight(w, plan.w_forward), specs, dtype, bias)


def linear_backward(g: Tensor, w: Tensor | None, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    """The gradients of x if `w` is given, of w if `saved` holds x or its codes, and of a typed bias."""
    scales, amax, rng, recipe, backend, in_features, x_dtype, w_dtype, bias_dtype, training = rest
    plan = plan_for(recipe)
    run = _Pass(plan, backend, g.dtype, scales, amax, rng)
    g_specs = (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(saved)
    g_cast, grad_bias = run.cast(as_source(g), g_specs, sums=bias_dtype)
    grad_x = grad_w = None
    if w is not None:  # [tokens, out] · [out, in]
        specs = (plan.g_for_input, plan.w_for_input)
        grad_x = run.matmul(g_cast[0], run.weight(w, plan.w_for_input), specs, x_dtype)
    if saved:  # [tokens, out]ᵀ · [tokens, in]
        specs = (plan.g_for_weight, plan.x_for_weight)
        grad_w = run.matmul(
            g_cast[-1], run.saved_input(saved, (len(g), in_features), plan.x_for_weight), specs, w_dtype
        )
    if training and rng is not None:
        rng[1].add_(1)
    return filled((grad_x, grad_w, grad_bias), g)


def _forward_shapes(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, recipe, backend, dtype, keep = rest
    parts = (
        load_backend(backend).empty_saved(x.shape, plan_for(recipe).x_for_weight, x.device) if keep else None
    )
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype), *filled(parts or (None,) * 3, x)


def _from_codes_shapes(x: list[Tensor], w: Tensor, *rest: Any) -> Tensor:
    *_, tokens, _, _, dtype = rest
    return w.new_empty((tokens, w.shape[0]), dtype=dtype)


def _backward_shapes(g: Tensor, w: Tensor | None, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, in_features, x_dtype, w_dtype, bias_dtype, _ = rest
    grad_x = None if w is None else g.new_empty((g.shape[0], in_features), dtype=x_dtype)
    grad_w = g.new_empty((g.shape[1], in_features), dtype=w_dtype) if saved else None
    grad_bias = None if bias_dtype is None else g.new_empty(g.shape[1], dtype=bias_dtype)
    return filled((grad_x, grad_w, grad_bias), g)


# Forward maxes into `amax` without declaring it: no result depends on that tensor and repeating the write
# changes nothing, whereas a declared write makes a compiled checkpoint refuse a second forward pass.
register(
    "linear_forward_v1",
    "(Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? amax, Tensor? rng,"
    " str recipe, str backend, ScalarType dtype, bool keep) -> (Tensor, Tensor, Tensor, Tensor)",
    linear_forward,
    _forward_shapes,
)
register(
    "linear_from_codes_v1",
    "(Tensor[] x, Tensor w, Tensor? bias, Tensor? scales, Tensor? amax, Tensor? rng,"
    " Tensor? caster_amax, SymInt tokens, str recipe, str backend, ScalarType dtype) -> Tensor",
    linear_from_codes,
    _from_codes_shapes,
)
register(
    "linear_backward_v1",
    "(Tensor g, Tensor? w, Tensor[] saved, Tensor? scales, Tensor(a!)? amax,"
    " Tensor(b!)? rng, str recipe, str backend, SymInt in_features, ScalarType x_dtype,"
    " ScalarType w_dtype, ScalarType? bias_dtype, bool training) -> (Tensor, Tensor, Tensor)",
    linear_backward,
    _backward_shapes,
)
