"""Builds the parts of a page that come from a monitor's log."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from octavo.insight.findings import Finding, worst_first
from octavo.insight.monitoring.timeline import PHASES
from octavo.insight.report import charts
from octavo.insight.report.page import Histogram, Histograms, Picture, Section

MOST_COLUMNS = 200
HEAT_RANGE = 8  # the heat map spans this many powers of two, up and down


class RunHistory:
    """What a page needs from a log. Where a resumed run repeated a step, the later record counts."""

    def __init__(self, records: Iterable[dict[str, Any]]) -> None:
        self.losses: dict[int, float] = {}
        self.amaxes: dict[int, dict[str, float]] = {}
        self.latest_histograms: tuple[int, dict[str, Any]] = (0, {})
        self._phases: dict[int, tuple[float, ...]] = {}
        findings: dict[tuple[str, str | None], Finding] = {}
        for record in records:
            step, layers = record["step"], record.get("layers", {})
            self._phases[step] = tuple(record["phases"][phase] for phase in PHASES)
            if record["loss"] is not None:
                self.losses[step] = record["loss"]
            if inputs := {name: each["input"]["amax"] for name, each in layers.items() if "input" in each}:
                self.amaxes[step] = inputs
            if any("histogram" in tensor for each in layers.values() for tensor in each.values()):
                self.latest_histograms = step, layers
            for finding in record.get("findings", ()):
                findings.setdefault((finding["kind"], finding["layer"]), Finding(**finding))
        self.findings = worst_first(findings.values())

    def typical_step(self) -> dict[str, float]:
        """Returns each phase's mean seconds over the middle half of the steps, which leaves out warm-up."""
        ranked = sorted(self._phases.values(), key=sum)
        quarter = (len(ranked) + 1) // 4
        middle = ranked[quarter : len(ranked) - quarter]
        return {
            name: sum(step[index] for step in middle) / max(1, len(middle))
            for index, name in enumerate(PHASES)
        }

    def layer_sections(self, prefix: str = "") -> Iterator[Section]:
        """Yields a heat map of the inputs' amaxes and the latest histograms. `prefix` starts each title."""
        if self.amaxes:
            steps = sorted(self.amaxes)
            steps = steps[:: -(-len(steps) // MOST_COLUMNS)]
            names = list(dict.fromkeys(name for step in steps for name in self.amaxes[step]))
            rows = [_growth([self.amaxes[step].get(name) for step in steps]) for name in names]
            limits = (-HEAT_RANGE, HEAT_RANGE)
            picture = charts.heat_map(rows, names, list(map(str, steps)), "doublings", "RdBu_r", limits)
            note = "The amax at each sampled step, against the first. Grey is not finite, or not read."
            yield Picture(f"{prefix}Inputs by layer and step", picture, note)
        step, layers = self.latest_histograms
        if layers:
            drawn = {
                name: {role: _histogram(tensor) for role, tensor in each.items() if "histogram" in tensor}
                for name, each in layers.items()
            }
            yield Histograms(f"{prefix}Tensors against their format's range, at step {step}", drawn)


def _growth(amaxes: list[float | None]) -> list[float]:
    """Returns how many times each amax has doubled since the first."""
    first = next(filter(None, amaxes), 1.0)
    return [math.log2(amax / first) if amax else math.nan for amax in amaxes]


def _histogram(tensor: dict[str, Any]) -> Histogram:
    caption = f"{tensor.get('underflow', 0):.1%} flushed, {tensor.get('clipped', 0):.1%} clipped"
    return Histogram(tensor["format"], tensor["histogram"], caption)


def in_milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {name: 1e3 * value for name, value in seconds.items()}
