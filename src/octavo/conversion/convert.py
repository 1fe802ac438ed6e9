"""Implements `convert` and `revert`. Every change is planned before the first one is made."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from octavo.conversion import fp8_weights
from octavo.conversion.fast_paths import settle_fast_paths
from octavo.conversion.fusion import fusion_plan as fusion
from octavo.conversion.packing import add_decoding_steps, remove_decoding_steps, unpack
from octavo.conversion.patterns import checked_patterns, matches
from octavo.conversion.summary import REASON_ATTRIBUTE, execution
from octavo.conversion.survey import LayerInfo, survey
from octavo.conversion.swap import class_with, class_without, set_class
from octavo.core import presets
from octavo.core.errors import UsageError, require_choice, require_flag
from octavo.core.recipe import Recipe
from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling.state import Scaling
from octavo.ops.linear import can_keep_weight_cast

Model = TypeVar("Model", bound=nn.Module)
Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]

SKIPPED, LEFT_OUT = "skipped", "left out by overrides"


@dataclass(frozen=True)
class _Change:
    """The class and scaling state that one module is to get, or the reason why it stays unconverted."""

    module: nn.Module
    cls: type[nn.Module]
    scalings: tuple[Scaling, ...] = ()  # empty for a module that ends up unconverted
    reason: str | None = None


def convert(
    model: Model,
    recipe: str | Recipe = "fp8",
    *,
    skip: Skip = (),
    overrides: Mapping[str, str | Recipe | None] | None = None,
    fuse: bool = False,
    strict: bool = False,
    fuse_loss: bool = False,
    fp8_attention: bool = False,
    exact_activations: bool = False,
    merge_projections: bool = False,
    keep_weight_casts: bool = False,
    weights: str | None = None,
    all_convolutions: bool = False,
) -> Model:
    """Make the model's GEMMs run in low precision, in place.

    Each layer keeps its parameters, hooks and `state_dict` keys. Embeddings stay in full precision. So do
    output heads, expert routers and LoRA adapters, unless `overrides` names them. Converting again replaces
    the earlier recipes and options. A call that fails changes nothing.

    Args:
        model: The module to convert.
        recipe: A `Recipe`, or the name of a preset from `octavo.RECIPES`.
        skip: The modules to leave alone, as one or more glob patterns, or as a function of (name, module)
            that returns True for them. A pattern that matches a module covers everything inside it.
        overrides: Maps glob patterns to other recipes, or to None for no conversion. The last match wins, and
            `skip` wins over all.
        fuse: Whether to replace norms, activations, gated MLPs and RoPE with fused ops, and to share one cast
            of the input among q, k and v.
        strict: Whether to raise instead of emulating a recipe, passing over a layer or warning.
        fuse_loss: Whether a causal Hugging Face model computes its training loss a chunk of tokens at a time.
            Its output then has no logits.
        fp8_attention: Whether attention's own two GEMMs take FP8 operands. It needs `fuse=True`.
        exact_activations: Whether fused ops save their inputs for backward in full precision, not in FP8.
        merge_projections: Whether q, k and v run as one GEMM, and gate and up as another. Merged layers share
            their per-tensor scales.
        keep_weight_casts: Whether forward saves each weight's codes, so that backward need not cast it again.
            This takes more memory, and is meant for models that are not sharded.
        weights: "fp8" holds each converted `nn.Linear`'s weight only as E4M3 codes, which only
            `octavo.optim.AdamW` can train. This rounds the weights for good. None keeps their own type.
        all_convolutions: Whether to convert `Conv3d` and the transposed convolutions too. One that is
            converted already takes the new recipe even without it.

    Returns:
        `model` itself.

    Raises:
        UsageError: If an argument is invalid, or a subclass of a low-precision layer would have to become a
            plain layer. With `strict`, also if a layer cannot be converted or fused, a recipe would be
            emulated, a pattern matches no layer, or nothing is converted.
    """
    default = presets.recipe(recipe)
    options = fusion.FusionOptions(
        bool(fuse), fuse_loss, fp8_attention, exact_activations, merge_projections, keep_weight_casts
    )
    for name, flag in options._asdict().items():
        require_flag(name, flag)
    require_flag("all_convolutions", all_convolutions)
    if fp8_attention and not fuse:
        raise UsageError("fp8_attention is an option of the fused attention; pass fuse=True as well.")
    if weights is not None:
        require_choice("weights", weights, ("fp8",))
        if merge_projections or keep_weight_casts:
            option = "merge_projections" if merge_projections else "keep_weight_casts"
            raise UsageError(f"{option} is a way to cast weights, and weights='fp8' casts none; drop one.")
    if default.grad_weight.rhs is None:  # a recipe that saves no codes leaves the fused ops exact too
        options = options._replace(exact_activations=True)
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UsageError(
            f"overrides must map patterns to recipes, like {{'*.mlp': 'mxfp8'}}; got {overrides!r}."
        )
    checked_patterns("overrides", overrides or ())
    chosen = {
        pattern: None if choice is None else presets.recipe(choice)
        for pattern, choice in (overrides or {}).items()
    }
    skip_patterns = [] if callable(skip) and not isinstance(skip, type) else checked_patterns("skip", skip)
    layers = survey(model, all_convolutions)

    def is_skipped(layer: LayerInfo | fusion.Candidate) -> bool:
        if callable(skip):
            return any(skip(name, layer.module) for name in layer.names)
        return any(matches(layer.names, pattern) for pattern in skip_patterns)

    changes, ours = [], list(filter(_is_ours_to_change, layers))
    recipes: dict[nn.Module, Recipe] = {}
    for layer in ours:
        skipped = is_skipped(layer)
        # A pattern for an enclosing module does not reach the heads and routers inside it.
        named = [chosen[each] for each in chosen if matches(layer.names, each, inside=not layer.role)]
        wanted = named[-1] if named else None if layer.role else default
        if skipped or wanted is None:
            changes.append(_to_plain(layer.module, SKIPPED if skipped else LEFT_OUT if named else None))
        else:
            recipes[layer.module] = wanted
    convertible = [
        own for own in ours if isinstance(own.module, RecipeLayer) or (own.adapter and not own.obstacle)
    ]
    held, unheld = fp8_weights.choose(model, recipes, convertible) if weights else ({}, [])
    recipes |= held
    changes += [_to_recipe(layer, recipes[layer.module], strict) for layer in ours if layer.module in recipes]
    swaps = fp8_weights.plan_swaps(ours, held)

    fusable = list(fusion.candidates(model, options))
    decisions = [
        fusion.Decision(each, None, SKIPPED) if is_skipped(each) else fusion.decide(each, options)
        for each in fusable
    ]

    # Warnings come first: a filter may turn them into errors.
    for option, patterns in (("skip", skip_patterns), ("overrides", chosen)):
        for pattern in patterns:
            if not any(matches(layer.names, pattern) for layer in layers + fusable):
                hint = "octavo.summary(model) lists them"
                _complain(f"The {option} pattern {pattern!r} matches no layer; {hint}.", strict)
    for message, warns in fusion.unmet_requests(decisions, options, SKIPPED):
        if warns or strict:
            _complain(message, strict)
    if not any(change.scalings for change in changes) and not any(decision.fusion for decision in decisions):
        _complain("Nothing was converted; octavo.summary(model) gives each layer's reason.", strict)
    if unheld:
        _complain(
            f"{len(unheld)} of the converted weights cannot be held as FP8, such as {unheld[0]}.", strict
        )
    fp8_weights.commit_swaps(swaps)
    _commit(model, changes, decisions)
    for change in changes:
        for scaling in change.scalings:
            scaling.keeps_weight_cast = keep_weight_casts and can_keep_weight_cast(scaling.recipe_json)
    return model


def revert(model: Model) -> Model:
    """Give every converted, fused or packed module its original class back, in place.

    A layer that is packed or holds its weight as FP8 gets the dequantised values as its weight. The layers of
    `octavo.te` keep their class.

    Args:
        model: The module to revert.

    Returns:
        `model` itself.

    Raises:
        UsageError: If `model` is not a module, or holds a subclass of a low-precision layer, which has no
            plain class to return to. Nothing is changed then.
    """
    layers = list(filter(_is_ours_to_change, survey(model)))
    changes = [_to_plain(layer.module, None) for layer in layers]
    fp8_weights.commit_swaps(fp8_weights.plan_swaps(layers, {}))
    _commit(model, changes, [])
    unpack(model)
    for module in list(model.modules()):
        if isinstance(module, RecipeLayer):
            module._join_matrices()
    return model


@contextmanager
def allowing_no_conversion() -> Iterator[None]:
    """Silence the warning that nothing was converted, for a caller that reports this itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was converted")
        yield


