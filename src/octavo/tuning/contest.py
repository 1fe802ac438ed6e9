"""Races one block under its recipes against the same block unconverted, with and without fusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from octavo.conversion.convert import convert, revert
from octavo.conversion.fusion import plan as fusion
from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.timer import Timing, Work, benchmark
from octavo.nn import clock
from octavo.nn.layer import RecipeLayer
from octavo.tuning.calls import Call
from octavo.tuning.scratch import Snapshot

ROUNDS = 7
# A smaller gain may be noise, and is not worth the rounding.
LEAST_SPEED_UP = 1.02


@dataclass(frozen=True)
class Outcome:
    """Seconds for forward and backward. `speed_up` is a median over rounds, between its quartiles."""

    plain_seconds: float
    seconds: float
    speed_up: float
    low: float
    high: float

    @property
    def won(self) -> bool:
        return self.speed_up >= LEAST_SPEED_UP and self.low >= 1

    @property
    def chosen_seconds(self) -> float:
        return self.seconds if self.won else self.plain_seconds


@dataclass(frozen=True)
class Results:
    """`fused` sets the same two against each other with fusion on both sides, if the block has any."""

    as_it_is: Outcome
    fused: Outcome | None = None


def contest(
    block: nn.Module, recipes: Mapping[nn.Module, Recipe], calls: Sequence[Call], try_fusing: bool
) -> Results:
    """`recipes` maps the block's layers to what they would run. The model must be borrowed."""
    modules, wishes = list(block.modules()), fusion.wishes_of(block)
    quantised = any(recipe.grad_weight.rhs for recipe in recipes.values())
    verdicts = {"": _verdicts(block, wishes)}
    fused = _verdicts(block, fusion.Wishes(try_fusing, compact=quantised))
    if any(verdict.fusion for verdict in fused):
        verdicts["fused "] = fused
    rivals = {}
    for prefix, chosen in verdicts.items():
        for layer in recipes:
            revert(layer)
        fusion.commit(block, chosen)
        rivals[prefix + "plain"] = _work(block, Snapshot(modules), calls)
        for layer, recipe in recipes.items():
            convert(layer, _without_collectives(recipe))
        fusion.commit(block, chosen)
        rivals[prefix + "converted"] = _work(block, Snapshot(modules), calls)
    timings = benchmark(rivals, calls[0].device, ROUNDS)
    return Results(
        *(_outcome(timings[prefix + "plain"], timings[prefix + "converted"]) for prefix in verdicts)
    )


def _verdicts(block: nn.Module, wishes: fusion.Wishes) -> list[fusion.Verdict]:
    return [fusion.judge(candidate, wishes) for candidate in fusion.candidates(block, wishes)]


def _outcome(plain: Timing, converted: Timing) -> Outcome:
    low, middle, high = plain.ratios_to(converted)
    return Outcome(plain.seconds, converted.seconds, middle, low, high)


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
            clock.step_layers(stepped)
        for weight in weights:
            weight.grad = None

    return run


def _without_collectives(recipe: Recipe) -> Recipe:
    """The other ranks are not here to reduce an amax with."""
    casts = [cast for product in recipe.products for cast in (product.lhs, product.rhs) if cast]
    shared = any(cast.delayed and cast.delayed.reduce_amax for cast in casts)
    return presets.recipe(recipe, reduce_amax=False) if shared else recipe
