"""Bias and activation under autograd."""

from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import TensorError, require_choice
from octavo.kernels.common.fused import FUNCTIONS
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
from octavo.ops import activation as activation_ops

GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "sreglu": "srelu"}
ACTIVATIONS = (*FUNCTIONS, *GATED)


class _ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        bias: Tensor | None,
        kind: tuple[str, bool, bool],
        shared_cast: SharedCast | None,
    ) -> tuple[Tensor, ...]:
        (_, gated, save_fp8), backend = kind, backend_for(x)
        codes, scales, y, *parts = activation_ops.forward(
            x, up, bias, *kind, backend, *op_arguments(shared_cast, x)
        )
        ctx.save_for_backward(*((codes, scales, None) if save_fp8 else (x, up, bias)))
        packed = gated and up is None
        ctx.options, ctx.has_up = (*kind, backend, packed), up is not None
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        return forward_outputs(ctx, shared_cast, y, (x.shape[0], x.shape[1] // (1 + packed)), x.dtype, parts)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        if g is None:
            return (None,) * 5
        grad, grad_up = activation_ops.backward(g, *ctx.saved_tensors, *ctx.options)
        grad_bias = None
        if ctx.bias_dtype is not None:
            sums = torch.promote_types(g.dtype, torch.float32)
            grad_bias = torch.cat([part.sum(0, dtype=sums) for part in (grad, grad_up)[: 1 + ctx.has_up]])
            grad_bias = grad_bias.to(ctx.bias_dtype)
        return grad, grad_up if ctx.has_up else None, grad_bias, None, None


def activate(x: Tensor, up: Tensor | None, bias: Tensor | None, name: str, consumers: Consumers) -> Tensor:
    """Return the named activation of `x + bias`, gated by `up`, with its codes attached for `consumers`."""
    width = _checked_width(x, up, bias, name)
    if up is not None and up.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, up.dtype)
        x, up = x.to(dtype), up.to(dtype)
    if bias is not None and bias.dtype == torch.float64:
        bias = bias.to(torch.promote_types(x.dtype, torch.float32))
    differentiated = any(part is not None and part.requires_grad for part in (x, up, bias))
    save_fp8 = consumers.save_fp8 and differentiated and torch.is_grad_enabled() and x.dtype != torch.float64
    kind = GATED.get(name, name), name in GATED, save_fp8
    shared_cast = shared_cast_for(consumers, x, x.dtype)
    y, *parts = _ActivationFunction.apply(
        as_rows(x), None if up is None else as_rows(up), bias, kind, shared_cast
    )
    y = y.view(*x.shape[:-1], width)
    return y if shared_cast is None else shared_cast.attach(y, parts)


def _checked_width(x: Tensor, up: Tensor | None, bias: Tensor | None, name: str) -> int:
    """Check the arguments, and return the width of the output."""
    require_choice("activation", name, ACTIVATIONS)
    require_floats("A fused activation", x, up, bias)
    if x.ndim == 0:
        raise TensorError("A fused activation needs at least one axis; use .unsqueeze(0).")
    if up is not None and (name not in GATED or up.shape != x.shape):
        raise TensorError(
            f"`up` is for a gated activation, and has the gate's shape; {name} was given shapes "
            f"{tuple(x.shape)} and {tuple(up.shape)}."
        )
    packed = name in GATED and up is None
    if packed and x.shape[-1] % 2:
        raise TensorError(
            f"{name} halves the last axis, which must be even, not {x.shape[-1]}; or pass `up`."
        )
    width = x.shape[-1] // (1 + packed)
    if bias is not None and bias.shape != (width * (1 + (name in GATED)),):
        raise TensorError(
            f"The bias has shape {tuple(bias.shape)}, but {name} needs ({width * (1 + (name in GATED))},)."
        )
    return width
