"""Kaplan and Meier's curves, and the log-rank test."""

from __future__ import annotations

import dataclasses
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
from fedexec.stats.notes import NotedFrame, as_text, people_withheld
from fedexec.stats.query import Query

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_GROUPED = "The sites grouped people's times, so that none shows, and {}."
_WITHIN_SITES = "People are compared only within each site, since one has a group with few events."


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
    labels, parts = query.divided(by, duration, event, outcome=duration, event=event)
    tables = []
    for part in parts:
        # With 0, everybody is at risk at some time.
        grid = np.union1d(part.distinct("event_times")[0], [0, *asked])
        (counts,) = part.ask("at_times", grid, length=len(grid))
        # A site may put half a run of events on the wrong side of a time. Several sites' errors
        # partly cancel.
        runs, usual = part.marks.run[:, 0], part.header.least / max(part.header.guarded, 1)
        misplaced = (runs + usual * (runs > 0)) / 4
        tables += [_curve(grid, *each) for each in zip(counts, misplaced)]
    header = parts[0].together(parts)
    curves = {
        label: curve[curve["events"] > 0] if times is None else _read(curve, asked, times)
        for label, curve in zip(labels, tables)
        if curve["at_risk"].any()
    }
    found = SurvivalCurves(curves[None] if by is None else pd.concat(curves, names=[by]))
    what = "the curves and their counts are approximate. The intervals allow for that"
    lost = ", ".join(str(label) for label in labels if label not in curves)
    if notes := _notes(header, what) + [f"Nobody is left for {lost}."] * bool(
        lost and header.left_out
    ):
        found.attrs["notes"] = notes
    return found


def _curve(times: np.ndarray, cells: np.ndarray, misplaced: float) -> pd.DataFrame:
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
    leeway = np.exp(misplaced / np.maximum(exposed, 1))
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
    fixed = {"outcome": duration, "event": event, "by_client": strata == "client"}
    if strata not in (None, "client"):
        query.levels(fixed.setdefault("strata", strata), "strata")
    _, parts = query.divided(by, duration, event, **fixed)
    first, notes = parts[0], []
    if strata == "client":
        sums = first.ask("own_log_rank")
    else:
        times = np.unique(np.concatenate([[0], *(p.distinct("event_times")[0] for p in parts)]))
        counts = [part.ask("at_times", times, length=len(times)) for part in parts]
        sums = log_rank_sums(np.concatenate(counts, axis=1))
        # Groups that are withheld for their outcomes would make a difference where there is none.
        if first.header.few_outcomes and by != "client":
            within = dataclasses.replace(first, _has_run=False)
            if (own := within.ask("own_log_rank"))[1:].any():
                parts, sums, notes = [within], own, [_WITHIN_SITES]
    header, surplus, covariance = first.together(parts), sums[0], sums[1:]
    # Strata can leave sets of groups that never meet, each of which takes a degree away.
    inverse, degrees = linalg.pinvh(covariance, atol=1e-12, rtol=1e-10, return_rank=True)
    if not degrees:
        said = f"log_rank needs events, and two levels of {by} with people at risk of them."
        raise DataError(" ".join([said, *people_withheld(header)]))
    statistic = float(surplus @ inverse @ surplus)
    result = LogRank(statistic, float(stats.chi2.sf(statistic, degrees)))
    what = 'the test is approximate. With strata="client" it is exact'
    result.notes = notes + _notes(header, what)
    return result


def _notes(header: Header, effect: str) -> list[str]:
    return [_GROUPED.format(effect)] * bool(header.grouped) + people_withheld(header)
