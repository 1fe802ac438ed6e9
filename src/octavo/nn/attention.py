"""Self-attention with grouped queries and rotary positions."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError, require_integer
from octavo.core.recipe import Recipe
from octavo.nn.fused.attention import Attending, attend
from octavo.nn.fused.consumers import feeding_for, shared
from octavo.nn.fused.rotary import rotate, rotation_tables
from octavo.nn.linear import Linear
from octavo.nn.norm import Device
from octavo.nn.prequantized_input import already_saved

_MOST = 2**31


class Attention(nn.Module):
    """From and to [batch, tokens, hidden_size]. The three projections share one cast of the input."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        rotary_base: float | None = None,
        dropout: float = 0.0,
        fp8_attention: bool = False,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        require_integer("num_heads", num_heads, 1, _MOST)
        require_integer("num_kv_heads", num_kv_heads, 1, num_heads)
        if num_heads % num_kv_heads:
            raise UsageError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}.")
        if head_dim is None and hidden_size % num_heads:
            raise UsageError(
                f"num_heads={num_heads} must divide hidden_size={hidden_size}; or give head_dim."
            )
        self.head_dim = hidden_size // num_heads if head_dim is None else head_dim
        require_integer("head_dim", self.head_dim, 1, _MOST)
        if rotary_base is not None and (self.head_dim % 2 or not rotary_base > 0):
            raise UsageError(
                f"Rotary positions need an even head_dim and a positive base, "
                f"not {self.head_dim} and {rotary_base}."
            )
        if not 0 <= dropout <= 1:
            raise UsageError(f"dropout is a probability from 0 to 1, not {dropout!r}.")
        self.causal, self.rotary_base, self.dropout = causal, rotary_base, dropout
        self.fp8_attention, options = fp8_attention, (bias, device, dtype)
        self.q_proj = Linear(hidden_size, num_heads * self.head_dim, *options, recipe=recipe)
        self.k_proj = Linear(hidden_size, num_kv_heads * self.head_dim, *options, recipe=recipe)
        self.v_proj = Linear(hidden_size, num_kv_heads * self.head_dim, *options, recipe=recipe)
        self.o_proj = Linear(num_heads * self.head_dim, hidden_size, *options, recipe=recipe)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        need_weights: bool = False,
    ) -> Any:
        """`mask` broadcasts to [batch, heads, tokens, tokens]. `need_weights` gives the probabilities too."""
        if input.ndim != 3:
            raise TensorError(f"Attention takes [batch, tokens, features], not shape {tuple(input.shape)}.")
        projections = (self.q_proj, self.k_proj, self.v_proj)
        x = shared(input, feeding_for(projections))
        q, k, v = (self._by_head(project(x)) for project in projections)
        if self.rotary_base is not None:
            tables = rotation_tables(_positions(positions, input), self.head_dim, self.rotary_base, q.dtype)
            q, k = rotate(q, *tables), rotate(k, *tables)
        how = Attending(
            None, self.causal, self.dropout if self.training else 0.0, self.fp8_attention, need_weights
        )
        mixed, weights = attend(q, k, v, mask, how)
        mixed = mixed.transpose(1, 2).flatten(2)
        y = self.o_proj(already_saved(mixed) if not (how.fp8 or how.dropout or need_weights) else mixed)
        return (y, weights) if need_weights else y

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (x.shape[2] // self.head_dim, self.head_dim)).transpose(1, 2)


def _positions(given: Tensor | None, x: Tensor) -> Tensor:
    batch, tokens, _ = x.shape
    if given is None:
        return torch.arange(tokens, device=x.device)[None]
    if tuple(given.shape) not in ((tokens,), (1, tokens), (batch, tokens)):
        raise TensorError(
            f"positions must have shape ({tokens},) or ({batch}, {tokens}), not {tuple(given.shape)}."
        )
    return (given[None] if given.ndim == 1 else given).to(x.device)
