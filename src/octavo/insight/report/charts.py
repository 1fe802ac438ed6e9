"""Draws charts as SVG `data:` URLs. An SVG inside an `<img>` can run nothing and fetch nothing."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

WIDTH_INCHES = 10.0
MOST_POINTS, MOST_LABELS, LONGEST_LABEL = 400, 80, 48
# Names are text, never mathematics, and the reader's fonts draw them.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "octavo",
    "font.size": 9,
}


@contextmanager
def _axes(height: float) -> Iterator[Any]:
    """Yields new axes without pyplot, so no window opens and the user's own figures are left alone."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield Figure((WIDTH_INCHES, height), layout="constrained").subplots()


def _data_url(axes: Any) -> str:
    axes.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _label(name: str) -> str:
    printable = "".join(character if character.isprintable() else "?" for character in name)
    return printable if len(printable) <= LONGEST_LABEL else "…" + printable[-LONGEST_LABEL:]


def curves(lines: Mapping[str, Mapping[int, float]], what: str) -> str:
    """Draws a line for each mapping from steps to values, averaging long ones. `what` labels the y axis."""
    with _axes(2.8) as axes:
        for values in lines.values():
            points = np.array(sorted(values.items()), float).reshape(-1, 2)
            groups = np.array_split(points, min(MOST_POINTS, len(points))) if len(points) else []
            means = np.array([group.mean(0) for group in groups]).reshape(-1, 2)
            axes.plot(*means.T, linewidth=1.2, marker="." if len(means) < 20 else None)
        axes.legend(axes.lines, [_label(name) for name in lines], frameon=False, ncols=3)
        axes.set(xlabel="step", ylabel=what)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        return _data_url(axes)


def heat_map(
    values: Sequence[Sequence[float]],
    rows: Sequence[str],
    columns: Sequence[str],
    what: str,
    colours: str,
    limits: tuple[float, float],
) -> str:
    """Draws a grid of values, with NaN in grey. `what` labels the colour bar, and `colours` names its map."""
    with _axes(1.2 + 0.15 * min(max(len(rows), 6), MOST_LABELS)) as axes:
        cells = np.clip(np.array(values, float), *limits)
        image = axes.imshow(
            cells, cmap=colours, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none"
        )
        axes.set_facecolor("#bbb")
        for set_ticks, names, most in ((axes.set_yticks, rows, MOST_LABELS), (axes.set_xticks, columns, 12)):
            shown = range(0, len(names), -(-len(names) // most))
            set_ticks(shown, [_label(names[index]) for index in shown])
        axes.figure.colorbar(image, label=what, aspect=30)
        return _data_url(axes)
