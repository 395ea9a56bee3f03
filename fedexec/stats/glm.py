"""Generalised linear models."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.request import FAMILIES
from fedexec.stats import newton
from fedexec.stats.fit import Fit
from fedexec.stats.formulas import INTERCEPT, Formula
from fedexec.stats.query import Query

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio"}


def fit_glm(query: Query, text: Any, family: Any) -> Fit:
    if family not in FAMILIES:
        raise ArgumentError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    formula = Formula(text, query.kinds)
    if formula.response is None:
        raise ArgumentError('The formula needs a response, as in "ill ~ age + sex".')
    query = query.needing(formula.response, *formula.parts)
    terms = formula.terms(query)
    names, values, size = list(terms), list(terms.values()), len(terms)
    # The intercept, which comes first, makes up for the centring of the others.
    centres = np.zeros(size)
    if names[0] == INTERCEPT:
        centres[1:] = query.means(values)[0, 1:]
    fields = {"outcome": formula.response, "offset": formula.offset, "family": family}

    def at(coefficients: np.ndarray, is_start: bool = False) -> newton.Point:
        sums = query.ask("glm", [is_start, *centres, *coefficients], values=values, **fields)
        return newton.Point(sums[0], sums[1 : 1 + size], sums[1 + size :].reshape(size, size))

    guess = at(np.zeros(size), is_start=True)
    rows = query.counts[1]
    if rows <= size:
        raise DataError(f"{size} terms need more than the cohort's {rows} complete rows.")
    newton.refuse_collinear(guess.information, np.diag(guess.information), names)
    start = guess.step()
    point, scale = at(start), 1.0
    if family == "gaussian":  # The start is the answer, and one step takes out its rounding.
        found = start + point.step()
        squares = max(-2 * point.likelihood - point.step() @ point.gradient, np.finfo(float).tiny)
        likelihood = -rows / 2 * (np.log(2 * np.pi * squares / rows) + 1)
        scale = squares / (rows - size)
    else:
        found, point = newton.maximise(at, start, point, guess.information, names)
        likelihood = point.likelihood
    uncentre = np.eye(size)
    uncentre[0] -= centres
    covariance = scale * uncentre @ newton.inverse(point.information) @ uncentre.T
    title = f"{family.capitalize()} model {text}"
    return Fit(
        title, names, uncentre @ found, covariance, likelihood, query.counts, _RATIOS.get(family)
    )
