"""The names that scripts import from `transformer_engine.pytorch.attention`."""

from octavo.te.dot_product import DotProductAttention
from octavo.te.inference import InferenceParams
from octavo.te.multihead import MultiheadAttention
from octavo.te.rotary import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
]
