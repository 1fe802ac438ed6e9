"""The definition of RoPE, in float32. Entries i and i + width/2 of each head form a pair (a, b).

(a, b) → (a · cos − b · sin, b · cos + a · sin)
"""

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
    halves = (
        first * cos[..., :half] + second * low,
        second * cos[..., cos.shape[-1] - half :] + first * high,
    )
    return torch.cat(halves, -1).to(x.dtype)


backward = forward  # called with `transposed=True`
