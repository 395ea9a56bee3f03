"""Learning curves."""

from __future__ import annotations

import collections
import math

import matplotlib
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedexec.errors import FedexecError
from fedexec.learning.loop.history import DROPPED, EVALUATION, Row, last_part

_PANELS_ACROSS = 3
_MOST_MARKERS = 30
# Measurements of the machinery, which stay in the data frame.
_MACHINERY = ("aggregator", "distributor", "finalizer")


def plot_rounds(rows: list[Row]) -> Figure:
    panels = _panels(rows)
    if not panels:
        raise FedexecError("There is nothing to plot: no round has a metric that is a number.")
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure = pyplot.figure(figsize=(3.6 * across, 2.8 * down), layout="constrained")
    for index, (name, columns) in enumerate(panels.items(), start=1):
        _draw(figure.add_subplot(down, across, index), name, columns, rows)
    if "inline" in matplotlib.get_backend():
        # A notebook would show it twice: as the cell's value, and as an open figure.
        pyplot.close(figure)
    return figure


def _panels(rows: list[Row]) -> dict[str, list[str]]:
    """The columns to draw, by metric. Counts, which are integers, only if there is nothing else."""
    numbers = {k: v for row in rows for k, v in row.items() if isinstance(v, (int, float))}
    numbers.pop("round", None)
    learnt = [
        column
        for column, value in numbers.items()
        if isinstance(value, float) and not set(column.split("/")).intersection(_MACHINERY)
    ]
    panels = collections.defaultdict(list)
    for column in sorted(learnt or numbers, key=lambda column: last_part(column) != "loss"):
        panels[last_part(column)].append(column)
    return panels


def _draw(axes: Axes, name: str, columns: list[str], rows: list[Row]) -> None:
    kinds = ["evaluation" if column.startswith(EVALUATION) else "training" for column in columns]
    distinct = len(set(kinds)) == len(kinds)
    for column, kind in zip(columns, kinds):
        rounds, values = zip(*((row["round"], row[column]) for row in rows if column in row))
        evaluated = kind == "evaluation"
        # The lines differ in more than colour, so that they survive printing in grey.
        axes.plot(
            rounds,
            values,
            label=kind if distinct else _literal(column),
            color=("#D55E00" if evaluated else "#0072B2") if distinct else None,
            linestyle="--" if evaluated else "-",
            marker="o" if len(rounds) <= (_MOST_MARKERS if evaluated else 1) else None,
            markersize=3.5,
        )
    lacking = [
        (row["round"], row[column])
        for column in columns
        for row in rows
        if column in row and row.get(EVALUATION * column.startswith(EVALUATION) + DROPPED)
    ]
    if lacking:
        axes.plot(*zip(*lacking), "kx", markersize=7, label="lost clients")
    label = name.replace("_", " ")
    axes.set(xlabel="Round", ylabel=_literal(label[:1].upper() + label[1:]))
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def _literal(text: str) -> str:
    # Between dollar signs, matplotlib would read a name as TeX.
    return text.replace("$", r"\$")
