"""Formats the table that `tune` prints."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from octavo.core.recipe import Recipe
from octavo.core.tables import render_table
from octavo.kernels.runtime.registry import Measurement
from octavo.tuning.attention import AttentionChoice
from octavo.tuning.block_benchmark import LEAST_SPEED_UP, Comparison
from octavo.tuning.tuning_plan import Choice

NEVER_RAN = "tune could not time it, since the batch never reached it"


@dataclass(frozen=True)
class BlockResult:
    """The result for a group of identical blocks. The first was timed, and gives the group its name."""

    name: str
    blocks: list[nn.Module]
    input_shape: tuple[int, ...]
    recipes: list[Recipe]
    comparison: Comparison
    fused: Comparison | None = None  # the same comparison with fusion, if that was timed

    @functools.cached_property
    def modules(self) -> set[nn.Module]:
        return {module for block in self.blocks for module in block.modules()}


def format_table(
    results: Sequence[BlockResult],
    kernels: Mapping[str, Measurement],
    considered: Sequence[Choice],
    gain_of_fusing: float | None,
    other_choices: Sequence[str],
) -> str:
    """Return the report: a table of blocks, a table of kernels, and a line for each further choice.

    `considered` holds the choices for the layers that had a candidate recipe.
    """
    lines = []
    if results:
        header = ("block", "copies", "input", "recipe", "unconverted", "converted", "speed-up", "choice")
        lines.append(render_table([header, *map(_block_row, results)]))
    if kernels:
        rows = [_kernel_row(key, timed) for key, timed in kernels.items()]
        lines += ["", render_table([("op", "fastest kernel", "time", "against the shipped one"), *rows]), ""]
    if gain_of_fusing is not None:
        fuses = gain_of_fusing >= LEAST_SPEED_UP
        outcome = "fuses, and the times are fused ones" if fuses else "does not fuse"
        lines.append(f"Fused, the blocks run {gain_of_fusing:.2f}× as fast, so the plan {outcome}.")
    lines += other_choices
    if considered or not kernels:
        lines += _conclusion(results, considered)
    return "\n".join(lines).strip("\n")


def attention_line(choice: AttentionChoice) -> str:
    times = ", ".join(f"{name} {_milliseconds(seconds)}" for name, seconds in choice.seconds.items())
    return f"PyTorch's attention takes: {times}. The plan puts {choice.best} first."


def keeping_line(gain: float) -> str:
    outcome = "keeps them" if gain >= LEAST_SPEED_UP else "does not keep them"
    return f"With weight casts kept for backward, the blocks run {gain:.2f}× as fast, so the plan {outcome}."


def _block_row(result: BlockResult) -> tuple[str, ...]:
    comparison = result.comparison
    return (
        result.name or "(model)",
        str(len(result.blocks)),
        "×".join(map(str, result.input_shape)) or "-",
        "+".join(dict.fromkeys(map(str, result.recipes))),
        _milliseconds(comparison.plain_seconds),
        _milliseconds(comparison.seconds),
        f"{comparison.speed_up:.2f}× ({comparison.low:.2f} to {comparison.high:.2f})",
        "convert" if comparison.is_faster else "leave unconverted",
    )


def _kernel_row(key: str, timed: Measurement) -> tuple[str, ...]:
    best, shipped = timed.seconds[timed.best], timed.seconds[timed.shipped]
    gain = "the same" if timed.best == timed.shipped else f"{shipped / best:.2f}× as fast as {timed.shipped}"
    return key, timed.best, _milliseconds(best), gain


def _conclusion(results: Sequence[BlockResult], considered: Sequence[Choice]) -> list[str]:
    if not considered:
        return ["The model has no layer to choose for; octavo.summary(model) gives each layer's reason."]
    converted = sum(choice.recipe is not None for choice in considered)
    lines = [f"The plan converts {converted} of {len(considered)} layers."]
    if results and not converted:
        lines.append("No block is clearly faster converted, on this device and at these shapes.")
    if untimed := sum(choice.reason == NEVER_RAN for choice in considered):
        lines.append(f"The batch never reached {untimed} of them; those stay unconverted.")
    return lines


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"
