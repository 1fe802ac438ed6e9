"""Prints text that came from users or models, which must never act as markup or terminal codes."""

import sys
from collections.abc import Callable, Sequence
from typing import TextIO

from octavo.core.tables import escape_controls, render_table


def say(line: str) -> None:
    """Prints one line of progress or one error, on standard error."""
    _write(line, sys.stderr, keep="")


def show(text: str) -> None:
    """Prints a result, on standard output."""
    _write(text, sys.stdout, keep="\n\t")


def show_part(text: str) -> None:
    """Prints a part of a result, with no end of line."""
    _write(text, sys.stdout, keep="\n\t", end="")


def _write(text: str, target: TextIO, keep: str, end: str = "\n") -> None:
    inert = escape_controls(text, keep)
    encoding = target.encoding or "utf-8"
    print(inert.encode(encoding, "backslashreplace").decode(encoding), file=target, end=end, flush=True)


def write_table(rows: Sequence[Sequence[str]], write: Callable[[str], None], indent: str = "") -> None:
    """Lays out `rows` as a table, and passes each line to `write`, which is `say` or `show`."""
    for line in render_table(rows).splitlines():
        write(indent + line)
