"""Finds the distinct values of all clients from a sum, with an invertible Bloom table.

Each client adds each of its values to three slots. A slot that holds only one value shows it, and
taking that value out of its other slots uncovers more.
"""

from __future__ import annotations

import numpy as np

from fedexec.data.holdout import mixed
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows

HASHES = 3
# A count, the value's bits as four small numbers that floats add exactly, and their squares' sum.
FIELDS = 6


def levels(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """A table for each of a model's categories."""
    categories = [v for v, factor in zip(rows.factors, request.factors) if factor.category]
    return np.array([table_of(values, request.length) for values in categories])


def event_times(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    return table_of(rows.outcome[rows.event == 1], request.length)


def table_of(values: np.ndarray, slots: int) -> np.ndarray:
    values = np.unique(values + 0.0)  # Adding makes -0.0 into 0.0.
    return _table(values, np.ones(len(values)), slots)


def values_in(table: np.ndarray) -> np.ndarray | None:
    """The sorted values of a sum of tables, or None if it has too few slots to show them all."""
    found = [np.empty(0)]
    for _ in range(1000):
        slots = table[table[..., 0] > 0]
        if not len(slots):
            return np.unique(np.concatenate(found))
        counts, parts = slots[:, 0], np.floor(slots[:, 1:5] / slots[:, :1])
        alone = (parts * counts[:, None] == slots[:, 1:5]).all(1)
        alone &= (parts**2).sum(1) * counts == slots[:, 5]
        if not alone.any():
            break
        shown = np.ascontiguousarray(parts[alone], "<u2").view("<f8").ravel()
        values, first = np.unique(shown, return_index=True)
        table = table - _table(values, counts[alone][first], table.shape[1])
        found.append(values)
    return None


def _table(values: np.ndarray, counts: np.ndarray, slots: int) -> np.ndarray:
    values = np.ascontiguousarray(values, "<f8")
    parts = values.view("<u2").reshape(-1, 4).astype(float)
    fields = np.array([np.ones(len(values)), *parts.T, (parts**2).sum(1)]) * counts
    table, hashed = np.empty((HASHES, slots, FIELDS)), values.view("<u8")
    for row in table:
        hashed = mixed(hashed)
        chosen = (hashed % np.uint64(slots)).astype(int)
        row.T[:] = [np.bincount(chosen, field, slots) for field in fields]
    return table
