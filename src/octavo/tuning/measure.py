"""From a model and its forward pass to a plan, and the table that explains it."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import nn

from octavo.conversion.convert import LEFT_OUT, SKIPPED
from octavo.conversion.fusion.fusion_plan import wishes_of
from octavo.conversion.summary import REASON_ATTRIBUTE
from octavo.conversion.survey import Site, survey
from octavo.conversion.swap import class_without
from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.registry import measuring
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import first_names
from octavo.tuning.attention import AttentionCalls, choose_attention
from octavo.tuning.attention_order import preferring
from octavo.tuning.block_benchmark import LEAST_SPEED_UP, Results, contest
from octavo.tuning.blocks import find_blocks, structure
from octavo.tuning.calls import Call, Forward, modules_that_run, record_calls
from octavo.tuning.headroom import casts_fit
from octavo.tuning.scratch import borrowed, random_state_kept
from octavo.tuning.table import NEVER_RAN, Finding, attention_line, format_table, keeping_line
from octavo.tuning.tuning_plan import Choice, TuningPlan, is_open_to_choice

DEFAULT_RECIPE = "fp8"


def measure(
    model: nn.Module, forward: Forward, recipe: Recipe | None, *, may_fuse: bool = True, may_keep_casts: bool
) -> tuple[TuningPlan, str]:
    """`forward` runs the model on a batch. Without `recipe`, a converted model's own recipes are weighed."""
    sites = survey(model)
    recipes = _recipes_to_weigh(sites, recipe)
    had, contests, attention_calls = wishes_of(model), [], AttentionCalls()
    with _as_in_training(model):
        groups = _distinct_blocks(model, forward, recipes, attention_calls) if recipes else []
        # Kept casts are timed only if they fit, by the peak of the step that has just run.
        try_keeping = may_keep_casts and not had.keep_weight_casts and casts_fit(model, recipes)
        names, attention = first_names(model), choose_attention(attention_calls.counts)
        with measuring() as kernels, preferring(attention.best if attention else None):
            if any(isinstance(module, PackedLayer) for module in names):  # they have only kernels to choose
                with torch.no_grad(), random_state_kept(model):
                    forward()
            for blocks, calls in groups:
                inside = {layer: recipes[layer] for layer in blocks[0].modules() if layer in recipes}
                results = contest(blocks[0], inside, calls, may_fuse and not had.blocks, try_keeping)
                contests.append(((names[blocks[0]], blocks, calls[0].shape, list(inside.values())), results))
    gain = _gain_of_fusing([(len(about[1]), results) for about, results in contests])
    fuse = gain is not None and gain >= LEAST_SPEED_UP
    findings = [Finding(*about, (fuse and results.fused) or results.as_it_is) for about, results in contests]
    choices = {site.name: _choice(site, recipes, findings) for site in sites if is_open_to_choice(site)}
    gain_of_keeping = _gain_of_keeping(findings)
    plan = TuningPlan(
        choices,
        {key: timed.best for key, timed in kernels.items()},
        fuse or had.blocks,
        attention.best if attention else None,
        gain_of_keeping is not None and gain_of_keeping >= LEAST_SPEED_UP,
    )
    lines = [attention_line(attention)] if attention else []
    lines += [] if gain_of_keeping is None else [keeping_line(gain_of_keeping)]
    weighed = [choices[site.name] for site in sites if site.module in recipes]
    return plan, format_table(findings, kernels, weighed, gain, lines)


def _gain_of_keeping(findings: list[Finding]) -> float | None:
    """Over all copies of the blocks that the plan converts. None if none was timed with kept casts."""
    timed = [
        (len(finding.blocks) * outcome.seconds, outcome.keeping_speed_up)
        for finding in findings
        if (outcome := finding.outcome).won and outcome.keeping_speed_up
    ]
    without = sum(seconds for seconds, _ in timed)
    return without / sum(seconds / gain for seconds, gain in timed) if timed else None


def _gain_of_fusing(contests: list[tuple[int, Results]]) -> float | None:
    """Over all copies of all blocks, each at its better precision. Fusion is for the whole model."""
    if not any(results.fused for _, results in contests):
        return None
    without = sum(copies * results.as_it_is.chosen_seconds for copies, results in contests)
    return without / sum(
        copies * (results.fused or results.as_it_is).chosen_seconds for copies, results in contests
    )


def _recipes_to_weigh(sites: list[Site], recipe: Recipe | None) -> dict[nn.Module, Recipe]:
    if recipe is None and not any(isinstance(site.module, RecipeLayer) for site in sites):
        recipe = presets.recipe(DEFAULT_RECIPE)
    recipes: dict[nn.Module, Recipe] = {}
    for site in filter(is_open_to_choice, sites):
        layer = site.module
        if isinstance(layer, RecipeLayer):
            if class_without(layer) is not None:  # a user's subclass has no unconverted form to race
                recipes[layer] = recipe or layer.recipe
        elif recipe and not site.role and vars(layer).get(REASON_ATTRIBUTE) not in (SKIPPED, LEFT_OUT):
            recipes[layer] = recipe
    return recipes


@contextlib.contextmanager
def _as_in_training(model: nn.Module) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        random_state_kept(model),
        borrowed(model),
    ):
        all_in_eval = not model.training
        for module in model.modules():
            # Not through `train()`, which some layers override to change their weights.
            module.training = (module.training or all_in_eval) and not isinstance(module, nn.SyncBatchNorm)
        yield


def _distinct_blocks(
    model: nn.Module, forward: Forward, recipes: Mapping[nn.Module, Recipe], attention_calls: AttentionCalls
) -> list[tuple[list[nn.Module], list[Call]]]:
    with random_state_kept(model), attention_calls:  # both passes must take the same path
        ran = modules_that_run(model, forward)
    kinds = {block: structure(block, recipes) for block in find_blocks(model, recipes, ran)}
    calls = record_calls(kinds, forward)
    model.zero_grad()
    alike: dict[Hashable, list[nn.Module]] = defaultdict(list)
    for block, its_calls in calls.items():
        if its_calls:
            alike[frozenset(its_calls)].append(block)
    return [(blocks, calls[blocks[0]]) for blocks in alike.values()]


def _choice(site: Site, recipes: Mapping[nn.Module, Recipe], findings: list[Finding]) -> Choice:
    layer, shape = site.module, tuple(site.weights[0].shape)
    if layer not in recipes:
        if isinstance(layer, RecipeLayer):
            return Choice(shape, layer.recipe)
        return Choice(shape, None, vars(layer).get(REASON_ATTRIBUTE) or site.role or "not converted")
    outcomes = [finding.outcome for finding in findings if layer in finding.modules]
    if not outcomes:
        return Choice(shape, None, NEVER_RAN)
    for outcome in outcomes:  # a layer that several blocks share must win in all
        if not outcome.won:
            speed = f"{outcome.speed_up:.2f}× the unconverted speed"
            verdict = "slower" if outcome.speed_up < 1 else "not clearly faster"
            return Choice(shape, None, f"tune found {recipes[layer]} {verdict} here: {speed}")
    return Choice(shape, recipes[layer])
