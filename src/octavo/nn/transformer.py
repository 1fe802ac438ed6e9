"""A whole transformer block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.core.recipe import Recipe
from octavo.nn.attention import Attention
from octavo.nn.fused.consumers import consumers_of, quantises, runs_own_forward
from octavo.nn.mlp import NormMLP
from octavo.nn.norm import Device, named_norm, norm_into


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer: `h = x + attention(norm(x))`, and then `h + mlp(norm(h))`.

    Args:
        hidden_size: The width of the input and the output.
        ffn_size: The width of the MLP's activation.
        num_heads: The number of query heads.
        bias: Whether the linear layers and LayerNorms have biases.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.
        num_kv_heads: The number of key and value heads, which must divide `num_heads`. By default they are
            equal.
        head_dim: The width of a head. By default it is `hidden_size / num_heads`.
        causal: Whether a token attends only to itself and to earlier ones.
        rotary_base: The base of RoPE's frequencies, such as 10000. None turns RoPE off.
        dropout: The dropout probability of the attention weights and of both branches, in training.
        fp8_attention: Whether attention's own two GEMMs take E4M3 operands.
        activation: "gelu", "gelu_tanh", "relu", "srelu" or "silu", or the gated "swiglu", "geglu",
            "geglu_tanh", "reglu" or "sreglu".
        norm: "layernorm" or "rmsnorm".
        eps: Added to the norm's variance.
        zero_centered: Whether the norm's gain is `1 + weight`, with a weight that starts at zero.
        exact_activations: Whether to save activations for backward unrounded. By default they are saved in
            E4M3 if the recipe quantises.

    Raises:
        OctavoError: If the sizes do not divide, or the recipe or an option is invalid.
    """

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
        """Apply the layer.

        Args:
            input: A tensor of shape [batch, tokens, hidden_size].
            mask: Broadcasts to [batch, heads, tokens, tokens]. A bool mask is True where a token may attend,
                and a float mask is added to the scores.
            positions: Each token's position for RoPE, [tokens] or [batch, tokens]. By default they count from
                zero.

        Returns:
            A tensor in the shape of `input`.

        Raises:
            OctavoError: If a tensor has the wrong shape, type or device.
        """
        attention = self.attention
        # A hook, a wrapper or a subclass may read the input, or bring the weights, as FSDP's hook does.
        direct = type(attention).forward is Attention.forward and runs_own_forward(attention)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj) if direct else ()
        save_fp8 = quantises(getattr(attention, "q_proj", None)) and not self.exact_activations
        normed, _ = norm_into(self.norm, input, None, consumers_of(projections, save_fp8, only=True))
        attended = F.dropout(attention(normed, mask, positions=positions), self.dropout, self.training)
        y, total = self.mlp(attended, input)
        return total + F.dropout(y, self.dropout, self.training)
