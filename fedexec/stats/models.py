"""Generalised linear models, and Cox's with Efron's ties. Both are fitted by Newton's method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexec.errors import ArgumentError, ComputationError, DataError
from fedexec.policy.rules import refusal
from fedexec.site_stats.expressions import Expression
from fedexec.site_stats.request import FAMILIES
from fedexec.site_stats.service import Header
from fedexec.site_stats.survival import at_risk, efron
from fedexec.stats.fit import Fit
from fedexec.stats.formulas import INTERCEPT, Formula
from fedexec.stats.notes import people_withheld
from fedexec.stats.query import Query

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio"}
NO_EVENTS = "The cohort has no events."
MAX_STEPS = 60
_MOST_WITHHELD = 15
_BY_SITE = (
    "Each site has a baseline hazard of its own, since one for all would need people's times."
)
# The square of the step that is left, in standard errors.
_SETTLED = 1e-14
# The share of a term's variance that the terms before it must leave unexplained.
_LEAST_OWN_VARIANCE = 1e-11
# With separation, the information along the step falls towards nothing.
_LEAST_INFORMATION = 1e-9


def fit_glm(query: Query, text: Any, family: Any) -> Fit:
    if family not in FAMILIES:
        raise ArgumentError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    formula = Formula(text, query.kinds)
    if formula.response is None:
        raise ArgumentError('The formula needs a response, as in "ill ~ age + sex".')
    fields = {"outcome": formula.response, "offset": formula.offset, "family": family}
    query = formula.query(query, formula.response, **fields)
    terms = formula.design(query)
    names, design, size = list(terms), list(terms.values()), len(terms)
    # The intercept, which comes first, makes up for the centring of the others.
    centres = np.zeros(size)
    if names[0] == INTERCEPT:
        centres[1:] = query.means(design=design)[0, 1:]

    def at(coefficients: np.ndarray, is_start: bool = False) -> _Point:
        sums = query.ask("glm", [is_start, *centres, *coefficients], design=design)
        information = sums[1 + size :].reshape(size, size)
        return _Point(sums[0], sums[1 : 1 + size], information, query.header.concentrated > 0)

    guess = at(np.zeros(size), is_start=True)
    rows = query.header.used
    if rows <= size:
        raise DataError(f"{size} terms need more than the cohort's {rows} complete rows.")
    refuse_collinear(guess.information, np.diag(guess.information), names, query.header)
    start = guess.step()
    point, scale = at(start), 1.0
    if family == "gaussian":  # The start is the answer, and one step takes out its rounding.
        found = start + point.step()
        squares = max(-2 * point.likelihood - point.step() @ point.gradient, np.finfo(float).tiny)
        likelihood = -rows / 2 * (np.log(2 * np.pi * squares / rows) + 1)
        scale = squares / (rows - size)
    else:
        found, point = _maximise(at, start, point, guess.information, names, query.header)
        likelihood = point.likelihood
    uncentre = np.eye(size)
    uncentre[0] -= centres
    covariance = scale * uncentre @ _inverse(point.information) @ uncentre.T
    title = f"{family.capitalize()} model {text}"
    return Fit(
        title,
        names,
        uncentre @ found,
        covariance,
        likelihood,
        query.header,
        _RATIOS.get(family),
        formula.notes,
    )


def fit_cox(
    query: Query, text: Any, duration: Expression, event: Expression, strata: str | None
) -> Fit:
    formula = Formula(text, query.kinds)
    if formula.response is not None or formula.offset != 0:
        raise ArgumentError('cox takes only a right-hand side, without offset, as in "age + sex".')
    by_client = strata == "client"
    category = None if by_client else strata
    if category is not None:
        query.levels(category, "strata")
    fields = {"outcome": duration, "event": event, "strata": category, "by_client": by_client}
    query = formula.query(query, duration, event, **fields)
    # The baseline hazard stands for an intercept, so a category loses its first level.
    _, *terms = formula.design(query, force_intercept=True).items()
    if not terms:
        raise ArgumentError("cox needs at least one term.")
    names, design, size = [name for name, _ in terms], [value for _, value in terms], len(terms)
    (centres,) = query.means(design=design)
    # One baseline for several sites takes sums for each time, which show single people.
    within_sites = by_client or query.header.guarded > 0
    times = np.empty(0) if within_sites else query.distinct("event_times")[0]
    if not within_sites and not len(times):
        raise DataError(NO_EVENTS)
    event_sums = None

    def halves(coefficients: np.ndarray) -> tuple[Any, ...]:
        """The likelihood, its gradient, and two matrices whose difference is the information."""
        nonlocal event_sums
        if within_sites:
            sums = query.ask("own_cox", [*centres, *coefficients], design=design)
            return (sums[0], sums[1 : 1 + size], *sums[1 + size :].reshape(2, size, size))
        parameters = [*centres, *coefficients, *times]
        cells = query.ask("risk_sets", parameters, design=design, length=len(times))
        if event_sums is None:  # The first coefficients are 0, so every risk is 1.
            event_sums = cells[:, :, 1, 2 : 2 + size].sum((0, 1))
        log_risk, mean, second, outer = map(sum, zip(*(_stratum(each, size) for each in cells)))
        return coefficients @ event_sums - log_risk, event_sums - mean, second, outer

    def at(coefficients: np.ndarray) -> _Point:
        with np.errstate(all="ignore"):
            likelihood, gradient, second, outer = halves(coefficients)
            return _Point(likelihood, gradient, second - outer, query.header.concentrated > 0)

    likelihood, gradient, second, outer = halves(np.zeros(size))
    if not second.any():
        raise DataError(NO_EVENTS)
    first = _Point(likelihood, gradient, second - outer)
    refuse_collinear(first.information, np.diag(second), names, query.header)
    found, point = _maximise(at, np.zeros(size), first, first.information, names, query.header)
    layers, notes = [strata] if strata else [], formula.notes
    if within_sites and not by_client:
        layers, notes = [*layers, "site"], [*notes, _BY_SITE]
    title = f"Cox model {text}" + (f", stratified by {' and '.join(layers)}" if layers else "")
    covariance = _inverse(point.information)
    return Fit(
        title, names, found, covariance, point.likelihood, query.header, "hazard ratio", notes
    )


def _stratum(cells: np.ndarray, size: int) -> tuple[Any, ...]:
    taken, squares = efron(cells[..., : 2 + size]), cells[..., 2 + size :]
    second = np.zeros((size, size))
    second[np.triu_indices(size)] = (
        taken.shares[0] @ at_risk(squares) - taken.shares[1] @ squares[:, 1]
    )
    return taken.log_risk, taken.mean, second + np.triu(second, 1).T, taken.outer


class _Point(NamedTuple):
    likelihood: float
    gradient: np.ndarray
    information: np.ndarray
    is_withheld: bool = False

    def step(self) -> np.ndarray:
        return _inverse(self.information) @ self.gradient


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Scaled first, since terms come in any unit."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 1e-300))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(matrix / scales, 1e-15, hermitian=True) / scales


def refuse_collinear(
    information: np.ndarray, sizes: np.ndarray, names: Sequence[str], header: Header
) -> None:
    """`sizes` is each term's own second moment, against which rounding is judged."""
    if not np.isfinite(information).all():
        raise ComputationError("The model's terms are too large to square. Rescale them.")
    left = information.copy()
    for index, name in enumerate(names):
        if left[index, index] <= _LEAST_OWN_VARIANCE * sizes[index]:
            before = information[:index, :index]
            weights = _inverse(before) @ information[:index, index] if index else np.empty(0)
            shares = np.abs(weights) * np.sqrt(np.diag(before))
            others = [n for n, share in zip(names, shares) if share > 1e-5 * sizes[index] ** 0.5]
            cause = f"follows from {', '.join(others)}" if others else "does not vary"
            raise ComputationError(
                f"The terms are collinear: in the cohort's complete rows, {name} {cause}. Leave "
                f"it out.{_perhaps_withheld(header)}"
            )
        left -= np.outer(left[index], left[index]) / left[index, index]


