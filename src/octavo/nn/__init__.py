"""Layers that train in low precision, and the machinery that `convert` mixes into PyTorch's own layers."""

from octavo.nn import functional
from octavo.nn.attention import Attention
from octavo.nn.grouped import GroupedLinear
from octavo.nn.linear import Linear
from octavo.nn.mlp import NormLinear, NormMLP
from octavo.nn.norm import LayerNorm, RMSNorm
from octavo.nn.transformer import TransformerLayer

__all__ = [
    "Attention",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "NormLinear",
    "NormMLP",
    "RMSNorm",
    "TransformerLayer",
    "functional",
]
