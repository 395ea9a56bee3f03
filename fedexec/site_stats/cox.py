"""The steps of Cox's model, with Efron's ties and with weights as R's `coxph` has them.

Their parameters begin with the terms' centres and coefficients. A *tilt* is a number for each time,
by which all that happens at that time is multiplied. A test of proportional hazards needs the sums
with the tilts g and g², where g rises with time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows
from fedexec.site_stats.survival import Spans, at_risk, own_strata, share_ended


class Efron(NamedTuple):
    """The risk sets of one stratum, one for each event.

    Attributes:
        events: How many there are at each time.
        time: The number of each one's time.
        gone: Of tied events, each takes a further equal part of them all out of the risk set.
        mass: The mean weight of the events that it is tied with, times the tilt.
        risk: That of the set.
        means: The terms' means in it, by risk.
        ended: For each time, the weighted sum of its events' terms, times the tilt.
        tilt: For each time.
    """

    events: np.ndarray
    time: np.ndarray
    gone: np.ndarray
    mass: np.ndarray
    risk: np.ndarray
    means: np.ndarray
    ended: np.ndarray
    tilt: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray) -> Efron:
        """`cells` has the sums of `_amounts`, by time and (censored, event)."""
        events = np.rint(cells[:, 1, 0]).astype(int)
        time = np.repeat(np.arange(len(events)), events)
        gone = (np.arange(len(time)) - (np.cumsum(events) - events)[time]) / events[time]
        weighted, by_risk = np.split(cells[..., 1:], 2, axis=-1)
        sums = at_risk(by_risk)[time] - gone[:, None] * by_risk[time, 1]
        mass, means = weighted[time, 1, 0] / events[time], sums[:, 1:] / sums[:, :1]
        ended = weighted[:, 1, 1:]
        return cls(events, time, gone, mass, sums[:, 0], means, ended, np.ones(len(events)))

    def tilted(self, tilt: np.ndarray) -> Efron:
        mass, ended = self.mass * tilt[self.time], self.ended * tilt[:, None]
        return self._replace(mass=mass, ended=ended, tilt=tilt)

    def hazards(self, values: np.ndarray | float = 1) -> np.ndarray:
        """By cell: the sum over the events of `values` times the share that its rows are in."""
        each = values * self.mass / self.risk
        whole, gone = self._by_time(each), self._by_time(each * self.gone)
        return (np.cumsum(whole)[:, None] - gone[:, None] * [0, 1]).ravel()

    def sums(self, coefficients: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The likelihood, its gradient, and two matrices whose difference is the information.

        Args:
            second: The first of those, which is the sum of x x' by risk and `hazards`.
        """
        total = self.ended.sum(0)
        likelihood = coefficients @ total - self.mass @ np.log(self.risk)
        halves = second, (self.means.T * self.mass) @ self.means
        return np.concatenate([[likelihood], total - self.mass @ self.means, np.ravel(halves)])

    def for_scores(self) -> np.ndarray:
        """By cell: its hazard, the same by the terms' means, and its event's tilt and means."""
        means = [self._by_time(mean) / self.events for mean in self.means.T]
        at_event = [np.outer(each * self.tilt, [0, 1]).ravel() for each in (1, *means)]
        return np.column_stack([self.hazards(), *map(self.hazards, self.means.T), *at_event])

    def _by_time(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.time, values, len(self.events))


def _risks(rows: Rows, request: Request, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centred terms, and the risks times the weights."""
    centres, coefficients = np.split(parameters[: 2 * len(request.design)], 2)
    x = rows.matrix(request.design, centres)
    return x, rows.weight * np.exp(coefficients @ x)


def _amounts(x: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """1, and then 1 and each term times the weight, and the same times the risk."""
    yield np.ones(len(risks))
    for each in (weights, risks):
        yield each
        yield from (term * each for term in x)


def risk_sets(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each cell of a grid: the sums of `_amounts`, and the upper half of risk * x x'."""
    terms = len(request.design)
    x, risks = _risks(rows, request, parameters)
    spans, by_risk = Spans.within(parameters[2 * terms :], rows, request), x * risks
    sums = list(map(spans.sums, _amounts(x, risks, rows.weight)))
    sums += [spans.sums(by_risk[i] * x[j]) for i, j in zip(*np.triu_indices(terms))]
    return np.array(sums).T


class _Stratum(NamedTuple):
    """One that is all here. `sets` has its risk sets for each power of the tilt."""

    own: np.ndarray
    x: np.ndarray
    risks: np.ndarray
    spans: Spans
    sets: list[Efron]


def _own_strata(rows: Rows, request: Request, parameters: np.ndarray) -> Iterator[_Stratum]:
    trend = parameters[2 * len(request.design) :].reshape(-1, 2).T
    if request.trend == "own":
        times = np.unique(rows.outcome[rows.event == 1])
        cells = Spans.at(times, rows, request).sums(np.ones(len(rows)))
        trend = np.array([times, share_ended(cells.reshape(-1, 2))])
    for own, times in own_strata(rows, request):
        some = rows[own]
        (x, risks), spans = _risks(some, request, parameters), Spans.at(times, some, request)
        sums = list(map(spans.sums, _amounts(x, risks, some.weight)))
        sets = [Efron.of(np.array(sums).T.reshape(len(times), 2, -1))]
        if request.trend:
            sets += [sets[0].tilted(np.interp(times, *trend) ** power) for power in (1, 2)]
        yield _Stratum(own, x, risks, spans, sets)


def own_sums(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """`Efron.sums` for each power of the tilt, from strata that are all here."""
    terms = len(request.design)
    found = np.zeros((3 if request.trend else 1, 1 + terms + 2 * terms**2))
    for _, x, risks, spans, sets in _own_strata(rows, request, parameters):
        for total, each in zip(found, sets):
            second = (x * (risks * spans.between(each.hazards()))) @ x.T
            total += each.sums(parameters[terms : 2 * terms], second)
    return found


def own_scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """Each row's part of the gradient, and of the tilted one, from strata that are all here."""
    found = np.zeros((len(request.design) * (2 if request.trend else 1), len(rows)))
    for own, x, risks, spans, sets in _own_strata(rows, request, parameters):
        table = np.hstack([each.for_scores() for each in sets[:2]])
        found[:, own] = _scores(x, risks, rows.weight[own], spans.between(table))
    return found


def shared_scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The same, where `parameters` end with a grid and `Efron.for_scores` of all the sites."""
    grid, table = np.split(parameters[2 * len(request.design) :], [2 * request.length])
    totals = Spans.within(grid, rows, request).between(table.reshape(len(grid), -1))
    return _scores(*_risks(rows, request, parameters), rows.weight, totals)


def _scores(
    x: np.ndarray, risks: np.ndarray, weights: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    found = []
    for part in np.split(totals.T, totals.shape[1] // (2 + 2 * len(x))):
        hazard, by_means, tilt, at_event = np.split(part, np.cumsum([1, len(x), 1]))
        found.append(weights * (x * tilt - at_event) - risks * (x * hazard - by_means))
    return np.vstack(found)
