"""LayerNorm and RMSNorm under autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.errors import TensorError
from octavo.nn.autograd import refuse_second_derivative
from octavo.nn.fused.consumers import (
    Consumers,
    SharedCast,
    as_rows,
    backend_for,
    forward_outputs,
    op_arguments,
    require_floats,
    shared_cast_for,
)
from octavo.ops import norm as norm_ops


class NormKind(NamedTuple):
    """A norm's options, apart from its tensors."""

    shape: tuple[int, ...]
    eps: float | None
    centred: bool
    zero_centred: bool = False
    dtype_rule: str = "torch"  # the output's type: PyTorch's, or that of the "input", "weight" or "wider"


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: tuple[Any, ...],
        shared_cast: SharedCast | None,
    ) -> tuple[Tensor, ...]:
        eps, centred, zero_centred, dtype, save_fp8 = options
        backend = backend_for(x)
        total, moments, saved, y, *parts = norm_ops.forward(
            x, residual, weight, bias, *options, backend, *op_arguments(shared_cast, x)
        )
        ctx.save_for_backward(saved if save_fp8 else x if residual is None else total, moments, weight)
        ctx.options = eps, centred, zero_centred, x.dtype, save_fp8, backend
        ctx.summed = residual is not None
        ctx.dtypes = [
            part.dtype if part is not None and part.requires_grad else None for part in (weight, bias)
        ]
        results = forward_outputs(ctx, shared_cast, y, x.shape, dtype, parts)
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
    consumers: Consumers,
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, with its codes attached for `consumers`, and that sum."""
    _check(x, residual, weight, bias, kind.shape)
    if residual is not None and residual.dtype != x.dtype:
        x, residual = x + residual, None
    dtype = norm_dtype(x.dtype, None if weight is None else weight.dtype, kind.dtype_rule, x.device)
    eps, axes = epsilon(kind, x.dtype), len(kind.shape)
    differentiated = any(part is not None and part.requires_grad for part in (x, residual, weight, bias))
    save_fp8 = consumers.save_fp8 and differentiated and torch.is_grad_enabled() and x.dtype != torch.float64
    shared_cast = shared_cast_for(consumers, x, dtype) if axes == 1 else None
    y, *parts = _NormFunction.apply(
        as_rows(x, axes),
        None if residual is None else as_rows(residual, axes),
        None if weight is None else _as_vector(weight, x),
        None if bias is None else _as_vector(bias, x),
        (eps, kind.centred, kind.zero_centred, dtype, save_fp8),
        shared_cast,
    )
    y, total = y.view(x.shape), x if residual is None else parts[-1].view(x.shape)
    return y if shared_cast is None else shared_cast.attach(y, parts[:6]), total


def _as_vector(parameter: Tensor, x: Tensor) -> Tensor:
    flat = parameter if parameter.ndim == 1 else parameter.flatten()
    return flat.float() if flat.dtype == torch.float64 and x.dtype != torch.float64 else flat


def norm_dtype(x: torch.dtype, weight: torch.dtype | None, rule: str, device: torch.device) -> torch.dtype:
    """Return the output's type, from those of the input and the weight."""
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
