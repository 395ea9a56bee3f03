"""`describe`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedexec.site_stats.columns import cuts, floats_of, keys_of
from fedexec.site_stats.request import Factor
from fedexec.site_stats.steps import Marks
from fedexec.stats.columns import Kind
from fedexec.stats.notes import (
    cells_withheld,
    label,
    noted,
    rows_counted,
    rows_left_out,
    uneven_weights,
    why_withheld,
)
from fedexec.stats.query import Query

_FIELDS = ["count", "missing", "weight", "mean", "std", "25%", "50%", "75%", "withheld"]
_QUARTILES, _EXACTLY = np.array([0.25, 0.5, 0.75]), 1e-11
# Each round cuts each range into this many parts, or fewer where that keeps its answer this small.
_MOST_PARTS, _ROUND_SIZE = 256, 2**21
# With fewer runs than this for each site, the quartiles would be little but the runs' means.
_RUNS_FOR_QUARTILES = 3
_GROUPED = (
    "Quartiles are approximate: the sites grouped people's values. Those of a few people are left "
    "out."
)


def describe(query: Query, by: str | None) -> pd.DataFrame:
    group = query.divided(by)[1].fixed.get("group")
    found = described(query, by, {n: k for n, k in query.kinds.items() if ["column", n] != group})
    notes, dropped = found.notes, []
    if query.fixed.get("weights") is None:
        dropped.append("weight")
    else:
        notes += rows_left_out(found.query.header, "a weight above 0" + " or a group" * bool(group))
    tables = {name: table.iloc[1:] for name, table in found.tables.items()}
    if any(table["withheld"].any() for table in tables.values()):
        notes.append(
            'The sites withheld some people from each row that has a number under "withheld", and '
            f"fewer than that number, because {why_withheld(found.query.header)}."
        )
    else:
        dropped.append("withheld")
    tables = {name: table.drop(columns=dropped) for name, table in tables.items()}
    if by is None:
        return noted(tables[None], notes)
    return noted(pd.concat(tables, axis=1, names=[label(by), None]), notes)


class Described(NamedTuple):
    """Each group's table has all the fields, and begins with a row for everybody."""

    tables: dict[Any, pd.DataFrame]
    query: Query
    notes: list[str]


def described(query: Query, by: str | None, kinds: Mapping[str, Kind]) -> Described:
    labels, query = query.divided(by)
    factors = [
        Factor(value=["column", name], category=kind not in ("number", "date"))
        for name, kind in kinds.items()
    ]
    query = query.about(factors=factors)
    groups, header = dict(zip(labels, _groups(query, kinds))), query.header
    hidden = [
        (name if by is None else f"{name} in {by}={group}", count)
        for group, each in groups.items()
        for name, count in each.hidden.items()
    ]
    notes = rows_counted(header) + uneven_weights(header) + cells_withheld(hidden)
    notes += [_GROUPED] * bool(header.grouped)
    return Described({name: each.table for name, each in groups.items()}, query, notes)


class _Group(NamedTuple):
    """`hidden` has each row that a site withheld, with its count at the others."""

    table: pd.DataFrame
    hidden: dict[str, float]


def _groups(query: Query, kinds: Mapping[str, Kind]) -> Iterator[_Group]:
    # The sites' values are everyone, and then each number and each level. A category's own row
    # goes by its first level, and a boolean's by its second.
    rows, size = [("", "category", 0)], 1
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
    totals = query.totals()
    sums = query.sums(means := totals.shift)
    # Only about 0 does a site that hides a level add nothing to its count.
    everyone, ones = sums.rows[:, :1], totals.unweighted[:, places]
    count, weight, spread, mean, squares = (
        each[:, places] for each in (*sums[:3], *sums.moments(means))
    )
    marks = Marks(*(each[:, places] for each in query.marks))
    is_hidden = (marks.hidden > 0) & ~category
    with np.errstate(all="ignore"):  # As np.cov has it, so that the weights' scale does not matter.
        std = np.sqrt(squares / np.where(count > 1, weight - spread / weight, np.nan))
    # A quartile lies between the two values of these ranks, which count from 0.
    if query.fixed.get("weights") is None:
        place = (count[..., None] - 1) * _QUARTILES
        ranks, between = np.concatenate([np.floor(place), np.ceil(place)], axis=-1), place % 1
        zeros = count - ones
    else:  # The two differ only if the weights fall exactly there.
        ranks = weight[..., None] * np.append(_QUARTILES - _EXACTLY, _QUARTILES + _EXACTLY)
        between, zeros = np.array(0.5), weight * (1 - mean)
    ends = np.full(ranks.shape, np.nan)
    ends[:, boolean] = (ranks >= zeros[..., None])[:, boolean]
    if count[:, number].any():
        ends[:, number] = _ranked(query, ranks[:, number])
    fewest = np.maximum(_RUNS_FOR_QUARTILES * marks.run, 1)
    ends[(count < np.where(number, fewest, 1)) | is_hidden] = np.nan
    quartiles = ends[..., :3] + (ends[..., 3:] - ends[..., :3]) * between
    mean[category | is_hidden] = std[category | level | is_hidden] = np.nan
    withheld = (marks.left_out + marks.alone).astype(int)
    shown, missing = np.where(level, ones, count), everyone - count
    shown = as_counts(shown, (level & is_hidden) | ((shown == 0) & (withheld > 0)))
    missing = as_counts(missing, (marks.alone > 0) | ((everyone == 0) & (withheld > 0)))
    weight = np.where(np.isnan(shown), np.nan, np.where(level & (count > 0), weight * mean, weight))
    fields = [shown, missing, weight, mean, std, *quartiles.transpose(2, 0, 1), withheld]
    for own, hides, *columns in zip(ones, is_hidden, *fields):
        hidden = dict(itertools.compress(zip(names, own), hides))
        yield _Group(pd.DataFrame(dict(zip(_FIELDS, columns)), index=names), hidden)


def as_counts(counts: np.ndarray, unknown: np.ndarray) -> np.ndarray:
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
