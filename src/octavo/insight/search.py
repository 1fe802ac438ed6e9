"""`search`: which layers can bear 4 bits, and which need 6, 8 or 16."""

import glob
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core import presets
from octavo.core.errors import UsageError, require_integer
from octavo.core.recipe import Recipe
from octavo.insight.arguments import require_number
from octavo.insight.copies import twin, undisturbed, unwrapped
from octavo.insight.mixes import Mix, Options, upgrade_path, within_budget
from octavo.insight.operands import convertible
from octavo.insight.outputs import listed_batches, run, summed_kl
from octavo.insight.sensitivity import sensitivities

LADDER: dict[int, str | Recipe] = {4: "nvfp4", 6: "mxfp6", 8: "mxfp8", 16: "bf16"}
TRIALS = 8  # mixes that are run for real to meet `max_kl`


def search(
    model: nn.Module,
    batches: Iterable[Any],
    max_kl: float | None = None,
    bits: float | None = None,
    *,
    recipes: Mapping[int, str | Recipe] | None = None,
) -> dict[str, str | Recipe]:
    """`overrides` for `convert`: the cheapest mix within `max_kl`, or the most accurate at a mean of `bits`.

    `recipes` maps each width to choose from to its recipe. The model stays as it is.
    """
    ladder = _checked_ladder(LADDER if recipes is None else recipes)
    if (max_kl is None) == (bits is None):
        raise UsageError("Give search one goal: either max_kl, such as 0.05, or bits, such as 5.")
    if bits is None:
        require_number("max_kl", max_kl)
    else:
        require_number("bits", bits, min(ladder), max(ladder))
    model, batches = unwrapped(model), listed_batches(batches)
    # A head that an override once converted is plain again in every twin, so it would seem to bear any width.
    sites = [site for site in convertible(model) if not site.role]
    sizes = {site.name: sum(weight.numel() for weight in site.weights) for site in sites}
    if not sizes:
        raise UsageError("The model has no layer to convert; octavo.summary(model) gives each one's reason.")
    with undisturbed():
        harm, outputs = sensitivities(model, list(sizes), ladder, batches)
        options = Options(sizes, harm)
        if max_kl is None:
            assert bits is not None
            return _overrides(within_budget(options, bits), ladder)
        return _overrides(_within_kl(options, max_kl, _Trial(model, ladder, batches, outputs)), ladder)


def _checked_ladder(recipes: Mapping[int, str | Recipe]) -> dict[int, str | Recipe]:
    if not isinstance(recipes, Mapping) or not recipes:
        raise UsageError(f"recipes must map bits to recipes, like {{4: 'nvfp4', 8: 'fp8'}}; got {recipes!r}.")
    for width, recipe in recipes.items():
        require_integer("A key of recipes", width, 1, 32)
        presets.recipe(recipe)
    return dict(sorted(recipes.items()))


def _overrides(mix: Mix, ladder: Mapping[int, str | Recipe]) -> dict[str, str | Recipe]:
    return {glob.escape(name): ladder[width] for name, width in mix.items()}


class _Trial:
    """Measures a mix's real KL divergence."""

    def __init__(
        self, model: nn.Module, ladder: Mapping[int, str | Recipe], batches: list[Any], outputs: list[Tensor]
    ) -> None:
        self.model, self.ladder, self.batches, self.outputs = model, ladder, batches, outputs

    @torch.no_grad()
    def __call__(self, mix: Mix) -> float:
        mixed = twin(self.model, "fp32", overrides=_overrides(mix, self.ladder))
        pairs = zip(self.outputs, self.batches, strict=True)
        total = sum(summed_kl(exact, run(mixed, batch).logits) for exact, batch in pairs)
        return total / sum(len(exact) for exact in self.outputs)


def _within_kl(options: Options, max_kl: float, trial: _Trial) -> Mix:
    """Narrows down the path of upgrades. Each trial also corrects the estimates that choose the next."""
    path = upgrade_path(options)
    estimates = [options.harm_of(mix) for mix in path]
    failing, passing, correction = -1, len(path), 1.0
    for _ in range(TRIALS):
        if not (untried := range(failing + 1, passing)):
            break
        index = next((each for each in untried if estimates[each] * correction <= max_kl), untried[-1])
        measured = trial(path[index])
        failing, passing = (failing, index) if measured <= max_kl else (index, passing)
        if estimates[index] > 0 and math.isfinite(measured):
            # Until a mix has passed, aim lower, lest every trial just miss.
            correction = measured / estimates[index] * (1.1 if passing == len(path) else 1.0)
    if passing < len(path):
        return path[passing]
    if not (best := trial(path[-1])) <= max_kl:
        raise UsageError(f"The most accurate mix has a KL of {best:.3g}, above max_kl={max_kl:g}; raise it.")
    return path[-1]
