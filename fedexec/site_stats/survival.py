"""Who is at risk when: the steps of survival curves and of the log-rank test.

A *cell* is a time of a curve, and whether a row ends there in the event or is censored. A *grid*
has a curve's number and a time in each row. Each curve's times rise.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, check_rising, positions_by, positions_of


class Spans(NamedTuple):
    """For each row, the cells between which it is at risk. -1 is before the first.

    Attributes:
        last: That of the last time at which it is.
        before: The censored cell of the last time before its entry, if there are entries.
        size: How many cells there are.
    """

    last: np.ndarray
    before: np.ndarray | None
    size: int

    @classmethod
    def at(cls, times: np.ndarray, rows: Rows, request: Request) -> Spans:
        """Of one curve."""
        check_rising(times)
        last = 2 * np.searchsorted(times, rows.outcome, "right") - 2 + (rows.event == 1)
        before = None
        if request.entry is not None:  # Who enters at 0 is counted at 0.
            before = np.where(rows.entry, 2 * np.searchsorted(times, rows.entry, "right") - 2, -1)
        return cls(last.clip(-1), None if before is None else before.clip(-1), 2 * len(times))

    @classmethod
    def within(cls, grid: np.ndarray, rows: Rows, request: Request) -> Spans:
        """Of a flat grid, in which other sites' parts may be NaN."""
        curves, times = grid.reshape(-1, 2).T
        found, listed = np.full((2, len(rows)), -1), positions_of(np.nan_to_num(curves, nan=-1))
        for curve, own in positions_of(rows.curves(request)).items():
            if (places := listed.get(curve)) is not None:
                for each, cells in zip(found, cls.at(times[places], rows[own], request)[:2]):
                    if cells is not None:
                        each[own] = np.where(cells < 0, -1, 2 * places[cells // 2] + cells % 2)
        return cls(found[0], None if request.entry is None else found[1], len(grid))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """By cell. A row counts against the time before its entry, so that `at_risk` is right."""
        total = np.bincount(self.last + 1, values, self.size + 1)[1:]
        if self.before is None:
            return total
        return total - np.bincount(self.before + 1, values, self.size + 1)[1:]

    def between(self, table: np.ndarray) -> np.ndarray:
        """From running totals by cell, each row's over its time at risk."""
        padded = np.concatenate([table, np.zeros((1, *table.shape[1:]))])
        return padded[self.last] - (0 if self.before is None else padded[self.before])


def at_risk(cells: np.ndarray) -> np.ndarray:
    """From sums by time and (censored, event), those of everyone who is at risk at each time."""
    return np.cumsum(cells.sum(1)[::-1], axis=0)[::-1]


def counts(rows: Rows, request: Request, grid: np.ndarray) -> np.ndarray:
    """By cell of the grid: the rows, and with weights also these and their squares.

    A site that groups times gives each late entry as a row of negative weight.
    """
    amounts = [np.sign(rows.weight)] + [rows.weight, rows.square] * (request.weights is not None)
    return np.column_stack(list(map(Spans.within(grid, rows, request).sums, amounts)))


def carried(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """By cell: what late entries change in the rows' weights times their influences so far.

    `parameters` is a grid with a third column: the influence on the curve of one who has been at
    risk since the start. A row has only the part since its entry, and its person's earlier rows'.
    """
    table = parameters.reshape(-1, 3)
    spans, so_far = Spans.within(table[:, :2].ravel(), rows, request), table[:, 2].repeat(2)
    own, to_end = (
        rows.weight * each.between(so_far) for each in (spans, spans._replace(before=None))
    )
    parts = pd.DataFrame({"person": rows.people, "curve": rows.group, "own": own})
    in_order = parts.iloc[np.argsort(rows.entry, kind="stable")]
    lived = in_order.groupby(["person", "curve"])["own"].cumsum().sort_index().to_numpy()
    return spans.sums(rows.weight * (lived - to_end))


def share_ended(cells: np.ndarray) -> np.ndarray:
    """From counts by cell: 1 less Kaplan and Meier's curve, just before each time."""
    return 1 - np.cumprod(np.append(1, 1 - cells[:, 1] / np.maximum(at_risk(cells), 1)))[:-1]


def own_strata(rows: Rows, request: Request) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Of each that has events: where its rows are, and the times of those events."""
    for own in positions_by(rows.client * request.layers + rows.layer):
        if len(times := np.unique(rows.outcome[own][rows.event[own] == 1])):
            yield own, times


def compared(rows: Rows, request: Request) -> np.ndarray:
    """A mask of the events at which somebody else in the stratum is at risk."""
    found = np.zeros(len(rows), bool)
    for own, times in own_strata(rows, request):
        spans = Spans.at(times, rows[own], request)
        exposed = at_risk(spans.sums(np.ones(len(own))).reshape(-1, 2))
        found[own] = (rows.event[own] == 1) & (exposed[spans.last // 2] > 1)
    return found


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
    for own, times in own_strata(rows, request):
        cells = np.zeros((request.groups, 2 * len(times)))
        for group, members in positions_of(rows.group[own]).items():
            cells[group] = Spans.at(times, rows[own[members]], request).sums(np.ones(len(members)))
        total += log_rank_sums(cells.reshape(request.groups, -1, 2))
    return total
