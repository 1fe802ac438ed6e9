"""Extracts the code between an attention module's projections, for a caller that runs those itself.

A copy of the module's `forward` is given a `Projected` as its input. In the copy, `q_proj`, `k_proj` and
`v_proj` are renamed to getters of that tuple, and `o_proj` to the identity. So the library's own code still
handles masks, KV caches and the choice of attention kernel.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo.nn.transformers_internals import Function, does_arithmetic, is_from, names_in, rebuilt

# The packages whose code may be copied. `kernels` decorates transformers' methods, if it is installed.
KNOWN_SOURCES = ("transformers.", "kernels.", "octavo.training.model")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
# Code that uses only these names, and no arithmetic, does nothing but reshape before RoPE, and returns the
# output of `o_proj` unchanged.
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
    """The outputs of the three projections, passed in place of the module's input."""

    shape: torch.Size  # the shape of the module's input
    q: Tensor
    k: Tensor
    v: Tensor


class Core(NamedTuple):
    """An attention module's `forward` without its projections."""

    forward: Function
    leaves_rope: bool  # whether the caller must apply RoPE to q and k first


class CoreNames:
    """Defines the attributes that a `Core` calls in place of the projections and the RoPE tables."""

    # `operator`'s callables cost no Python call.
    _octavo_q_proj, _octavo_k_proj, _octavo_v_proj = map(operator.itemgetter, (1, 2, 3))
    _octavo_o_proj = staticmethod(lambda context: context)
    _octavo_rotation = staticmethod(lambda like: (None, None))


def core_of(cls: type[nn.Module], rotary: dict[str, Function]) -> Core | None:
    """Return the class's `Core`, or None if its `forward` does more than project, apply RoPE and attend.

    `rotary` maps the name of the class's RoPE function to its fused form.
    """
    if not rotary or not is_from(cls.forward, *KNOWN_SOURCES):
        return None
    names = names_in(cls.forward)
    if does_arithmetic(cls.forward) or not set(PROJECTIONS) <= names <= _HARMLESS | _HEAD_NORMS:
        return None
    # Norms of q and k come before RoPE, so with those the module's own code must apply it.
    renamed, leaves_rope = {name: f"_octavo_{name}" for name in PROJECTIONS}, not names & _HEAD_NORMS
    if leaves_rope:
        rotary, renamed["_rotation"] = {name: _WITHOUT_ROPE[name] for name in rotary}, "_octavo_rotation"
    forward = rebuilt(cls.forward, rotary, renamed)
    return None if forward is None else Core(forward, leaves_rope)
