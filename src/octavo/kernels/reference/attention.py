"""The definition of FP8 attention: both GEMMs take E4M3 operands, on [batch, heads, tokens, width].

Queries and keys have a scale for each token of each head, and values have one scale. Scores are float32. The
probabilities are rounded to E4M3 before they are normalised, so each row still adds up to one.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.kernels.common.fused import PROBABILITY_BITS
from octavo.kernels.common.operands import FLOAT32_TINY, Quantized
from octavo.kernels.reference.dequantize import dequantize
from octavo.kernels.reference.softmax import masked_scores

Weights = Callable[[Tensor, Tensor | None, float, bool], Tensor]


def rounded_weights(scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Return the softmax of the scores, with the numerators rounded to E4M3."""
    bits = masked_scores(scores, mask, scale, causal) / math.log(2)
    row_max = bits.amax(-1, keepdim=True).ceil().clamp(min=torch.finfo(bits.dtype).min)
    weights = (bits - row_max + PROBABILITY_BITS).exp2().to(torch.float8_e4m3fn).float()
    return weights / weights.sum(-1, keepdim=True).clamp(min=FLOAT32_TINY)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, weigh: Weights
) -> Tensor:
    """Attend for one sample and one group of heads at a time, so that the scores never exist whole."""
    batch, heads, queries, _ = q.shape
    group, out = heads // k.shape[1], q.new_empty((batch, queries, heads, v.shape[-1]))
    for sample in range(batch):
        for shared in range(k.shape[1]):
            own = slice(shared * group, (shared + 1) * group)
            scores = q[sample : sample + 1, own] @ k[sample, shared].T
            weights = weigh(scores, None if mask is None else mask[sample : sample + 1, own], scale, causal)
            out[sample, :, own] = (weights[0] @ v[sample, shared]).transpose(0, 1)
    return out


def forward(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    mask: Tensor | None,
    extents: tuple[int, int, int],
    scale: float,
    causal: bool,
    dtype: torch.dtype,
    *,
    decode: Callable[[Quantized], Tensor] = dequantize,
    weigh: Weights = rounded_weights,
) -> Tensor:
    """Return the output, [batch, queries, heads, width].

    The matrices have a row for each token of each head. `extents` counts samples, query heads and key heads.
    """
    batch, heads, shared_heads = extents
    queries = decode(q).unflatten(0, (batch, heads, -1))
    keys, values = (decode(part).unflatten(0, (batch, shared_heads, -1)) for part in (k, v))
    return attend(queries, keys, values, mask, scale, causal, weigh).to(dtype)
