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
    """The likelihood, the sum of u's log curvatures, the gradient and the information.

    `parameters` is the centres, the coefficients and sd. The derivatives are by the last two.
    """
    terms = len(request.design)
    centres, coefficients, (sd,) = np.split(parameters, [terms, 2 * terms])
    found = np.zeros(3 + terms + (1 + terms) ** 2)
    for own in map(rows.__getitem__, positions_by(rows.client)):
        x = own.matrix(request.design) - centres[:, None]
        found += _of_client(request.family, x, coefficients @ x + own.offset, own, sd)
    return found


def _mode(family: str, fixed: np.ndarray, rows: Rows, sd: float) -> float:
    """The likeliest u."""

    def slope(u: float) -> float:
        mean = moments(family, rows.outcome, fixed + sd * u)[0]
        return sd * (rows.weight * (rows.outcome - mean)).sum() - u

    if not np.isfinite(reach := abs(slope(0)) + 1):
        return np.nan
    # The slope falls at least as fast as u rises, and far away it may overflow.
    u = optimize.brentq(lambda u: np.arcsinh(np.nan_to_num(slope(u))), -reach, reach, disp=False)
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

    # Derivatives by the parameters: of the linear predictor with u held, of u, and with u moving.
    held, curvature = np.vstack([x, np.full(len(y), u)]), 1 + sd**2 * v0.sum()
    of_u = (residuals.sum() * of_sd - sd * held @ v0) / curvature
    moving = held + sd * of_u[:, None]
    gradient = held @ residuals
    information = (held * v0) @ held.T - curvature * np.outer(of_u, of_u)

    # The same of the curvature, from the second derivative of sd * u = sd² * sum(residuals).
    bend = (
        with_sd(residuals.sum() * of_sd - 2 * sd * moving @ v0) - sd**2 * (moving * v1) @ moving.T
    )
    first = 2 * sd * v0.sum() * of_sd + sd**2 * moving @ v1
    second = with_sd(v0.sum() * of_sd + 2 * sd * moving @ v1)
    second += sd**2 * ((moving * v2) @ moving.T + v1.sum() * bend / curvature)
    gradient -= first / curvature / 2
    information += (second / curvature - np.outer(first, first) / curvature**2) / 2
    spread = np.log(curvature)
    return np.concatenate([[likelihood - spread / 2, spread], gradient, information.ravel()])
