"""The three products of a linear layer, as two registered ops.

Each pass is one opaque op. So torch.compile cannot merge backward's weight cast with forward's and save
it, which would undo FSDP's resharding, and a back end is free to pick its operands' layouts.
The compiler's disk cache knows an op only by name, so the names' number must rise when saved shapes change.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.core.plan import Plan, Use, plan_for
from octavo.kernels import ops
from octavo.kernels.dispatch import load_backend, process_rank
from octavo.kernels.operands import CastRequest, CastResult, CastState, Operand, Parts
from octavo.kernels.reuse import cast_weight

_library = torch.library.Library("octavo", "FRAGMENT")
# Forward maxes into `amax` without declaring it: no result depends on that tensor and repeating the write
# changes nothing, whereas a declared write makes a compiled checkpoint refuse a second forward pass.
_library.define(
    "linear_forward_v1(Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? amax, Tensor? stream,"
    " str recipe, str backend, ScalarType dtype, bool keep) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "linear_backward_v1(Tensor g, Tensor? w, Tensor[] kept, Tensor? scales, Tensor(a!)? amax,"
    " Tensor(b!)? stream, str recipe, str backend, SymInt in_features, ScalarType x_dtype,"
    " ScalarType w_dtype, ScalarType? bias_dtype, bool training) -> (Tensor, Tensor, Tensor)"
)


class _Pass:
    """The ops, bound to one pass of one layer."""

    def __init__(self, plan: Plan, backend: str, dtype: torch.dtype, *state: Tensor | None) -> None:
        scales, amax, stream = state
        self.backend, self.state = (
            backend,
            CastState(scales, amax, stream, 0 if stream is None else process_rank()),
        )
        self.plain = plan.dtype or (torch.float32 if dtype == torch.float64 else dtype)

    def cast(self, matrix: Tensor, uses: tuple[Use, ...], sums: torch.dtype | None = None) -> CastResult:
        source = _source(matrix)
        return ops.cast(self.backend, source, CastRequest(uses, source.dtype, self.plain, sums), self.state)

    def cast_weight(self, w: Tensor, use: Use) -> Operand:
        source = _source(w)
        return cast_weight(self.backend, w, source, CastRequest((use,), source.dtype, self.plain), self.state)

    def restore(self, kept: list[Tensor], shape: tuple[int, int], use: Use) -> Operand:
        if use.cast is None:
            return self.cast(kept[0], (use,))[0][0]
        # Hooks that offload saved tensors may give them back with other strides.
        codes, *rest = (part.contiguous() for part in kept)
        scales, tensor_scale = (None if part.shape == (0,) else part for part in rest)
        return load_backend(self.backend).restore((codes, scales, tensor_scale), shape, use)

    def matmul(
        self, a: Operand, b: Operand, uses: tuple[Use, Use], dtype: torch.dtype, bias: Tensor | None = None
    ) -> Tensor:
        return ops.matmul(self.backend, (a, b), uses, bias, self.plain, dtype)


def linear_forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """y and, with `keep`, the codes, scales and tensor scale of x for the weight gradient."""
    *state, recipe, backend, dtype, keep = rest
    plan = plan_for(recipe)
    run = _Pass(plan, backend, dtype, *state)
    x_cast, _ = run.cast(x, (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,))
    # [tokens, in] · [out, in]ᵀ
    y = run.matmul(
        x_cast[0], run.cast_weight(w, plan.w_forward), (plan.x_forward, plan.w_forward), dtype, bias
    )
    return y, *_as_saved(x_cast[1].parts if keep else None, x)


def linear_backward(g: Tensor, w: Tensor | None, kept: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    """The gradients of x if `w` is given, of w if `kept` holds x or its codes, and of a bias with a dtype."""
    scales, amax, stream, recipe, backend, in_features, x_dtype, w_dtype, bias_dtype, training = rest
    plan = plan_for(recipe)
    run = _Pass(plan, backend, g.dtype, scales, amax, stream)
    g_uses = (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(kept)
    g_cast, grad_bias = run.cast(g, g_uses, sums=bias_dtype)
    grad_x = grad_w = None
    if w is not None:  # [tokens, out] · [out, in]
        uses = (plan.g_for_input, plan.w_for_input)
        grad_x = run.matmul(g_cast[0], run.cast_weight(w, plan.w_for_input), uses, x_dtype)
    if kept:  # [tokens, out]ᵀ · [tokens, in]
        uses = (plan.g_for_weight, plan.x_for_weight)
        grad_w = run.matmul(
            g_cast[-1], run.restore(kept, (len(g), in_features), plan.x_for_weight), uses, w_dtype
        )
    if training and stream is not None:
        stream[1].add_(1)
    return _filled((grad_x, grad_w, grad_bias), g)


def _source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def _filled(parts: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    """An op that writes to an argument must return only tensors, so None travels as an empty one."""
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def _as_saved(parts: Parts | None, like: Tensor) -> tuple[Tensor, ...]:
    """Scales travel flat: torch.compile would compile again whenever the tokens fill exactly one block."""
    codes, scales, tensor_scale = parts or (None, None, None)
    return _filled((codes, None if scales is None else scales.view(-1), tensor_scale), like)


def _forward_shapes(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, recipe, backend, dtype, keep = rest
    parts = (
        load_backend(backend).empty_kept(x.shape, plan_for(recipe).x_for_weight, x.device) if keep else None
    )
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype), *_filled(parts or (None,) * 3, x)


def _backward_shapes(g: Tensor, w: Tensor | None, kept: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, in_features, x_dtype, w_dtype, bias_dtype, _ = rest
    grad_x = None if w is None else g.new_empty((g.shape[0], in_features), dtype=x_dtype)
    grad_w = g.new_empty((g.shape[1], in_features), dtype=w_dtype) if kept else None
    grad_bias = None if bias_dtype is None else g.new_empty(g.shape[1], dtype=bias_dtype)
    return _filled((grad_x, grad_w, grad_bias), g)


for _function, _shapes in ((linear_forward, _forward_shapes), (linear_backward, _backward_shapes)):
    _library.impl(f"{_function.__name__}_v1", _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octavo::{_function.__name__}_v1", _shapes, lib=_library)
