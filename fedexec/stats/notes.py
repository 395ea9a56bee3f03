"""What the sites withheld or grouped, in words, and the tables that show these words."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fedexec.display import printable
from fedexec.site_stats.steps import REASONS, Header

_WHY = {
    "small_group": "a group had too few people",
    "few_outcomes": "only a few in a group had the outcome or lacked it, which biases the result",
    "stands_out": "a few people stood out from the rest",
    "outweighs": "a few people's weights outweighed the rest",
    "near_answer": "two figures would otherwise differ by only a few people",
    "many_terms": "the model has too many terms for a site's people",
}
_MOST_NAMES = 20
# Weights are extreme if they leave less than this share of the rows' worth.
_LEAST_WORTH = 0.25
# Spaces and joiners, which ordinary names have and which steer nothing.
_HARMLESS = "\xa0\u2009\u200c\u200d\u202f\u3000"
_COUNTS = ("count", "missing", "rows", "removed", "remaining")
T = TypeVar("T", pd.DataFrame, pd.Series)


def label(name: Any) -> Any:
    """A site's text as a result has it, so that no view of that can steer a terminal."""
    return printable(name, keep=_HARMLESS) if isinstance(name, str) else name


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


def rows_counted(header: Header) -> list[str]:
    return ["Some people have several rows, and these figures count each."] * bool(header.repeats)


def rows_left_out(header: Header, lacking: str) -> list[str]:
    """A site that withholds anybody does not say how many rows lack a value."""
    if header.uncounted:
        return [f"Any rows without {lacking} are left out too. The sites do not say how many."]
    count = header.rows - header.used
    return [f"Left out, for lack of {lacking}: {count:,} rows."] * bool(count)


def why_withheld(header: Header) -> str:
    return ", or ".join(_WHY[reason] for reason in REASONS if getattr(header, reason))


def people_withheld(header: Header) -> list[str]:
    sentence = (
        f"The sites withheld some people from this result, fewer than {header.left_out:,} in all, "
        f"because {why_withheld(header)}."
    )
    return [sentence] * bool(header.left_out)


def effective_rows(header: Header) -> float:
    """Kish's: how many rows of equal weight would tell as much."""
    return header.weight**2 / header.weight_squares


def uneven_weights(header: Header) -> list[str]:
    sentence = (
        f"The weights are extreme: these {header.used:,} rows tell as much as "
        f"{effective_rows(header):,.0f} of equal weight, and intervals may be too narrow. Cap the "
        'weights, or for propensities use estimand="overlap".'
    )
    return [sentence] * bool(effective_rows(header) < _LEAST_WORTH * header.used)


def cells_withheld(told: Iterable[tuple[object, float]]) -> list[str]:
    """From each cell's name, and its count at the sites that did not withhold it."""
    names = [f"{name} (at least {count:,.0f})" if count else f"{name}" for name, count in told]
    sentence = (
        "A site withheld these counts, which are small there or would give a small one away: "
        f"{listed(names)}."
    )
    return [sentence] * bool(names)


def as_text(notes: Iterable[str]) -> str:
    return "".join(f"\n{label(note)}" for note in notes)


def as_html(notes: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def untypeset(page: str) -> str:
    """Jupyter would otherwise typeset text between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def noted(table: T, notes: Sequence[str]) -> T:
    """An exact table stays as it is."""
    if not notes:
        return table
    if not isinstance(table, WholeFrame):
        table = NotedFrame(table) if isinstance(table, pd.DataFrame) else NotedSeries(table)
    table.attrs["notes"] = list(notes)
    return table


class _Plot(pd.plotting.PlotAccessor):
    """pandas draws a withheld count as it draws 0."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from fedexec.stats.plots import write_notes  # matplotlib is in an extra.

        drawn = super().__call__(*arguments, **options)
        write_notes(np.ravel(drawn)[-1], self._parent.attrs.get("notes", ()))
        return drawn


def _for_print(table: Any) -> Any:
    """A plain copy whose counts are whole, though a NaN among them has made them floats."""
    if isinstance(table, pd.DataFrame):
        plain = pd.DataFrame(table).copy()
        for place in range(plain.shape[1]):
            plain.isetitem(place, _for_print(plain.iloc[:, place]))
        return plain
    name = table.name[-1] if isinstance(table.name, tuple) else table.name
    if name not in _COUNTS or table.dtype != float or (table.dropna() % 1 != 0).any():
        return pd.Series(table)
    counts = [count if np.isnan(count) else int(count) for count in table]
    return pd.Series(counts, table.index, object, table.name)


def _in_markdown(name: Any) -> Any:
    if isinstance(name, tuple):
        name = ", ".join(map(str, name))
    return name.replace("|", r"\|") if isinstance(name, str) else name


class _Printed:
    """How a frame or a series with notes is shown, and goes into a manuscript."""

    @property
    def plot(self: Any) -> Any:
        return _Plot(self)

    def __repr__(self: Any) -> str:
        plain = _for_print(self)
        text = repr(plain)
        if isinstance(plain, pd.Series) and plain.dtype != self.dtype:
            text = text.removesuffix(str(plain.dtype)) + str(self.dtype)
        return text + as_text(self.attrs.get("notes", ()))

    def to_string(self, *arguments: Any, **options: Any) -> Any:
        return _for_print(self).to_string(*arguments, **options)

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        return _for_print(self).to_csv(*arguments, **options)

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        """Escaped, or each % would begin a comment."""
        usual = {"escape": True, "multirow": False, "na_rep": "", "float_format": "%g"}
        return _for_print(self).to_latex(*arguments, **usual | options)

    def to_markdown(self, *arguments: Any, **options: Any) -> Any:
        plain = pd.DataFrame(_for_print(self))
        cells = plain.astype(object).where(plain.notna(), None)
        cells.index = plain.index.map(_in_markdown)
        cells.columns = plain.columns.map(_in_markdown)
        # Or tabulate would read "0.100" as a number, and write 0.1.
        is_text = all(isinstance(cell, str) for cell in cells.to_numpy().flat)
        return cells.to_markdown(*arguments, **{"disable_numparse": is_text} | options)


class NotedFrame(_Printed, pd.DataFrame):
    """Shows `attrs["notes"]` below itself, as does what is rounded, sliced or turned from it."""

    @property
    def _constructor(self) -> Any:
        return NotedFrame

    @property
    def _constructor_sliced(self) -> Any:
        return NotedSeries if self.attrs.get("notes") else pd.Series

    def to_html(self, *arguments: Any, **options: Any) -> Any:
        return _for_print(self).to_html(*arguments, **options)

    def _repr_html_(self) -> str | None:
        table = _for_print(self)._repr_html_()
        return table and untypeset(table + as_html(self.attrs.get("notes", ())))


class WholeFrame(NotedFrame):
    """It shows all its rows and columns, as a paper would."""

    @property
    def _constructor(self) -> Any:
        return WholeFrame

    def __repr__(self) -> str:
        return self.to_string() + as_text(self.attrs.get("notes", ()))

    def _repr_html_(self) -> str:
        return untypeset(self.to_html(notebook=True) + as_html(self.attrs.get("notes", ())))


class NotedSeries(_Printed, pd.Series):
    """The same for a series."""

    @property
    def _constructor(self) -> Any:
        return NotedSeries

    @property
    def _constructor_expanddim(self) -> Any:
        return NotedFrame
