"""Kaplan and Meier's curves, and the log-rank test."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import Expression
from fedexec.stats.description import rising
from fedexec.stats.models import NO_EVENTS
from fedexec.stats.query import Query

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LogRank(NamedTuple):
    """Without a difference, the statistic is chi-squared with a degree for each group but one."""

    statistic: float
    pvalue: float


class SurvivalCurves(pd.DataFrame):
    """A data frame that draws itself as steps, with their 95% intervals."""

    def plot(self, ax: Axes | None = None) -> Axes:
        from fedexec.stats.plots import plot_survival  # matplotlib is in an extra.

        return plot_survival(self, ax)


def kaplan_meier(
    query: Query, duration: Expression, event: Expression, by: str | None, times: Any
) -> SurvivalCurves:
    grid = None if times is None else rising(times, "times", "times, as in [30, 90, 365]", least=1)
    labels, grid, *counts = _counts(query, duration, event, by, grid)
    index = pd.Index(grid if times is None else np.asarray(times), name="time")
    curves = {label: _curve(index, *own) for label, *own in zip(labels, *counts)}
    if times is None:
        curves = {label: curve[curve["events"] > 0] for label, curve in curves.items()}
    if by is None:
        return SurvivalCurves(curves[None])
    return SurvivalCurves(pd.concat(curves, names=[by]))


def _curve(
    times: pd.Index, at_risk: np.ndarray, events: np.ndarray, unseen: np.ndarray
) -> pd.DataFrame:
    """The interval is Greenwood's, on the scale of log(-log), so it stays within 0 and 1."""
    exposed = np.maximum(at_risk - unseen, 1)
    with np.errstate(all="ignore"):
        survival = np.cumprod(1 - events / exposed)
        # Once everybody has been censored, the curve is not known.
        survival[(at_risk == 0) & (survival > 0)] = np.nan
        variance = np.cumsum(events / (exposed * (exposed - events)))
        power = np.exp(stats.norm.ppf(0.975) * np.sqrt(variance) / -np.log(survival))
        lower, upper = (
            np.where(survival % 1 > 0, survival**p, survival) for p in (power, 1 / power)
        )
    counts = {"at_risk": at_risk.astype(int), "events": events.astype(int)}
    return pd.DataFrame({**counts, "survival": survival, "lower": lower, "upper": upper}, times)


def log_rank(query: Query, duration: Expression, event: Expression, by: str) -> LogRank:
    if by is None:
        raise ArgumentError('by must be a category, a boolean or "client".')
    _, _, at_risk, events, _ = _counts(query, duration, event, by, None)
    if not events.any():
        raise DataError(NO_EVENTS)
    everyone, all_events = at_risk.sum(0), events.sum(0)
    shares = at_risk / everyone
    surplus = (events - shares * all_events).sum(1)
    weighted = shares * all_events * (everyone - all_events) / np.maximum(everyone - 1, 1)
    covariance = np.diag(weighted.sum(1)) - weighted @ shares.T
    compared = np.flatnonzero(np.diag(covariance) > 1e-12)[1:]
    if not len(compared):
        raise DataError(f"log_rank needs two levels of {by} with people at risk of an event.")
    surplus, covariance = surplus[compared], covariance[np.ix_(compared, compared)]
    statistic = float(surplus @ np.linalg.solve(covariance, surplus))
    return LogRank(statistic, float(stats.chi2.sf(statistic, len(compared))))


def _counts(
    query: Query, duration: Expression, event: Expression, by: str | None, times: np.ndarray | None
) -> tuple[list, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The groups, the times, and by both: the numbers at risk, the events, and what went unseen."""
    group = None if by == "client" else by
    labels = [None] if group is None else query.levels(group, "by")
    query = query.needing(duration, event, group=group, outcome=duration, event=event)
    step = "at_times" if times is None else "intervals"
    times = query.distinct([duration])[0] if times is None else times
    parts = [query]
    if by == "client":
        labels, parts = list(query.clients), query.for_each_client()
    if not len(times):
        nothing = np.zeros((len(labels), 0))
        return labels, times, nothing, nothing, nothing
    cells = np.concatenate([part.ask(step, times, length=len(times)) for part in parts])
    query.require_any_rows(parts)
    at_risk = np.cumsum(cells[..., :2].sum(2)[:, ::-1], axis=1)[:, ::-1]
    present = at_risk[:, 0] > 0
    labels = [label for label, is_present in zip(labels, present) if is_present]
    unseen = cells[..., 2] if step == "intervals" else np.zeros_like(at_risk)
    return labels, times, at_risk[present], cells[present, :, 1], unseen[present]
