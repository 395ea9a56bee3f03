"""`describe` and `histogram`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedexec.privacy.settings import Privacy
from fedexec.site_stats.columns import cuts, floats_of, keys_of
from fedexec.site_stats.request import Factor
from fedexec.site_stats.steps import Marks
from fedexec.stats import parsing, units
from fedexec.stats.columns import Kind
from fedexec.stats.notes import (
    cells_withheld,
    label,
    noted,
    people_withheld,
    rows_counted,
    why_withheld,
)
from fedexec.stats.query import Query

_FIELDS = ["count", "missing", "mean", "std", "25%", "50%", "75%", "withheld"]
_QUARTILES = np.array([0.25, 0.5, 0.75])
# Each round cuts each range into this many parts, or fewer where that keeps its answer this small.
_MOST_PARTS, _ROUND_SIZE = 256, 2**21
# With fewer runs than this for each site, the quartiles would be little but the runs' means.
_RUNS_FOR_QUARTILES = 3


def describe(query: Query, by: str | None) -> pd.DataFrame:
    labels, query = query.divided(by)
    kinds = {name: kind for name, kind in query.kinds.items() if name != query.fixed.get("group")}
    factors = [
        Factor(value=["column", name], category=kind not in ("number", "date"))
        for name, kind in kinds.items()
    ]
    query = query.about(factors=factors)
    groups = list(_groups(query, kinds))
    header, tables = query.header, [each.table for each in groups]
    hidden = [
        (name if by is None else f"{name} in {by}={group}", count)
        for group, each in zip(labels, groups)
        for name, count in each.hidden.items()
    ]
    notes = rows_counted(header) + cells_withheld(hidden)
    if any(table["withheld"].any() for table in tables):
        notes.append(
            'The sites withheld some people from each row that has a number under "withheld", and '
            f"fewer than that number, because {why_withheld(header)}."
        )
    else:
        tables = [table.drop(columns="withheld") for table in tables]
    if header.grouped:
        notes.append(
            "Quartiles are approximate: the sites grouped people's values. Those of a few people "
            "are left out."
        )
    if by is None:
        return noted(tables[0], notes)
    return noted(pd.concat(tables, axis=1, keys=labels, names=[label(by), None]), notes)


class _Group(NamedTuple):
    """`hidden` has each row that a site withheld, with its count at the others."""

    table: pd.DataFrame
    hidden: dict[str, float]


def _groups(query: Query, kinds: Mapping[str, Kind]) -> Iterator[_Group]:
    # The sites' values are everyone, and then each number and each level. A category's own row
    # goes by its first level, and a boolean's by its second.
    rows, size = [], 1
    for name, kind in kinds.items():
        if isinstance(kind, list):
            rows.append((name, "category", size))
            rows += [(f"{name}={level}", "level", size + i) for i, level in enumerate(kind)]
            size += len(kind)
        else:
            size += 2 if kind == "boolean" else 1
            rows.append((name, "boolean" if kind == "boolean" else "number", size - 1))
    names, sorts = [label(row[0]) for row in rows], [row[1] for row in rows]
    places = np.array([row[2] for row in rows], int)
    category, level, boolean, number = (
        np.array([each == sort for each in sorts], bool)
        for sort in ("category", "level", "boolean", "number")
    )
    means = query.means()
    count, mean, squares = query.moments(means)
    everyone, ones = count[:, :1], np.rint(means * count)[:, places]
    count, mean, squares = count[:, places], mean[:, places], squares[:, places]
    marks = Marks(*(each[:, places] for each in query.marks))
    is_hidden = (marks.hidden > 0) & ~category
    std = np.sqrt(squares / np.where(count > 1, count - 1, np.nan))
    # A quartile lies between the two values of these ranks, which count from 0.
    place = (count[..., None] - 1) * _QUARTILES
    ranks = np.concatenate([np.floor(place), np.ceil(place)], axis=-1)
    ends = np.full(ranks.shape, np.nan)
    ends[:, boolean] = (ranks >= (count - ones)[..., None])[:, boolean]
    if count[:, number].any():
        ends[:, number] = _ranked(query, ranks[:, number])
    fewest = np.maximum(_RUNS_FOR_QUARTILES * marks.run, 1)
    ends[(count < np.where(number, fewest, 1)) | is_hidden] = np.nan
    quartiles = ends[..., :3] + (ends[..., 3:] - ends[..., :3]) * (place % 1)
    mean[category | is_hidden] = std[category | level | is_hidden] = np.nan
    withheld = (marks.left_out + marks.alone).astype(int)
    shown, missing = np.where(level, ones, count), everyone - count
    shown = _counts(shown, (level & is_hidden) | ((shown == 0) & (withheld > 0)))
    missing = _counts(missing, (marks.alone > 0) | ((everyone == 0) & (withheld > 0)))
    fields = [shown, missing, mean, std, *quartiles.transpose(2, 0, 1), withheld]
    for own, hides, *columns in zip(ones, is_hidden, *fields):
        hidden = dict(itertools.compress(zip(names, own), hides))
        yield _Group(pd.DataFrame(dict(zip(_FIELDS, columns)), index=names), hidden)


def _counts(counts: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    return np.where(unknown, np.nan, counts) if unknown.any() else counts.astype(int)


def _ranked(query: Query, ranks: np.ndarray) -> np.ndarray:
    """Narrows a range around the value of each rank, from counts alone, until it has one float."""
    parts = int(np.clip(_ROUND_SIZE // ranks.size, 4, _MOST_PARTS))
    ranges = np.broadcast_to(keys_of(np.array([-np.inf, np.inf])), (*ranks.shape, 2))
    while (np.diff(ranges) > 1).any():
        below = query.ask("ranks", floats_of(ranges), length=parts)
        upper = 1 + (below[..., 1:-1] <= ranks[..., None]).sum(-1, keepdims=True)
        ranges = np.take_along_axis(cuts(ranges, parts), np.concatenate([upper - 1, upper], -1), -1)
    return np.where(ranks < 0, np.nan, floats_of(ranges[..., 1]) + 0.0)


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
    return noted(pd.Series(_counts(counts, unknown), index, name="count"), notes)
