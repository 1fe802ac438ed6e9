"""Runs the work of `octavo doctor` and `octavo bench` as parts of `make gpu-check`.

Unlike the commands, this needs no typer, and prints each row as a line of JSON the moment it is known,
so a part that is stopped keeps what it had done.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import torch

from octavo.bench import doctor
from octavo.bench.measure import setting_for
from octavo.bench.peers import PEER_PREFIXES
from octavo.bench.suite import SECTIONS
from octavo.core.presets import RECIPES
from octavo.training.device import find_device


def _doctor_rows(device: torch.device) -> Iterator[tuple[dict[str, Any], bool]]:
    for route in doctor.routes(device):
        yield asdict(route), route.backend is not None
    for checks in doctor.self_checks(device):
        for check in checks:
            yield asdict(check), check.problem is None


def _rows(
    part: str, device: torch.device, recipes: Sequence[str], quick: bool
) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yields each row and whether it is ok. A missed target or another library's error is no failure."""
    if part == "machine":
        yield {**doctor.describe_setup(device), "gpu": device.type == "cuda"}, True
    elif part == "doctor":
        yield from _doctor_rows(device)
    else:
        setting, section = setting_for(device, tuple(recipes), quick), SECTIONS[part]
        for row in section.run(setting):
            ok = row.error is None or row.name.startswith(PEER_PREFIXES)
            yield {"table": section.title(setting), **asdict(row)}, ok


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["machine", "doctor", *SECTIONS])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args(arguments)
    results, status = sys.stdout, 0
    with redirect_stdout(sys.stderr):  # other libraries print as they load
        for row, ok in _rows(given.part, find_device("auto"), given.recipes, given.quick):
            print(json.dumps(row), file=results, flush=True)
            status |= not ok
    return status


if __name__ == "__main__":
    sys.exit(main())
