"""Attention on [batch, heads, tokens, width]: in PyTorch's fused kernels, in FP8, or unfused."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.core.errors import TensorError, UsageError
from octavo.kernels.common.sdpa import stock_attention
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.autograd import refuse_second_derivative
from octavo.nn.fused.consumers import require_floats
from octavo.nn.fused.softmax import check_mask, softmax
from octavo.ops import attention as attention_ops


class AttentionOptions(NamedTuple):
    scale: float | None = None
    causal: bool = False
    dropout: float = 0.0
    fp8: bool = False
    probabilities: bool = False
    softcap: float = 0.0  # if positive, scaled scores s become softcap · tanh(s / softcap) before the mask
    capped_bias: Tensor | None = None  # joins the scaled scores before the softcap


class _Fp8Function(torch.autograd.Function):
    """FP8 attention, which saves only codes. Backward attends to their values again, in PyTorch's kernels."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        backend, cast = backend_name(q.device), attention_ops.cast
        parts = [*cast(q, True, backend), *cast(k, True, backend), *cast(v, False, backend)]
        ctx.save_for_backward(mask, *parts)
        ctx.options, ctx.backend = options, backend
        return attention_ops.forward(parts, mask, options.scale, options.causal, q.dtype, backend)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        mask, *parts = ctx.saved_tensors
        scale, causal = ctx.options.scale, ctx.options.causal
        return *attention_ops.backward(g, parts, mask, scale, causal, ctx.backend), None, None


def _rounded(x: Tensor, by_row: bool) -> Tensor:
    """Return the values of x's codes, with a straight-through gradient."""
    backend = backend_name(x.device)
    parts = attention_ops.cast(x.detach(), by_row, backend)
    return attention_ops.values(*parts, x.dtype, backend) + (x - x.detach())


def _with_probabilities(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Attend with separate GEMMs, for when the probabilities are wanted or no fused kernel fits."""
    assert options.scale is not None
    if options.fp8:
        q, k, v = _rounded(q, True), _rounded(k, True), _rounded(v, False)
    (batch, heads, queries, _), (_, shared, keys, width) = q.shape, v.shape
    # A group's heads stand one under another, so keys and values are not repeated.
    stacked = (batch, shared, heads // shared * queries)
    scores = (q.reshape(*stacked, q.shape[3]) @ k.transpose(2, 3)).view(batch, heads, queries, keys)
    scale, dtype = options.scale, scores.dtype
    if options.softcap:
        scores = scores.to(torch.promote_types(dtype, torch.float32)) * (scale / options.softcap)
        if options.capped_bias is not None:
            scores = scores + options.capped_bias / options.softcap
        scores, scale = scores.tanh(), options.softcap
    weights = F.dropout(softmax(scores, mask, scale, options.causal, dtype), options.dropout)
    if options.fp8:
        weights = _rounded(weights, True)
    return (weights.reshape(*stacked, keys) @ v).view(batch, heads, queries, width), weights


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and the probabilities if they are asked for."""
    _check(q, k, v, mask, options)
    kind = q.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and q.dtype != torch.float64:
        q, k, v = (part.to(torch.get_autocast_dtype(kind)) for part in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TensorError(
            f"Queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}; give them one type."
        )
    if type(options.scale) is not float:
        scale = 1 / math.sqrt(max(q.shape[3], 1)) if options.scale is None else float(options.scale)
        options = options._replace(scale=scale)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    learned_mask = mask is not None and mask.requires_grad
    beyond_fp8_kernel = options.dropout > 0 or learned_mask or q.dtype == torch.float64
    if options.probabilities or options.softcap or (options.fp8 and beyond_fp8_kernel):
        out, weights = _with_probabilities(q, k, v, mask, options)
        return out, weights if options.probabilities else None
    if options.fp8:
        return _Fp8Function.apply(q, k, v, mask, options).transpose(1, 2), None
    return stock_attention(q, k, v, mask, options.scale, options.causal, options.dropout), None


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> None:
    require_floats("Attention", q, k, v)
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not fits or k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise TensorError(
            "Attention takes [batch, heads, tokens, width], with key heads that divide the query heads; got "
            f"queries {tuple(q.shape)}, keys {tuple(k.shape)} and values {tuple(v.shape)}."
        )
    if mask is not None:
        check_mask(mask, (*q.shape[:3], k.shape[2]), q.device)
    if not 0 <= options.dropout <= 1:
        raise UsageError(f"Dropout is a probability from 0 to 1, not {options.dropout!r}.")
