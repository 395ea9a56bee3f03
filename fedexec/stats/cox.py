"""Cox's model, and the test of its proportional hazards."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedexec.errors import DataError
from fedexec.site_stats.cox import Efron
from fedexec.stats import estimates, newton
from fedexec.stats.estimates import Estimate
from fedexec.stats.formulas import Design, Formula
from fedexec.stats.newton import Point, inverse
from fedexec.stats.notes import noted, people_withheld
from fedexec.stats.query import Query, grid_of
from fedexec.stats.survival import whole_curves

_OWN_TIMES = "Each site measures time by its own survival curve, so that no time leaves it."
_ROBUST = "The tests are robust, as the fit's errors are."
# The square of the Newton step, in standard errors, from which a fit is not of these rows.
_MOVED = 1e-8


class _Steps:
    """Those of one design."""

    def __init__(self, query: Query, design: Design) -> None:
        self._query, self._products = query, design.products
        (self._centres,) = query.means(design=design.products)
        # One baseline for several sites takes sums for each time, which show single people.
        is_shared = not query.header.guarded and not query.fixed.get("by_client")
        self._times = query.distinct("event_times") if is_shared else {}
        self._grids = [grid_of(own, layer) for layer, own in self._times.items()]
        self._trend: str | None = None
        self._ended = np.empty((0, 2))

    def add_trend(self) -> None:
        """From now on, also with each power of the share who have had the event."""
        query = self._query
        self._trend = "own" if query.header.guarded else "shared"
        if self._trend == "shared":  # As in R, it is of one curve for all strata, without weights.
            needed: list[Any] = [
                ["not", ["missing", tree]] for tree in query.request("sums").needed
            ]
            if (weights := query.fixed.get("weights")) is not None:
                needed.append([">", weights, 0])
            pooled = query.about(strata=[], by_client=False, weights=None)
            pooled = dataclasses.replace(pooled, where=["and", query.where or 1, *needed])
            (curve,), _ = whole_curves(pooled)
            before = curve["survival"].shift(fill_value=1)[curve["events"] > 0]
            self._ended = np.column_stack([before.index, 1 - before])

    def at(self, coefficients: np.ndarray) -> Point:
        return self.points(coefficients)[0][0]

    def points(self, coefficients: np.ndarray) -> list[tuple[Point, np.ndarray]]:
        """For each power: the sums, and the matrix from which the means' products were taken."""
        size = len(coefficients)
        with np.errstate(all="ignore"):
            if self._times:
                sums: Any = sum(
                    np.array([each.sums(coefficients, _second(each, squares)) for each in sets])
                    for sets, squares in self._strata(coefficients)
                )
            else:
                sums = self._ask("own_cox", coefficients, self._ended, trend=self._trend)
            halves = sums[:, 1 + size :].reshape(-1, 2, size, size)
            withheld = self._query.header.concentrated > 0
            return [
                (Point(each[0], each[1 : 1 + size], second - outer, withheld), second)
                for each, (second, outer) in zip(sums, halves)
            ]

    def scores(self, coefficients: np.ndarray, *, clustered: bool) -> np.ndarray:
        fields = {"trend": self._trend, "clustered": clustered}
        if not self._times:
            return self._ask("scores", coefficients, self._ended, **fields)
        strata = self._strata(coefficients)
        tables = [np.hstack([each.for_scores() for each in sets[:2]]) for sets, _ in strata]
        return self._ask("shared_scores", coefficients, *self._grids, *tables, **fields)

    def _strata(self, coefficients: np.ndarray) -> list[tuple[list[Efron], np.ndarray]]:
        """For each: its risk sets for each power, and the sums of x x' by cell."""
        cells, width = self._ask("risk_sets", coefficients, *self._grids), 3 + 2 * len(coefficients)
        found, ends = [], np.cumsum(list(map(len, self._grids)))
        for times, own in zip(self._times.values(), np.split(cells, ends)):
            sets = [Efron.of(own[..., :width])]
            if self._trend:
                sets += [sets[0].tilted(np.interp(times, *self._ended.T) ** k) for k in (1, 2)]
            found.append((sets, own[..., width:]))
        return found

    def _ask(self, step: str, coefficients: np.ndarray, *more: np.ndarray, **fields: Any) -> Any:
        length = sum(map(len, self._grids)) or len(self._ended) or 1
        parameters = [self._centres, coefficients, *more]
        return self._query.ask(step, parameters, design=self._products, length=length, **fields)


