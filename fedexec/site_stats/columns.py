"""The steps that sum up single columns."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising, positions_of

# Each quartile lies between two values.
TARGETS = 6
_SIGN = np.uint64(2**63)


def _present_values(rows: Rows, request: Request) -> Iterator[np.ndarray]:
    """For each group and value, those that are not missing."""
    products, groups = request.values, positions_of(rows.group)
    for number in range(request.groups):
        own = rows if request.groups == 1 else rows[groups.get(number, slice(0))]
        for values in map(own.product, products):
            yield values[~np.isnan(values)]


def sums(rows: Rows, request: Request, centres: np.ndarray) -> np.ndarray:
    """For each group and value: the count, and the sum and the sum of squares about its centre."""
    found = []
    for values, centre in zip(_present_values(rows, request), centres):
        deviations = values - centre
        found.append([len(values), deviations.sum(), deviations @ deviations])
    return np.array(found)


def keys_of(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the floats, in which neighbouring floats differ by 1."""
    bits = np.ascontiguousarray(values, float).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def floats_of(keys: np.ndarray) -> np.ndarray:
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(float)


def cuts(ranges: np.ndarray, parts: int) -> np.ndarray:
    """Divides each pair of a low and a high key."""
    low, span = ranges[..., :1], ranges[..., 1:] - ranges[..., :1]
    step = (span + np.uint64(parts - 1)) // np.uint64(parts)
    return low + np.minimum(step * np.arange(parts + 1, dtype=np.uint64), span)


def ranks(rows: Rows, request: Request, ranges: np.ndarray) -> np.ndarray:
    """How many values are at or below each cut."""
    at = cuts(keys_of(ranges).reshape(-1, TARGETS, 2), request.length)
    pairs = zip(map(keys_of, _present_values(rows, request)), at)
    return np.array([np.searchsorted(np.sort(keys), own, "right") for keys, own in pairs])


def bin_numbers(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """As in NumPy, the last bin also holds its upper edge. -1 is outside all of them."""
    check_rising(edges)
    numbers = np.searchsorted(edges[:-1], values, "right") - 1
    return np.where(values <= edges[-1], numbers, -1)


def bins(rows: Rows, request: Request, edges: np.ndarray) -> np.ndarray:
    numbers = bin_numbers(rows.factors[0], edges)
    return np.bincount(numbers[numbers >= 0], minlength=request.length)
