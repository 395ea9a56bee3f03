"""Gives values in order, such as times, only as far as groups of people show them."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
import pandas as pd

from fedexec.policy.disclosure.memory import Secret
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, positions_by

_FEW_RUNS = 3


def for_quartiles(
    rows: Rows, request: Request, least: int, secret: Secret
) -> tuple[list[np.ndarray], int]:
    """The factors with stand-ins for their numbers, and the `run` of `Marks`."""
    found, run = list(map(np.array, rows.factors)), 0
    for values in (v for v, factor in zip(found, request.factors) if not factor.category):
        for own in positions_by(rows.group):
            if len(own := own[~np.isnan(values[own])]):
                stand_ins = grouped(values[own], rows.people[own], least, secret)
                run = run if np.array_equal(stand_ins, values[own]) else least
                values[own] = stand_ins
    return found, run


def followed(
    rows: Rows, curves: np.ndarray, least: int, secret: Secret
) -> tuple[np.ndarray, np.ndarray]:
    """The events, and a mask of the curves that end early because too few would be censored.

    Such a curve censors its last people, which biases nothing. To withhold the few would take away
    just those who survived.
    """
    events, ends_early = rows.event.astype(int), np.zeros(len(rows), bool)
    for own in positions_by(curves):
        if len(pd.unique(rows.people[own[events[own] == 0]])) < least:
            lasts = pd.Series(rows.outcome[own]).groupby(rows.people[own]).max()
            more = secret.number(sorted(lasts.nlargest(least).index.tolist())) % least
            events[own[rows.outcome[own] >= lasts.nlargest(least + more).min()]] = 0
            ends_early[own] = True
    return events, ends_early


def with_times(rows: Rows, curves: np.ndarray, least: int, secret: Secret) -> tuple[Rows, int]:
    """The rows with stand-ins for their durations, and the `run` of `Marks`."""
    (events, ends_early), times = followed(rows, curves, least, secret), np.zeros(len(rows))
    for own in positions_by(curves):
        lost, ended, top = own[events[own] == 0], own[events[own] == 1], np.inf
        if not ends_early[own[0]]:
            times[lost] = grouped(rows.outcome[lost], rows.people[lost], least, secret, 0)
            top = times[lost].max()  # Or the curve would fall to 0 after the end of a study.
        if len(ended):
            times[ended] = grouped(rows.outcome[ended], rows.people[ended], least, secret, 0, top)
            times[lost] = times[ended].max() if ends_early[own[0]] else times[lost]
    if not ends_early.any() and np.array_equal(times, rows.outcome):
        return rows, 0
    # A run or two say little of when their events were, and every site errs alike.
    sizes = np.bincount(curves, events)
    is_coarse = ((sizes > 0) & (sizes < _FEW_RUNS * least)).any()
    run = least * _FEW_RUNS if is_coarse else least
    return dataclasses.replace(rows, outcome=times, event=events), run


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
