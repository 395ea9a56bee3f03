"""The steps of survival curves and of Cox's model.

A row falls in one cell: its group, the last time at which it is at risk, and whether it ends there
in the event.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.errors import DataError
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising


def events_of(rows: Rows, request: Request) -> np.ndarray:
    events = rows.value(request.event)
    if not np.all((events == 0) | (events == 1)):
        raise DataError('event must be 0 or 1 in every row. Write a condition, as "status == 2".')
    if np.any(rows.value(request.outcome) < 0):
        raise DataError("A duration is negative. Leave such rows out with where=.")
    return events == 1


def cell_numbers(rows: Rows, request: Request, times: np.ndarray) -> np.ndarray:
    """Into an array of groups by times by (censored, event). -1 for a row that is never at risk."""
    check_rising(times)
    durations, events = rows.value(request.outcome), events_of(rows, request)
    if request.step == "intervals":
        last = np.searchsorted(times[:-1], durations)
        events = events & (durations <= times[-1])
    else:
        last = np.searchsorted(times, durations, "right") - 1
        if np.any(times[last[events]] != durations[events]):
            raise DataError("The data changed while the statistic was computed. Run it again.")
    return np.where(last < 0, -1, (rows.group_numbers(request) * len(times) + last) * 2 + events)


def counts(rows: Rows, request: Request, times: np.ndarray) -> np.ndarray:
    cells = cell_numbers(rows, request, times)
    return np.bincount(cells + 1, minlength=1 + request.groups * len(times) * 2)[1:]


def intervals(rows: Rows, request: Request, times: np.ndarray, least: int = 1) -> np.ndarray:
    """By group and interval: the censorings, the events, and the parts of it that went unseen.

    Where fewer than `least` people were censored before its end, they count as seen throughout.
    """
    cells, size = cell_numbers(rows, request, times), request.groups * len(times)
    places = cells // 2
    ends, starts = (edges[places % len(times)] for edges in (times, np.append(0, times[:-1])))
    durations = rows.value(request.outcome)
    early = (cells % 2 == 0) & (durations < ends) & np.isfinite(ends)
    parts = (ends - durations)[early] / (ends - np.maximum(starts, 0))[early]
    unseen = np.bincount(places[early], parts, size)
    people = pd.Series(rows.people[early]).groupby(places[early]).nunique()
    kept = np.isin(np.arange(size), people.index[people >= least])
    return np.column_stack([np.bincount(cells, minlength=2 * size).reshape(-1, 2), unseen * kept])


def risk_sets(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each cell: its count, and sums of risk, risk * x and the upper half of risk * x x'."""
    terms = len(request.values)
    centres, coefficients, times = np.split(parameters, [terms, 2 * terms])
    cells, size = cell_numbers(rows, request, times) + 1, 1 + request.groups * len(times) * 2
    x = rows.matrix(request.values) - centres[:, None]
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
    """With the client as a stratum: the likelihood, its gradient, and the information's halves."""
    centres, coefficients = np.split(parameters, 2)
    times = np.unique(rows.value(request.outcome)[events_of(rows, request)])
    if not len(times):
        return np.zeros(1 + len(centres) + 2 * len(centres) ** 2)
    cells = cell_numbers(rows, request, times)
    x = rows.keep(cells >= 0).matrix(request.values) - centres[:, None]
    cells = cells[cells >= 0]
    risks, events = np.exp(coefficients @ x), cells % 2
    sums = [np.bincount(cells, weights, 2 * len(times)) for weights in (None, risks, *x * risks)]
    taken = efron(np.array(sums).T.reshape(len(times), 2, -1))
    shares = np.cumsum(taken.shares[0])[cells // 2] - events * taken.shares[1][cells // 2]
    total, second = x @ events, (x * risks * shares) @ x.T
    likelihood = coefficients @ total - taken.log_risk
    return np.concatenate([[likelihood], total - taken.mean, second.ravel(), taken.outer.ravel()])
