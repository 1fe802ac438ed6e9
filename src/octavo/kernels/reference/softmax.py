"""The definition of softmax(x · scale + mask), over the last axis of [batch, heads, queries, keys].

The arithmetic is float32. A mask broadcasts to that shape, and False, −inf or its type's lowest number hides
an entry. A row that is all hidden gives zeros.
"""

import math

import torch
from torch import Tensor

from octavo.kernels.common.fused import wide


def masked_scores(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = wide(x) * scale
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    elif mask is not None:
        scores = (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min, -math.inf)
    if causal:
        later = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores


def forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype) -> Tensor:
    scores = masked_scores(x, mask, scale, causal)
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0).to(dtype)


def backward(g: Tensor, y: Tensor, scale: float, causal: bool, dtype: torch.dtype) -> Tensor:
    """Return y · (g − sum(g · y)) · scale."""
    weighted = wide(g) * y
    grad = (weighted - y * weighted.sum(-1, keepdim=True)) * scale
    return (grad.tril() if causal else grad).to(dtype)
