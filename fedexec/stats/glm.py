"""Generalised linear models, also with a random intercept for each client."""

from __future__ import annotations

import functools

import numpy as np

from fedexec.errors import ComputationError, DataError
from fedexec.site_stats.glm import Totals
from fedexec.stats import estimates, newton
from fedexec.stats.estimates import Estimate
from fedexec.stats.formulas import INTERCEPT, Design
from fedexec.stats.newton import Point, inverse
from fedexec.stats.query import Query

# Residuals whose squares are below this share of the response's are rounding.
_EXACT = 1e-27
_NO_VARIANCE = "The terms give the response exactly, so its variance is 0, and there are no tests."
_ALIKE = (
    "The random intercepts have a variance of 0: given the terms, the clients differ no more than "
    "chance would have it. The coefficients are those of the model without them."
)
# Of log odds. Beyond it nearly every client has only cases or none, and Laplace's method fails.
_MOST_SD = 10


class _Steps:
    """Those of one design, in terms less their `centres`."""

    def __init__(self, query: Query, design: Design, centres: np.ndarray) -> None:
        self.query, self.design, self.centres = query, design, centres

    def ask(self, step: str, *parameters: np.ndarray | float, **fields: bool) -> np.ndarray:
        return self.query.ask(
            step, [self.centres, *parameters], design=self.design.products, **fields
        )

    def at(self, coefficients: np.ndarray, is_start: bool = False) -> tuple[Totals, Point]:
        size, sums = len(coefficients), self.ask("glm", coefficients, is_start)
        totals, gradient, information = np.split(sums, [-size - size**2, -(size**2)])
        withheld = self.query.header.concentrated > 0
        return Totals(*totals), Point(sums[0], gradient, information.reshape(size, size), withheld)

    def mixed_at(self, parameters: np.ndarray) -> tuple[float, Point]:
        """At the coefficients and the deviation. The likelihood is yet to lose half the float."""
        size, sums = len(parameters), self.ask("laplace", parameters)
        information, withheld = sums[2 + size :].reshape(size, size), self.query.header.concentrated
        return sums[1], Point(sums[0], sums[2 : 2 + size], information, withheld > 0)


def estimate(query: Query, design: Design, cov_type: str | None) -> Estimate:
    size, is_gaussian = len(design.names), query.fixed["family"] == "gaussian"
    # The intercept, which comes first, makes up for the centring of the others.
    centres = np.zeros(size)
    if design.names[0] == INTERCEPT and size > 1:
        centres[1:] = query.means(design=design.products)[0, 1:]
    steps = _Steps(query, design, centres)
    (totals, guess), header = steps.at(np.zeros(size), is_start=True), query.header
    if header.used < size + is_gaussian:  # Which needs a row for its variance too.
        raise DataError(f"{size} terms need more than the cohort's {header.used} complete rows.")
    newton.refuse_collinear(guess.information, np.diag(guess.information), design.names, header)
    is_mixed = query.fixed.get("random", False)
    cov_type = _of_mixed(query, cov_type) if is_mixed else estimates.chosen(cov_type, query)
    unit = estimates.mean_weight(header, size, cov_type)
    found, information = (
        _least_squares(steps, guess) if is_gaussian else _likeliest(steps, guess, unit)
    )
    if is_mixed and found.covariance.any():
        found = (_linear_mixed if is_gaussian else _mixed)(steps, found.coefficients)
        found.notes = [_ALIKE] * (found.random_sd == 0)
    found.likelihood += totals.log_weights / 2
    found.response, found.has_shares = totals.response / header.weight, totals.shares > 0
    found.cov_type, usual = cov_type, found.errors * (1 if is_gaussian else unit**0.5)
    if usual.any():
        ask = functools.partial(steps.ask, "scores", found.coefficients)
        estimates.make_robust(found, query, information, ask)
    if cov_type != "nonrobust" and np.all(found.errors <= 1e-10 * usual):
        found.covariance *= 0  # They are rounding.
    if not found.covariance.any():
        found.notes, found.random_sd = [_NO_VARIANCE], 0.0 if is_mixed else None
    uncentre = np.eye(size)
    uncentre[0] -= centres
    found.coefficients = uncentre @ found.coefficients
    found.covariance = uncentre @ found.covariance @ uncentre.T
    return found


