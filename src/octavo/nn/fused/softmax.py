"""Scaled, masked softmax under autograd."""

from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import TensorError
from octavo.kernels.common.sdpa import hiding
from octavo.nn.autograd import refuse_second_derivative
from octavo.nn.fused.consumers import backend_for, require_floats
from octavo.ops import softmax as softmax_ops


class _SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype
    ) -> Tensor:
        backend = backend_for(x)
        y = softmax_ops.forward(x, mask, scale, causal, dtype, backend)
        ctx.save_for_backward(y)
        ctx.options = (scale, causal, x.dtype, backend)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return softmax_ops.backward(g, *ctx.saved_tensors, *ctx.options), None, None, None, None


def check_mask(mask: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TensorError(
            f"A mask is a bool tensor (True keeps) or a float one to add, not {given}; use .bool()."
        )
    if mask.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise TensorError(f"A mask of shape {tuple(mask.shape)} does not broadcast to {tuple(shape)}.")
    if mask.device != device:
        raise TensorError(f"The mask is on {mask.device} but the scores are on {device}; move it with .to().")


def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype) -> Tensor:
    """Return softmax(x · scale + mask) over the last axis."""
    require_floats("A fused softmax", x)
    check_mask(mask, x.shape, x.device)
    if causal and x.ndim < 2:
        raise TensorError(
            f"A causal mask needs axes for queries and keys, but the shape is {tuple(x.shape)}."
        )
    if dtype == torch.float64:
        x = x.double()
    if mask is not None and mask.requires_grad:  # a learned bias, whose gradient autograd must sum
        x, mask, scale = x * scale + hiding(mask), None, 1.0
    shape = x.shape
    if x.ndim > 4 and mask is not None:
        mask = mask.expand(*shape[:-3], *(1, 1, 1, *mask.shape)[-3:]).flatten(0, -4)
    y = _SoftmaxFunction.apply(
        x.flatten(0, -4) if x.ndim > 4 else x[(None,) * (4 - x.ndim)],
        None if mask is None else mask[(None,) * (4 - mask.ndim)],
        float(scale),
        causal,
        dtype,
    )
    return y.view(shape)
