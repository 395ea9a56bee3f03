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
from fedexec.stats.notes import (
    NotedFrame,
    as_text,
    label,
    listed,
    noted,
    people_withheld,
    rows_left_out,
    uneven_weights,
)
from fedexec.stats.query import Query, grid_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUPED = "The sites grouped people's times, so that none shows, and {}."
_WITHIN_SITES = "People are compared only within each site, since one has a group with few events."
_NOT_REACHED = "NaN is a time that was not reached: that curve, or its limit, stays above a half."
_THIN_START = (
    "Only a few had entered by the first events, so all of the curve and its interval rest on "
    'them. Start later, as with where="age_out > 50" and entry="age_in if age_in > 50 else 50".'
)
_MOST_TICKS, _FEW_AT_RISK = 7, 10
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
        "That would sum up the table's rows, and is no survival time. Call median_survival() on "
        "what kaplan_meier returned, not on a table that is made from it."
    )


class _NoAverages:
    """pandas' averages of a curve's rows mean nothing."""

    median = mean = quantile = median_survival = _no_average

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
    """A data frame that keeps its whole curves, also if it shows them only at some times."""

    _metadata = ["_whole", "_ticks", "_is_read"]
    _whole: dict[Any, pd.DataFrame]
    _ticks: np.ndarray
    _is_read: bool

    def __deepcopy__(self, memo: Any = None) -> SurvivalCurves:
        """pandas would keep only the rows."""
        return SurvivalCurves(self.copy()).__finalize__(self)

    __copy__ = __deepcopy__

    @property
    def _by(self) -> str | None:
        return self.index.names[0] if self.index.nlevels > 1 else None

    def median_survival(self) -> pd.DataFrame:
        """For each curve: the `median`, and the times at which its 95% interval reaches a half."""
        rows = [
            # Where the curve has fallen to 0, nothing is known of how high it could be.
            [_half(curve.survival), _half(curve.lower), _half(curve.upper[curve.survival > 0])]
            for curve in self._whole.values()
        ]
        names = ["all"] if self._by is None else pd.Index(self._whole, name=self._by)
        table = pd.DataFrame(rows, names, ["median", "lower", "upper"])
        notes = self.attrs.get("notes", [])
        unreached = table["median"].isna().any() or (
            table.isna().any(axis=None) and _NO_INTERVALS not in notes
        )
        return noted(table, [_NOT_REACHED] * bool(unreached) + notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the curves as steps, with their 95% intervals and the numbers at risk."""
        from fedexec.stats.plots import plot_survival  # matplotlib is in an extra.

        end = self._ticks[-1] if self._is_read else None
        shown = {name: curve.loc[:end] for name, curve in self._whole.items()}
        return plot_survival(shown, self._ticks, self._by, self.attrs.get("notes", ()), ax)


def _half(curve: pd.Series) -> float:
    """As in R, a curve that stays at exactly a half for a while gives the middle of that."""
    reached, passed = (curve.index[curve < 0.5 + margin][:1] for margin in (1e-9, -1e-9))
    return float(np.mean([*reached, *passed])) if len(reached) else np.nan


def _ticks(last: float) -> np.ndarray:
    """A few round times, at which a plot gives the numbers at risk."""
    steps = 10 ** np.floor(np.log10(last / _MOST_TICKS or 1)) * np.array([1, 2, 2.5, 5, 10])
    step = steps[steps * _MOST_TICKS >= last][0]
    return np.arange(last // step + 1) * step


def whole_curves(
    query: Query, asked: np.ndarray | None = None
) -> tuple[list[pd.DataFrame], np.ndarray]:
    """One for each group, at its events' times and at the ticks, which are returned too."""
    found, groups = query.distinct("event_times"), query.request("at_times").groups
    last = max((own[-1] for own in found.values()), default=0)
    ticks = _ticks(last) if asked is None else np.union1d([0], asked)
    grids = [np.union1d(found.get(group, []), ticks) for group in range(groups)]
    parts = [grid_of(grid, group) for group, grid in enumerate(grids)]
    cells, header = _by_curve(query, "at_times", parts), query.header
    # A site may put half a run of events on the wrong side of a time. Several sites' errors
    # partly cancel.
    runs, usual = query.marks.run[:, 0], header.least / max(header.guarded, 1)
    misplaced = (runs + usual * (runs > 0)) / 4
    is_late, has_weights = (query.fixed.get(name) is not None for name in ("entry", "weights"))
    carried: list[Any] = [None if is_late else np.zeros((1, 2))] * groups
    if is_late and has_weights and not (header.guarded or header.repeats):
        so_far = [np.cumsum(np.prod(_hazards(each), axis=0)) for each in cells]
        carried = _by_curve(query, "carried", list(map(np.column_stack, zip(parts, so_far))))
    return [_curve(*each) for each in zip(grids, cells, misplaced, carried)], ticks


def _by_curve(query: Query, step: str, parts: list[np.ndarray]) -> list[np.ndarray]:
    ends = np.cumsum(list(map(len, parts)))
    return np.split(query.ask(step, parts, length=int(ends[-1])), ends[:-1])


def kaplan_meier(query: Query, by: str | None, times: Any) -> SurvivalCurves:
    asked, shown = None, None
    if times is not None:
        asked, shown = units.rising(times, "times", query.fixed["outcome"], False, least=1)
    labels, query = query.divided(by)
    (tables, ticks), header = whole_curves(query, asked), query.header
    if header.repeats:
        tables = [table.assign(lower=np.nan, upper=np.nan) for table in tables]
    whole = {name: curve for name, curve in zip(labels, tables) if curve["at_risk"].any()}
    if not whole:
        raise DataError("Nobody is at risk at any of these times, and the cohort has no events.")
    curves = {
        name: curve[curve["events"] > 0] if asked is None else _read(curve, asked, shown)
        for name, curve in whole.items()
    }
    table = curves[None] if by is None else pd.concat(curves, names=[label(by)])
    allowance = ". The intervals allow for that" * (not header.repeats)
    notes = _notes(header, f"the curves and their counts are approximate{allowance}")
    is_late, lost = query.fixed.get("entry") is not None, [str(n) for n in labels if n not in whole]
    if lost and header.left_out:
        notes += [f"Nobody is left for {listed(lost)}."]
    elif lost and is_late:
        notes += [f"Nobody is at risk at any of the curves' times for {listed(lost)}."]
    notes += [_THIN_START] * (is_late and any(map(_starts_thin, whole.values())))
    if query.fixed.get("weights") is not None:
        notes += rows_left_out(header, "a value or a weight above 0")
    notes += uneven_weights(header) + [_NO_INTERVALS] * bool(header.repeats)
    result = SurvivalCurves(table)
    result.attrs = {"notes": notes} if notes else {}
    result._whole, result._ticks, result._is_read = whole, ticks, times is not None
    return result


def _starts_thin(curve: pd.DataFrame) -> bool:
    early = curve.loc[: curve["at_risk"].idxmax()].iloc[:-1]
    return bool(((early["events"] > 0) & (early["at_risk"] < _FEW_AT_RISK)).any())


def _hazards(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By time: the share of the weight at risk that ends, and 1 over the weight that is left."""
    cells = np.broadcast_to(cells, (len(cells), 2, 3))
    (exposed, weight, _), (events, ended, _) = at_risk(cells).T, cells[:, 1].T
    goes_on = (events > 0) & (events < exposed) & (ended < weight)
    with np.errstate(all="ignore"):
        hazard = np.where(goes_on, ended / weight, events > 0)
        return hazard, np.where(goes_on, 1 / (weight - ended), 0)


def _curve(
    times: np.ndarray, cells: np.ndarray, misplaced: float, carried: np.ndarray | None
) -> pd.DataFrame:
    """The interval is on the scale of log(-log), so it stays within 0 and 1.

    Its variance is the sum of people's squared influences, as in R's robust `survfit`. Without
    `carried`, each time is taken on its own. Without weights, both give Greenwood's.
    """
    (hazard, unit), cells = _hazards(cells), np.broadcast_to(cells, (len(times), 2, 3))
    (exposed, _, squares), (events, _, ended_squares) = at_risk(cells).T, cells[:, 1].T
    survival, others = np.cumprod(1 - hazard), np.maximum(squares - ended_squares, 0)
    # Once everybody has been censored, the curve is not known.
    survival[(np.cumsum(exposed[::-1])[::-1] == 0) & (survival > 0)] = np.nan
    steps = (ended_squares * (1 - hazard) ** 2 + others * hazard**2) * unit**2
    if carried is not None:
        so_far = np.append(0, np.cumsum(hazard * unit)[:-1])
        steps += 2 * unit * hazard * (so_far * squares + at_risk(carried))
        steps -= 2 * unit * (so_far * ended_squares + carried[:, 1])
    with np.errstate(all="ignore"):
        error = np.sqrt(np.maximum(np.cumsum(steps), 0))
        power = np.exp(stats.norm.ppf(0.975) * error / -np.log(survival))
        lower, upper = (
            np.where(survival % 1 > 0, survival**p, survival) for p in (power, 1 / power)
        )
    leeway = np.exp(misplaced / np.maximum(exposed, 1))
    table = {"at_risk": exposed.astype(int), "events": events.astype(int), "survival": survival}
    table |= {"lower": lower / leeway, "upper": np.minimum(upper * leeway, 1)}
    return pd.DataFrame(table, pd.Index(times, name="time"))


def _read(curve: pd.DataFrame, times: np.ndarray, shown: Any) -> pd.DataFrame:
    """At these times, each with the events since the one before."""
    events = np.diff(curve["events"].cumsum()[times], prepend=0)
    return curve.loc[times].assign(events=events).set_axis(shown.rename("time"))


def log_rank(query: Query, by: str, strata: Any) -> LogRank:
    query, notes = query.within(strata).divided(by)[1], []
    request = query.request("own_log_rank")
    if by is None or request.group in request.strata or (request.each_client and request.by_client):
        raise ArgumentError('by must be a category, a condition or "client", and not the strata.')
    sums = query.ask("own_log_rank") if request.by_client else _shared_log_rank(query)
    # Groups that are withheld for their outcomes would make a difference where there is none.
    if query.header.few_outcomes and not (request.by_client or request.each_client):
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
    times = {0: np.zeros(1)}
    for curve, own in found.items():
        times[curve % layers] = np.union1d(times.get(curve % layers, []), own)
    parts = [
        np.concatenate([grid_of(own, group * layers + layer) for layer, own in times.items()])
        for group in range(groups)
    ]
    counts = query.ask("at_times", parts, length=sum(map(len, parts))).reshape(groups, -1, 2)
    strata = np.split(counts, np.cumsum(list(map(len, times.values())))[:-1], axis=1)
    return np.sum(list(map(log_rank_sums, strata)), axis=0)


def _notes(header: Header, effect: str) -> list[str]:
    return [_GROUPED.format(effect)] * bool(header.grouped) + people_withheld(header)
