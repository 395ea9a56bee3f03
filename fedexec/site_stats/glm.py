"""A site's part of one Newton step of a generalised linear model."""

from __future__ import annotations

import numpy as np
from scipy import special

from fedexec.errors import DataError
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows


def newton_sums(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The log-likelihood, its gradient and the information, for the centred terms.

    `parameters` is whether this is the start, the centres, and the coefficients. The start needs no
    coefficients: it regresses a guess from the response itself. A Gaussian model's "likelihood" is
    minus half the residuals' sum of squares.
    """
    terms = len(request.design)
    (is_start,), centres, coefficients = np.split(parameters, [1, 1 + terms])
    likelihood, gradient, information = 0.0, np.zeros(terms), np.zeros((terms, terms))
    for chunk in rows.chunks(terms):
        x = chunk.matrix(request.design)
        x -= centres[:, None]
        y, offset = chunk.outcome, chunk.offset
        linear = _guess(request.family, y) if is_start else coefficients @ x + offset
        mean, weights, likelihoods = _moments(request.family, y, linear)
        likelihood += likelihoods.sum()
        gradient += x @ (y - mean + weights * (linear - offset) if is_start else y - mean)
        x *= np.sqrt(weights)
        information += x @ x.T
    return np.concatenate([[likelihood], gradient, information.ravel()])


def scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """Each row's part of the gradient. `parameters` is the centres, and the coefficients."""
    centres, coefficients = np.split(parameters, 2)
    x = rows.matrix(request.design) - centres[:, None]
    mean, _, _ = _moments(request.family, rows.outcome, coefficients @ x + rows.offset)
    return x * (rows.outcome - mean)


def _guess(family: str, y: np.ndarray) -> np.ndarray:
    if family == "binomial":
        if y.min() < 0 or y.max() > 1:
            raise DataError(
                "A binomial model's response must be from 0 to 1. Write a condition, as in "
                '"I(grade > 0) ~ age".'
            )
        return special.logit((y + 0.5) / 2)
    if family == "poisson":
        if y.min() < 0:
            raise DataError("A Poisson model's response cannot be negative.")
        return np.log(y + 0.1)
    return y


def _moments(family: str, y: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's mean, variance and log-likelihood."""
    if family == "binomial":
        mean = special.expit(linear)
        likelihoods = y * linear - np.logaddexp(0, linear)
        if np.any((y > 0) & (y < 1)):  # A share is a fraction of one trial, as in statsmodels.
            likelihoods -= special.gammaln(y + 1) + special.gammaln(2 - y)
        return mean, mean * special.expit(-linear), likelihoods
    if family == "poisson":
        mean = np.exp(linear)
        return mean, mean, y * linear - mean - special.gammaln(y + 1)
    return linear, np.ones(len(y)), -0.5 * (y - linear) ** 2
