"""A chart of quality against cost, as SVG. It needs matplotlib."""

import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from warnings import catch_warnings, filterwarnings

from pymoe.files.atomic import write_whole

#: Pairs of a cost and a KL divergence.
Points = Sequence[tuple[float, float]]

# Told apart with any colour vision, and by their markers without.
_STYLES = [
    ("#0072b2", "o"),
    ("#d55e00", "s"),
    ("#009e73", "^"),
    ("#cc79a7", "D"),
    ("#e69f00", "v"),
    ("#56b4e9", "P"),
    ("#000000", "X"),
]


def write_chart(
    path: str | os.PathLike[str],
    panels: Mapping[str, Mapping[str, Points]],
    predicted: Points = (),
    cost: str | Mapping[str, str] = "share of the trained expert bytes",
    base: str = "the trained routing",
) -> None:
    """Each panel has a title and named series of measurements. A divergence of 0 has no place on the axis.

    `cost` labels the horizontal axis of all panels, or of each by its title.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pymoe", "text.parse_math": False}), catch_warnings():
        filterwarnings("ignore", "Glyph")  # of letters that matplotlib's font lacks, and a browser's will have
        figure = Figure(figsize=(2 + 4 * len(panels), 4), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, series) in zip(row, panels.items(), strict=True):
            if predicted:
                axes.plot(*_columns(predicted), "--", color="grey", label="predicted, if errors add up")
            for (name, points), (color, marker) in zip(series.items(), cycle(_STYLES), strict=False):
                axes.plot(*_columns(points), color=color, marker=marker, label=_printable(name))
            axes.set(title=_printable(title), xlabel=cost if isinstance(cost, str) else cost[title])
            if any(len(line.get_xdata()) for line in axes.lines):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
        row[0].set_ylabel(f"KL divergence from {base} (nats)")
        row[0].legend()
        with write_whole(path) as file:
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})


def _printable(text: str) -> str:
    """Control characters are not XML, and a legend leaves out a label that starts with an underscore."""
    return "".join(char if char.isprintable() else " " for char in text).lstrip("_")


def _columns(points: Points) -> tuple[list[float], list[float]]:
    return [cost for cost, kl in points if kl > 0], [kl for _, kl in points if kl > 0]
