"""Measures a model, and builds the tuning plan and the table that explains it."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from octavo.conversion.convert import LEFT_OUT, SKIPPED
from octavo.conversion.fusion.fusion_plan import fusion_options_of
from octavo.conversion.summary import REASON_ATTRIBUTE
from octavo.conversion.survey import LayerInfo, survey
from octavo.conversion.swap import class_without
from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.registry import measuring
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import first_names
from octavo.tuning.attention import AttentionCalls, choose_attention
from octavo.tuning.attention_order import preferring
from octavo.tuning.block_benchmark import LEAST_SPEED_UP, benchmark_block
from octavo.tuning.blocks import find_blocks, structure
from octavo.tuning.calls import Call, Forward, modules_that_run, record_calls
from octavo.tuning.headroom import casts_fit
from octavo.tuning.table import NEVER_RAN, BlockResult, attention_line, format_table, keeping_line
from octavo.tuning.temporary_state import rng_state_restored, temporary_state
from octavo.tuning.tuning_plan import Choice, TuningPlan, is_open_to_choice

DEFAULT_RECIPE = "fp8"


def measure(
    model: nn.Module, forward: Forward, recipe: Recipe | None, *, may_fuse: bool = True, may_keep_casts: bool
) -> tuple[TuningPlan, str]:
    """Benchmark the model's blocks, and return the plan and the table to print.

    `forward` runs the model on a batch. Without `recipe`, a converted model's own recipes are the candidates.
    `may_fuse` and `may_keep_casts` say whether the plan may turn on `fuse` and `keep_weight_casts`.
    """
    layers = survey(model)
    recipes = _candidate_recipes(layers, recipe)
    earlier, rows, attention_calls = fusion_options_of(model), [], AttentionCalls()
    with _as_in_training(model):
        groups = _distinct_blocks(model, forward, recipes, attention_calls) if recipes else []
        try_fusing = may_fuse and not earlier.fuse
        # Saved weight casts are timed only if they fit, going by the peak memory of the step that just ran.
        try_keeping = may_keep_casts and not earlier.keep_weight_casts and casts_fit(model, recipes)
        names, attention = first_names(model), choose_attention(attention_calls.counts)
        with measuring() as kernels, preferring(attention.best if attention else None):
            if any(isinstance(module, PackedLayer) for module in names):  # this times their kernels
                with torch.no_grad(), rng_state_restored(model):
                    forward()
            for blocks, calls in groups:
                inside = {module: recipes[module] for module in blocks[0].modules() if module in recipes}
                timed = benchmark_block(blocks[0], inside, calls, try_fusing, try_keeping)
                rows.append(BlockResult(names[blocks[0]], blocks, calls[0].shape, [*inside.values()], *timed))
    gain = _gain_of_fusing(rows)
    if fuse := gain is not None and gain >= LEAST_SPEED_UP:
        rows = [replace(row, comparison=row.fused or row.comparison) for row in rows]
    choices = {layer.name: _choice(layer, recipes, rows) for layer in layers if is_open_to_choice(layer)}
    gain_of_keeping = _gain_of_keeping(rows)
    plan = TuningPlan(
        choices,
        {key: measured.best for key, measured in kernels.items()},
        fuse or earlier.fuse,
        attention.best if attention else None,
        gain_of_keeping is not None and gain_of_keeping >= LEAST_SPEED_UP,
    )
    lines = [attention_line(attention)] if attention else []
    lines += [] if gain_of_keeping is None else [keeping_line(gain_of_keeping)]
    considered = [choices[layer.name] for layer in layers if layer.module in recipes]
    return plan, format_table(rows, kernels, considered, gain, lines)


def _gain_of_keeping(rows: list[BlockResult]) -> float | None:
    """Return the speed-up from `keep_weight_casts` over all converted blocks, or None if it was not timed."""
    timed = [
        (len(row.blocks) * comparison.seconds, comparison.keeping_speed_up)
        for row in rows
        if (comparison := row.comparison).is_faster and comparison.keeping_speed_up
    ]
    without = sum(seconds for seconds, _ in timed)
    return without / sum(seconds / gain for seconds, gain in timed) if timed else None


def _gain_of_fusing(rows: list[BlockResult]) -> float | None:
    """Return the speed-up from fusing all blocks, each at its faster precision. None if none fuses."""
    if not any(row.fused for row in rows):
        return None
    without = sum(len(row.blocks) * row.comparison.chosen_seconds for row in rows)
    return without / sum(len(row.blocks) * (row.fused or row.comparison).chosen_seconds for row in rows)


def _candidate_recipes(layers: list[LayerInfo], recipe: Recipe | None) -> dict[nn.Module, Recipe]:
    """Map each layer that the plan may convert to the recipe to try for it."""
    if recipe is None and not any(isinstance(layer.module, RecipeLayer) for layer in layers):
        recipe = presets.recipe(DEFAULT_RECIPE)
    recipes: dict[nn.Module, Recipe] = {}
    for layer in filter(is_open_to_choice, layers):
        module = layer.module
        if isinstance(module, RecipeLayer):
            if class_without(module) is not None:  # a user's subclass has no unconverted baseline
                recipes[module] = recipe or module.recipe
        elif recipe and not layer.role and vars(module).get(REASON_ATTRIBUTE) not in (SKIPPED, LEFT_OUT):
            recipes[module] = recipe
    return recipes


@contextlib.contextmanager
def _as_in_training(model: nn.Module) -> Iterator[None]:
    """Put the model in eager training mode with temporary state, and restore it afterwards."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        rng_state_restored(model),
        temporary_state(model),
    ):
        all_in_eval = not model.training
        for module in model.modules():
            # `train()` is not called, since some layers override it to change their weights. SyncBatchNorm
            # would wait for the other ranks.
            module.training = (module.training or all_in_eval) and not isinstance(module, nn.SyncBatchNorm)
        yield


