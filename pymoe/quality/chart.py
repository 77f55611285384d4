"""A chart of quality against cost, as SVG. It needs matplotlib."""

import os
from collections.abc import Mapping, Sequence

from pymoe.files.atomic import write_whole

#: Pairs of a cost and a KL divergence.
Points = Sequence[tuple[float, float]]

# Told apart with any colour vision, and by their markers without.
_STYLES = [("#0072b2", "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D")]


def write_chart(
    path: str | os.PathLike[str],
    panels: Mapping[str, Mapping[str, Points]],
    predicted: Points = (),
    cost: str = "share of the trained expert bytes",
    base: str = "the trained routing",
) -> None:
    """Each panel has a title and named series of measurements. A divergence of 0 has no place on the axis."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pymoe", "text.parse_math": False}):
        figure = Figure(figsize=(2 + 4 * len(panels), 4), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, series) in zip(row, panels.items(), strict=True):
            if predicted:
                axes.plot(*_columns(predicted), "--", color="grey", label="predicted, if errors add up")
            for (name, points), (color, marker) in zip(series.items(), _STYLES, strict=False):
                axes.plot(*_columns(points), color=color, marker=marker, label=name)
            printable = "".join(char if char.isprintable() else " " for char in title)
            axes.set(title=printable, xlabel=cost)
            if any(len(line.get_xdata()) for line in axes.lines):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
        row[0].set_ylabel(f"KL divergence from {base} (nats)")
        row[0].legend()
        with write_whole(path) as file:
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})


def _columns(points: Points) -> tuple[list[float], list[float]]:
    return [cost for cost, kl in points if kl > 0], [kl for _, kl in points if kl > 0]
