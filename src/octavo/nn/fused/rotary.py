"""RoPE under autograd."""

from typing import Any

import torch
from torch import Tensor

from octavo.nn.autograd import refuse_second_derivative
from octavo.nn.fused.consumers import backend_for, is_plain
from octavo.ops.rotary import rotary


class _RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.backend = backend_for(x)
        ctx.save_for_backward(cos, sin)
        return rotary(x, cos, sin, False, ctx.backend)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return rotary(g, *ctx.saved_tensors, True, ctx.backend), None, None


def can_apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not is_plain(x, cos, sin) or x.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape:
        return False
    batch, _, tokens, width = x.shape
    fits = len(cos) in (1, batch) and cos.shape[1] == tokens and width in (cos.shape[2], 2 * cos.shape[2])
    return fits and width % 2 == 0 and cos.device == x.device and not (cos.requires_grad or sin.requires_grad)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [batch, heads, tokens, width]. The tables are [batch or 1, tokens, width or half]."""
    return _RotaryFunction.apply(x.transpose(1, 2), cos, sin).transpose(1, 2)


def rope_tables(positions: Tensor, width: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines for [batch or 1, tokens] positions, so that any length works."""
    dtype = torch.promote_types(dtype, torch.float32)
    pairs = torch.arange(0, width, 2, device=positions.device, dtype=dtype)
    angles = positions.to(dtype)[..., None] * base ** (-pairs / width)
    return angles.cos(), angles.sin()
