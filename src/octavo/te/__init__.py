"""Transformer Engine 2.20's PyTorch API on Octavo's ops: `import octavo.te as te`.

The classes take Transformer Engine's arguments, in its order. Each docstring lists which of them are
supported, which are ignored because they change no result here, and which are refused with a `UsageError`
unless they have their default value.
"""

from types import SimpleNamespace

from octavo.te import optimizers, recipe
from octavo.te.attention import DotProductAttention
from octavo.te.context import autocast, checkpoint, fp8_autocast
from octavo.te.graph import make_graphed_callables
from octavo.te.linear import GroupedLinear, LayerNormLinear, LayerNormMLP, Linear
from octavo.te.multihead import MultiheadAttention
from octavo.te.norm import LayerNorm, RMSNorm
from octavo.te.rotary import RotaryPositionEmbedding
from octavo.te.transformer import TransformerLayer

common = SimpleNamespace(recipe=recipe)  # scripts also spell it te.common.recipe

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "fp8_autocast",
    "make_graphed_callables",
    "optimizers",
    "recipe",
]
