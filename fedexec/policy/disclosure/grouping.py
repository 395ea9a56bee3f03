"""Gives values in order, such as times, only as far as groups of people show them."""

from __future__ import annotations

import itertools

import numpy as np

from fedexec.policy.disclosure.memory import Secret


def grouped(
    values: np.ndarray,
    people: np.ndarray,
    least: int,
    secret: Secret,
    bottom: float = -np.inf,
    top: float = np.inf,
) -> np.ndarray:
    """A stand-in for each value, of at least `least` people's.

    The sorted values are cut into runs of that many people. A run shows one number: a value that
    enough of them share, or else a mean. The stand-ins are spread out between those numbers, and so
    show nothing more. The outer ones stay within `bottom` and `top`, as far as the means do.
    """
    # From the top, where times are sparse, so that the largest run falls where they are dense.
    order = np.argsort(-values, kind="stable")
    ordered = values[order]
    ends, shared = _runs(ordered, people[order].tolist(), least)
    starts = np.append(0, ends[:-1])
    # With equal weights, two answers whose runs differ by one person would give that one's value.
    weights = 0.5 + secret.hashes("weight", people[order]) / 2.0**64
    means = np.add.reduceat(ordered * weights, starts) / np.add.reduceat(weights, starts)
    is_shared, middles = ~np.isnan(shared), (starts + ends - 1) / 2
    x = np.column_stack([np.where(is_shared, edge, middles) for edge in (starts, ends - 1)]).ravel()
    y = np.where(is_shared, shared, means).repeat(2)
    # The outer halves of the first and the last run go on as the inner ones do.
    top = top if top >= y[0] else np.inf
    if len(ends) > 1:
        slopes = (y[0] - y[2]) / (x[2] - x[0]), (y[-3] - y[-1]) / (x[-1] - x[-3])
    else:
        slopes = (2 * min(y[0] - bottom, top - y[0]) / len(values) if np.isfinite(top) else 0,) * 2
    high = min(top, y[0] + slopes[0] * (x[0] + 0.5))
    low = max(bottom, y[-1] - slopes[1] * (len(values) - 0.5 - x[-1]))
    x, y = np.array([-0.5, *x, len(values) - 0.5]), np.array([high, *y, low])
    found = np.empty(len(values))
    found[order] = np.interp(np.arange(len(values)), x, y)
    return found


def _runs(values: np.ndarray, people: list[int], least: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each ends, and the value that enough of its people share, or NaN."""
    ends, shared, run = [], [], set()
    changes = (np.flatnonzero(np.diff(values)) + 1).tolist()
    for start, end in itertools.pairwise([0, *changes, len(values)]):
        run.update(tied := people[start:end])
        if len(run) >= least:
            ends.append(end)
            shared.append(values[start] if len(set(tied)) >= least else np.nan)
            run.clear()
    ends[-1] = len(values)  # The last takes those who are left over.
    return np.array(ends), np.array(shared)
