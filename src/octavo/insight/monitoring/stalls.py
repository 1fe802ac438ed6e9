"""Diagnoses what a run waits for, from its last few records. Medians keep one slow step from counting."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from octavo.insight.findings import Finding

Record = dict[str, Any]

FEWEST_STEPS = 3
FEWEST_READINGS = 3
SLOW_DATA = ((0.010, 0.05), (0.002, 0.30))  # seconds a step and share of it; either pair will do
STRAGGLER_RATIO, STRAGGLER_SECONDS = 1.25, 0.010
IDLE_BELOW = 0.7  # a GPU with less utilisation than this counts as idle
EXPLAINED_SHARE = 0.2  # waiting for data or ranks for this share of a step explains an idle GPU
MANY_SYNCS = 4  # in one step; reading the loss and a gradient norm takes fewer
CAPPED_CLOCK = 0.65  # of the highest frequency; a healthy GPU at its power cap stays above this


def busy_seconds(steps: Sequence[Record]) -> float:
    """Returns the median time of a step without its wait for other ranks."""
    return median(step["seconds"] - step["phases"]["communication"] for step in steps)


def is_idle(samples: Sequence[Record]) -> bool:
    busy = [
        share for sample in samples if (share := (sample.get("gpu") or {}).get("utilisation")) is not None
    ]
    return len(busy) >= FEWEST_READINGS and median(busy) < IDLE_BELOW


def diagnose(steps: Sequence[Record], samples: Sequence[Record]) -> Iterator[Finding]:
    """Yields the stalls that the latest step records and the latest sampled readings show."""
    if len(steps) < FEWEST_STEPS:
        return
    seconds = median(step["seconds"] for step in steps) or float("inf")
    data, ranks = (median(step["phases"][name] for step in steps) for name in ("data", "communication"))
    if any(data >= least and data / seconds >= share for least, share in SLOW_DATA):
        yield Finding(
            "slow data loader",
            None,
            f"The data loader is slow: a step waits {data * 1e3:.0f} ms for it ({data / seconds:.0%}).",
            "Give the loader more workers, prefetch, or prepare the data ahead.",
        )
    yield from _straggler(samples)
    yield from _throttling([sample["gpu"] for sample in samples if sample.get("gpu")])
    if is_idle(samples) and (data + ranks) / seconds < EXPLAINED_SHARE:
        yield from _idleness(samples)


def _straggler(samples: Sequence[Record]) -> Iterator[Finding]:
    """Yields a finding if the same rank was clearly the slowest in the last two samples."""
    rounds = [sample["rank_seconds"] for sample in samples if sample.get("rank_seconds")][-2:]
    slow = []
    for busy in rounds:
        rank = max(range(len(busy)), key=busy.__getitem__)
        others = median(busy[:rank] + busy[rank + 1 :])
        if busy[rank] >= max(STRAGGLER_RATIO * others, others + STRAGGLER_SECONDS):
            slow.append(rank)
    if len(slow) == 2 and slow[0] == slow[1]:
        yield Finding(
            "straggling rank",
            None,
            f"Rank {rank} is straggling: it works {busy[rank] * 1e3:.0f} ms a step, "
            f"the others {others * 1e3:.0f} ms.",
            "Check its GPU, its data and what else runs on its host.",
        )


def _throttling(readings: list[Record]) -> Iterator[Finding]:
    """Yields a finding if most readings show a slowdown."""

    def causes(reading: Record) -> list[str]:
        now, most = reading["clock_mhz"], reading["max_clock_mhz"]
        slowed = now is not None and most is not None and now < CAPPED_CLOCK * most
        return [cause for cause in reading["throttles"] or () if cause != "power cap" or slowed]

    throttled = [reading for reading in readings if causes(reading)]
    if len(readings) >= FEWEST_READINGS and 2 * len(throttled) > len(readings):
        last = throttled[-1]
        speed = f", at {last['clock_mhz']} of {last['max_clock_mhz']} MHz" if last["clock_mhz"] else ""
        message = f"The GPU is throttling ({', '.join(causes(last))}){speed}."
        yield Finding("throttling", None, message, "Check its cooling, power supply and power limit.")


def _idleness(samples: Sequence[Record]) -> Iterator[Finding]:
    """Explains an idle GPU. Only the count of host synchronisations tells those from launch overhead."""
    if not (counted := [sample["syncs"] for sample in samples if sample.get("syncs")]):
        return
    count, place = counted[-1]["count"], counted[-1]["place"]
    if count >= MANY_SYNCS:
        yield Finding(
            "host synchronisation",
            None,
            f"The GPU idles, and the host synchronises with it {count} times a step, most often at {place}.",
            "Keep .item(), .cpu(), printing and tests of a tensor's value out of the step.",
        )
    else:
        yield Finding(
            "launch-bound",
            None,
            "The GPU idles though nothing waits for it, so the step is likely launch-bound.",
            "Use a larger batch, fuse=True, torch.compile or CUDA graphs.",
        )
