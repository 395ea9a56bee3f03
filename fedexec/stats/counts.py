"""How many rows there are: in all, in each bin, and after each of some conditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.policy.rules import refusal
from fedexec.privacy.settings import Privacy
from fedexec.site_stats.expressions import Expression
from fedexec.site_stats.request import Factor
from fedexec.stats import parsing, units
from fedexec.stats.description import as_counts
from fedexec.stats.notes import (
    NotedFrame,
    cells_withheld,
    label,
    noted,
    people_withheld,
    rows_counted,
    why_withheld,
)
from fedexec.stats.query import EmptyCohort, Query

_MOST_CONDITIONS = 30


def length(query: Query) -> int:
    try:
        query.means()
    except EmptyCohort:
        return 0
    if (header := query.header).left_out:  # A number has no place for a note.
        raise refusal(
            "min_people",
            f"the cohort has more than {header.used:,} rows, and the sites withheld the rest, "
            f"because {why_withheld(header)}. describe() counts those that they give",
        )
    return header.used


def histogram(
    query: Query, name: str, value: parsing.Value, bins: Any, privacy: Privacy | None
) -> pd.Series:
    tree, is_date = parsing.as_number(value, "column"), value.kind == "date"
    edges, shown = units.rising(bins, "bins", tree, is_date, least=2)
    if is_date and np.array_equal(edges, np.floor(edges)):  # The last day counts in full.
        tree = ["floor", tree]
    query, length = query.about(factors=[Factor(value=tree)]), len(edges) - 1
    index = pd.IntervalIndex.from_breaks(shown, closed="left", name=label(name))
    if privacy is not None:
        counts = query.ask_privately(privacy, "bins", edges, length=length)
        return pd.Series(counts, index, name="count")
    counts = query.ask("bins", edges, length=length)
    hidden = query.marks.hidden[0] > 0
    notes = cells_withheld(zip(index[hidden], counts[hidden])) + people_withheld(query.header)
    notes += rows_counted(query.header)
    unknown = hidden | ((counts == 0) & (query.header.left_out > 0))
    return noted(pd.Series(as_counts(counts, unknown), index, name="count"), notes)


def flow(query: Query, conditions: Any) -> pd.DataFrame:
    """A histogram of the first condition that each row fails.

    To count each step's rows by itself would cost people wherever two steps are nearly the same.
    """
    is_named = isinstance(conditions, Mapping)
    if not (is_named or isinstance(conditions, Sequence)) or isinstance(conditions, str):
        raise ArgumentError(
            'conditions must be a list of what a row must meet, as in ["age >= 18", "stage is not '
            'None"], or map a label to each.'
        )
    if len(conditions) > _MOST_CONDITIONS:
        raise ArgumentError(f"flow takes {_MOST_CONDITIONS} conditions at most. Join some by and.")
    texts = list(conditions.values() if is_named else conditions)
    failed: Expression = len(texts)
    for place, text in reversed(list(enumerate(texts))):
        met = parsing.as_condition(parsing.parse(text, query.names, "a condition"), "flow")
        failed = ["if", ["if", ["missing", met], 0, met], failed, place]
    query = query.about(factors=[Factor(value=failed)])
    counts = query.ask("bins", [np.arange(len(texts) + 2.0)], length=len(texts) + 1)
    header, known = query.header, np.where(query.marks.hidden[0] > 0, np.nan, counts)
    # What remains is known from the top down to the first hidden count, and up from the bottom.
    from_top = header.used - np.cumsum(np.append(0, known[:-1]))
    remaining = np.fmax(from_top, np.cumsum(known[::-1])[::-1])
    # The last comes first. A site then keeps the others clear of the cohort that will be studied.
    for step in np.flatnonzero(np.isnan(remaining))[::-1].tolist() * (not header.left_out):
        remaining[step] = _after(query.about(), step, len(texts))
    removed = np.append(0, np.fmax(known[:-1], remaining[:-1] - remaining[1:]))
    names, unknown = ["all", *map(label, conditions)], np.isnan([*removed[1:], remaining[-1]])
    cells = np.array([*(f"removed by {name}" for name in names[1:]), "remaining"])
    notes = cells_withheld(zip(cells[unknown], counts[unknown]))
    notes += people_withheld(header) + rows_counted(header)
    table = {"removed": removed, "remaining": remaining}
    table = {name: as_counts(each, np.isnan(each)) for name, each in table.items()}
    return noted(NotedFrame(table, pd.Index(names, name="condition")), notes)


def _after(query: Query, step: int, steps: int) -> float:
    """How many remain after one step. With a small count a site hides others, which need not be."""
    _, remaining = query.ask("bins", [[0, step, steps + 1]], length=2)
    return np.nan if query.header.left_out or query.marks.hidden.any() else remaining