def _second(sets: Efron, squares: np.ndarray) -> np.ndarray:
    second = np.zeros((sets.means.shape[1],) * 2)
    second[np.triu_indices(len(second))] = sets.hazards() @ squares.reshape(2 * len(squares), -1)
    return second + np.triu(second, 1).T


def _start(steps: _Steps, size: int) -> tuple[Point, np.ndarray]:
    ((first, second),) = steps.points(np.zeros(size))
    if first.is_withheld:
        raise newton.on_a_few()
    if not first.likelihood and not second.any():
        raise DataError("The cohort has no events.")
    return first, second


def absorbed(query: Query, formula: Formula, design: Design) -> np.ndarray:
    """The columns for which strata stand: site's in `arm * site`, and as many in `arm / site`."""
    first, second = _start(_Steps(query, design), len(design.names))
    within, sizes, products = first.information, np.diag(second), design.products
    is_constant = np.diag(within) <= newton.LEAST_OWN_VARIANCE * sizes
    # Backwards, so that it is the first level's columns that go.
    follows, anyway = (newton.dependent(np.flip(x), sizes[::-1])[::-1] for x in (within, second))
    is_nested = follows & ~anyway & [len(column) > 1 for column in products]
    return np.where(is_constant, list(map(formula.is_in_interaction, products)), is_nested)


def estimate(query: Query, design: Design, cov_type: str | None) -> Estimate:
    steps, names = _Steps(query, design), design.names
    (first, second), header = _start(steps, len(names)), query.header
    newton.refuse_collinear(first.information, np.diag(second), names, header)
    cov_type = estimates.chosen(cov_type, query)
    unit = estimates.mean_weight(header, len(names), cov_type)
    first, start = first.over(unit), np.zeros(len(names))
    coefficients, point = newton.maximise(
        lambda tried: steps.at(tried).over(unit), start, first, first.information, names, header
    )
    point = point.over(1 / unit)
    found = Estimate(coefficients, inverse(point.information), point.likelihood, header, cov_type)
    ask = functools.partial(steps.scores, coefficients)
    estimates.make_robust(found, query, point.information, ask)
    return found


def check_ph(query: Query, design: Design, found: Estimate) -> pd.DataFrame:
    """Score tests of adding each term times g(t), as in R's `cox.zph` with its default g."""
    steps, size = _Steps(query, design), len(design.names)
    steps.add_trend()
    (plain, tilted, twice), header = (p for p, _ in steps.points(found.coefficients)), query.header
    if plain.is_withheld:
        raise newton.on_a_few()
    if plain.step() @ plain.gradient > _MOVED * header.weight / header.used:
        raise DataError("The cohort's rows have changed since this fit. Fit it again.")
    # What is left of the new terms' scores once the old ones have had their part.
    left = np.hstack([-tilted.information @ inverse(plain.information), np.eye(size)])
    notes = [_OWN_TIMES] * bool(header.guarded) + people_withheld(header)
    if found.cov_type == "nonrobust":
        both = np.block(
            [[plain.information, tilted.information], [tilted.information, twice.information]]
        )
    else:
        ask = functools.partial(steps.scores, found.coefficients)
        both, _ = estimates.score_products(query, found.cov_type, size, ask)
        notes.append(_ROBUST)
    score, variance = left @ np.append(plain.gradient, tilted.gradient), left @ both @ left.T
    # A term whose events are all at one time shows nothing of a trend.
    is_blind = np.diag(variance) <= newton.LEAST_OWN_VARIANCE * np.diag(both)[size:]
    terms, rows = np.array(design.terms), {}
    for name, own in [*((t, terms == t) for t in design.terms), ("GLOBAL", terms == terms)]:
        own = own & ~is_blind
        chisq = score[own] @ inverse(variance[own][:, own]) @ score[own] if own.any() else np.nan
        rows[name] = {"chisq": chisq, "df": own.sum(), "p": stats.chi2.sf(chisq, own.sum())}
    return noted(pd.DataFrame.from_dict(rows, "index"), notes)
