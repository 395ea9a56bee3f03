"""The steps of survival curves and of Cox's model.

A row falls in one cell: its group, the last time at which it is at risk, and whether it ends there
in the event.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedexec.errors import DataError
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising, positions_by


def _cell_numbers(rows: Rows, groups: np.ndarray | int, times: np.ndarray) -> np.ndarray:
    """Into an array of groups by times by (censored, event). -1 for a row that is never at risk."""
    check_rising(times)
    events, last = rows.event == 1, np.searchsorted(times, rows.outcome, "right") - 1
    if np.any(times[last[events]] != rows.outcome[events]):
        raise DataError("The data changed while the statistic was computed. Run it again.")
    return np.where(last < 0, -1, (groups * len(times) + last) * 2 + events)


def counts(rows: Rows, request: Request, times: np.ndarray) -> np.ndarray:
    """By stratum, group, time and (censored, event)."""
    shape = request.layers, request.groups, len(times), 2
    cells = _cell_numbers(rows, rows.layer * request.groups + rows.group, times)
    return np.bincount(cells + 1, minlength=1 + math.prod(shape))[1:].reshape(shape)


def log_rank_sums(counted: np.ndarray) -> np.ndarray:
    """From `counts`: each group's surplus of events, and then their covariance."""
    total = np.zeros((1 + counted.shape[1], counted.shape[1]))
    for cells in counted:
        exposed, events = at_risk(cells.transpose(1, 2, 0)).T, cells[..., 1]
        everyone, all_events = exposed.sum(0), events.sum(0)
        shares = exposed / np.maximum(everyone, 1)
        weighted = shares * all_events * (everyone - all_events) / np.maximum(everyone - 1, 1)
        total[0] += (events - shares * all_events).sum(1)
        total[1:] += np.diag(weighted.sum(1)) - weighted @ shares.T
    return total


def own_log_rank(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """From strata that are all here."""
    total = np.zeros((1 + request.groups, request.groups))
    for stratum, times in _strata(rows, rows.client):
        total += log_rank_sums(counts(stratum, request, times))
    return total


def _strata(rows: Rows, numbers: np.ndarray) -> Iterator[tuple[Rows, np.ndarray]]:
    """Those that have events, and the times of these."""
    for stratum in map(rows.__getitem__, positions_by(numbers)):
        if len(times := np.unique(stratum.outcome[stratum.event == 1])):
            yield stratum, times


def risk_sets(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each cell: its count, and sums of risk, risk * x and the upper half of risk * x x'."""
    terms = len(request.design)
    centres, coefficients, times = np.split(parameters, [terms, 2 * terms])
    cells, size = _cell_numbers(rows, rows.layer, times) + 1, 1 + request.layers * len(times) * 2
    x = rows.matrix(request.design) - centres[:, None]
    risks = np.exp(coefficients @ x)
    weighted = x * risks
    sums = [np.bincount(cells, weights, size) for weights in (None, risks, *weighted)]
    sums += [np.bincount(cells, weighted[i] * x[j], size) for i, j in zip(*np.triu_indices(terms))]
    return np.array(sums).T[1:]


class Efron(NamedTuple):
    """What the risk sets of one stratum take from the partial likelihood and its derivatives.

    Attributes:
        shares: For each time, the weight of its risk set's second moments, and of its events'.
    """

    log_risk: float
    mean: np.ndarray
    outer: np.ndarray
    shares: np.ndarray


def at_risk(cells: np.ndarray) -> np.ndarray:
    """From sums by time and (censored, event), those of everyone who lasts at least that long."""
    return np.cumsum(cells.sum(1)[::-1], axis=0)[::-1]


def efron(cells: np.ndarray) -> Efron:
    """`cells` has the count, the risk and risk * x, by time and (censored, event)."""
    events = np.rint(cells[:, 1, 0]).astype(int)
    time = np.repeat(np.arange(len(events)), events)
    # Of tied events, each takes a further equal part of them all out of the risk set.
    gone = (np.arange(len(time)) - (np.cumsum(events) - events)[time]) / events[time]
    sums = at_risk(cells)[time, 1:] - gone[:, None] * cells[time, 1, 1:]
    risk, means = sums[:, 0], sums[:, 1:] / sums[:, :1]
    shares = [np.bincount(time, part / risk, len(events)) for part in (1, gone)]
    return Efron(np.log(risk).sum(), means.sum(0), means.T @ means, np.array(shares))


def own_cox(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The likelihood, its gradient and the information's halves, from strata that are all here."""
    centres, coefficients = np.split(parameters, 2)
    total = np.zeros(1 + len(centres) + 2 * len(centres) ** 2)
    for stratum, times in _strata(rows, rows.client * request.layers + rows.layer):
        cells = _cell_numbers(stratum, 0, times)
        x = stratum.keep(cells >= 0).matrix(request.design) - centres[:, None]
        total += _cox_sums(x, cells[cells >= 0], len(times), coefficients)
    return total


def _cox_sums(x: np.ndarray, cells: np.ndarray, times: int, coefficients: np.ndarray) -> np.ndarray:
    risks, events = np.exp(coefficients @ x), cells % 2
    sums = [np.bincount(cells, weights, 2 * times) for weights in (None, risks, *x * risks)]
    taken = efron(np.array(sums).T.reshape(times, 2, -1))
    shares = np.cumsum(taken.shares[0])[cells // 2] - events * taken.shares[1][cells // 2]
    total, second = x @ events, (x * risks * shares) @ x.T
    likelihood = coefficients @ total - taken.log_risk
    return np.concatenate([[likelihood], total - taken.mean, second.ravel(), taken.outer.ravel()])
