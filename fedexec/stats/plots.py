"""Survival curves, forest plots and calibration."""

from __future__ import annotations

import importlib.util
import itertools
import textwrap
from collections.abc import Mapping, Sequence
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
from matplotlib.figure import Figure

_BLUE, _POINTS = "#0072B2", {"textcoords": "offset points", "annotation_clip": False}
# In points: the height of a line of numbers at risk, and how far below the axes the first is.
_LINE, _UNDER_LABEL = 12, 40


def plot_survival(
    curves: Mapping[Any, pd.DataFrame],
    ticks: np.ndarray,
    by: str | None,
    notes: Sequence[str],
    axes: Axes | None,
) -> Axes:
    axes = axes or _figure(6, 3.8 + 0.17 * len(curves), notes).add_subplot()
    write_notes(axes, notes, _LINE * (len(curves) + 1) + 6)
    below: dict[str, Any] = {
        "xycoords": ("data", "axes fraction"),
        "va": "top",
        "size": 8,
        **_POINTS,
    }
    axes.annotate("At risk", (0, 0), (-18, -_UNDER_LABEL), ha="right", weight="bold", **below)
    # The lines differ in more than colour, so that they survive printing in grey.
    styles, lines = itertools.cycle(["-", "--", ":", "-."]), []
    for row, ((name, curve), style) in enumerate(zip(curves.items(), styles), 1):
        known = curve[curve["survival"].notna()]
        times = [0, *known.index]
        survival, lower, upper = ([1, *known[each]] for each in ("survival", "lower", "upper"))
        lines += axes.step(times, survival, where="post", linestyle=style)
        colour, down = lines[-1].get_color(), -_UNDER_LABEL - _LINE * (row - (by is None))
        axes.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, lw=0)
        if by is not None:
            axes.annotate(_as_text(name), (0, 0), (-18, down), ha="right", color=colour, **below)
        for time, count in curve["at_risk"][ticks].items():
            axes.annotate(f"{count}", (time, 0), (0, down), ha="center", **below)
    if by is not None:
        axes.legend(lines, list(map(_as_text, curves)), title=_as_text(by), frameon=False)
    axes.set(xlabel="Time", ylabel="Survival", xticks=ticks, xlim=(0, None), ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_terms(summary: pd.DataFrame, ratio: str | None, axes: Axes | None) -> Axes:
    table = summary.drop(INTERCEPT, errors="ignore") if len(summary) > 1 else summary
    notes = summary.attrs["notes"]
    axes = axes or _figure(6.5, 1 + 0.3 * len(table), notes).add_subplot()
    write_notes(axes, notes)
    _intervals(axes, table[["coef", "[0.025", "0.975]"]], ratio)
    axes.set_xlabel(f"{(ratio or 'coefficient').capitalize()}, with 95% interval")
    return axes


def plot_forest(
    summary: pd.DataFrame, term: str, ratio: str | None, spread: str, axes: Axes | None
) -> Axes:
    """The last row is the pooled one. A square's area is its client's share of the weight."""
    notes, sizes = summary.attrs["notes"], 4 + 160 * summary["share"].fillna(0).to_numpy()[:-1]
    axes = axes or _figure(6.5, 1.5 + 0.32 * len(summary), notes).add_subplot()
    names = [
        f"{name} (n = {rows})" if pd.notna(rows) else name for name, rows in summary["rows"].items()
    ]
    _intervals(axes, summary[["coef", "[0.025", "0.975]"]].set_axis(names), ratio, sizes=sizes)
    axes.set_title(_as_text(term), size=10)
    axes.set_xlabel(f"{(ratio or 'coefficient').capitalize()}, with 95% interval\n{spread}")
    write_notes(axes, notes)
    return axes


def plot_validation(table: pd.DataFrame, groups: pd.DataFrame | None) -> Figure:
    notes = [*table.attrs["notes"], *(() if groups is None else groups.attrs.get("notes", ()))]
    panels = {"Concordance": (["concordance"] * 3, 0.5)}
    for name, best in (("slope", 1.0), ("intercept", 0.0))[: 1 + ("expected" in table)]:
        panels[f"Calibration {name}"] = (
            [f"calibration_{name}", f"{name}_lower", f"{name}_upper"],
            best,
        )
    height = 0.9 + 0.3 * len(table)
    figure = _figure(3.3 * len(panels), height + 3.4 * (groups is not None), notes)
    grid = figure.add_gridspec(
        1 + (groups is not None),
        len(panels),
        height_ratios=[height, 3.4][: 1 + (groups is not None)],
    )
    for place, (title, (columns, mark)) in enumerate(panels.items()):
        _intervals(axes := figure.add_subplot(grid[0, place]), table[columns], None, mark)
        axes.set_xlabel(title)
        axes.tick_params(labelleft=not place)
    if groups is not None:
        axes = figure.add_subplot(grid[1, :], aspect="equal")
        ends = [
            groups[["expected", "observed"]].min(axis=None),
            groups[["expected", "observed"]].max(axis=None),
        ]
        axes.plot(ends, ends, color="grey", linewidth=0.8)
        axes.plot(groups["expected"], groups["observed"], "o-", color=_BLUE, markersize=4)
        axes.set(xlabel="Expected, in groups of rising score", ylabel="Observed")
        axes.spines[["top", "right"]].set_visible(False)
    if notes:
        figure.supxlabel(textwrap.fill(_as_text(" ".join(notes)), 55 * len(panels)), size=7)
    return figure


def _intervals(
    axes: Axes, table: pd.DataFrame, ratio: str | None, mark: float = 0, sizes: Any = None
) -> None:
    """A row for each value, lower and upper end. With `sizes`, the last is a diamond."""
    values, lower, upper = (np.exp if ratio else np.asarray)(table.to_numpy(float)).T
    places, plain = np.arange(len(table)), slice(None if sizes is None else -1)
    axes.hlines(places[plain], lower[plain], upper[plain], color=_BLUE)
    marker = "o" if sizes is None else "s"
    axes.scatter(values[plain], places[plain], 16 if sizes is None else sizes, _BLUE, marker=marker)
    if sizes is not None:
        corners = [lower[-1], values[-1], upper[-1], values[-1]]
        axes.fill(corners, places[-1] + np.array([0, 0.3, 0, -0.3]), "black")
    axes.axvline(1 if ratio else mark, color="grey", linewidth=0.8)
    axes.set_yticks(places, list(map(_as_text, table.index)))
    axes.set(ylim=(len(table) - 0.5, -0.5), xscale="log" if ratio else "linear")
    beside: dict[str, Any] = {
        "xycoords": ("axes fraction", "data"),
        "va": "center",
        "size": 8,
        **_POINTS,
    }
    for place, value, low, high in zip(places, values, lower, upper):
        text = f"{value:#.3g}" + f" ({low:#.3g} to {high:#.3g})" * bool(low < high)
        axes.annotate("no estimate" if np.isnan(value) else text, (1, place), (6, 0), **beside)
    axes.spines[["top", "right"]].set_visible(False)
    if ratio:
        low, high = axes.get_xlim()
        logarithmic = ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        axes.xaxis.set_major_locator(logarithmic if high > 5 * low else ticker.MaxNLocator(5))
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_locator(ticker.NullLocator())


def _figure(width: float, height: float, notes: Sequence[str]) -> Figure:
    lines = len(" ".join(notes)) / (14 * width) + bool(notes)
    return pyplot.figure(figsize=(width, height + 0.12 * lines), layout="constrained")


def write_notes(axes: Axes, notes: Sequence[str], gap: float = 6) -> None:
    """They stand `gap` points below the axis's label."""
    if notes:
        text, below = textwrap.fill(_as_text(" ".join(notes)), 75), axes.xaxis.label
        place: dict[str, Any] = {"xycoords": below, "ha": "center", "va": "top", **_POINTS}
        axes.annotate(text, (0.5, 0), (0, -gap), size=7, **place)


def _as_text(name: object) -> str:
    """Between dollar signs, matplotlib would read TeX."""
    return str(name).replace("$", r"\$")
