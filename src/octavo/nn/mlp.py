"""Layers that begin with a norm. Between their GEMMs, only codes are written to memory."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import require_choice
from octavo.core.recipe import Recipe
from octavo.nn.fused.activation import ACTIVATIONS, GATED, activate
from octavo.nn.fused.consumers import Consumers, consumers_of, quantises
from octavo.nn.linear import Linear
from octavo.nn.norm import Device, named_norm, norm_into


def _only_into(layer: nn.Module, exact: bool) -> Consumers:
    """Describe an output that goes to `layer` and to nothing else."""
    return consumers_of([layer], quantises(layer) and not exact, only=True)


class NormLinear(nn.Module):
    """A norm and a linear layer, `linear(norm(x))`, like Transformer Engine's `LayerNormLinear`.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the linear layer and a LayerNorm have biases.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.
        norm: "layernorm" or "rmsnorm".
        eps: Added to the norm's variance.
        zero_centered: Whether the norm's gain is `1 + weight`, with a weight that starts at zero.
        exact_activations: Whether to save activations for backward unrounded. By default they are saved in
            E4M3 if the recipe quantises.

    Raises:
        OctavoError: If the recipe or the norm is unknown.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
        norm: str = "layernorm",
        eps: float = 1e-5,
        zero_centered: bool = False,
        exact_activations: bool = False,
    ) -> None:
        super().__init__()
        self.exact_activations = exact_activations
        self.norm = named_norm(norm, in_features, eps, bias, zero_centered, device=device, dtype=dtype)
        self.linear = Linear(in_features, out_features, bias, device, dtype, recipe=recipe)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        """Apply the norm and the linear layer.

        Args:
            input: A tensor of shape [..., in_features].
            residual: Added to `input` before the norm, in the same pass.

        Returns:
            The output or, with a `residual`, the pair of that and `input + residual`.
        """
        normed, total = norm_into(self.norm, input, residual, _only_into(self.linear, self.exact_activations))
        return self.linear(normed) if residual is None else (self.linear(normed), total)


class NormMLP(nn.Module):
    """A norm and an MLP, `fc2(activation(fc1(norm(x))))`, like Transformer Engine's `LayerNormMLP`.

    With a gated activation, `fc1` has `2 · ffn_size` rows, and the gate's come first.

    Args:
        hidden_size: The width of the input and the output.
        ffn_size: The width of the activation's output.
        bias: Whether the linear layers and a LayerNorm have biases.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.
        activation: "gelu", "gelu_tanh", "relu", "srelu" or "silu", or the gated "swiglu", "geglu",
            "geglu_tanh", "reglu" or "sreglu".
        norm: "layernorm" or "rmsnorm".
        eps: Added to the norm's variance.
        zero_centered: Whether the norm's gain is `1 + weight`, with a weight that starts at zero.
        exact_activations: Whether to save activations for backward unrounded. By default they are saved in
            E4M3 if the recipe quantises.

    Raises:
        OctavoError: If the recipe, the activation or the norm is unknown.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
        activation: str = "gelu",
        norm: str = "layernorm",
        eps: float = 1e-5,
        zero_centered: bool = False,
        exact_activations: bool = False,
    ) -> None:
        super().__init__()
        require_choice("activation", activation, ACTIVATIONS)
        self.activation, self.exact_activations = activation, exact_activations
        self.norm = named_norm(norm, hidden_size, eps, bias, zero_centered, device=device, dtype=dtype)
        self.fc1 = Linear(
            hidden_size, ffn_size * (1 + (activation in GATED)), bias, device, dtype, recipe=recipe
        )
        self.fc2 = Linear(ffn_size, hidden_size, bias, device, dtype, recipe=recipe)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        """Apply the norm and the MLP.

        Args:
            input: A tensor of shape [..., hidden_size].
            residual: Added to `input` before the norm, in the same pass.

        Returns:
            The output or, with a `residual`, the pair of that and `input + residual`.
        """
        normed, total = norm_into(self.norm, input, residual, _only_into(self.fc1, self.exact_activations))
        consumers = _only_into(self.fc2, self.exact_activations)
        y = self.fc2(activate(self.fc1(normed), None, None, self.activation, consumers))
        return y if residual is None else (y, total)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