def _is_ours_to_change(layer: LayerInfo) -> bool:
    """Whether `convert` may set the layer's recipe. `octavo.te`'s layers take theirs from `autocast`."""
    return not (isinstance(layer.module, RecipeLayer) and layer.module.sets_own_recipe)


def _complain(message: str, strict: bool) -> None:
    """Raise under `strict`, and otherwise warn at the line that called `convert`."""
    if strict:
        raise UsageError(message)
    warnings.warn(message, stacklevel=3)


def _to_recipe(layer: LayerInfo, recipe: Recipe, strict: bool) -> _Change:
    """Plan the change that makes `layer` run under `recipe`. A layer that does already keeps its state."""
    module = layer.module
    if not isinstance(module, RecipeLayer) and (layer.obstacle or layer.adapter is None):
        if strict:
            raise UsageError(
                f"Cannot convert {layer.name!r}: {layer.obstacle}. Add it to skip, or drop strict=True."
            )
        return _Change(module, type(module))
    assert layer.adapter is not None
    device = layer.weights[0].device
    if strict and (run := execution(recipe, device, module)).emulated:
        raise UsageError(
            f"{recipe} would be emulated in {layer.name!r}: {run.how}. Drop strict=True to accept that."
        )
    if isinstance(module, RecipeLayer) and module.recipe.to_json() == recipe.to_json():
        return _Change(module, type(module), module._scalings)
    mixin = type(module) if isinstance(module, RecipeLayer) else layer.adapter.mixin
    # The seed for stochastic rounding comes from the layer's name, so it is the same in every run.
    scalings = tuple(
        Scaling(recipe, zlib.crc32((layer.name + name).encode()), device)
        for name in mixin._linear_maps(module)
    )
    return _Change(module, class_with(module, mixin), scalings)


