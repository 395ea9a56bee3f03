"""Cox's proportional hazards, with Efron's ties."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import Expression
from fedexec.site_stats.survival import at_risk, efron
from fedexec.stats import newton
from fedexec.stats.fit import Fit
from fedexec.stats.formulas import Formula
from fedexec.stats.query import Query

NO_EVENTS = "The cohort has no events."


def fit_cox(
    query: Query, text: Any, duration: Expression, event: Expression, strata: str | None
) -> Fit:
    formula = Formula(text, query.kinds)
    if formula.response is not None or formula.offset != 0:
        raise ArgumentError('cox takes only a right-hand side, without offset, as in "age + sex".')
    group = None if strata == "client" else strata
    if group is not None:
        query.levels(group, "strata")
    needed = [duration, event, *formula.parts, *([["column", group]] if group else [])]
    query = query.needing(*needed, outcome=duration, event=event)
    # The baseline hazard stands for an intercept, so a category loses its first level.
    _, *terms = formula.terms(query, force_intercept=True).items()
    if not terms:
        raise ArgumentError("cox needs at least one term.")
    names, values, size = [name for name, _ in terms], [value for _, value in terms], len(terms)
    *centres, events = query.means([*values, event])[0]
    if not events:
        raise DataError(NO_EVENTS)
    times = np.empty(0) if strata == "client" else query.distinct([duration])[0]
    event_sums = None

    def halves(coefficients: np.ndarray) -> tuple[Any, ...]:
        """The likelihood, its gradient, and two matrices whose difference is the information."""
        nonlocal event_sums
        if strata == "client":
            sums = query.ask("own_cox", [*centres, *coefficients], values=values)
            return (sums[0], sums[1 : 1 + size], *sums[1 + size :].reshape(2, size, size))
        parameters = [*centres, *coefficients, *times]
        cells = query.ask("risk_sets", parameters, values=values, group=group, length=len(times))
        if event_sums is None:  # The first coefficients are 0, so every risk is 1.
            event_sums = cells[:, :, 1, 2 : 2 + size].sum((0, 1))
        log_risk, mean, second, outer = map(sum, zip(*(_stratum(each, size) for each in cells)))
        return coefficients @ event_sums - log_risk, event_sums - mean, second, outer

    def at(coefficients: np.ndarray) -> newton.Point:
        with np.errstate(all="ignore"):
            likelihood, gradient, second, outer = halves(coefficients)
            return newton.Point(likelihood, gradient, second - outer)

    likelihood, gradient, second, outer = halves(np.zeros(size))
    first = newton.Point(likelihood, gradient, second - outer)
    newton.refuse_collinear(first.information, np.diag(second), names)
    found, point = newton.maximise(at, np.zeros(size), first, first.information, names)
    title = f"Cox model {text}" + (f", stratified by {strata}" if strata else "")
    covariance = newton.inverse(point.information)
    return Fit(title, names, found, covariance, point.likelihood, query.counts, "hazard ratio")


def _stratum(cells: np.ndarray, size: int) -> tuple[Any, ...]:
    taken, squares = efron(cells[..., : 2 + size]), cells[..., 2 + size :]
    second = np.zeros((size, size))
    second[np.triu_indices(size)] = (
        taken.shares[0] @ at_risk(squares) - taken.shares[1] @ squares[:, 1]
    )
    return taken.log_risk, taken.mean, second + np.triu(second, 1).T, taken.outer
