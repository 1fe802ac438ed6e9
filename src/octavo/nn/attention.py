"""Self-attention with grouped queries and RoPE."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError, require_integer
from octavo.core.recipe import Recipe
from octavo.nn.fused.attention import AttentionOptions, attend
from octavo.nn.fused.consumers import consumers_of, prequantized
from octavo.nn.fused.rotary import apply_rope, rope_tables
from octavo.nn.linear import Linear
from octavo.nn.norm import Device
from octavo.nn.prequantized_input import already_saved

_MOST = 2**31


class Attention(nn.Module):
    """Multi-head self-attention whose four projections run under a recipe.

    The q, k and v projections share one cast of their input.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The number of query heads.
        bias: Whether the projections have biases.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.
        num_kv_heads: The number of key and value heads, which must divide `num_heads`. By default they are
            equal.
        head_dim: The width of a head. By default it is `hidden_size / num_heads`.
        causal: Whether a token attends only to itself and to earlier ones.
        rotary_base: The base of RoPE's frequencies, such as 10000. None turns RoPE off.
        dropout: The dropout probability of the attention weights, in training.
        fp8_attention: Whether attention's own two GEMMs take E4M3 operands.

    Raises:
        OctavoError: If the sizes do not divide, or the recipe or an option is invalid.
    """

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
                f"RoPE needs an even head_dim and a positive rotary_base, "
                f"not {self.head_dim} and {rotary_base}."
            )
        if not 0 <= dropout <= 1:
            raise UsageError(f"dropout is a probability from 0 to 1, not {dropout!r}.")
        self.causal, self.rotary_base, self.dropout = causal, rotary_base, dropout
        self.fp8_attention, shared = fp8_attention, (bias, device, dtype)
        self.q_proj = Linear(hidden_size, num_heads * self.head_dim, *shared, recipe=recipe)
        self.k_proj = Linear(hidden_size, num_kv_heads * self.head_dim, *shared, recipe=recipe)
        self.v_proj = Linear(hidden_size, num_kv_heads * self.head_dim, *shared, recipe=recipe)
        self.o_proj = Linear(num_heads * self.head_dim, hidden_size, *shared, recipe=recipe)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        need_weights: bool = False,
    ) -> Any:
        """Attend over the tokens of each sample.

        Args:
            input: A tensor of shape [batch, tokens, hidden_size].
            mask: Broadcasts to [batch, heads, tokens, tokens]. A bool mask is True where a token may attend,
                and a float mask is added to the scores.
            positions: Each token's position for RoPE, [tokens] or [batch, tokens]. By default they count from
                zero.
            need_weights: Whether to return the attention probabilities too, which takes a slower route.

        Returns:
            A tensor like `input` or, with `need_weights`, the pair of that and [batch, heads, tokens,
            tokens].

        Raises:
            OctavoError: If a tensor has the wrong shape, type or device.
        """
        if input.ndim != 3:
            raise TensorError(f"Attention takes [batch, tokens, features], not shape {tuple(input.shape)}.")
        projections = (self.q_proj, self.k_proj, self.v_proj)
        x = prequantized(input, consumers_of(projections))
        q, k, v = (self._by_head(project(x)) for project in projections)
        if self.rotary_base is not None:
            tables = rope_tables(_positions(positions, input), self.head_dim, self.rotary_base, q.dtype)
            q, k = apply_rope(q, *tables), apply_rope(k, *tables)
        options = AttentionOptions(
            None, self.causal, self.dropout if self.training else 0.0, self.fp8_attention, need_weights
        )
        attended, weights = attend(q, k, v, mask, options)
        attended = attended.transpose(1, 2).flatten(2)
        y = self.o_proj(
            already_saved(attended) if not (options.fp8 or options.dropout or need_weights) else attended
        )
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
