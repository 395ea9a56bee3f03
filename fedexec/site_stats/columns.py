"""The steps that sum up single columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising, positions_of

# Each quartile lies between two values.
TARGETS = 6
_SIGN = np.uint64(2**63)


def _present_values(rows: Rows, request: Request) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group and value, those that are not missing, and their weights."""
    products, groups = request.values, positions_of(rows.group)
    for number in range(request.groups):
        own = rows if request.groups == 1 else rows[groups.get(number, slice(0))]
        for product in products:
            (values,) = own.matrix([product])
            weights = own.factor_weights[product[0][0]] if own.factor_weights else own.weight
            known = ~np.isnan(values) if np.isnan(values).any() else slice(None)
            yield values[known], weights[known]


class Sums(NamedTuple):
    """Of a value's deviations from its centre, in the rows that have it."""

    rows: Any
    weight: Any
    weight_squares: Any
    unweighted: Any
    total: Any
    squares: Any

    @property
    def shift(self) -> np.ndarray:
        """How far the mean is from the centre. Of no rows it is 0."""
        return self.total / np.where(self.rows, self.weight, 1)

    def moments(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean to its last digits, and the squares about it. NaN without rows."""
        with np.errstate(invalid="ignore"):
            shift = self.total / self.weight
            return centres + shift, np.maximum(self.squares - self.total * shift, 0)


def sums(rows: Rows, request: Request, centres: np.ndarray) -> np.ndarray:
    """`Sums` for each group and value."""
    found = []
    for (values, weights), centre in zip(_present_values(rows, request), centres):
        deviations, weights = values - centre, np.ascontiguousarray(weights)
        weighted = weights * deviations
        of_rows = len(values), weights.sum(), weights @ weights
        found.append(Sums(*of_rows, deviations.sum(), weighted.sum(), weighted @ deviations))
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
    """The weight of the values that are at or below each cut."""
    at, found = cuts(keys_of(ranges).reshape(-1, TARGETS, 2), request.length), []
    for (values, weights), own in zip(_present_values(rows, request), at):
        below = np.searchsorted(np.sort(keys := keys_of(values)), own, "right")
        if request.weights is not None:
            below = np.append(0, np.cumsum(weights[np.argsort(keys)]))[below]
        found.append(below)
    return np.array(found)


def bin_numbers(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """As in NumPy, the last bin also holds its upper edge. -1 is outside all of them."""
    check_rising(edges)
    numbers = np.searchsorted(edges[:-1], values, "right") - 1
    return np.where(values <= edges[-1], numbers, -1)


def bins(rows: Rows, request: Request, edges: np.ndarray) -> np.ndarray:
    numbers = bin_numbers(rows.factors[0], edges)
    return np.bincount(numbers[numbers >= 0], minlength=request.length)
