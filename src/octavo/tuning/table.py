"""The table that `tune` prints."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from octavo.core.recipe import Recipe
from octavo.core.tables import render_table
from octavo.kernels.runtime.registry import Measurement
from octavo.tuning.attention import AttentionChoice
from octavo.tuning.block_benchmark import LEAST_SPEED_UP, Outcome
from octavo.tuning.tuning_plan import Choice

NEVER_RAN = "tune could not time it, since the batch never reached it"


@dataclass(frozen=True)
class Finding:
    """How one distinct block did. It speaks for all of `blocks`, and is named after the first."""

    name: str
    blocks: list[nn.Module]
    input_shape: tuple[int, ...]
    recipes: list[Recipe]
    outcome: Outcome

    @functools.cached_property
    def modules(self) -> set[nn.Module]:
        return {module for block in self.blocks for module in block.modules()}


def format_table(
    findings: Sequence[Finding],
    kernels: Mapping[str, Measurement],
    weighed: Sequence[Choice],
    gain_of_fusing: float | None,
    other_choices: Sequence[str],
) -> str:
    lines = []
    if findings:
        header = ("block", "copies", "input", "recipe", "unconverted", "converted", "speed-up", "choice")
        lines.append(render_table([header, *map(_block_row, findings)]))
    if kernels:
        rows = [_kernel_row(key, timed) for key, timed in kernels.items()]
        lines += ["", render_table([("op", "fastest kernel", "time", "against the shipped one"), *rows]), ""]
    if gain_of_fusing is not None:
        verdict = (
            "fuses, and the times are fused ones" if gain_of_fusing >= LEAST_SPEED_UP else "does not fuse"
        )
        lines.append(f"Fused, the blocks run {gain_of_fusing:.2f}× as fast, so the plan {verdict}.")
    lines += other_choices
    if weighed or not kernels:
        lines += _conclusion(findings, weighed)
    return "\n".join(lines).strip("\n")


def attention_line(choice: AttentionChoice) -> str:
    times = ", ".join(f"{name} {_milliseconds(seconds)}" for name, seconds in choice.seconds.items())
    return f"PyTorch's attention takes: {times}. The plan puts {choice.best} first."


def keeping_line(gain: float) -> str:
    verdict = "keeps them" if gain >= LEAST_SPEED_UP else "does not keep them"
    return f"With weight casts kept for backward, the blocks run {gain:.2f}× as fast, so the plan {verdict}."


def _block_row(finding: Finding) -> tuple[str, ...]:
    outcome = finding.outcome
    return (
        finding.name or "(model)",
        str(len(finding.blocks)),
        "×".join(map(str, finding.input_shape)) or "-",
        "+".join(dict.fromkeys(map(str, finding.recipes))),
        _milliseconds(outcome.plain_seconds),
        _milliseconds(outcome.seconds),
        f"{outcome.speed_up:.2f}× ({outcome.low:.2f} to {outcome.high:.2f})",
        "convert" if outcome.won else "leave unconverted",
    )


def _kernel_row(key: str, timed: Measurement) -> tuple[str, ...]:
    best, shipped = timed.seconds[timed.best], timed.seconds[timed.shipped]
    gain = "the same" if timed.best == timed.shipped else f"{shipped / best:.2f}× as fast as {timed.shipped}"
    return key, timed.best, _milliseconds(best), gain


def _conclusion(findings: Sequence[Finding], weighed: Sequence[Choice]) -> list[str]:
    if not weighed:
        return ["The model has no layer to choose for; octavo.summary(model) gives each layer's reason."]
    converted = sum(choice.recipe is not None for choice in weighed)
    lines = [f"The plan converts {converted} of {len(weighed)} layers."]
    if findings and not converted:
        lines.append("No block is clearly faster converted, on this device and at these shapes.")
    if untimed := sum(choice.reason == NEVER_RAN for choice in weighed):
        lines.append(f"The batch never reached {untimed} of them; those stay unconverted.")
    return lines


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"
