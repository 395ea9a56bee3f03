"""The steps that sum up single columns."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising

# Each quartile lies between two values, and each round cuts the range of each into as many parts.
TARGETS = 6
PARTS = 256


def present_values(rows: Rows, request: Request) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group and expression, the values that are not missing, and their people."""
    for group in rows.by_group(request):
        for expression in request.values:
            values = group.value(expression)
            present = ~np.isnan(values)
            yield (
                (values, group.people)
                if present.all()
                else (values[present], group.people[present])
            )


def sums(rows: Rows, request: Request, centres: np.ndarray) -> np.ndarray:
    """For each group and expression: the count, and the sum and sum of squares about its centre."""
    found = []
    for (values, _), centre in zip(present_values(rows, request), centres):
        deviations = values - centre
        found.append([len(values), deviations.sum(), deviations @ deviations])
    return np.array(found)


def cuts(ranges: np.ndarray) -> np.ndarray:
    """Divides each pair of a low and a high end."""
    low, high = ranges[..., :1], ranges[..., 1:]
    return np.where(
        np.arange(PARTS + 1) == PARTS, high, low + (high - low) / PARTS * np.arange(PARTS + 1)
    )


def ranks(rows: Rows, request: Request, ranges: np.ndarray, least: int = 1) -> np.ndarray:
    """How many values are at or below each cut. No fewer than `least` people lie between two."""
    pairs = zip(present_values(rows, request), cuts(ranges.reshape(-1, TARGETS, 2)))
    return np.array([np.searchsorted(_in_order(*found, least), at, "right") for found, at in pairs])


def _in_order(values: np.ndarray, people: np.ndarray, least: int) -> np.ndarray:
    """Sorts the values, and gives each run of `least` people's the mean of that run."""
    if least == 1 or not len(values):
        return np.sort(values)
    order = np.argsort(values)
    values, starts, run = values[order], [0], set()
    for index, person in enumerate(people[order].tolist(), 1):
        run.add(person)
        if len(run) == least:
            starts.append(index)
            run = set()
    starts = starts[:-1] or [0]  # The last run takes those who are left over.
    sizes = np.diff([*starts, len(values)])
    return np.sort(np.repeat(np.add.reduceat(values, starts) / sizes, sizes))


def bin_numbers(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """As in NumPy, the last bin also holds its upper edge. -1 is outside all of them."""
    check_rising(edges)
    numbers = np.searchsorted(edges[:-1], values, "right") - 1
    return np.where(values <= edges[-1], numbers, -1)


def bins(rows: Rows, request: Request, edges: np.ndarray) -> np.ndarray:
    numbers = bin_numbers(rows.value(request.values[0]), edges)
    return np.bincount(numbers[numbers >= 0], minlength=request.length)
