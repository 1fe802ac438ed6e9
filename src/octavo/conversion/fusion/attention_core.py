"""An attention module's own code between its projections, for a caller that runs those itself.

The code is given `Projected` for its input. Its three projections are renamed to getters of that, and its
output layer to the identity. So masks, caches and the choice of attention kernel stay the library's.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo.nn.transformers_internals import Function, does_arithmetic, is_from, names_in, rebuilt

KNOWN_SOURCES = ("transformers.", "kernels.", "octavo.training.model")  # `kernels` wraps, if installed
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
# Code with no other names and no arithmetic only reshapes before RoPE, and returns what o_proj gives.
_HARMLESS = {
    *PROJECTIONS,
    *("shape", "view", "reshape", "transpose", "flatten", "contiguous", "head_dim", "_by_head", "_rotation"),
    *("apply_rotary_pos_emb", "_rotate", "update", "layer_idx", "getattr", "config", "_attn_implementation"),
    *("ALL_ATTENTION_FUNCTIONS", "get_interface", "eager_attention_forward"),
    *("F", "scaled_dot_product_attention"),
    *("training", "attention_dropout", "scaling", "sliding_window"),
}
_HEAD_NORMS = {"q_norm", "k_norm"}
_WITHOUT_ROPE = {"apply_rotary_pos_emb": lambda q, k, *_: (q, k), "_rotate": lambda x, *_: x}


class Projected(NamedTuple):
    shape: torch.Size  # of the module's input
    q: Tensor
    k: Tensor
    v: Tensor


class Core(NamedTuple):
    forward: Function
    leaves_rope: bool  # to the caller


class CoreNames:
    """What the renamed attributes are. `operator`'s callables cost no Python call."""

    _octavo_q_proj, _octavo_k_proj, _octavo_v_proj = map(operator.itemgetter, (1, 2, 3))
    _octavo_o_proj = staticmethod(lambda context: context)
    _octavo_rotation = staticmethod(lambda like: (None, None))


def core_of(cls: type[nn.Module], rotary: dict[str, Function]) -> Core | None:
    """`rotary` is the class's rotary function by name, in its fused form."""
    if not rotary or not is_from(cls.forward, *KNOWN_SOURCES):
        return None
    names = names_in(cls.forward)
    if does_arithmetic(cls.forward) or not set(PROJECTIONS) <= names <= _HARMLESS | _HEAD_NORMS:
        return None
    renamed, leaves_rope = {name: f"_octavo_{name}" for name in PROJECTIONS}, not names & _HEAD_NORMS
    if leaves_rope:
        rotary, renamed["_rotation"] = {name: _WITHOUT_ROPE[name] for name in rotary}, "_octavo_rotation"
    forward = rebuilt(cls.forward, rotary, renamed)
    return None if forward is None else Core(forward, leaves_rope)
