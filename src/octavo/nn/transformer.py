"""A whole transformer block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.core.recipe import Recipe
from octavo.nn.attention import Attention
from octavo.nn.fused.consumers import feeding_for, is_unwatched, quantises
from octavo.nn.mlp import NormMLP
from octavo.nn.norm import Device, named_norm, norm_into


class TransformerLayer(nn.Module):
    """A pre-norm block: `x + attention(norm(x))`, and that plus its `mlp`. The options are its parts'."""

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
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
        activation: str = "gelu",
        norm: str = "layernorm",
        eps: float = 1e-5,
        zero_centered: bool = False,
        exact_activations: bool = False,
    ) -> None:
        super().__init__()
        self.dropout, self.exact_activations = dropout, exact_activations
        self.norm = named_norm(norm, hidden_size, eps, bias, zero_centered, device=device, dtype=dtype)
        self.attention = Attention(
            *(hidden_size, num_heads, bias, device, dtype),
            recipe=recipe,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            causal=causal,
            rotary_base=rotary_base,
            dropout=dropout,
            fp8_attention=fp8_attention,
        )
        self.mlp = NormMLP(
            *(hidden_size, ffn_size, bias, device, dtype),
            recipe=recipe,
            activation=activation,
            norm=norm,
            eps=eps,
            zero_centered=zero_centered,
            exact_activations=exact_activations,
        )

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, positions: Tensor | None = None
    ) -> Tensor:
        attention = self.attention
        # A hook, a wrapper or a subclass may read the input, or bring the weights, as FSDP's hook does.
        direct = type(attention).forward is Attention.forward and is_unwatched(attention)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj) if direct else ()
        compact = quantises(getattr(attention, "q_proj", None)) and not self.exact_activations
        normed, _ = norm_into(self.norm, input, None, feeding_for(projections, compact, only=True))
        mixed = F.dropout(attention(normed, mask, positions=positions), self.dropout, self.training)
        y, total = self.mlp(mixed, input)
        return total + F.dropout(y, self.dropout, self.training)
