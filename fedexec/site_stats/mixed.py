"""A site's part of a model with a random intercept for each client, by Laplace's approximation.

A client's intercept is sd * u, where u is standard normal. Each client finds its own u, which stays
at the site.
"""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

from fedexec.site_stats.glm import moments
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, positions_by


def laplace(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The likelihood at each u, the sum of u's log curvatures, the gradient and the information.

    `parameters` is the centres, the coefficients and sd. The derivatives are by the last two, and
    of the first sum less half the second.
    """
    terms = len(request.design)
    centres, coefficients, (sd,) = np.split(parameters, [terms, 2 * terms])
    found = np.zeros(3 + terms + (1 + terms) ** 2)
    for own in map(rows.__getitem__, positions_by(rows.client)):
        x = own.matrix(request.design, centres)
        found += _of_client(request.family, x, coefficients @ x + own.offset, own, sd)
    return found


def _mode(family: str, fixed: np.ndarray, rows: Rows, sd: float) -> float:
    """The likeliest u."""

    def slope(u: float) -> float:
        mean = moments(family, rows.outcome, fixed + sd * u)[0]
        return sd * (rows.weight * (rows.outcome - mean)).sum() - u

    u = 0.0
    if family != "gaussian":  # Whose slope is straight.
        if not np.isfinite(reach := abs(slope(0)) + 1):
            return np.nan
        # The slope falls at least as fast as u rises, and far away it may overflow.
        u = optimize.brentq(
            lambda u: np.arcsinh(np.nan_to_num(slope(u))), -reach, reach, disp=False
        )
    variance = moments(family, rows.outcome, fixed + sd * u)[1]
    return u + slope(u) / (1 + sd**2 * (rows.weight * variance).sum())  # For the last digits.


def _of_client(family: str, x: np.ndarray, fixed: np.ndarray, rows: Rows, sd: float) -> np.ndarray:
    u, y, weight = _mode(family, fixed, rows, sd), rows.outcome, rows.weight
    mean, variance, likelihoods = moments(family, y, fixed + sd * u)
    likelihood = (weight * likelihoods).sum() - u**2 / 2
    if family == "binomial":  # The ways in which the trials can have so many cases.
        likelihood -= (
            np.log1p(weight) + special.betaln(weight * y + 1, weight - weight * y + 1)
        ).sum()
    # Each row's variance, and its first and second derivative by the linear predictor.
    rates = {"binomial": (1 - 2 * mean, 1 - 6 * variance), "poisson": (1, 1)}.get(family, (0, 0))
    v0, v1, v2 = (weight * variance * rate for rate in (1, *rates))
    residuals, of_sd = weight * (y - mean), np.eye(len(x) + 1)[-1]

    def with_sd(vector: np.ndarray) -> np.ndarray:
        return np.outer(of_sd, vector) + np.outer(vector, of_sd)

    # The linear predictor's derivatives by the parameters, with u held. Their mean is kept apart,
    # since u takes up nearly all of it if sd or the client is large, and no digit would be left.
    held, total = np.vstack([x, np.full(len(y), u)]), v0.sum()
    centre, curvature = held @ v0 / (total or 1), 1 + sd**2 * total
    within, surplus = held - centre[:, None], (residuals.sum() + sd * total * u) / curvature
    gradient = within @ residuals + surplus * centre
    between = total * (np.outer(centre, centre) + u * with_sd(centre))
    between[-1, -1] -= surplus**2
    information = (within * v0) @ within.T + between / curvature

    # The curvature's, with u moving, from the second derivative of sd * u = sd² * surplus.
    moving = within + (centre + u * of_sd)[:, None] / curvature
    bend = with_sd(surplus * of_sd - 2 * sd * moving @ v0) - sd**2 * (moving * v1) @ moving.T
    first = (2 * sd * total * of_sd + sd**2 * moving @ v1) / curvature
    second = with_sd(total * of_sd + 2 * sd * moving @ v1)
    second += sd**2 * ((moving * v2) @ moving.T + v1.sum() * bend / curvature)
    gradient -= first / 2
    information += (second / curvature - np.outer(first, first)) / 2
    return np.concatenate([[likelihood, np.log(curvature)], gradient, information.ravel()])
