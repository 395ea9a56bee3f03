"""`describe` and `histogram`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.privacy.settings import Privacy
from fedexec.site_stats.columns import TARGETS, cuts
from fedexec.site_stats.expressions import Expression
from fedexec.stats.query import Query

_FIELDS = ["count", "missing", "mean", "std", "25%", "50%", "75%"]
_QUARTILES = np.array([0.25, 0.5, 0.75])
_ROUNDS = 5


def describe(query: Query, by: str | None) -> pd.DataFrame:
    if by is None:
        return _tables(query, None)[0]
    if by == "client":
        labels, parts = list(query.clients), query.for_each_client()
        tables = [_tables(part, None)[0] for part in parts]
        query.require_any_rows(parts)
    else:
        labels = query.levels(by, "by")
        tables = _tables(query.needing(group=by), by)
    return pd.concat(tables, axis=1, keys=labels, names=[by, None])


def _tables(query: Query, by: str | None) -> list[pd.DataFrame]:
    """One for each group."""
    rows: list[tuple[str, str, Expression]] = []
    for name, kind in query.kinds.items():
        if name == by:
            continue
        column = ["column", name]
        if isinstance(kind, list):
            rows.append((name, "category", [">=", column, 0]))
            rows += [(f"{name}={v}", "level", ["==", column, i]) for i, v in enumerate(kind)]
        else:
            rows.append((name, "boolean" if kind == "boolean" else "number", column))
    names, sorts, values = ([row[index] for row in rows] for index in range(3))
    count, mean, squares = query.moments([1, *values])
    everyone, count, mean = count[:, :1], count[:, 1:], mean[:, 1:]
    std = np.sqrt(squares[:, 1:] / np.where(count > 1, count - 1, np.nan))
    category, level, boolean, number = (
        np.array([each == sort for each in sorts], bool)
        for sort in ("category", "level", "boolean", "number")
    )
    ones = np.rint(np.nan_to_num(mean) * count)
    # A quartile lies between the two values of these ranks, which count from 0.
    place = (count[..., None] - 1) * _QUARTILES
    ranks = np.concatenate([np.floor(place), np.ceil(place)], axis=-1)
    ends = np.full(ranks.shape, np.nan)
    ends[:, boolean] = (ranks >= (count - ones)[..., None])[:, boolean]
    if count[:, number].any():
        numbers = [value for value, is_number in zip(values, number) if is_number]
        ends[:, number] = _ranked(query, numbers, ranks[:, number], mean[:, number], std[:, number])
    ends[count == 0] = np.nan
    quartiles = ends[..., :3] + (ends[..., 3:] - ends[..., :3]) * (place % 1)
    mean[:, category] = std[:, category | level] = np.nan
    fields = [np.where(level, ones, count).astype(int), (everyone - count).astype(int), mean, std]
    fields += list(quartiles.transpose(2, 0, 1))
    return [pd.DataFrame(dict(zip(_FIELDS, group)), index=names) for group in zip(*fields)]


def _ranked(
    query: Query, values: Sequence[Expression], ranks: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Narrows a range around the value of each rank, from counts alone."""
    mean, std = np.nan_to_num(mean), np.nan_to_num(std)
    # By Cantelli's inequality, no quartile is further from the mean.
    reach = 2 * std + 8 * np.spacing(np.abs(mean))
    ranges = np.repeat(np.stack([mean - reach, mean + reach], -1)[:, :, None], TARGETS, axis=2)
    for _ in range(_ROUNDS):
        at, below = cuts(ranges), query.ask("ranks", ranges, values=values)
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
    query, length = query.needing(value), len(edges) - 1
    if privacy is None:
        counts = query.ask("bins", edges, values=[value], length=length).astype(int)
    else:
        counts = query.ask_privately(privacy, "bins", edges, values=[value], length=length)
    index = pd.IntervalIndex.from_breaks(np.asarray(bins), closed="left", name=name)
    return pd.Series(counts, index, name="count")


def rising(given: Any, what: str, example: str, *, least: int) -> np.ndarray:
    try:
        numbers = np.asarray(given, float)
    except (TypeError, ValueError):
        numbers = np.array(math.nan)
    is_list = numbers.ndim == 1 and len(numbers) >= least and not np.isnan(numbers).any()
    if not is_list or not np.all(numbers[1:] > numbers[:-1]):
        raise ArgumentError(f"{what} must be a rising list of {example}, not {given!r}.")
    return numbers
