"""Benchmarks one converted block against the same block unconverted, with and without fusion."""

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
# A smaller gain may be noise, and is not worth the loss of precision.
LEAST_SPEED_UP = 1.02


@dataclass(frozen=True)
class Comparison:
    """The time of a candidate against its baseline, for forward and backward.

    Attributes:
        plain_seconds: The baseline's time.
        seconds: The candidate's time.
        speed_up: The median over the rounds of the ratio between the two.
        low: The lower quartile of that ratio.
        high: Its upper quartile.
        keeping_speed_up: The candidate's further speed-up with `keep_weight_casts`, if that was timed.
    """

    plain_seconds: float
    seconds: float
    speed_up: float
    low: float
    high: float
    keeping_speed_up: float | None = None

    @property
    def is_faster(self) -> bool:
        """Whether the candidate is clearly faster than the baseline."""
        return self.speed_up >= LEAST_SPEED_UP and self.low >= 1

    @property
    def chosen_seconds(self) -> float:
        """The time of whichever of the two the plan would choose."""
        return self.seconds if self.is_faster else self.plain_seconds


def benchmark_block(
    block: nn.Module,
    recipes: Mapping[nn.Module, Recipe],
    calls: Sequence[Call],
    try_fusing: bool,
    try_keeping: bool,
) -> list[Comparison]:
    """Time `calls` of `block`, converted and unconverted. The model must be inside `temporary_state`.

    `recipes` maps the block's layers to their candidate recipes. The first comparison is with the block's
    current fusion. With `try_fusing`, a second one follows in which both are fused, if anything can be.
    `try_keeping` also times the converted block with `keep_weight_casts`.
    """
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
                convert(layer, _without_collectives(recipe), keep_weight_casts=keep, all_convolutions=True)
        fusion.commit(block, chosen)
        return _work(block, Snapshot(modules), calls)

    candidates = {}
    for prefix, chosen in decisions.items():
        candidates[prefix + "plain"] = candidate(chosen, False, False)
        candidates[prefix + "converted"] = candidate(chosen, True, options.keep_weight_casts)
        if try_keeping:
            candidates[prefix + "keeping"] = candidate(chosen, True, True)
    timings = benchmark(candidates, calls[0].device, ROUNDS)
    return [_comparison(timings, prefix) for prefix in decisions]


def _comparison(timings: Mapping[str, Timing], prefix: str) -> Comparison:
    converted, keeping = timings[prefix + "converted"], timings.get(prefix + "keeping")
    comparison = compared(timings[prefix + "plain"], converted)
    return (
        replace(comparison, keeping_speed_up=compared(converted, keeping).speed_up) if keeping else comparison
    )


def _decisions(block: nn.Module, options: fusion.FusionOptions) -> list[fusion.Decision]:
    return [fusion.decide(candidate, options) for candidate in fusion.candidates(block, options)]


def compared(baseline: Timing, other: Timing) -> Comparison:
    """Return how `other` compares with `baseline`, round by round."""
    low, middle, high = baseline.ratios_to(other)
    return Comparison(baseline.seconds, other.seconds, middle, low, high)


def _work(block: nn.Module, form: Snapshot, calls: Sequence[Call]) -> Work:
    """Return a function that runs one training step of the block, in the form that `form` recorded."""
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
    """Return `recipe` without its amax reduction, since the other ranks take no part in a benchmark."""
    casts = [cast for gemm in recipe.products for cast in (gemm.lhs, gemm.rhs) if cast]
    shared = any(cast.delayed and cast.delayed.reduce_amax for cast in casts)
    return presets.recipe(recipe, reduce_amax=False) if shared else recipe
