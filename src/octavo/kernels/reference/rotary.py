"""Rotary positions: entries i and i + width/2 of each head turn together, in float32."""

import torch
from torch import Tensor

from octavo.kernels.common.fused import wide


def forward(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """x is [batch, tokens, heads, width]. The tables are [batch or 1, tokens, width or half of it]."""
    half = x.shape[-1] // 2
    first, second = wide(x[..., :half]), wide(x[..., half:])
    cos, sin = wide(cos[:, :, None]), wide(sin[:, :, None])
    low, high = -sin[..., :half], sin[..., sin.shape[-1] - half :]
    if transposed:  # which gives the gradient
        low, high = high, low
    turned = (
        first * cos[..., :half] + second * low,
        second * cos[..., cos.shape[-1] - half :] + first * high,
    )
    return torch.cat(turned, -1).to(x.dtype)


backward = forward  # told to take the transpose
