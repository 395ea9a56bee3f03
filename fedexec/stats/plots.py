"""Survival curves, forest plots and calibration."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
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
from matplotlib import get_backend, pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

_BLUE = "#0072B2"
_SMALL: dict[str, Any] = {"textcoords": "offset points", "annotation_clip": False, "size": 8}
_OUTSIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_INTERVAL = ["coef", "[0.025", "0.975]"]
# In points: the height of a line of numbers at risk, and how far below the axes the first is.
_LINE, _UNDER_LABEL = 12, 40
# With more curves, their bands and a legend among them would hide them.
_FEW_CURVES, _MOST_TICKS = 4, 9
# In inches, about the width of a letter of a name.
_LETTER = 0.075


def plot_survival(
    curves: Mapping[Any, pd.DataFrame],
    ticks: np.ndarray,
    by: str | None,
    notes: Sequence[str],
    axes: Axes | None,
) -> Axes:
    names, is_few = list(map(_as_text, curves)), len(curves) <= _FEW_CURVES
    # With late entry the clock may be age, and nobody is at risk in its first decades.
    first = min(curve["at_risk"].gt(0).idxmax() for curve in curves.values())
    ticks = ticks[max(np.searchsorted(ticks, first, "right") - 1, 0) :]
    gap, spaced = (ticks[-1] - ticks[0]) / _MOST_TICKS, [ticks[0]]
    for tick in ticks[1:]:  # Or their numbers would overprint.
        spaced += [tick] * bool(tick - spaced[-1] >= gap)
    ticks = np.array(spaced)
    width = 5.4 + _LETTER * max(map(len, names)) * (1 if is_few else 2)
    with _drawing(axes, width, 4 + 0.17 * len(curves), notes) as axes:
        write_notes(axes, notes, _LINE * len(curves) + 24 + _LINE * (by is not None))
        below = {"xycoords": ("data", "axes fraction"), "va": "top", **_SMALL}
        beside = {**below, "xycoords": "axes fraction", "ha": "right"}
        axes.annotate("At risk", (0, 0), (-22, -_UNDER_LABEL), weight="bold", **beside)
        # The lines differ in more than colour, so that they survive printing in grey.
        styles, lines = itertools.cycle(["-", "--", ":", "-."]), []
        for row, (name, curve, style) in enumerate(zip(names, curves.values(), styles)):
            known = curve[curve["survival"].notna()]
            times = [0, *known.index]
            survival, lower, upper = ([1, *known[each]] for each in ("survival", "lower", "upper"))
            lines += axes.step(times, survival, where="post", linestyle=style)
            colour, down = lines[-1].get_color(), -_UNDER_LABEL - _LINE * (row + (by is not None))
            if is_few:
                axes.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, lw=0)
            if by is not None:
                axes.annotate(name, (0, 0), (-22, down), color=colour, **beside)
            for time, count in curve["at_risk"][ticks].items():
                axes.annotate(f"{count}", (time, 0), (0, down), ha="center", **below)
        if by is not None:
            place = {} if is_few else _OUTSIDE
            axes.legend(lines, names, title=_as_text(by), frameon=False, fontsize=9, **place)
        axes.set(xlabel="Time", ylabel="Survival", xticks=ticks, xlim=(ticks[0], None))
        axes.set_ylim(0, 1.02)
    return axes


def plot_terms(summary: pd.DataFrame, ratio: str | None, axes: Axes | None) -> Axes:
    table = summary.drop(INTERCEPT, errors="ignore") if len(summary) > 1 else summary
    notes, width = summary.attrs["notes"], 5.2 + _LETTER * max(map(len, table.index))
    with _drawing(axes, width, 0.8 + 0.3 * len(table), notes) as axes:
        write_notes(axes, notes)
        _intervals(axes, table[_INTERVAL], bool(ratio))
        axes.set_xlabel(f"{(ratio or 'coefficient').capitalize()}, with 95% interval")
    return axes


def plot_forest(
    summary: pd.DataFrame, term: str, ratio: str | None, spread: str, axes: Axes | None
) -> Axes:
    """The last row is the pooled one. A square's area is its client's share of the weight."""
    notes, shares = summary.attrs["notes"], summary["share"].fillna(0).to_numpy()[:-1]
    names = [f"{name} (n = {n:,.0f})" if n > 0 else name for name, n in summary["rows"].items()]
    width = 5.2 + _LETTER * max(map(len, names))
    with _drawing(axes, width, 1.3 + 0.27 * len(summary), notes) as axes:
        write_notes(axes, notes)
        sizes = 4 + 80 * shares / (shares.max() or 1)
        _intervals(axes, summary[_INTERVAL].set_axis(names), bool(ratio), sizes=sizes)
        axes.set_title(_as_text(term), size=10)
        axes.set_xlabel(f"{(ratio or 'coefficient').capitalize()}, with 95% interval\n{spread}")
    return axes


def plot_validation(table: pd.DataFrame, groups: pd.DataFrame | None) -> Figure:
    notes, has_curve = list(table.attrs["notes"]), groups is not None
    notes += [f"The curve: {note}" for note in getattr(groups, "attrs", {}).get("notes", ())]
    table = table.iloc[:1] if len(table) == 2 else table  # One client is all.
    panels = {"Concordance": (["concordance"] * 3, 0.5)}
    for name, best in (("slope", 1.0), ("intercept", 0.0))[: 1 + ("expected" in table)]:
        columns = [f"calibration_{name}", f"{name}_lower", f"{name}_upper"]
        panels[f"Calibration {name}"] = columns, best
    heights = [0.2 + 0.27 * len(table), 3][: 1 + has_curve]
    width = 3.1 * len(panels) - 0.6 + _LETTER * max(map(len, table.index))
    text = _wrapped(notes, int(16 * width))
    figure = _figure(width, sum(heights) + 0.55 * len(heights), text)
    grid = figure.add_gridspec(len(heights), len(panels), height_ratios=heights)
    for place, (title, (columns, mark)) in enumerate(panels.items()):
        _intervals(axes := figure.add_subplot(grid[0, place]), table[columns], False, mark)
        axes.set_xlabel(title)
        axes.tick_params(labelleft=not place)
    if groups is not None:
        axes = figure.add_subplot(grid[1, :], aspect="equal")
        means = groups[["expected", "observed"]]
        ends = [means.min(axis=None), means.max(axis=None)]
        axes.plot(ends, ends, color="grey", linewidth=0.8)
        points, sizes = (means["expected"], means["observed"]), groups["weight"]
        axes.plot(*points, color=_BLUE, linewidth=0.8)
        axes.scatter(*points, 4 + 36 * sizes / sizes.max(), _BLUE)
        axes.set(xlabel="Expected, in groups of rising score", ylabel="Observed")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if text:
        figure.supxlabel(text, size=7, color="0.3")
    if "inline" in get_backend():
        # A notebook would show it twice: as the cell's value, and as an open figure.
        pyplot.close(figure)
    return figure


def _intervals(
    axes: Axes, table: pd.DataFrame, is_ratio: bool, mark: float = 0, sizes: Any = None
) -> None:
    """A row for each value, lower and upper end. With `sizes`, the last is a diamond."""
    ends = table.to_numpy(float).T
    values, lower, upper = np.exp(ends.clip(-200, 200)) if is_ratio else ends
    places, plain = np.arange(len(table)), slice(None if sizes is None else -1)
    axes.set_xscale("log" if is_ratio else "linear")
    axes.hlines(places[plain], lower[plain], upper[plain], color=_BLUE)
    marker = "o" if sizes is None else "s"
    axes.scatter(values[plain], places[plain], 16 if sizes is None else sizes, _BLUE, marker=marker)
    if sizes is not None:
        corners = [lower[-1], values[-1], upper[-1], values[-1]]
        axes.fill(corners, places[-1] + np.array([0, 0.3, 0, -0.3]), "black")
    line = 1 if is_ratio else mark
    axes.axvline(line, color="grey", linewidth=0.8)
    axes.update_datalim([(line, 0)])
    axes.autoscale_view()
    axes.set_yticks(places, list(map(_as_text, table.index)))
    axes.set_ylim(len(table) - 0.5, -0.5)
    beside = {"xycoords": ("axes fraction", "data"), "va": "center", **_SMALL}
    for place, *figures in zip(places, values, lower, upper):
        axes.annotate(_figures(*figures), (1, place), (6, 0), **beside)
    if is_ratio:
        ticks = _ratio_ticks(*axes.get_xlim())
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(ticker.NullLocator())


def _figures(value: float, low: float, high: float) -> str:
    """All three end at one digit: the second decimal, or one that tells them apart."""
    if np.isnan(value):
        return "no estimate"
    if not low < high:
        return f"{value:z.3f}".replace("-", "\u2212")
    unit = min((high - low) / 5, low if 0 < low < 0.01 else np.inf)
    places = max(2, int(np.ceil(-np.log10(unit))))
    form = f"z.{places}f" if places <= 6 and max(-low, high) < 1e6 else "z.2e"
    return f"{value:{form}} ({low:{form}} to {high:{form}})".replace("-", "\u2212")


def _ratio_ticks(low: float, high: float) -> np.ndarray:
    """Round numbers between two that have 1 between them, and always 1."""
    decades = np.log10(high / low)
    if decades < 0.6:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
        ticks = np.add(1, locator.tick_values(low - 1, high - 1))
    elif decades < 2.4:
        ticks = np.outer(10.0 ** np.arange(-3, 3), [1, 2, 5]).ravel()
    else:
        ticks = 10.0 ** (np.arange(-5, 6) * np.ceil(decades / 5))
    return ticks[(low <= ticks) & (ticks <= high)]


@contextlib.contextmanager
def _drawing(
    axes: Axes | None, width: float, height: float, notes: Sequence[str]
) -> Iterator[Axes]:
    """On a new figure of so many inches, or on the caller's axes, which make room for the text."""
    axes = axes or _figure(width, height, _wrapped(notes, 75)).add_subplot()
    yield axes
    axes.spines[["top", "right"]].set_visible(False)
    figure: Any = axes.figure
    if figure.get_layout_engine() is None and (drawn := axes.get_tightbbox()):
        # What plain ticks and labels would take is free.
        free = axes.bbox.extents + figure.dpi * np.array([-0.55, -0.45, 0.15, 0.3])
        inward = np.array([1, 1, -1, -1])
        box = axes.bbox.extents + inward * np.maximum(inward * (free - drawn.extents), 0)
        if (box[2:] - box[:2] > np.divide(axes.bbox.size, 5)).all():
            axes.set_position(Bbox.from_extents(*box).transformed(figure.transSubfigure.inverted()))
            axes.set_in_layout(True)


def _figure(width: float, height: float, notes: str) -> Figure:
    height += 0.12 * (len(notes.splitlines()) + bool(notes))
    return pyplot.figure(figsize=(width, height), layout="constrained")


def write_notes(axes: Axes, notes: Sequence[str], gap: float = 10) -> None:
    """They stand `gap` points below the axis's label."""
    if notes:
        place = {**_SMALL, "xycoords": axes.xaxis.label, "ha": "center", "va": "top", "size": 7}
        axes.annotate(_wrapped(notes, 75), (0.5, 0), (0, -gap), color="0.3", **place)


def _wrapped(notes: Sequence[str], letters: int) -> str:
    return "\n".join(textwrap.fill(_as_text(note), letters) for note in notes)


def _as_text(name: object) -> str:
    """Between dollar signs, matplotlib would read TeX."""
    return str(name).replace("$", r"\$")
