"""Races one block under its recipes against the same block unconverted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from octavo.conversion.convert import convert, revert
from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.kernels.stopwatch import Work, race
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


def contest(block: nn.Module, recipes: Mapping[nn.Module, Recipe], calls: Sequence[Call]) -> Outcome:
    """`recipes` maps the block's layers to what they would run. The model must be borrowed."""
    for layer in recipes:
        revert(layer)
    plain = _work(block, Snapshot(recipes), calls)
    for layer, recipe in recipes.items():
        convert(layer, _without_collectives(recipe))
    converted = _work(block, Snapshot(recipes), calls)
    timings = race({"plain": plain, "converted": converted}, calls[0].device, ROUNDS)
    low, middle, high = timings["plain"].ratios_to(timings["converted"])
    return Outcome(timings["plain"].seconds, timings["converted"].seconds, middle, low, high)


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