def _distinct_blocks(
    model: nn.Module, forward: Forward, recipes: Mapping[nn.Module, Recipe], attention_calls: AttentionCalls
) -> list[tuple[list[nn.Module], list[Call]]]:
    """Group the blocks that do the same work, and return each group with its recorded calls."""
    with rng_state_restored(model), attention_calls:  # both passes must take the same path
        ran = modules_that_run(model, forward)
    kinds = {block: structure(block, recipes) for block in find_blocks(model, recipes, ran)}
    calls = record_calls(kinds, forward)
    model.zero_grad()
    alike: dict[Hashable, list[nn.Module]] = defaultdict(list)
    for block, its_calls in calls.items():
        if its_calls:
            alike[frozenset(its_calls)].append(block)
    return [(blocks, calls[blocks[0]]) for blocks in alike.values()]


def _choice(layer: LayerInfo, recipes: Mapping[nn.Module, Recipe], rows: list[BlockResult]) -> Choice:
    """Return the plan's entry for one layer: its recipe if its block got faster, or else a reason."""
    module, shape = layer.module, tuple(layer.weights[0].shape)
    if module not in recipes:
        if isinstance(module, RecipeLayer):
            return Choice(shape, module.recipe)
        return Choice(shape, None, vars(module).get(REASON_ATTRIBUTE) or layer.role or "not converted")
    comparisons = [row.comparison for row in rows if module in row.modules]
    if not comparisons:
        return Choice(shape, None, NEVER_RAN)
    for comparison in comparisons:  # a layer that several blocks share must be faster in all
        if not comparison.is_faster:
            speed = f"{comparison.speed_up:.2f}× the unconverted speed"
            finding = "slower" if comparison.speed_up < 1 else "not clearly faster"
            return Choice(shape, None, f"tune found {recipes[module]} {finding} here: {speed}")
    return Choice(shape, recipes[module])
