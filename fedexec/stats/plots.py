"""Survival curves, and a model's intervals."""

from __future__ import annotations

import importlib.util
import itertools
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from fedexec.stats.formulas import INTERCEPT

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "plot needs matplotlib, which is in the extra `notebook`. Run:\n\n"
        "    pip install matplotlib",
        name="matplotlib",
    )
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes

_BELOW: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "top", "size": 7}


def plot_survival(curves: pd.DataFrame, axes: Axes | None) -> Axes:
    axes = axes or pyplot.figure(figsize=(5.5, 3.5), layout="constrained").add_subplot()
    grouped = curves.index.nlevels > 1
    groups = list(curves.groupby(level=0, sort=False)) if grouped else [("", curves)]
    # The lines differ in more than colour, so that they survive printing in grey.
    for (_, curve), style in zip(groups, itertools.cycle(["-", "--", ":", "-."])):
        read_at = curve.index.get_level_values(-1)
        times = [0, *(read_at / pd.Timedelta(days=1) if read_at.dtype.kind == "m" else read_at)]
        survival, lower, upper = ([1, *curve[name]] for name in ("survival", "lower", "upper"))
        (line,) = axes.step(times, survival, where="post", linestyle=style)
        axes.fill_between(
            times, lower, upper, step="post", color=line.get_color(), alpha=0.15, lw=0
        )
    if grouped:
        labels, title = [_as_text(label) for label, _ in groups], _as_text(curves.index.names[0])
        axes.legend(axes.lines[-len(groups) :], labels, title=title, frameon=False)
    axes.set(xlabel="Time", ylabel="Survival", xlim=(0, None), ylim=(0, 1.02))
    return _finished(axes, curves)


def plot_intervals(
    coefficients: pd.Series, intervals: pd.DataFrame, ratio: str | None, axes: Axes | None
) -> Axes:
    table = intervals.assign(value=coefficients)
    table = table.drop(INTERCEPT, errors="ignore") if len(table) > 1 else table
    table = np.exp(table) if ratio else table
    size = (5.5, 1 + 0.3 * (len(table) + len(coefficients.attrs.get("notes", ()))))
    axes = axes or pyplot.figure(figsize=size, layout="constrained").add_subplot()
    places = range(len(table))
    axes.hlines(places, table[0], table[1], color="#0072B2")
    axes.plot(table["value"], places, "o", color="#0072B2", markersize=4)
    axes.axvline(1 if ratio else 0, color="grey", linewidth=0.8)
    axes.set_yticks(places, [_as_text(name) for name in table.index])
    label = f"{(ratio or 'coefficient').capitalize()}, with 95% interval"
    axes.set(xlabel=label, ylim=(len(table) - 0.5, -0.5), xscale="log" if ratio else "linear")
    if ratio:
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        )
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    return _finished(axes, coefficients)


def _finished(axes: Axes, drawn: pd.DataFrame | pd.Series) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    write_notes(axes, drawn)
    return axes


def write_notes(axes: Axes, drawn: pd.DataFrame | pd.Series) -> None:
    if notes := drawn.attrs.get("notes"):
        text = textwrap.fill(_as_text(" ".join(notes)), 75)
        axes.annotate(text, (0.5, 0), (0, -6), xycoords=axes.xaxis.label, **_BELOW)


def _as_text(name: object) -> str:
    """Between dollar signs, matplotlib would read TeX."""
    return str(name).replace("$", r"\$")
