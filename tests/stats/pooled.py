"""Methods that statsmodels lacks, on pooled rows: slowly, and straight from their definitions.

Rows of follow-up have the columns `id`, `start`, `stop`, `died` and the weight `w`.
"""

import numpy as np
import pandas as pd
from scipy import stats


def efron(rows, terms_at, coefficients, strata):
    """The partial log-likelihood, each row's part of its gradient, and the information."""
    start, stop, w = rows[["start", "stop", "w"]].to_numpy().T
    died, likelihood, scores, information = rows.died.to_numpy(bool), 0, 0, 0
    layers = rows.groupby(strata).ngroup().to_numpy() if strata else np.zeros(len(rows))
    for layer, time in set(zip(layers[died], stop[died])):
        x, exposed = terms_at(time), (layers == layer) & (start < time) & (time <= stop)
        tied = exposed & died & (stop == time)
        for gone in np.arange(count := tied.sum()) / count:
            risks, mass = w * np.exp(x @ coefficients) * (exposed - gone * tied), w[tied].mean()
            shares = risks / risks.sum()
            apart = x - shares @ x
            likelihood += (w * tied) @ x @ coefficients / count - mass * np.log(risks.sum())
            scores = scores + (w * tied / count - mass * shares)[:, None] * apart
            information = information + mass * (apart.T * shares) @ apart
    return likelihood, scores, information


def by_person(rows, scores):
    return pd.DataFrame(scores).groupby(rows.id.to_numpy()).sum().to_numpy()


def assert_is_cox(fit, rows, x, cov_type, strata=None):
    """A Newton step from the fit leads nowhere, and its errors are of that kind."""
    x, coefficients = np.asarray(x, float), fit.params.to_numpy()
    likelihood, scores, information = efron(rows, lambda _: x, coefficients, strata)
    covariance = np.linalg.inv(information)
    np.testing.assert_allclose(coefficients + covariance @ scores.sum(0), coefficients, rtol=1e-7)
    if cov_type != "nonrobust":
        parts = (by_person(rows, scores) if cov_type == "cluster" else scores) @ covariance
        covariance = parts.T @ parts * len(x) / (len(x) - x.shape[1] * (cov_type == "HC1"))
    np.testing.assert_allclose(fit.cov_params(), covariance, rtol=1e-6)
    np.testing.assert_allclose(fit.llf, likelihood, rtol=1e-9)
    assert (fit.cov_type, fit.nobs) == (cov_type, len(rows))


def risk_table(rows):
    """The times of events, and for each row and time whether it is at risk, and whether it dies."""
    start, stop, died = rows[["start", "stop", "died"]].to_numpy(float).T[..., None]
    times = np.unique(stop[died == 1])
    return times, (start < times) & (times <= stop), (stop == times) & (died == 1)


def product_limit(rows, weights):
    _, exposed, dies = risk_table(rows)
    return np.cumprod(1 - (weights @ dies) / (weights @ exposed), axis=-1)


def assert_is_kaplan_meier(curve, rows, *, robust):
    times, exposed, dies = risk_table(rows)
    at_risk, events, w = exposed.sum(0), dies.sum(0), rows.w.to_numpy()
    survival, inside = product_limit(rows, w), events < at_risk
    assert curve.index.tolist() == times.tolist()
    np.testing.assert_array_equal(curve[["at_risk", "events"]].T, [at_risk, events])
    np.testing.assert_allclose(curve.survival, survival, rtol=1e-9, atol=1e-15)
    if robust:  # The derivative by each person's weights, from a small imaginary step.
        nudged = w * (1 + 1e-20j * (rows.id.to_numpy() == rows.id.unique()[:, None]))
        errors = np.linalg.norm(product_limit(rows, nudged).imag / 1e-20, axis=0)[inside]
    else:
        left = (at_risk - events)[inside]
        errors = survival[inside] * np.cumsum(events[inside] / at_risk[inside] / left) ** 0.5
    survival = survival[inside]
    reach = stats.norm.ppf(0.975) * errors / (survival * -np.log(survival))
    expected = survival ** np.exp([reach, -reach])
    np.testing.assert_allclose(curve[["lower", "upper"]][inside].T, expected, rtol=1e-6)


def trend_tests(rows, x, coefficients, tested, *, robust, strata=None):
    """For each list of columns: the score test of adding them times the share who have died."""
    x, size = np.asarray(x, float), len(coefficients)
    before = np.append(1, product_limit(rows, np.ones(len(rows))))
    share = dict(zip(risk_table(rows)[0], 1 - before))
    _, scores, information = efron(
        rows, lambda t: np.hstack([x, x * share[t]]), np.append(coefficients, [0] * size), strata
    )
    for columns in tested:
        kept = [*range(size), *np.add(columns, size)]
        bread, parts = np.linalg.inv(information[kept][:, kept]), by_person(rows, scores[:, kept])
        step = (bread @ parts.sum(0))[size:]
        covariance = bread @ parts.T @ parts @ bread if robust else bread
        yield step @ np.linalg.solve(covariance[size:, size:], step)
