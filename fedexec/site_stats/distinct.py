"""Finds several lists of all the sites' distinct values from a sum: an invertible Bloom table.

Each site adds each of its values to three slots. A slot that holds only one value shows it, and
taking that value out of its other slots uncovers more.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fedexec.data.holdout import mixed
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, positions_of

HASHES = 3
# A count, the number of the value's list, the value's bits as four small numbers that floats add
# exactly, and the sum of the squares of those five.
FIELDS = 7


def levels(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """A list for each of a model's categories, by its place among the factors."""
    lists = {i: rows.factors[i] for i, factor in enumerate(request.factors) if factor.category}
    return table_of(lists, request.length)


def table_of(lists: Mapping[int, np.ndarray], slots: int) -> np.ndarray:
    pairs = [np.empty((0, 2))]
    for number, values in lists.items():
        values = np.unique(values + 0.0)  # Adding makes -0.0 into 0.0.
        pairs.append(np.column_stack([np.full(len(values), number), values]))
    return _table(np.concatenate(pairs), 1, slots)


def lists_in(table: np.ndarray) -> dict[int, np.ndarray] | None:
    """The sorted lists of a sum of tables, or None if it has too few slots to show them all."""
    found = [np.empty((0, 2))]
    for _ in range(1000):
        slots = table[table[..., 0] > 0]
        if not len(slots):
            numbers, values = np.concatenate(found).T
            return {number: np.sort(values[own]) for number, own in positions_of(numbers).items()}
        counts, parts = slots[:, 0], np.floor(slots[:, 1:6] / slots[:, :1])
        alone = (parts * counts[:, None] == slots[:, 1:6]).all(1)
        alone &= (parts**2).sum(1) * counts == slots[:, 6]
        if not alone.any():
            break
        values = np.ascontiguousarray(parts[alone, 1:], "<u2").view("<f8")
        shown = np.column_stack([parts[alone, 0], values])
        _, first = np.unique(shown.view(complex), return_index=True)
        table = table - _table(shown[first], counts[alone][first], table.shape[1])
        found.append(shown[first])
    return None


def _table(pairs: np.ndarray, counts: np.ndarray | int, slots: int) -> np.ndarray:
    numbers, values = pairs[:, 0], np.ascontiguousarray(pairs[:, 1], "<f8")
    parts = np.column_stack([numbers, values.view("<u2").reshape(-1, 4)])
    fields = np.array([np.ones(len(values)), *parts.T, (parts**2).sum(1)]) * counts
    table = np.empty((HASHES, slots, FIELDS))
    hashed = values.view("<u8") ^ mixed(numbers.astype(np.uint64))
    for row in table:
        hashed = mixed(hashed)
        chosen = (hashed % np.uint64(slots)).astype(int)
        row.T[:] = [np.bincount(chosen, field, slots) for field in fields]
    return table
