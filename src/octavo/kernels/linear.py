"""The three products of a linear layer, as two registered ops.

Each pass is one opaque op. So torch.compile cannot merge backward's weight cast with forward's and save
it, which would undo FSDP's resharding, and a back end is free to pick its operands' layouts.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.core.plan import Plan, plan_for
from octavo.kernels.dispatch import load_backend, process_rank
from octavo.kernels.operands import CastState, Operand, Quantized, empty_scales

_library = torch.library.Library("octavo", "FRAGMENT")
_library.define(
    "linear_forward(Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor(a!)? amax, Tensor? stream,"
    " str recipe, str backend, ScalarType dtype, bool keep) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "linear_backward(Tensor g, Tensor? w, Tensor[] kept, Tensor? scales, Tensor(a!)? amax, Tensor(b!)? stream,"
    " str recipe, str backend, SymInt in_features, ScalarType x_dtype, ScalarType w_dtype, bool training)"
    " -> (Tensor, Tensor)"
)


def linear_forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    amax: Tensor | None,
    stream: Tensor | None,
    recipe: str,
    backend: str,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, ...]:
    """y and, with `keep`, the codes, scales and tensor scale of x for the weight gradient."""
    plan, ops, state = plan_for(recipe), load_backend(backend), _state(scales, amax, stream)
    plain = _plain_dtype(plan, dtype)
    x_uses = (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,)
    x_cast = ops.prepare(_source(x), x_uses, state, plain)
    (w_cast,) = ops.prepare(_source(w), (plan.w_forward,), state, plain)
    y = ops.matmul(x_cast[0], w_cast, plan.x_forward.product, bias, dtype)  # [tokens, in] · [out, in]ᵀ
    kept = x_cast[-1]
    parts = (
        (kept.codes, kept.scales, kept.tensor_scale) if keep and isinstance(kept, Quantized) else (None,) * 3
    )
    return y, *_filled(parts, x)


def linear_backward(
    g: Tensor,
    w: Tensor | None,
    kept: list[Tensor],
    scales: Tensor | None,
    amax: Tensor | None,
    stream: Tensor | None,
    recipe: str,
    backend: str,
    in_features: int,
    x_dtype: torch.dtype,
    w_dtype: torch.dtype,
    training: bool,
) -> tuple[Tensor, ...]:
    """The input gradient if `w` is given, and the weight gradient if `kept` holds x or its codes."""
    plan, ops, state = plan_for(recipe), load_backend(backend), _state(scales, amax, stream)
    plain = _plain_dtype(plan, g.dtype)
    g_uses = (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(kept)
    g_cast = ops.prepare(_source(g), g_uses, state, plain)
    grad_x = grad_w = None
    if w is not None:
        (w_cast,) = ops.prepare(_source(w), (plan.w_for_input,), state, plain)
        grad_x = ops.matmul(
            g_cast[0], w_cast, plan.g_for_input.product, None, x_dtype
        )  # [tokens, out] · [out, in]
        del w_cast
    if kept:
        x_cast = _restored(kept, (len(g), in_features), plan, backend, plain)
        grad_w = ops.matmul(
            g_cast[-1], x_cast, plan.g_for_weight.product, None, w_dtype
        )  # [tokens, out]ᵀ · [tokens, in]
    if training and stream is not None:
        stream[1].add_(1)
    return _filled((grad_x, grad_w), g)


def _state(scales: Tensor | None, amax: Tensor | None, stream: Tensor | None) -> CastState:
    return CastState(scales, amax, stream, 0 if stream is None else process_rank())


def _plain_dtype(plan: Plan, dtype: torch.dtype) -> torch.dtype:
    return plan.dtype or (torch.float32 if dtype == torch.float64 else dtype)


def _source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def _filled(parts: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    """An op that writes to an argument must return a fixed number of tensors, so None travels as an empty one."""
    return tuple(like.new_empty(0) if part is None else part for part in parts)


def _restored(
    kept: list[Tensor], shape: tuple[int, int], plan: Plan, backend: str, plain: torch.dtype
) -> Operand:
    ops, use = load_backend(backend), plan.x_for_weight
    if use.cast is None:
        return ops.prepare(_source(kept[0]), (use,), CastState(), plain)[0]
    # Hooks that offload saved tensors may give them back with other strides.
    codes, scales, tensor_scale = (part.contiguous() for part in kept)
    return Quantized(
        codes,
        None if use.cast.scale == "none" else scales,
        tensor_scale if use.cast.scale == "e4m3" else None,
        use.cast,
        *ops.kept_layout(shape, use, codes.device),
    )


def _forward_shapes(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, recipe, backend, dtype, keep = rest
    use = plan_for(recipe).x_for_weight
    parts: tuple[Tensor | None, ...] = (None, None, None)
    if keep and use.cast is not None:
        ops = load_backend(backend)
        layout = ops.kept_layout(x.shape, use, x.device)
        parts = (ops.empty_kept_codes(x.shape, use, x.device), *empty_scales(use.cast, *layout, x.device))
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype), *_filled(parts, x)


def _backward_shapes(g: Tensor, w: Tensor | None, kept: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, in_features, x_dtype, w_dtype, _ = rest
    grad_x = None if w is None else g.new_empty((g.shape[0], in_features), dtype=x_dtype)
    grad_w = g.new_empty((g.shape[1], in_features), dtype=w_dtype) if kept else None
    return _filled((grad_x, grad_w), g)


for _function, _shapes in ((linear_forward, _forward_shapes), (linear_backward, _backward_shapes)):
    _library.impl(_function.__name__, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octavo::{_function.__name__}", _shapes, lib=_library)
