"""Decides which weights `convert(weights="fp8")` holds as FP8, and under which recipe their layers run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from octavo.conversion.survey import LayerInfo
from octavo.core.cast import Cast
from octavo.core.errors import UsageError
from octavo.core.presets import ROW
from octavo.core.recipe import Recipe
from octavo.kernels.common.adamw import BLOCK
from octavo.nn.fp8_parameter import can_swap, swap_in
from octavo.nn.linear import LinearForward
from octavo.nn.shards import is_dtensor
from octavo.ops.fp8_weight import BY_ROW, BY_TILE, RECIPE_SUFFIX, Fp8Weight, held_as_fp8

_FLOAT_SCALES = ("float32", "pow2")


def with_fp8_weights(recipe: Recipe) -> Recipe:
    """Return the recipe whose weight casts give what the held codes are. Raise if it has another format."""
    forward, backward = recipe.forward, recipe.grad_input
    x, w, g = forward.lhs, forward.rhs, backward.lhs
    if not (
        x
        and w
        and g
        and backward.rhs
        and w.format == backward.rhs.format == "e4m3"
        and {x.format, g.format} <= {"e4m3", "e5m2"}
        and all(cast.scale in _FLOAT_SCALES for cast in (x, w, g))
        and w.block in (None, ROW, BY_TILE.block)
        and not (forward.rotate or backward.rotate)
    ):
        raise UsageError(
            f"Weights are held as FP8 only under an FP8 recipe with a scale for each tensor, row or 128×128 "
            f"tile, which {recipe.name} is not; use fp8, fp8-delayed, fp8-rowwise or fp8-block."
        )
    stored = turned = BY_TILE
    if w.block != BY_TILE.block:
        stored, turned = BY_ROW, Cast("e4m3", None if g.block is None else ROW, "pow2")
    name = recipe.name.removesuffix(RECIPE_SUFFIX) + RECIPE_SUFFIX
    return replace(
        recipe, forward=replace(forward, rhs=stored), grad_input=replace(backward, rhs=turned), name=name
    )


def choose(
    model: nn.Module, recipes: Mapping[nn.Module, Recipe], layers: Iterable[LayerInfo]
) -> tuple[dict[nn.Module, Recipe], list[str]]:
    """Return the recipe of each converted layer whose weight can be held, and why each other's cannot."""
    # A layer that an override keeps in high precision keeps its weight too.
    casting = {module: recipe for module, recipe in recipes.items() if recipe.forward.rhs} or recipes
    wanted = {module: with_fp8_weights(recipe) for module, recipe in casting.items()}
    casts = defaultdict(set)  # how each parameter's owners would hold it
    for module in model.modules():
        for name, own in module._parameters.items():
            casts[id(own)].add(wanted[module].forward.rhs if name == "weight" and module in wanted else None)
    chosen, reasons = {}, []
    for layer in layers:
        if layer.module not in wanted:
            continue
        if reason := _obstacle(layer) or (
            len(casts[id(layer.weights[0])]) > 1 and "another kind of layer shares it"
        ):
            reasons.append(f"{layer.name!r}: {reason}")
        else:
            chosen[layer.module] = wanted[layer.module]
            _require_holdable(layer)
    return chosen, reasons


def _obstacle(layer: LayerInfo) -> str | None:
    if not isinstance(layer.module, LinearForward) and not (
        layer.adapter and layer.adapter.mixin is LinearForward
    ):
        return f"it is a {type(layer.module).__name__}, not an nn.Linear"
    if isinstance(layer.parent, nn.MultiheadAttention):
        return "MultiheadAttention reads it directly"
    (weight,) = layer.weights
    return (
        f"its width is not a multiple of {BLOCK}" if weight.shape[1] % BLOCK or not weight.numel() else None
    )


def _require_holdable(layer: LayerInfo) -> None:
    (weight,) = layer.weights
    if is_dtensor(weight):
        raise UsageError(
            f"The weight of {layer.name!r} is sharded, and one held as FP8 cannot be; drop weights='fp8'."
        )
    if weight.dtype not in (torch.float32, torch.bfloat16):
        raise UsageError(
            f"The weight of {layer.name!r} is {weight.dtype}, which Octavo's AdamW does not train; "
            "call model.bfloat16() or model.float() first."
        )
    if (
        type(weight) is not Fp8Weight
        and not weight.is_meta
        and not torch.stack(weight.detach().aminmax()).isfinite().all()
    ):
        raise UsageError(f"The weight of {layer.name!r} holds NaN or infinity; restore it before converting.")


def plan_swaps(
    layers: Iterable[LayerInfo], held: Mapping[nn.Module, Recipe]
) -> list[tuple[Tensor, bool | None]]:
    """Return each weight that must change, with whether it gets tiles, or None if it becomes plain again."""
    swaps = {}
    for layer in layers:
        weight, recipe = layer.weights[0], held.get(layer.module)
        tiled = None if recipe is None else recipe.forward.rhs == BY_TILE
        if tiled != (weight.is_tiled if isinstance(weight, Fp8Weight) else None):
            if not can_swap(weight):
                raise UsageError(
                    f"The weight of {layer.name!r} is still in use, by a view, an autograd graph or compiled "
                    "code; delete those, or call torch.compiler.reset(), first."
                )
            swaps[id(weight)] = weight, tiled
    return list(swaps.values())


def commit_swaps(swaps: list[tuple[Tensor, bool | None]]) -> None:
    """Change one weight at a time, so that both forms of only one exist."""
    for weight, tiled in swaps:
        with torch.inference_mode(False):
            values = weight.decoded() if isinstance(weight, Fp8Weight) else weight.data
        swap_in(weight, values if tiled is None else held_as_fp8(values, tiled))


def require_ordinary_weights(model: nn.Module, doing: str) -> None:
    if any(type(own) is Fp8Weight for own in model.parameters()):
        raise UsageError(f"{doing} would give up the weights that are held as FP8; call octavo.revert first.")
