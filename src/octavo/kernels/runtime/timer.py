"""Times candidate functions against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Name = TypeVar("Name")
Work = Callable[[], object]

_WARM_UP_CALLS = 2
_MOST_REPEATS = 100  # a GPU queues about a thousand launches
_CYCLES_A_SECOND = 2e9
_SAMPLE_SECONDS = 0.01  # short calls are repeated until one sample is this long


@dataclass(frozen=True)
class Timing:
    """The seconds that a call took in each round."""

    samples: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def ratios_to(self, baseline: "Timing") -> tuple[float, float, float]:
        """Return the quartiles of the ratio in each round, in which a slow spell of the machine cancels."""
        ratios = [ours / theirs for ours, theirs in zip(self.samples, baseline.samples, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return low, middle, high


def benchmark(
    candidates: Mapping[Name, Work], device: torch.device, rounds: int, *, device_time: bool = False
) -> dict[Name, Timing]:
    """Warm every candidate up, then time them in turn, `rounds` times over.

    With `device_time`, a GPU is held back until the calls are queued, so that launching them is not timed.
    """
    repeats, head_starts = {}, {}
    for name, work in candidates.items():
        for _ in range(_WARM_UP_CALLS):
            began = time.perf_counter()
            once = _seconds(work, 1, device, 0.0)
        repeats[name] = max(1, min(round(_SAMPLE_SECONDS / max(once, 1e-5)), _MOST_REPEATS))
        head_starts[name] = (time.perf_counter() - began) * repeats[name] if device_time else 0.0
    timings = {name: Timing([]) for name in candidates}
    for _ in range(rounds):
        for name, work in candidates.items():
            timings[name].samples.append(_seconds(work, repeats[name], device, head_starts[name]))
    return timings


def _seconds(work: Work, repeats: int, device: torch.device, head_start: float) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - began) / repeats
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        if head_start:
            torch.cuda._sleep(int(head_start * _CYCLES_A_SECOND))
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
