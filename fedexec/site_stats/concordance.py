"""The steps of Harrell's concordance: of the pairs in which one row has the event while the other
is still at risk, the share in which it has the higher score. The score is the first factor.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from fedexec.site_stats.distinct import table_of
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, positions_by, positions_of
from fedexec.site_stats.survival import Spans


def _over_time(rows: Rows, request: Request) -> Rows:
    """A higher response is an earlier event. For a binomial one, that makes the AUC."""
    if request.event is not None:
        return rows
    if request.family != "binomial":
        return dataclasses.replace(rows, outcome=0 - rows.outcome, event=np.ones(len(rows)))
    y, zeros = rows.outcome, np.zeros(len(rows))
    sides = [
        dataclasses.replace(rows, outcome=zeros, event=zeros + event, weight=rows.weight * share)
        for event, share in ((1, y), (0, 1 - y))
    ]
    return Rows.join([side.keep(side.weight > 0) for side in sides])


def event_times(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """A list of `distinct` values for each curve."""
    rows = _over_time(rows, request)
    times, curves = rows.outcome[rows.event == 1], rows.curves(request)[rows.event == 1]
    return table_of({c: times[own] for c, own in positions_of(curves).items()}, request.length)


def event_scores(rows: Rows, request: Request, grid: np.ndarray) -> np.ndarray:
    """The same of the events' scores, for each row of the grid."""
    rows = _over_time(rows, request)
    ended = rows.keep(rows.event == 1)
    places = positions_of(Spans.within(grid, ended, request).last // 2)
    return table_of({place: ended.factors[0][own] for place, own in places.items()}, request.length)


def own_pairs(rows: Rows, request: Request, _: np.ndarray) -> np.ndarray:
    """The weight of the concordant pairs and of all, from strata that are all here."""
    rows, found = _over_time(rows, request), np.zeros(2)
    for own in map(rows.__getitem__, positions_by(rows.client * request.layers + rows.layer)):
        ended = own.keep(own.event == 1)
        found += _outlasting(own, request, ended.outcome, ended.factors[0]) @ ended.weight
    return found


def shared_pairs(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each of all the sites' (stratum, time, score): its events' weight, and `_outlasting`."""
    rows, found = _over_time(rows, request), np.zeros((request.length, 3))
    layers, times, scores = parameters.reshape(-1, 3).T
    listed = positions_of(layers)
    for layer, positions in positions_of(rows.layer).items():
        if (places := listed.get(layer)) is not None:
            own = rows[positions]
            ended = own.keep(own.event == 1)
            # Complex numbers sort as pairs do.
            keys = times[places] + 1j * scores[places]
            at = np.searchsorted(keys, ended.outcome + 1j * ended.factors[0])
            found[places, 0] = np.bincount(at, ended.weight, len(places) + 1)[:-1]
            found[places, 1:] = _outlasting(own, request, times[places], scores[places]).T
    return found


def _outlasting(rows: Rows, request: Request, times: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each event, the weight of the rows that outlast it: with a lower score, and in all.

    An equal score counts half. A row that is censored at the event's time outlasts it.
    """
    ends = np.where(rows.event == 1, rows.outcome, np.nextafter(rows.outcome, np.inf))
    values, weights = rows.factors[0], rows.weight
    if request.entry is not None:  # Those who have not entered yet are taken away again.
        ends = np.append(ends, np.nextafter(rows.entry, np.inf))
        values, weights = np.tile(values, 2), np.append(weights, -weights)
    order = np.argsort(-ends)
    later, weights = np.searchsorted(-ends[order], -times), weights[order]
    levels, ranks = np.unique(np.append(values[order], scores), return_inverse=True)
    lower, order = np.zeros(len(times)), np.arange(len(ends))
    # The first `later` rows are a few blocks whose sizes are powers of 2, as in a Fenwick tree.
    for bit in range(len(ends).bit_length()):
        keys = (order >> bit) * len(levels) + ranks[order]
        by_key = np.argsort(keys, kind="stable")
        order, keys, asking = order[by_key], keys[by_key], np.flatnonzero(later >> bit & 1)
        totals, block = np.append(0, np.cumsum(weights[order])), (later[asking] >> bit) - 1
        wanted = block * len(levels) + ranks[len(ends) + asking]
        left, right = (totals[np.searchsorted(keys, wanted, side)] for side in ("left", "right"))
        lower[asking] += (left + right) / 2 - totals[block << bit]
    return np.array([lower, np.append(0, np.cumsum(weights))[later]])
