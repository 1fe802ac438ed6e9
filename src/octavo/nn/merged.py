"""Runs layers that share an input, such as q, k and v, as one GEMM.

Each layer is still called afterwards, so that its hooks run, and finds its output ready.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.nn.autograd import merged_linear
from octavo.nn.fused.consumers import has_pre_hook, is_plain
from octavo.nn.linear import LinearForward
from octavo.nn.prequantized_input import attach_outputs


def why_not_merged(layers: Sequence[Any]) -> str | None:
    """Return the reason why these layers cannot be one GEMM, or None if they can."""
    if not all(isinstance(layer, LinearForward) and "weight" in layer._parameters for layer in layers):
        return "not all of them are converted nn.Linear layers"
    if any(has_pre_hook(layer) for layer in layers):
        return "a hook runs before one of them"
    first, *others = [_kind(layer) for layer in layers]
    if any(kind != first for kind in others):
        return "they differ in recipe, input width, dtype, device, mode or requires_grad"
    if layers[0].recipe.forward.rhs is None:
        return "their recipe does not quantise weights"
    return None


def _kind(layer: Any) -> tuple[Any, ...]:
    weight, scaling = layer.weight, layer._scalings[0]
    saving = scaling.keeps_codes, scaling.keeps_weight_cast, weight.requires_grad
    return scaling.recipe_json, weight.shape[1:], weight.dtype, weight.device, layer.training, *saving


def merged_output(x: Tensor, layers: Sequence[Any]) -> Tensor | None:
    """Return the layers' outputs side by side along the last axis, or None if each must run by itself."""
    if why_not_merged(layers):
        return None
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    if not is_plain(x, *weights, *biases) or x.shape[-1:] != weights[0].shape[1:]:
        return None
    bias, given = None, [own for own in biases if own is not None]
    if given:
        pairs = list(zip(weights, biases, strict=True))
        if any(own is not None and own.shape != weight.shape[:1] for weight, own in pairs):
            return None
        bias = torch.cat(
            [given[0].new_zeros(weight.shape[0]) if own is None else own for weight, own in pairs]
        )
    scalings = [layer._scaling_for(weight) for layer, weight in zip(layers, weights, strict=True)]
    return merged_linear(x, weights, bias, scalings, layers[0].training)


def with_merged_outputs(x: Tensor, layers: Sequence[nn.Module]) -> Tensor | None:
    """Return an alias of `x` that carries the layers' outputs, or None if each must run by itself."""
    y = merged_output(x, layers)
    if y is None:
        return None
    weights: list[Any] = [layer.weight for layer in layers]
    # Copies, since the caller may view each in any shape or change it in place.
    parts = y.split([weight.shape[0] for weight in weights], -1)
    outputs = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    return attach_outputs(x.view_as(x), list(zip(layers, outputs, strict=True)))
