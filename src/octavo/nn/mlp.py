"""Layers that begin with a norm. Between their products only codes are written."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import require_choice
from octavo.core.recipe import Recipe
from octavo.nn.fused.activation import ACTIVATIONS, GATED, activate
from octavo.nn.fused.consumers import Feeding, feeding_for, quantises
from octavo.nn.linear import Linear
from octavo.nn.norm import Device, named_norm, norm_into


def _only_into(layer: nn.Module, exact: bool) -> Feeding:
    return feeding_for([layer], quantises(layer) and not exact, only=True)


class NormLinear(nn.Module):
    """`linear(norm(x))`. With a `residual` it reads `x + residual`, and gives that sum too."""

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
        normed, total = norm_into(self.norm, input, residual, _only_into(self.linear, self.exact_activations))
        return self.linear(normed) if residual is None else (self.linear(normed), total)


class NormMLP(nn.Module):
    """`fc2(activation(fc1(norm(x))))`, with `NormLinear`'s `residual`. A gate's rows come first."""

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
        normed, total = norm_into(self.norm, input, residual, _only_into(self.fc1, self.exact_activations))
        feeding = _only_into(self.fc2, self.exact_activations)
        y = self.fc2(activate(self.fc1(normed), None, None, self.activation, feeding))
        return y if residual is None else (y, total)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
