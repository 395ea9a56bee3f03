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


def for_quartiles(rows: Rows, request: Request, least: int, secret: Secret) -> tuple[Rows, int]:
    """The rows with stand-ins for their numbers and weights, and the `run` of `Marks`."""
    found, run = list(map(np.array, rows.factors)), 0
    weights = [np.array(rows.weight) for _ in found if request.weights is not None]
    for index in (i for i, factor in enumerate(request.factors) if not factor.category):
        for own in positions_by(rows.group):
            if len(own := own[~np.isnan(found[index][own])]):
                runs = Runs(found[index][own], rows.people[own], least, secret)
                found[index][own] = runs.stand_ins()
                if weights:
                    weights[index][own] = runs.evened(rows.weight[own])
        is_exact = np.array_equal(found[index], rows.factors[index], equal_nan=True)
        run = (
            run
            if is_exact and (not weights or np.allclose(weights[index], rows.weight, atol=0))
            else least
        )
    return dataclasses.replace(rows, factors=found, factor_weights=weights), run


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


def with_times(rows: Rows, request: Request, least: int, secret: Secret) -> tuple[Rows, int]:
    """The rows with stand-ins for their times and weights, and the `run` of `Marks`.

    An entry becomes a row of its own, of negative weight, so that none is linked to its row's end.
    """
    curves, entries = rows.curves(request), []
    (events, ends_early), times = followed(rows, curves, least, secret), np.zeros(len(rows))
    weight, square, is_exact = np.array(rows.weight), np.array(rows.square), True
    for own in positions_by(curves):
        lost, ended, top = own[events[own] == 0], own[events[own] == 1], np.inf
        for side in filter(len, (lost, ended)):
            runs = Runs(rows.outcome[side], rows.people[side], least, secret)
            times[side] = runs.stand_ins(0, top)
            weight[side], square[side] = runs.evened(weight[side]), runs.evened(square[side])
            # Or the curve would fall to 0 after the end of a study.
            top = np.inf if ends_early[own[0]] else times[side].max()
        if ends_early[own[0]]:
            times[lost] = times[ended].max(initial=0)
        if request.entry is not None:
            entries.append(_entries(rows[own], times[own], least, secret))
            is_exact &= np.array_equal(entries[-1].outcome, rows.entry[own])
    is_exact &= np.array_equal(times, rows.outcome) and np.allclose(weight, rows.weight, atol=0)
    shown = dataclasses.replace(
        rows, outcome=times, event=events, entry=0 * times, weight=weight, square=square
    )
    shown = Rows.join([shown, *(each.keep(each.outcome > 0) for each in entries)])
    if is_exact and not ends_early.any():
        return shown, 0
    # A run or two say little of when their events were, and every site errs alike.
    sizes = np.bincount(curves, events)
    is_coarse = ((sizes > 0) & (sizes < _FEW_RUNS * least)).any()
    return shown, least * _FEW_RUNS if is_coarse else least


def _entries(rows: Rows, ends: np.ndarray, least: int, secret: Secret) -> Rows:
    """Those of one curve. `least` have entered before any one ends, or it could fall to 0 there."""
    runs, zeros = Runs(rows.entry, rows.people, least, secret), np.zeros(len(rows))
    times = runs.stand_ins(0)
    order, latest = np.argsort(times), np.sort(ends)[(np.arange(len(ends)) - least + 1).clip(0)]
    times[order] = np.minimum(times[order], np.nextafter(latest, 0))
    weight, square = -runs.evened(rows.weight), -runs.evened(rows.square)
    return dataclasses.replace(
        rows, outcome=times, event=zeros, entry=zeros, weight=weight, square=square
    )


class Runs:
    """Some values, sorted and cut into runs of at least `least` people's."""

    def __init__(self, values: np.ndarray, people: np.ndarray, least: int, secret: Secret) -> None:
        # From the top, where times are sparse, so that the largest run falls where they are dense.
        self._order = np.argsort(-values, kind="stable")
        self._values = values
        self._ends, self._shared = _runs(values[self._order], people[self._order].tolist(), least)
        self._starts = np.append(0, self._ends[:-1])
        # With equal shares, two answers whose runs differ by one person would give their value.
        self._shares = 0.5 + secret.hashes("weight", people[self._order]) / 2.0**64

    def stand_ins(self, bottom: float = -np.inf, top: float = np.inf) -> np.ndarray:
        """One for each value.

        A run shows one number: a value that enough of its people share, or else a mean. The
        stand-ins are spread out between those numbers, and so show nothing more. The outer ones
        stay within `bottom` and `top`, as far as the means do.
        """
        starts, ends, size = self._starts, self._ends, len(self._values)
        is_shared, middles = ~np.isnan(self._shared), (starts + ends - 1) / 2
        x = np.column_stack([np.where(is_shared, at, middles) for at in (starts, ends - 1)]).ravel()
        y = np.where(is_shared, self._shared, self._means(self._values)).repeat(2)
        # The outer halves of the first and the last run go on as the inner ones do.
        top = top if top >= y[0] else np.inf
        if len(ends) > 1:
            slopes = (y[0] - y[2]) / (x[2] - x[0]), (y[-3] - y[-1]) / (x[-1] - x[-3])
        else:
            slopes = (2 * min(y[0] - bottom, top - y[0]) / size if np.isfinite(top) else 0,) * 2
        high = min(top, y[0] + slopes[0] * (x[0] + 0.5))
        low = max(bottom, y[-1] - slopes[1] * (size - 0.5 - x[-1]))
        x, y = np.array([-0.5, *x, size - 0.5]), np.array([high, *y, low])
        return self._unsorted(np.interp(np.arange(size), x, y))

    def evened(self, weights: np.ndarray) -> np.ndarray:
        """In place of each row's weight, its run's mean. Their total stays."""
        found = self._unsorted(self._means(weights).repeat(self._ends - self._starts))
        return found * (weights.sum() / found.sum())

    def _means(self, values: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(values[self._order] * self._shares, self._starts)
        return sums / np.add.reduceat(self._shares, self._starts)

    def _unsorted(self, values: np.ndarray) -> np.ndarray:
        found = np.empty(len(values))
        found[self._order] = values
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
