"""Gives values in order, such as times, only as far as groups of people show them."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
import pandas as pd

from fedexec.policy.disclosure.memory import Secret
from fedexec.policy.disclosure.outliers import Few, on_a_few, unusual
from fedexec.site_stats.glm import predicted
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, count_people, positions_by

_FEW_RUNS = 3
# Weights are evened within blocks of runs, which are halved at most this often.
_MOST_HALVINGS = 8


def for_quartiles(rows: Rows, request: Request, few: Few, secret: Secret) -> tuple[Rows, int]:
    """The rows with stand-ins for their numbers and weights, and the `run` of `Marks`."""
    found, run = list(map(np.array, rows.factors)), 0
    weights = [np.array(rows.weight) for _ in found if request.weights is not None]
    for index in (i for i, factor in enumerate(request.factors) if not factor.category):
        for own in positions_by(rows.group):
            if len(own := own[~np.isnan(found[index][own])]):
                runs = Runs(found[index][own], rows.people[own], few, secret)
                found[index][own] = runs.stand_ins()
                if weights:
                    weights[index][own], _ = runs.evened(rows.weight[own], request)
        is_exact = np.array_equal(found[index], rows.factors[index], equal_nan=True)
        if not is_exact or (weights and not np.allclose(weights[index], rows.weight, atol=0)):
            run = few.least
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
        if count_people(rows.people[own[events[own] == 0]]) < least:
            lasts = pd.Series(rows.outcome[own]).groupby(rows.people[own]).max()
            more = secret.number(sorted(lasts.nlargest(least).index.tolist())) % least
            events[own[rows.outcome[own] >= lasts.nlargest(least + more).min()]] = 0
            ends_early[own] = True
    return events, ends_early


def with_times(rows: Rows, request: Request, few: Few, secret: Secret) -> tuple[Rows, int]:
    """The rows with stand-ins for their times and weights, and the `run` of `Marks`.

    An entry becomes a row of its own, of negative weight, so that none is linked to its row's end.
    """
    curves, entries, least = rows.curves(request), [], few.least
    (events, ends_early), times = followed(rows, curves, least, secret), np.zeros(len(rows))
    weight, square, is_exact = np.array(rows.weight), np.array(rows.square), True
    for own in positions_by(curves):
        lost, ended, top = own[events[own] == 0], own[events[own] == 1], np.inf
        for side in filter(len, (lost, ended)):
            runs = Runs(rows.outcome[side], rows.people[side], few, secret)
            times[side] = runs.stand_ins(0, top)
            weight[side], square[side] = runs.evened(weight[side], request)
            # Or the curve would fall to 0 after the end of a study.
            top = np.inf if ends_early[own[0]] else times[side].max()
        if ends_early[own[0]]:
            times[lost] = times[ended].max(initial=0)
        if request.entry is not None:
            entries.append(_entries(rows[own], times[own], request, few, secret))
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


def _entries(rows: Rows, ends: np.ndarray, request: Request, few: Few, secret: Secret) -> Rows:
    """Those of one curve. `least` have entered before any one ends, or it could fall to 0 there."""
    runs, zeros = Runs(rows.entry, rows.people, few, secret), np.zeros(len(rows))
    times = runs.stand_ins(0)
    order, latest = np.argsort(times), np.sort(ends)[(np.arange(len(ends)) - few.least + 1).clip(0)]
    times[order] = np.minimum(times[order], np.nextafter(latest, 0))
    weight, square = runs.evened(rows.weight, request)
    return dataclasses.replace(
        rows, outcome=times, event=zeros, entry=zeros, weight=-weight, square=-square
    )


def with_responses(
    rows: Rows, request: Request, parameters: np.ndarray, least: int
) -> tuple[Rows, bool]:
    """The rows with stand-ins for their responses, and whether any were needed.

    A group of risk with a few cases shares them with its neighbours, each by its predictions. To
    withhold such groups would leave out just those in which the model is tested hardest.
    """
    with np.errstate(all="ignore"):
        _, means, variances = predicted(rows, request, parameters)
    levels = [each for each, factor in zip(rows.factors, request.factors) if factor.category]
    groups = positions_by(np.unique([0 * means, *levels], axis=1, return_inverse=True)[1].ravel())

    def has_few(pool: list[np.ndarray]) -> bool:
        own = np.concatenate(pool)
        return 0 < count_people(rows.people[own][unusual(rows.outcome[own], 0 * own) > 0]) < least

    pools: list[list[np.ndarray]] = []
    for own in groups:
        pools.append([*pools.pop(), own] if pools and has_few(pools[-1]) else [own])
    while len(pools) > 1 and has_few(pools[-1]):
        pools[-2:] = [pools[-2] + pools[-1]]
    outcome, shared = np.array(rows.outcome), [np.concatenate(p) for p in pools if len(p) > 1]
    for own in shared:
        surplus = rows.weight[own] @ (outcome[own] - means[own])
        outcome[own] = means[own] + variances[own] * surplus / (rows.weight[own] @ variances[own])
    return dataclasses.replace(rows, outcome=outcome), bool(shared)


class Runs:
    """Some values, sorted and cut into runs of at least `least` people's."""

    def __init__(self, values: np.ndarray, people: np.ndarray, few: Few, secret: Secret) -> None:
        # From the top, where times are sparse, so that the largest run falls where they are dense.
        self._order = np.argsort(-values, kind="stable")
        self._values, self._people = values[self._order], people[self._order]
        self._ends, self._shared = _runs(self._values, self._people.tolist(), few.least)
        self._few, self._secret = few, secret
        self._starts = np.append(0, self._ends[:-1])
        # With equal shares, two answers whose runs differ by one person would give their value.
        self._shares = 0.5 + secret.hashes("weight", self._people) / 2.0**64

    def stand_ins(self, bottom: float = -np.inf, top: float = np.inf) -> np.ndarray:
        """One for each value.

        A run shows one number: a value that enough of its people share, or else a mean. The
        stand-ins are spread out between those numbers, and so show nothing more. The outer ones
        stay within `bottom` and `top`, as far as the means do.
        """
        starts, ends, size = self._starts, self._ends, len(self._values)
        is_shared, middles = ~np.isnan(self._shared), (starts + ends - 1) / 2
        x = np.column_stack([np.where(is_shared, at, middles) for at in (starts, ends - 1)]).ravel()
        y = np.where(is_shared, self._shared, _means(self._values, self._shares, starts)).repeat(2)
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

    def evened(self, weights: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """In place of each row's weight and its square, the means of its block. The totals stay."""
        if request.weights is None:
            return weights, weights
        weights, found = weights[self._order], []
        starts = np.array(self._blocks(weights, 0, len(self._ends), _MOST_HALVINGS))
        # Partly new for other weights, or two answers would differ exactly by a small part of one.
        shares = self._shares + self._secret.hashes(request.weights, self._people) / 2.0**64
        for each in (weights, weights**2):
            means = _means(each, shares, starts).repeat(np.diff(starts, append=len(each)))
            found.append(self._unsorted(means * (each.sum() / (means.sum() or 1))))
        return found[0], found[1]

    def _blocks(self, weights: np.ndarray, first: int, end: int, halvings: int) -> list[int]:
        """Where those of some runs start. None may show where in the order a heavy person is.

        The cuts are at fixed places, since one that waited for enough of them would show that too.
        """
        middle = (first + end) // 2
        start, cut, stop = self._starts[first], self._starts[middle], self._ends[end - 1]
        halves = slice(start, cut), slice(cut, stop)
        if (
            middle == first
            or not halvings
            or any(on_a_few(weights[half], self._people[half], self._few) for half in halves)
        ):
            return [start]
        return [
            *self._blocks(weights, first, middle, halvings - 1),
            *self._blocks(weights, middle, end, halvings - 1),
        ]

    def _unsorted(self, values: np.ndarray) -> np.ndarray:
        found = np.empty(len(values))
        found[self._order] = values
        return found


def _means(values: np.ndarray, shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values * shares, starts) / np.add.reduceat(shares, starts)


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