def _to_plain(module: nn.Module, reason: str | None) -> _Change:
    """Plan the change that leaves `module` unconverted, with the `reason` that `summary` shows."""
    if not isinstance(module, RecipeLayer):
        return _Change(module, type(module), reason=reason)
    plain = class_without(module)
    if plain is None:
        raise UsageError(
            f"{type(module).__name__} is built on a low-precision layer and has no plain class to return to; "
            "give it the recipe 'fp32' through overrides instead."
        )
    return _Change(module, plain, reason=reason)


def _commit(model: nn.Module, changes: list[_Change], decisions: list[fusion.Decision]) -> None:
    """Make the planned changes. All checks have been made by now."""
    for change in changes:
        module = change.module
        if isinstance(module, RecipeLayer) and not change.scalings:
            module._detach()
        set_class(module, change.cls)
        if isinstance(module, RecipeLayer) and change.scalings not in ((), vars(module).get("_scalings")):
            module._attach(*change.scalings)
        vars(module).pop(REASON_ATTRIBUTE, None)
        if change.reason:
            vars(module)[REASON_ATTRIBUTE] = change.reason
    remove_decoding_steps(model)  # they would hide the decoder layers' own code from fusion
    fusion.commit(model, decisions)
    add_decoding_steps(model)
    settle_fast_paths(model)