def _maximise(
    at: Callable[[np.ndarray], _Point],
    start: np.ndarray,
    point: _Point,
    usual: np.ndarray,
    names: Sequence[str],
    header: Header,
) -> tuple[np.ndarray, _Point]:
    """`point` is `at(start)`, and `usual` the information where no row is certain."""
    best, step = start, point.step() if _is_usable(point) else None
    withheld = int(point.is_withheld)
    for _ in range(MAX_STEPS):
        if step is None:
            break
        if step @ point.information @ step < _LEAST_INFORMATION * (step @ usual @ step):
            moves = np.abs(step) * np.sqrt(np.diag(usual))
            moving = [name for name, move in zip(names, moves) if move > 0.01 * moves.max()]
            moving = [name for name in moving if name != INTERCEPT] or moving
            raise ComputationError(
                "The model has no finite answer, because of separation: some outcomes are "
                f"predicted perfectly, and {', '.join(moving)} would grow without end. Leave the "
                f"term out, or merge its levels.{_perhaps_withheld(header)}"
            )
        if point.step() @ point.gradient <= _SETTLED:
            return best + step, point
        tried = at(best + step)
        slack = 1e-9 * (1 + abs(point.likelihood))
        if _is_usable(tried) and tried.likelihood >= point.likelihood - slack:
            best, point, step = best + step, tried, tried.step()
        else:
            step = step / 2
            if (withheld := withheld + tried.is_withheld) > _MOST_WITHHELD:
                break
    if withheld:
        raise refusal(
            "min_people",
            "the model's weight comes to rest on a few people, as when a term has outliers or "
            "predicts the outcome almost perfectly. Leave that term out, take its logarithm, "
            "or leave out a very small site",
        )
    raise ComputationError(
        f"The model did not converge in {MAX_STEPS} steps. Look for outliers and nearly collinear "
        "terms, or use fewer terms."
    )


def _perhaps_withheld(header: Header) -> str:
    return "".join(f" {note} That may be the cause." for note in people_withheld(header))


def _is_usable(point: _Point) -> bool:
    return not point.is_withheld and all(np.isfinite(part).all() for part in point)
