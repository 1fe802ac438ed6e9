"""Reads a GPU's real rates from what `octavo bench --json` printed on it."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from octavo.core.errors import UsageError, reason
from octavo.insight.cost.gpus import GpuSpec
from octavo.insight.cost.job import DTYPE_BYTES

BENCH_VERSION = 1
_HOW = "Make one with: octavo bench --only casts,products --json."


def measured_rates(path: str | os.PathLike[str], gpu: GpuSpec) -> dict[str, float]:
    """Maps each timed recipe to its GEMM's FLOP/s, and "bandwidth" to the memory's bytes a second."""
    try:
        bench = json.loads(Path(path).read_bytes())
        if bench["version"] != BENCH_VERSION:
            raise ValueError(f"it has format version {bench['version']!r}")
        device = str(bench["machine"]["device"])
        rates = {name: rate for table in bench["tables"] for name, rate in _rates(table).items()}
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise UsageError(f"Cannot use {path} as a bench result: {reason(error)}. {_HOW}") from error
    if not rates or not all(0 < rate < math.inf for rate in rates.values()):
        raise UsageError(f"{path} has no timings of GEMMs or casts. {_HOW}")
    if not gpu.is_named(device):
        raise UsageError(
            f"{path} was measured on {device}, not on the GPU {gpu.name}; "
            "choose that GPU, or describe it in a --cards file with a match for its name."
        )
    return rates


def _rates(table: dict[str, Any]) -> dict[str, float]:
    """Returns the rates in one table of a benchmark. The sizes are recorded only in the table's title."""
    rows = [row for row in table["rows"] if row["seconds"] and row["value"]]
    if table["section"] == "products":
        tokens, inputs, outputs = map(int, re.findall(r"\d+", table["title"]))
        return {row["name"]: 2 * tokens * inputs * outputs / row["seconds"] for row in rows}
    if table["section"] == "casts" and rows:
        size, _, dtype = re.findall(r"(\d+)×(\d+) (\w+)", table["title"])[0]
        copy_seconds = min(row["seconds"] / row["value"] for row in rows)
        return {"bandwidth": 2 * int(size) ** 2 * DTYPE_BYTES[dtype] / copy_seconds}
    return {}
