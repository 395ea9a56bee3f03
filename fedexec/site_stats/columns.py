"""The steps that sum up single columns."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising

# Each quartile lies between two values, and each round cuts the range of each into as many parts.
TARGETS = 6
PARTS = 256


def _present_values(rows: Rows, request: Request) -> Iterator[np.ndarray]:
    """For each group and value, those that are not missing."""
    products = request.values
    for number in range(request.groups):
        for values in map(rows.keep(rows.group == number).product, products):
            yield values[~np.isnan(values)]


def sums(rows: Rows, request: Request, centres: np.ndarray) -> np.ndarray:
    """For each group and value: the count, and the sum and the sum of squares about its centre."""
    found = []
    for values, centre in zip(_present_values(rows, request), centres):
        deviations = values - centre
        found.append([len(values), deviations.sum(), deviations @ deviations])
    return np.array(found)


def cuts(ranges: np.ndarray) -> np.ndarray:
    """Divides each pair of a low and a high end."""
    low, high = ranges[..., :1], ranges[..., 1:]
    return np.where(
        np.arange(PARTS + 1) == PARTS, high, low + (high - low) / PARTS * np.arange(PARTS + 1)
    )


def ranks(rows: Rows, request: Request, ranges: np.ndarray) -> np.ndarray:
    """How many values are at or below each cut."""
    pairs = zip(_present_values(rows, request), cuts(ranges.reshape(-1, TARGETS, 2)))
    return np.array([np.searchsorted(np.sort(values), at, "right") for values, at in pairs])


def bin_numbers(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """As in NumPy, the last bin also holds its upper edge. -1 is outside all of them."""
    check_rising(edges)
    numbers = np.searchsorted(edges[:-1], values, "right") - 1
    return np.where(values <= edges[-1], numbers, -1)


def bins(rows: Rows, request: Request, edges: np.ndarray) -> np.ndarray:
    numbers = bin_numbers(rows.factors[0], edges)
    return np.bincount(numbers[numbers >= 0], minlength=request.length)
