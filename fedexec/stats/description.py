"""`describe` and `histogram`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.privacy.settings import Privacy
from fedexec.site_stats.columns import TARGETS, cuts
from fedexec.site_stats.expressions import Expression
from fedexec.site_stats.request import Factor
from fedexec.site_stats.service import Marks
from fedexec.stats.columns import Kind
from fedexec.stats.notes import cells_withheld, noted, people_withheld, why_withheld
from fedexec.stats.query import Query

_FIELDS = ["count", "missing", "mean", "std", "25%", "50%", "75%", "withheld"]
_QUARTILES = np.array([0.25, 0.5, 0.75])
_ROUNDS = 5
# With fewer runs than this for each site, the quartiles would be little but the runs' means.
_RUNS_FOR_QUARTILES = 3


def describe(query: Query, by: str | None) -> pd.DataFrame:
    group = None if by == "client" else by
    kinds = {name: kind for name, kind in query.kinds.items() if name != group}
    factors = [
        Factor(value=["column", name], category=kind not in ("number", "date"))
        for name, kind in kinds.items()
    ]
    labels, parts = query.divided(by, factors=factors)
    groups = [each for part in parts for each in _groups(part, kinds)]
    header, tables = query.together(parts), [each.table for each in groups]
    hidden = [
        (name if by is None else f"{name} in {by}={label}", count)
        for label, each in zip(labels, groups)
        for name, count in each.hidden.items()
    ]
    notes = cells_withheld(hidden)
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
    table = tables[0] if by is None else pd.concat(tables, axis=1, keys=labels, names=[by, None])
    return noted(table, notes)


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
    names, sorts = [row[0] for row in rows], [row[1] for row in rows]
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
        ends[:, number] = _ranked(query, ranks[:, number], mean[:, number], std[:, number])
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


def _ranked(query: Query, ranks: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Narrows a range around the value of each rank, from counts alone."""
    mean, std = np.nan_to_num(mean), np.nan_to_num(std)
    # By Cantelli's inequality, no quartile is further from the mean.
    reach = 2 * std + 8 * np.spacing(np.abs(mean))
    ranges = np.repeat(np.stack([mean - reach, mean + reach], -1)[:, :, None], TARGETS, axis=2)
    for _ in range(_ROUNDS):
        at, below = cuts(ranges), query.ask("ranks", ranges)
        upper = 1 + (below[..., 1:-1] <= ranks[..., None]).sum(-1, keepdims=True)
        ranges = np.take_along_axis(at, np.concatenate([upper - 1, upper], -1), -1)
    return np.reshape([_roundest(*pair) for pair in ranges.reshape(-1, 2).tolist()], ranks.shape)


def _roundest(low: float, high: float) -> float:
    """Measurements have few digits, so this is nearly always the very value."""
    middle = low + (high - low) / 2
    shorter = (0.0, *(float(f"{middle:.{digits}e}") for digits in range(17)))
    return next((number for number in shorter if low < number <= high), high)


def histogram(
    query: Query, name: str, value: Expression, bins: Any, privacy: Privacy | None
) -> pd.Series:
    edges = rising(bins, "bins", "the edges of the bins, as in [0, 18, 65, float('inf')]", least=2)
    query, length = query.needing(value, factors=[Factor(value=value)]), len(edges) - 1
    index = pd.IntervalIndex.from_breaks(np.asarray(bins), closed="left", name=name)
    if privacy is not None:
        counts = query.ask_privately(privacy, "bins", edges, length=length)
        return pd.Series(counts, index, name="count")
    counts = query.ask("bins", edges, length=length)
    hidden = query.marks.hidden[0] > 0
    notes = cells_withheld(zip(index[hidden], counts[hidden])) + people_withheld(query.header)
    unknown = hidden | ((counts == 0) & (query.header.left_out > 0))
    return noted(pd.Series(_counts(counts, unknown), index, name="count"), notes)


def rising(given: Any, what: str, example: str, *, least: int) -> np.ndarray:
    try:
        numbers = np.asarray(given, float)
    except (TypeError, ValueError):
        numbers = np.array(math.nan)
    is_list = numbers.ndim == 1 and len(numbers) >= least and not np.isnan(numbers).any()
    if not is_list or not np.all(numbers[1:] > numbers[:-1]):
        raise ArgumentError(f"{what} must be a rising list of {example}, not {given!r}.")
    return numbers
