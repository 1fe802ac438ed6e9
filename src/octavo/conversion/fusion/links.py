"""Finds the layers that consume each norm's or activation's output, in the block layouts that Octavo knows.

Such a link only lets the fused op cast its output in advance. A layer uses the codes that are attached to the
very tensor that it is given, and otherwise casts for itself. So a wrong link costs time and never changes a
result.
"""

from collections.abc import Iterator

from torch import nn

from octavo.conversion.fusion.attention import projections
from octavo.conversion.fusion.mlps import GATED_LAYERS, base_layer, is_gated_mlp

# Paths within a block: the possible norms, of which the first that exists counts, and their consumer.
_NORMS = (
    (("input_layernorm",), "self_attn"),
    (("pre_feedforward_layernorm", "post_attention_layernorm"), "mlp"),
    (("ln_1",), "attn"),
    (("ln_2",), "mlp.c_fc"),
    (("attention.output.LayerNorm",), "intermediate.dense"),
)
_ACTIVATIONS = (
    ("act", "c_proj"),
    ("intermediate.intermediate_act_fn", "output.dense"),
    ("activation_fn", "fc2"),
    ("act", "dense_4h_to_h"),
)

Link = tuple[nn.Module, tuple[nn.Module, ...]]


def _at(module: nn.Module, path: str) -> nn.Module | None:
    """Return the submodule at a dotted path, or None."""
    head, _, tail = path.partition(".")
    child = module._modules.get(head)
    return _at(child, tail) if child is not None and tail else child


def input_consumers(module: nn.Module) -> tuple[nn.Module, ...]:
    """Return the layers that are given the module's own input. A plain layer is its own consumer."""
    gated = [module.get_submodule(name) for name in GATED_LAYERS[:2]] if is_gated_mlp(module) else None
    return tuple(map(base_layer, gated or projections(module) or [module]))


def norm_links(block: nn.Module) -> Iterator[Link]:
    """Yield each norm of `block` with the layers that consume its output."""
    if "post_feedforward_layernorm" in block._modules and "pre_feedforward_layernorm" not in block._modules:
        return  # a post-norm block, in which no layer consumes a norm's output directly
    for paths, consumer_path in _NORMS:
        norms = [norm for path in paths if (norm := _at(block, path)) is not None]
        consumer = _at(block, consumer_path)
        if norms and consumer is not None:
            yield norms[0], input_consumers(consumer)


def activation_links(block: nn.Module) -> Iterator[Link]:
    """Yield each activation of `block` with the layer that consumes its output."""
    for path, consumer_path in _ACTIVATIONS:
        activation, consumer = _at(block, path), _at(block, consumer_path)
        if activation is not None and consumer is not None:
            yield activation, (base_layer(consumer),)
