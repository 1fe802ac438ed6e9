"""Races one block under its recipes against the same block unconverted, with and without fusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from octavo.conversion.convert import convert, revert
from octavo.conversion.fusion import fusion_plan as fusion
from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.timer import Timing, Work, benchmark
from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling import step_hook
from octavo.tuning.calls import Call
from octavo.tuning.temporary_state import Snapshot

ROUNDS = 7
# A smaller gain may be noise, and is not worth the rounding.
LEAST_SPEED_UP = 1.02


@dataclass(frozen=True)
class Comparison:
    """Seconds for forward and backward. `speed_up` is a median over rounds, between its quartiles."""

    plain_seconds: float
    seconds: float
    speed_up: float
    low: float
    high: float
    keeping_speed_up: float | None = None  # of the converted block, when it keeps its weight casts

    @property
    def is_faster(self) -> bool:
        return self.speed_up >= LEAST_SPEED_UP and self.low >= 1

    @property
    def chosen_seconds(self) -> float:
        return self.seconds if self.is_faster else self.plain_seconds


@dataclass(frozen=True)
class BlockComparisons:
    """`fused` sets the same two against each other with fusion on both sides, if the block has any."""

    current: Comparison
    fused: Comparison | None = None


def benchmark_block(
    block: nn.Module,
    recipes: Mapping[nn.Module, Recipe],
    calls: Sequence[Call],
    try_fusing: bool,
    try_keeping: bool,
) -> BlockComparisons:
    """`recipes` maps the block's layers to what they would run. The model must be borrowed."""
    modules, options = list(block.modules()), fusion.fusion_options_of(block)
    decisions = {"": _decisions(block, options)}
    if try_fusing:
        quantised = any(recipe.grad_weight.rhs for recipe in recipes.values())
        fused = _decisions(block, options._replace(fuse=True, exact_activations=not quantised))
        if any(decision.fusion for decision in fused):
            decisions["fused "] = fused

    def candidate(chosen: list[fusion.Decision], converted: bool, keep: bool) -> Work:
        for layer, recipe in recipes.items():
            revert(layer)
            if converted:
                convert(layer, _without_collectives(recipe), keep_weight_casts=keep)
        fusion.commit(block, chosen)
        return _work(block, Snapshot(modules), calls)

    candidates = {}
    for prefix, chosen in decisions.items():
        candidates[prefix + "plain"] = candidate(chosen, False, False)
        candidates[prefix + "converted"] = candidate(chosen, True, options.keep_weight_casts)
        if try_keeping:
            candidates[prefix + "keeping"] = candidate(chosen, True, True)
    timings = benchmark(candidates, calls[0].device, ROUNDS)
    return BlockComparisons(*(_comparison(timings, prefix) for prefix in decisions))


def _comparison(timings: Mapping[str, Timing], prefix: str) -> Comparison:
    converted, keeping = timings[prefix + "converted"], timings.get(prefix + "keeping")
    comparison = compared(timings[prefix + "plain"], converted)
    return (
        replace(comparison, keeping_speed_up=compared(converted, keeping).speed_up) if keeping else comparison
    )


def _decisions(block: nn.Module, options: fusion.FusionOptions) -> list[fusion.Decision]:
    return [fusion.decide(candidate, options) for candidate in fusion.candidates(block, options)]


def compared(baseline: Timing, other: Timing) -> Comparison:
    low, middle, high = baseline.ratios_to(other)
    return Comparison(baseline.seconds, other.seconds, middle, low, high)


def _work(block: nn.Module, form: Snapshot, calls: Sequence[Call]) -> Work:
    weights = list(block.parameters())
    stepped = [
        layer for layer in form.modules if isinstance(layer, RecipeLayer) and layer._scaling.follows_steps
    ]

    def run() -> None:
        form.restore()
        for call in calls:
            call.replay(block)
        if stepped:
            step_hook.step_layers(stepped)
        for weight in weights:
            weight.grad = None

    return run


def _without_collectives(recipe: Recipe) -> Recipe:
    """The other ranks are not here to reduce an amax with."""
    casts = [cast for gemm in recipe.products for cast in (gemm.lhs, gemm.rhs) if cast]
    shared = any(cast.delayed and cast.delayed.reduce_amax for cast in casts)
    return presets.recipe(recipe, reduce_amax=False) if shared else recipe
