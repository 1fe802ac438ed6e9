"""LayerNorm and RMSNorm under autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.errors import TensorError
from octavo.nn.autograd import refuse_second_derivative
from octavo.nn.fused.consumers import (
    Feeding,
    Handover,
    as_rows,
    backend_for,
    hand_over,
    op_arguments,
    outputs,
    require_floats,
)
from octavo.ops import norm as norm_ops


class NormKind(NamedTuple):
    shape: tuple[int, ...]
    eps: float | None
    centred: bool
    zero_centred: bool = False
    dtype_rule: str = "torch"  # whose type the output has: also "input", "weight", or the "wider" one's


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: tuple[Any, ...],
        handover: Handover | None,
    ) -> tuple[Tensor, ...]:
        eps, centred, zero_centred, dtype, compact = options
        backend = backend_for(x)
        total, moments, saved, y, *parts = norm_ops.forward(
            x, residual, weight, bias, *options, backend, *op_arguments(handover, x)
        )
        ctx.save_for_backward(saved if compact else x if residual is None else total, moments, weight)
        ctx.options, ctx.summed = (
            (eps, centred, zero_centred, x.dtype, compact, backend),
            residual is not None,
        )
        ctx.dtypes = [
            part.dtype if part is not None and part.requires_grad else None for part in (weight, bias)
        ]
        results = outputs(ctx, handover, y, x.shape, dtype, parts)
        return (*results, total) if ctx.summed else results

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *other_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        grad = g_total = other_grads[-1] if ctx.summed else None
        grads: list[Tensor | None] = [None, None]
        if g is not None:
            grad, *sums = norm_ops.backward(g, g_total, *ctx.saved_tensors, *ctx.options, *ctx.dtypes)
            grads = [dtype and own for dtype, own in zip(ctx.dtypes, sums, strict=True)]
        return grad, grad if ctx.summed else None, *grads, None, None


def normalise(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: NormKind,
    feeding: Feeding,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    _check(x, residual, weight, bias, kind.shape)
    if residual is not None and residual.dtype != x.dtype:
        x, residual = x + residual, None
    dtype = norm_dtype(x.dtype, None if weight is None else weight.dtype, kind.dtype_rule, x.device)
    eps, axes = epsilon(kind, x.dtype), len(kind.shape)
    differentiated = any(part is not None and part.requires_grad for part in (x, residual, weight, bias))
    compact = feeding.compact and differentiated and torch.is_grad_enabled() and x.dtype != torch.float64
    handover = hand_over(feeding, x, dtype) if axes == 1 else None
    y, *parts = _NormFunction.apply(
        as_rows(x, axes),
        None if residual is None else as_rows(residual, axes),
        None if weight is None else _as_vector(weight, x),
        None if bias is None else _as_vector(bias, x),
        (eps, kind.centred, kind.zero_centred, dtype, compact),
        handover,
    )
    y, total = y.view(x.shape), x if residual is None else parts[-1].view(x.shape)
    return y if handover is None else handover.attach(y, parts[:6]), total


def _as_vector(parameter: Tensor, x: Tensor) -> Tensor:
    flat = parameter if parameter.ndim == 1 else parameter.flatten()
    return flat.float() if flat.dtype == torch.float64 and x.dtype != torch.float64 else flat


def norm_dtype(x: torch.dtype, weight: torch.dtype | None, rule: str, device: torch.device) -> torch.dtype:
    """The output's, from those of the input and the weight."""
    if rule == "torch" and device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        return torch.promote_types(x, torch.float32)
    if weight is None or rule in ("torch", "input"):
        return x
    return weight if rule == "weight" else torch.promote_types(x, weight)


def epsilon(kind: NormKind, dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if kind.eps is None else float(kind.eps)


def _check(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]
) -> None:
    require_floats("A fused norm", x, residual, weight, bias)
    if len(shape) == 0 or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise TensorError(
            f"An input of shape {tuple(x.shape)} must end in the normalised shape {tuple(shape)}."
        )
    for name, part, needed in (
        ("residual", residual, x.shape),
        ("weight", weight, shape),
        ("bias", bias, shape),
    ):
        if part is not None and tuple(part.shape) != tuple(needed):
            raise TensorError(
                f"The {name} has shape {tuple(part.shape)}, but the norm needs {tuple(needed)}."
            )
