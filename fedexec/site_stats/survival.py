"""The steps of survival curves and of Cox's model.

A row falls in one cell: the last time of its curve at which it is at risk, and whether it ends
there in the event. A *grid* has a curve's number and a time in each row. Each curve's times rise.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising, positions_by, positions_of


def _cells_at(times: np.ndarray, durations: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Into an array of times by (censored, event). Below 0 for a row that is never at risk."""
    check_rising(times)
    return 2 * (np.searchsorted(times, durations, "right") - 1) + (events == 1)


def _cells_in(grid: np.ndarray, rows: Rows, request: Request) -> np.ndarray:
    """The same for a flat grid, and with -1. Other sites' parts of the grid may be NaN."""
    curves, times = grid.reshape(-1, 2).T
    cells, listed = np.full(len(rows), -1), positions_of(np.nan_to_num(curves, nan=-1))
    for curve, own in positions_of(rows.curves(request)).items():
        if (places := listed.get(curve)) is not None:
            found = _cells_at(times[places], rows.outcome[own], rows.event[own])
            cells[own] = np.where(found < 0, -1, 2 * places[found // 2] + found % 2)
    return cells


def counts(rows: Rows, request: Request, grid: np.ndarray) -> np.ndarray:
    """By row of the grid and (censored, event)."""
    return np.bincount(_cells_in(grid, rows, request) + 1, minlength=1 + len(grid))[1:]


def log_rank_sums(cells: np.ndarray) -> np.ndarray:
    """From one stratum's counts by group and time: each group's surplus, and their covariance."""
    exposed, events = at_risk(cells.transpose(1, 2, 0)).T, cells[..., 1]
    everyone, all_events = exposed.sum(0), events.sum(0)
    shares = exposed / np.maximum(everyone, 1)
    weighted = shares * all_events * (everyone - all_events) / np.maximum(everyone - 1, 1)
    surplus = (events - shares * all_events).sum(1)
    return np.vstack([surplus, np.diag(weighted.sum(1)) - weighted @ shares.T])


def own_log_rank(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """From strata that are all here."""
    total = np.zeros((1 + request.groups, request.groups))
    for own, cells, size in _own_strata(rows, request):
        counted = np.bincount(rows.group[own] * size + cells, minlength=request.groups * size)
        total += log_rank_sums(counted.reshape(request.groups, -1, 2))
    return total


def _own_strata(rows: Rows, request: Request) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Of each that has events: the rows that are ever at risk, their cells, and how many exist."""
    for own in positions_by(rows.client * request.layers + rows.layer):
        durations, events = rows.outcome[own], rows.event[own]
        if len(times := np.unique(durations[events == 1])):
            cells = _cells_at(times, durations, events)
            yield own[cells >= 0], cells[cells >= 0], 2 * len(times)


def risk_sets(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each cell: its count, and sums of risk, risk * x and the upper half of risk * x x'."""
    terms = len(request.design)
    x, risks = _risks(rows, request, parameters)
    cells, size = _cells_in(parameters[2 * terms :], rows, request) + 1, 1 + 2 * request.length
    weighted = x * risks
    sums = [np.bincount(cells, weights, size) for weights in (None, risks, *weighted)]
    sums += [np.bincount(cells, weighted[i] * x[j], size) for i, j in zip(*np.triu_indices(terms))]
    return np.array(sums).T[1:]


def _risks(rows: Rows, request: Request, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centred terms, and the risks. `parameters` begin with the centres and coefficients."""
    centres, coefficients = np.split(parameters[: 2 * len(request.design)], 2)
    x = rows.matrix(request.design) - centres[:, None]
    return x, np.exp(coefficients @ x)


def at_risk(cells: np.ndarray) -> np.ndarray:
    """From sums by time and (censored, event), those of everyone who lasts at least that long."""
    return np.cumsum(cells.sum(1)[::-1], axis=0)[::-1]


class Efron(NamedTuple):
    """The risk sets of one stratum, one for each event.

    Attributes:
        events: How many there are at each time.
        time: The number of each one's time.
        gone: Of tied events, each takes a further equal part of them all out of the risk set.
        risk: That of the set.
        means: The terms' means in it, by risk.
    """

    events: np.ndarray
    time: np.ndarray
    gone: np.ndarray
    risk: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray) -> Efron:
        """`cells` has the count, the risk and risk * x, by time and (censored, event)."""
        events = np.rint(cells[:, 1, 0]).astype(int)
        time = np.repeat(np.arange(len(events)), events)
        gone = (np.arange(len(time)) - (np.cumsum(events) - events)[time]) / events[time]
        sums = at_risk(cells)[time, 1:] - gone[:, None] * cells[time, 1, 1:]
        return cls(events, time, gone, sums[:, 0], sums[:, 1:] / sums[:, :1])

    def hazards(self, values: np.ndarray | float = 1) -> np.ndarray:
        """By cell: the sum over the events of `values` times the share that its rows are in."""
        whole, gone = (self._by_time(part * values / self.risk) for part in (1, self.gone))
        return (np.cumsum(whole)[:, None] - gone[:, None] * [0, 1]).ravel()

    def for_scores(self) -> np.ndarray:
        """By cell: its hazard, the same by the terms' means, and their means at its event."""
        at_event = [np.outer(self._by_time(m) / self.events, [0, 1]).ravel() for m in self.means.T]
        return np.column_stack([self.hazards(), *map(self.hazards, self.means.T), *at_event])

    def _by_time(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.time, values, len(self.events))


def _own_risk_sets(x: np.ndarray, risks: np.ndarray, cells: np.ndarray, size: int) -> Efron:
    sums = [np.bincount(cells, weights, size) for weights in (None, risks, *x * risks)]
    return Efron.of(np.array(sums).T.reshape(size // 2, 2, -1))


def own_cox(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The likelihood, its gradient and the information's halves, from strata that are all here."""
    _, coefficients = np.split(parameters, 2)
    found = np.zeros(1 + len(coefficients) + 2 * len(coefficients) ** 2)
    for own, cells, size in _own_strata(rows, request):
        x, risks = _risks(rows[own], request, parameters)
        sets, total = _own_risk_sets(x, risks, cells, size), x @ (cells % 2)
        likelihood = coefficients @ total - np.log(sets.risk).sum()
        halves = (x * risks * sets.hazards()[cells]) @ x.T, sets.means.T @ sets.means
        found += np.concatenate([[likelihood], total - sets.means.sum(0), np.ravel(halves)])
    return found


def own_scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """Each row's part of the gradient, from strata that are all here."""
    found = np.zeros((len(request.design), len(rows)))
    for own, cells, size in _own_strata(rows, request):
        x, risks = _risks(rows[own], request, parameters)
        found[:, own] = _scores(x, risks, cells, _own_risk_sets(x, risks, cells, size).for_scores())
    return found


def shared_scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The same, where `parameters` end with a grid and `Efron.for_scores` of all the sites."""
    grid, table = np.split(parameters[2 * len(request.design) :], [2 * request.length])
    cells, table = _cells_in(grid, rows, request), table.reshape(len(grid), -1)
    return np.where(cells < 0, 0, _scores(*_risks(rows, request, parameters), cells, table))


def _scores(x: np.ndarray, risks: np.ndarray, cells: np.ndarray, table: np.ndarray) -> np.ndarray:
    hazard, by_means, at_event = np.split(table[cells].T, [1, 1 + len(x)])
    return x * (cells % 2) - at_event - risks * (x * hazard - by_means)
