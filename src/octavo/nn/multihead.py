"""`torch.nn.MultiheadAttention` with its projections under a recipe, and plain attention between them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from octavo.core.errors import TensorError
from octavo.nn.autograd import linear
from octavo.nn.layer import RecipeLayer


class MultiheadAttentionForward(RecipeLayer, nn.MultiheadAttention):
    """The forward pass that `convert` mixes into `nn.MultiheadAttention`.

    It calls `out_proj`, whose weight PyTorch only reads, so that layer is converted by itself.
    """

    @classmethod
    def _linear_maps(cls, layer: nn.Module) -> dict[str, str]:
        return {
            name: "in_proj_weight" if layer._qkv_same_embed_dim else f"{name[0]}_proj_weight"
            for name in ("query", "key", "value")
        }

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise TensorError(
                "is_causal is only a hint about attn_mask; pass the mask too, as made by "
                "nn.Transformer.generate_square_subsequent_mask."
            )
        q, k, v = [self._split_heads(part) for part in self._project(query, key, value)]
        mask = self._joined_mask(attn_mask, key_padding_mask, q, k, batched=query.ndim == 3)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and (self.bias_k is not None or self.add_zero_attn):
            mask = pad(mask, (0, k.shape[2] - mask.shape[-1]))
        dropout_p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * math.sqrt(1 / self.head_dim)) @ k.mT
            weights = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
            attended = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights.squeeze(0)
        else:
            causal = is_causal and key_padding_mask is None
            attended = scaled_dot_product_attention(q, k, v, None if causal else mask, dropout_p, causal)
        if query.ndim == 2:
            return self.out_proj(attended.squeeze(0).transpose(0, 1).flatten(1)), weights
        # The result lies as PyTorch's does, length first, so a dropout after it draws the same mask.
        y = self.out_proj(attended.permute(2, 0, 1, 3).flatten(2))
        return y.transpose(0, 1) if self.batch_first else y, weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return q, k and v. Those with one input and one weight are one GEMM, under the first's scales."""
        packed = self._qkv_same_embed_dim
        if packed and key is value:
            runs = [(query, 0, 3)] if query is key else [(query, 0, 1), (key, 1, 2)]
        else:
            runs = [(query, 0, 1), (key, 1, 1), (value, 2, 1)]
        projected: list[Tensor] = []
        for x, first, count in runs:
            whole = self.in_proj_weight if packed else getattr(self, f"{'qkv'[first]}_proj_weight")
            rows = slice(first * self.embed_dim, (first + count) * self.embed_dim)
            weight = whole[rows] if packed and count < 3 else whole
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            y = linear(x, weight, bias, self._scaling_for(whole, first), self.training)
            projected += y.unflatten(-1, (count, self.embed_dim)).unbind(-2)
        return projected

    def _split_heads(self, x: Tensor) -> Tensor:
        """Return x as [batch, heads, length, head size]."""
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _extended(self, x: Tensor, learned: Any) -> Tensor:
        """Append the learned key or value and the zero one, if the layer has them."""
        if learned is not None:
            last = learned.to(x.dtype).view(1, self.num_heads, 1, self.head_dim)
            x = torch.cat((x, last.expand(x.shape[0], -1, -1, -1)), 2)
        return pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _joined_mask(
        self, by_pair: Tensor | None, by_key: Tensor | None, q: Tensor, k: Tensor, batched: bool
    ) -> Tensor | None:
        """Return both masks as one tensor to add to the scores."""
        (batch, heads, queries, _), keys, mask = q.shape, k.shape[2], None
        if by_pair is not None:
            shape = (queries, keys) if by_pair.ndim == 2 else (batch * heads, queries, keys)
            mask = _additive("attn_mask", by_pair, shape, q.dtype)
            mask = mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
        if by_key is not None:
            padding = _additive("key_padding_mask", by_key, (batch, keys) if batched else (keys,), q.dtype)
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.is_nested or key.is_nested or value.is_nested:
            raise TensorError(
                "A converted layer takes dense tensors, not nested ones; pad the input. If an "
                "nn.TransformerEncoder nested it, call convert on that encoder, with skip= for other layers."
            )
        batch_axis = 0 if self.batch_first else 1
        if (
            query.ndim not in (2, 3)
            or key.ndim != query.ndim
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[batch_axis] != key.shape[batch_axis])
        ):
            raise TensorError(
                f"Query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
                f"{tuple(value.shape)}; they need 2 or 3 axes and one batch size, and as many keys as values."
            )


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TensorError(
            f"{name} is {mask.dtype} {tuple(mask.shape)}, but must be boolean or floating-point, "
            f"of shape {shape}."
        )
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
