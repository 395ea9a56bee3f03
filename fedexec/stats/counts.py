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
    header, hidden, names = query.header, query.marks.hidden[0] > 0, list(map(label, conditions))
    cells = [*(f"removed by {name}" for name in names), "remaining"]
    notes = cells_withheld(zip(np.array(cells)[hidden], counts[hidden]))
    notes += people_withheld(header) + rows_counted(header)
    # What remains is known from the top down to the first hidden count, and up from the bottom.
    counts = np.where(hidden, np.nan, counts)
    removed = np.append(0, counts[:-1])
    remaining = np.fmax(header.used - np.cumsum(removed), np.cumsum(counts[::-1])[::-1])
    table = {"removed": removed, "remaining": remaining}
    index = pd.Index(["all", *names], name="condition")
    return noted(
        pd.DataFrame({k: as_counts(v, np.isnan(v)) for k, v in table.items()}, index), notes
    )
