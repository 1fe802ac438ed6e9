"""Writes a command's `report.html`."""

from collections.abc import Callable
from pathlib import Path

from octavo.cli.terminal import say
from octavo.insight.report import page


def write_report(folder: Path, build: Callable[[], page.Page]) -> None:
    """Writes the page that `build` returns, or warns that the libraries for it are not installed."""
    if page.can_draw():
        page.write_page(build(), folder)
        say(f"Wrote {folder / page.REPORT}")
    else:
        say(f"Warning: {page.SKIPPED}")
