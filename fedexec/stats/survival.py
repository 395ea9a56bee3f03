"""Kaplan and Meier's curves, and the log-rank test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
from scipy import linalg, stats

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.steps import Header
from fedexec.site_stats.survival import at_risk, log_rank_sums
from fedexec.stats import units
from fedexec.stats.notes import NotedFrame, as_text, label, people_withheld
from fedexec.stats.query import Query, grid_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_GROUPED = "The sites grouped people's times, so that none shows, and {}."
_WITHIN_SITES = "People are compared only within each site, since one has a group with few events."
_NO_INTERVALS = (
    "Some people have several rows in a curve. It counts each, and has no intervals, which would "
    'be too narrow. To keep one row each, pass where=, as in "visit == 1".'
)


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


def _no_average(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "That would sum up the table's rows, and is no survival time. The median is the first "
        "time at which a whole curve is at 0.5 or below: curve[curve.survival <= 0.5].head(1)."
    )


class _NoAverages:
    """pandas' averages of a curve's rows mean nothing."""

    median = mean = quantile = _no_average

    def __getitem__(self: Any, key: Any) -> Any:
        part = super().__getitem__(key)  # type: ignore[misc]
        # On this one object, so that a column is still a plain series.
        object.__setattr__(part, "median", _no_average)
        return part


class _CurveGroups(_NoAverages, pd.api.typing.DataFrameGroupBy):
    pass


class _CurveRows(_NoAverages, NotedFrame):
    """Also what is sliced or rounded from curves."""

    @property
    def _constructor(self) -> Any:
        return _CurveRows

    def groupby(self, *arguments: Any, **options: Any) -> _CurveGroups:
        groups = super().groupby(*arguments, **options)
        groups.__class__ = _CurveGroups
        return groups


class SurvivalCurves(_CurveRows):
    """A data frame that draws itself as steps, with their 95% intervals."""

    def plot(self, ax: Axes | None = None) -> Axes:
        from fedexec.stats.plots import plot_survival  # matplotlib is in an extra.

        return plot_survival(self, ax)


def kaplan_meier(query: Query, by: str | None, times: Any) -> SurvivalCurves:
    asked, shown = np.empty(0), None
    if times is not None:
        asked, shown = units.rising(times, "times", query.fixed["outcome"], False, least=1)
    labels, query = query.divided(by)
    found = query.distinct("event_times")
    # With 0, everybody is at risk at some time.
    grids = [np.union1d(found.get(group, []), [0, *asked]) for group in range(len(labels))]
    ends = np.cumsum(list(map(len, grids)))
    parts = [grid_of(grid, group) for group, grid in enumerate(grids)]
    counts, header = (
        np.split(query.ask("at_times", parts, length=int(ends[-1])), ends),
        query.header,
    )
    # A site may put half a run of events on the wrong side of a time. Several sites' errors
    # partly cancel.
    runs, usual = query.marks.run[:, 0], header.least / max(header.guarded, 1)
    tables = map(_curve, grids, counts, (runs + usual * (runs > 0)) / 4)
    curves = {
        name: curve[curve["events"] > 0] if shown is None else _read(curve, asked, shown)
        for name, curve in zip(labels, tables)
        if curve["at_risk"].any()
    }
    table = curves[None] if by is None else pd.concat(curves, names=[label(by)])
    allowance = ". The intervals allow for that" * (not header.repeats)
    notes = _notes(header, f"the curves and their counts are approximate{allowance}")
    if header.left_out and (lost := [str(name) for name in labels if name not in curves]):
        notes += [f"Nobody is left for {', '.join(lost)}."]
    if header.repeats:
        table, notes = table.assign(lower=np.nan, upper=np.nan), [*notes, _NO_INTERVALS]
    result = SurvivalCurves(table)
    result.attrs = {"notes": notes} if notes else {}
    return result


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


def _read(curve: pd.DataFrame, times: np.ndarray, shown: pd.Index) -> pd.DataFrame:
    """At these times, each with the events since the one before."""
    events = np.diff(curve["events"].cumsum()[times], prepend=0)
    return curve.loc[times].assign(events=events).set_axis(shown.rename("time"))


def log_rank(query: Query, by: str, strata: str | None) -> LogRank:
    query, notes = query.within(strata).divided(by)[1], []
    if by in (None, strata):
        raise ArgumentError('by must be a category, a boolean or "client", and not the strata.')
    sums = query.ask("own_log_rank") if strata == "client" else _shared_log_rank(query)
    # Groups that are withheld for their outcomes would make a difference where there is none.
    if query.header.few_outcomes and "client" not in (by, strata):
        within = query.about()
        if (own := within.ask("own_log_rank"))[1:].any():
            query, sums, notes = within, own, [_WITHIN_SITES]
    header, surplus, covariance = query.header, sums[0], sums[1:]
    if header.repeats:
        raise DataError(
            "Some people have several rows in this cohort, and log_rank would take each for a "
            'separate person. Keep one row each with where=, as in "visit == 1", or use cox, whose '
            "errors are clustered by person."
        )
    # Strata can leave sets of groups that never meet, each of which takes a degree away.
    inverse, degrees = linalg.pinvh(covariance, atol=1e-12, rtol=1e-10, return_rank=True)
    if not degrees:
        said = f"log_rank needs events, and two levels of {label(by)} with people at risk of them."
        raise DataError(" ".join([said, *people_withheld(header)]))
    statistic = float(surplus @ inverse @ surplus)
    result = LogRank(statistic, float(stats.chi2.sf(statistic, degrees)))
    what = 'the test is approximate. With strata="client" it is exact'
    result.notes = notes + _notes(header, what)
    return result


def _shared_log_rank(query: Query) -> np.ndarray:
    """In each stratum, every group is counted at the times of all."""
    request, found = query.request("at_times"), query.distinct("event_times")
    groups, layers = request.groups, request.layers
    times = [
        np.unique(
            np.concatenate([[0], *(found.get(g * layers + layer, []) for g in range(groups))])
        )
        for layer in range(layers)
    ]
    parts = [
        np.concatenate([grid_of(own, group * layers + layer) for layer, own in enumerate(times)])
        for group in range(groups)
    ]
    counts = query.ask("at_times", parts, length=sum(map(len, parts))).reshape(groups, -1, 2)
    strata = np.split(counts, np.cumsum(list(map(len, times)))[:-1], axis=1)
    return np.sum(list(map(log_rank_sums, strata)), axis=0)


def _notes(header: Header, effect: str) -> list[str]:
    return [_GROUPED.format(effect)] * bool(header.grouped) + people_withheld(header)
