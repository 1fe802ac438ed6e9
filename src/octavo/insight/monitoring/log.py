"""Writes the monitor's records as JSON Lines or as TensorBoard's scalars, and reads the former."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from octavo.core.errors import UsageError, reason
from octavo.insight.files import strict_json

VERSION = 1


class JsonLines:
    """Appends each record to a file, so a resumed run continues the same log."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = path.open("ab", buffering=0)
            if path.is_file() and _ends_mid_line(path):
                self.file.write(b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write the log {path}: {reason(error)}; choose another.") from error

    def __call__(self, record: dict[str, Any]) -> None:
        self.file.write(strict_json(record).encode() + b"\n")

    def close(self) -> None:
        self.file.close()


def _ends_mid_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        return file.read() not in (b"", b"\n")


def read_log(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Reads the records of a monitor's log, one at a time.

    Args:
        path: The file that was given to `Monitor` as `log`.

    Yields:
        Each step's record. A line that a kill cut short is skipped.

    Raises:
        OctavoError: The file cannot be read, is not a monitor's log, or has a newer format.
    """
    try:
        with Path(path).open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    if line.startswith(b"{") or not line.strip():
                        continue
                    record = None
                if not isinstance(record, dict) or not {"version", "step", "phases"} <= record.keys():
                    raise UsageError(f"{path} is not a monitor's log; give the file that log= named.")
                if record["version"] != VERSION:
                    raise UsageError(f"{path} has format version {record['version']!r}; upgrade Octavo.")
                yield record
    except OSError as error:
        raise UsageError(f"Cannot read the log {path}: {reason(error)}; check the path.") from error


def require_tensorboard() -> Any:
    """Returns the class `SummaryWriter`, or raises UsageError if TensorBoard is not installed."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UsageError('TensorBoard is not installed: run pip install ".[monitor]" in a clone.') from error
    return SummaryWriter


class TensorBoard:
    """Writes each record's numbers as scalars, and its findings as text."""

    def __init__(self, folder: Path) -> None:
        try:
            self.writer = require_tensorboard()(str(folder))
        except OSError as error:
            raise UsageError(f"Cannot write in {folder}: {reason(error)}; choose another.") from error

    def __call__(self, record: dict[str, Any]) -> None:
        step = record["step"]
        for tag, number in _scalars({key: record[key] for key in record.keys() - {"version", "step"}}):
            self.writer.add_scalar(tag, number, step)
        for finding in record.get("findings", ()):
            text = f"{finding['layer'] or 'run'}: {finding['message']} {finding['remedy']}"
            # The indent stops TensorBoard from reading layers' names as Markdown.
            self.writer.add_text("findings", "    " + " ".join(text.split()), step)

    def close(self) -> None:
        self.writer.close()


def _scalars(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value