def _least_squares(steps: _Steps, guess: Point) -> tuple[Estimate, np.ndarray]:
    """The start is the answer, and one step takes out its rounding."""
    (_, point), header = steps.at(start := guess.step()), steps.query.header
    squares, rows = -2 * point.likelihood - point.step() @ point.gradient, header.used
    if is_exact := squares <= _EXACT * (start @ guess.gradient):
        squares = 0
    likelihood = np.inf if is_exact else -rows / 2 * (np.log(2 * np.pi * squares / rows) + 1)
    covariance = squares / (rows - len(start)) * inverse(point.information)
    return Estimate(start + point.step(), covariance, likelihood, header), point.information


def _likeliest(steps: _Steps, guess: Point, unit: float) -> tuple[Estimate, np.ndarray]:
    def at(coefficients: np.ndarray) -> Point:
        return steps.at(coefficients)[1].over(unit)

    start, header, usual = guess.step(), steps.query.header, guess.information / unit
    found, point = newton.maximise(at, start, at(start), usual, steps.design.names, header)
    point = point.over(1 / unit)
    return Estimate(found, inverse(point.information), point.likelihood, header), point.information


def _of_mixed(query: Query, cov_type: str | None) -> str:
    if query.header.repeats and cov_type is None:
        raise DataError(
            "Some people have several rows, and a random intercept for each client would take "
            'them for separate people. Add "+ client" to the formula instead, whose errors are '
            'clustered by person, or keep one row each with where=, as in "visit == 1".'
        )
    return "nonrobust"


def _linear_mixed(steps: _Steps, start: np.ndarray) -> Estimate:
    """By REML, as lme4's `lmer`. Given the two variances' ratio, it is least squares."""
    header, latest = steps.query.header, start
    free, scale = header.used - len(start), len(steps.query.clients) / header.weight

    def at(ratio: float) -> Estimate:
        nonlocal latest  # From a start that is far off, the squares would lose their digits.
        spread, whole = steps.mixed_at(np.append(latest, ratio**0.5))
        if whole.is_withheld:
            raise newton.on_a_few()
        point = Point(whole.likelihood, whole.gradient[:-1], whole.information[:-1, :-1])
        latest, squares = latest + point.step(), -2 * whole.likelihood
        variance = max(squares - point.step() @ point.gradient, np.finfo(float).tiny) / free
        deviance = spread + np.linalg.slogdet(point.information)[1]
        deviance += free * (1 + np.log(2 * np.pi * variance))
        covariance, sd = variance * inverse(point.information), float(ratio * variance) ** 0.5
        return Estimate(latest, covariance, -deviance / 2, header, random_sd=sd)

    if np.ptp([at(ratio * scale).likelihood for ratio in (0, 1, 100)]) <= 1e-10 * header.used:
        raise ComputationError(
            "The clients' variance cannot be told from the rest: each client has one complete row, "
            "or the terms tell all the clients apart. Leave out random=."
        )
    if np.isinf(ratio := newton.best_variance(lambda r: -at(r).likelihood, scale)):
        raise ComputationError(
            "Within each client the terms give the response exactly, so only the clients' variance "
            "is left. Keep one row for each client with where=, and leave out random=."
        )
    return at(ratio)


def _mixed(steps: _Steps, start: np.ndarray) -> Estimate:
    """By Laplace's approximation, as lme4's `glmer`. The deviation's sign does not matter."""

    def at(parameters: np.ndarray) -> Point:
        spread, point = steps.mixed_at(parameters)
        point = point._replace(likelihood=point.likelihood - spread / 2)
        if point.is_withheld or not np.isfinite(point.information).all():
            return point
        # Far from the answer the likelihood may bend upwards, and a plain step would lead downhill.
        scales = np.outer(*[np.sqrt(np.abs(np.diag(point.information))) + 1e-150] * 2)
        bends, axes = np.linalg.eigh(point.information / scales)
        return point._replace(information=(axes * np.abs(bends)) @ axes.T * scales)

    first, header = at(start := np.append(start, 1)), steps.query.header
    names = [*steps.design.names, "random_sd"]
    found, point = newton.maximise(at, start, first, first.information, names, header)
    covariance, sd = inverse(point.information), abs(float(found[-1]))
    if sd > _MOST_SD and steps.query.fixed["family"] == "binomial":
        raise ComputationError(
            "The random intercepts have no sound estimate, because the client all but decides the "
            "outcome. Leave out random=. Errors are then clustered if people have several rows."
        )
    is_zero = sd**2 <= 1e-10 * covariance[-1, -1]
    return Estimate(
        found[:-1], covariance[:-1, :-1], point.likelihood, header, random_sd=0.0 if is_zero else sd
    )
