"""A site's part of one Newton step of a generalised linear model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from fedexec.errors import DataError
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows


class Totals(NamedTuple):
    """How the answer of a Newton step begins. All but the likelihood come only at the start.

    Attributes:
        likelihood: For a Gaussian model, minus half the residuals' sum of squares.
        response: Its weighted sum.
        shares: Whether a binomial response is ever between 0 and 1.
        log_weights: Their sum, for a Gaussian model.
    """

    likelihood: float = 0.0
    response: float = 0.0
    shares: float = 0.0
    log_weights: float = 0.0


def newton_sums(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The `Totals`, the gradient and the information, for the centred terms.

    `parameters` is the centres, the coefficients, and whether this is the start. The start needs no
    coefficients: it regresses a guess from the response itself.
    """
    terms, family = len(request.design), request.family
    centres, coefficients, (is_start,) = np.split(parameters, [terms, 2 * terms])
    likelihood, gradient, information = 0.0, np.zeros(terms), np.zeros((terms, terms))
    for chunk in rows.chunks(terms):
        x = chunk.matrix(request.design, centres)
        y, offset, weight = chunk.outcome, chunk.offset, chunk.weight
        linear = _guess(family, y) if is_start else coefficients @ x + offset
        mean, variance, likelihoods = moments(family, y, linear)
        if family == "binomial" and np.any(y % 1):  # A fraction of one trial, as in statsmodels.
            likelihoods -= special.gammaln(y + 1) + special.gammaln(2 - y)
        likelihood += (weight * likelihoods).sum()
        gradient += x @ (weight * (y - mean + (variance * (linear - offset) if is_start else 0)))
        x *= np.sqrt(weight * variance)
        information += x @ x.T
    totals = Totals(likelihood)
    if is_start:
        shares = family == "binomial" and bool(np.any(rows.outcome % 1))
        log_weights = np.log(rows.weight).sum() if family == "gaussian" else 0
        totals = Totals(likelihood, (rows.weight * rows.outcome).sum(), shares, log_weights)
    return np.concatenate([totals, gradient, information.ravel()])


def predicted(rows: Rows, request: Request, parameters: np.ndarray) -> tuple[np.ndarray, ...]:
    """The centred terms, and each row's mean and variance, from the centres and coefficients."""
    centres, coefficients = np.split(parameters, 2)
    x = rows.matrix(request.design, centres)
    return x, *moments(request.family, rows.outcome, coefficients @ x + rows.offset)[:2]


def scores(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """Each row's part of the gradient."""
    x, mean, _ = predicted(rows, request, parameters)
    x *= rows.weight * (rows.outcome - mean)
    return x


def responses(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """The sums of each term by weight: alone, times the response, and times its prediction."""
    x, mean, _ = predicted(rows, request, parameters)
    return np.array([x @ (rows.weight * each) for each in (1, rows.outcome, mean)])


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


def moments(family: str, y: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's mean, variance and log-likelihood."""
    if family == "binomial":
        mean = special.expit(linear)
        return mean, mean * special.expit(-linear), y * linear - np.logaddexp(0, linear)
    if family == "poisson":
        mean = np.exp(linear)
        return mean, mean, y * linear - mean - special.gammaln(y + 1)
    return linear, np.ones(len(y)), -0.5 * (y - linear) ** 2
