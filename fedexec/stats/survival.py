"""Kaplan and Meier's curves, and the log-rank test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import Expression
from fedexec.site_stats.service import Header
from fedexec.site_stats.survival import at_risk, log_rank_sums
from fedexec.stats.description import rising
from fedexec.stats.models import NO_EVENTS
from fedexec.stats.notes import NotedFrame, as_text, people_withheld
from fedexec.stats.query import Query

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_GROUPED = "The sites grouped people's times, so that none shows, and {}."


class _Test(NamedTuple):
    statistic: float
    pvalue: float


class LogRank(_Test):
    """Without a difference, the statistic is chi-squared with a degree for each group but one.

    Attributes:
        notes: What the sites withheld or grouped, in sentences.
    """

    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return super().__repr__() + as_text(self.notes)


class SurvivalCurves(NotedFrame):
    """A data frame that draws itself as steps, with their 95% intervals."""

    def plot(self, ax: Axes | None = None) -> Axes:
        from fedexec.stats.plots import plot_survival  # matplotlib is in an extra.

        return plot_survival(self, ax)


def kaplan_meier(
    query: Query, duration: Expression, event: Expression, by: str | None, times: Any
) -> SurvivalCurves:
    example = "times, as in [30, 90, 365]"
    asked = np.empty(0) if times is None else rising(times, "times", example, least=1)
    labels, parts = _divided(query, duration, event, by)
    tables = []
    for part in parts:
        # With 0, everybody is at risk at some time.
        grid = np.union1d(part.distinct("event_times")[0], [0, *asked])
        counts = part.ask("at_times", grid, length=len(grid))
        tables += [_curve(grid, cells, part.header.grouped) for cells in counts]
    header = parts[0].together(parts)
    curves = {
        label: curve[curve["events"] > 0] if times is None else _read(curve, asked, times)
        for label, curve in zip(labels, tables)
        if curve["at_risk"].any()
    }
    found = SurvivalCurves(curves[None] if by is None else pd.concat(curves, names=[by]))
    what = "the curves and their counts are approximate. The intervals allow for that"
    if notes := _notes(header, what):
        found.attrs["notes"] = notes
    return found


def _curve(times: np.ndarray, cells: np.ndarray, grouping: int) -> pd.DataFrame:
    """The interval is Greenwood's, on the scale of log(-log), so it stays within 0 and 1."""
    exposed, events = at_risk(cells), cells[:, 1]
    with np.errstate(all="ignore"):
        survival = np.cumprod(1 - events / np.maximum(exposed, 1))
        # Once everybody has been censored, the curve is not known.
        survival[(exposed == 0) & (survival > 0)] = np.nan
        variance = np.cumsum(events / np.maximum(exposed, 1) / np.maximum(exposed - events, 1))
        power = np.exp(stats.norm.ppf(0.975) * np.sqrt(variance) / -np.log(survival))
        lower, upper = (
            np.where(survival % 1 > 0, survival**p, survival) for p in (power, 1 / power)
        )
    # Each site may have put half a run of events on the wrong side of a time.
    leeway = np.exp(np.sqrt(grouping) / 2 / np.maximum(exposed, 1))
    table = {"at_risk": exposed.astype(int), "events": events.astype(int), "survival": survival}
    table |= {"lower": lower / leeway, "upper": np.minimum(upper * leeway, 1)}
    return pd.DataFrame(table, pd.Index(times, name="time"))


def _read(curve: pd.DataFrame, times: np.ndarray, as_given: Any) -> pd.DataFrame:
    """At these times, each with the events since the one before."""
    events = np.diff(curve["events"].cumsum()[times], prepend=0)
    index = pd.Index(np.asarray(as_given), name="time")
    return curve.loc[times].assign(events=events).set_axis(index)


def log_rank(
    query: Query, duration: Expression, event: Expression, by: str, strata: str | None
) -> LogRank:
    if by is None or by == strata:
        raise ArgumentError('by must be a category, a boolean or "client", and not the strata.')
    if strata == "client":
        _, parts = _divided(query, duration, event, by, by_client=True)
        sums = parts[0].ask("own_log_rank")
    else:
        layers = 1 if strata is None else len(query.levels(strata, "strata"))
        labels, parts = _divided(query, duration, event, by, strata=strata)
        times = np.unique(np.concatenate([part.distinct("event_times")[0] for part in parts]))
        if not len(times):
            parts[0].together(parts)
            raise DataError(NO_EVENTS)
        cells = np.concatenate([part.ask("at_times", times, length=len(times)) for part in parts])
        by_stratum = cells.reshape(len(labels), layers, len(times), 2).swapaxes(0, 1)
        sums = np.sum(list(map(log_rank_sums, by_stratum)), axis=0)
    header, surplus, covariance = parts[0].together(parts), sums[0], sums[1:]
    # Strata can leave sets of groups that never meet, each of which takes a degree away.
    inverse, degrees = linalg.pinvh(covariance, atol=1e-12, rtol=1e-10, return_rank=True)
    if not degrees:
        said = f"log_rank needs two levels of {by} with people at risk of an event."
        raise DataError(" ".join([said, *people_withheld(header)]))
    statistic = float(surplus @ inverse @ surplus)
    result = LogRank(statistic, float(stats.chi2.sf(statistic, degrees)))
    result.notes = _notes(header, 'the test is approximate. With strata="client" it is exact')
    return result


def _divided(
    query: Query, duration: Expression, event: Expression, by: str | None, **fixed: Any
) -> tuple[list, list[Query]]:
    """The groups, and the queries that give them in that order."""
    group = None if by == "client" else by
    labels = [None] if group is None else query.levels(group, "by")
    query = query.needing(duration, event, group=group, outcome=duration, event=event, **fixed)
    return (list(query.clients), query.for_each_client()) if by == "client" else (labels, [query])


def _notes(header: Header, effect: str) -> list[str]:
    return [_GROUPED.format(effect)] * bool(header.grouped) + people_withheld(header)
