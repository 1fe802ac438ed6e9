"""PyTorch's `scaled_dot_product_attention`, with the mask rules of Octavo's fused softmax."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def hiding(mask: Tensor) -> Tensor:
    """Return a float mask with −inf in place of its type's lowest number, which also means hidden."""
    return mask.masked_fill(mask <= torch.finfo(mask.dtype).min, -math.inf)


def stock_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    dropout: float = 0.0,
) -> Tensor:
    if mask is not None:
        mask = mask if mask.dtype == torch.bool else hiding(mask).to(q.dtype)
        if causal:  # PyTorch takes one or the other
            later = torch.ones((q.shape[2], k.shape[2]), dtype=torch.bool, device=q.device).triu(1)
            mask = mask & ~later if mask.dtype == torch.bool else torch.where(later, -math.inf, mask)
            causal = False
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
