"""Measures how far resident memory rises during some work, which only Linux can tell."""

import os
from collections.abc import Callable
from pathlib import Path

NEEDS_LINUX = "only Linux reports the peak memory of a part of a run"
_STATUS, _RESET_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def can_measure() -> bool:
    return _RESET_PEAK.exists()


def environment() -> dict[str, str]:
    """Returns the environment for a process that frees large blocks at once, so that only live ones count."""
    return os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "NUMPY_MADVISE_HUGEPAGE": "0"}


def rise_during(work: Callable[[], object]) -> int:
    """Returns by how many bytes the peak during `work` exceeds the resident memory before it."""
    _RESET_PEAK.write_text("5")  # the kernel's code for resetting the peak
    before = _bytes("VmRSS")
    work()
    return _bytes("VmHWM") - before


def _bytes(field: str) -> int:
    lines = _STATUS.read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
