"""A random intercept for each client, against its likelihood on the pooled rows."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

from fedexec import ArgumentError, ComputationError, DataError
from fedexec.stats import Cohort

_numbers = itertools.count()


def make_rows(sizes):
    random, herd = np.random.default_rng(1), np.repeat(range(len(sizes)), sizes)
    x, noise, own = *random.normal(size=(2, len(herd))), random.normal(size=len(sizes))[herd]
    rows = pd.DataFrame({"herd": herd, "x": x, "noise": noise, "own": own})
    rows["trials"] = random.integers(1, 9, len(rows))
    rows["cases"] = random.binomial(rows.trials, special.expit(0.5 * x + own))
    rows["count"] = random.poisson(rows.trials * np.exp(0.5 * x + own))
    return rows.assign(y=0.5 * x + own + noise)


UNEVEN, EVEN = make_rows([1, 2, 3, 2, 30, 1, 4, 2, 3, 9, 2, 5]), make_rows([5] * 4)


@pytest.fixture
def herds(sites, federation):
    """Makes a cohort with a client for each herd, at the sites in turn."""

    def make(rows):
        rows, clients = rows.assign(id=rows.get("id", rows.index)), []
        names = rows.columns.drop("id")
        for (_, part), site in zip(rows.groupby("herd"), itertools.cycle(sites)):
            clients.append(f"herd-{next(_numbers)}")
            site.hold(clients[-1], part)
            site.declare({name: {"type": "number"} for name in names})
        return Cohort(clients, dict.fromkeys(names, float))

    return make


def test_a_linear_model_is_fitted_by_reml(herds):
    rows, x = UNEVEN, np.column_stack([np.ones(len(UNEVEN)), UNEVEN.x])
    fit = herds(rows).glm("y ~ x", weights="trials * 1e-12", random="client")
    together, free = np.equal.outer(*[rows.herd.to_numpy()] * 2), len(rows) - 2

    def at(ratio):
        precision = np.linalg.inv(np.diag(1 / rows.trials) + ratio * together)
        covariance = np.linalg.inv(x.T @ precision @ x)
        residuals = rows.y - x @ (coefficients := covariance @ x.T @ precision @ rows.y)
        variance = residuals @ precision @ residuals / free
        logs = np.linalg.slogdet(precision)[1] + np.linalg.slogdet(covariance)[1]
        likelihood = (logs - free * (1 + np.log(2 * np.pi * variance))) / 2
        errors = np.diag(variance * covariance) ** 0.5
        return likelihood, (ratio * variance) ** 0.5, *coefficients, *errors

    best = optimize.brentq(lambda ratio: at(ratio * 1.0001)[0] - at(ratio / 1.0001)[0], 0.01, 10)
    np.testing.assert_allclose([fit.llf, fit.random_sd, *fit.params, *fit.bse], at(best), rtol=1e-6)


def test_clients_may_be_people_with_several_rows(herds):
    fit = herds(EVEN.assign(id=EVEN.herd)).glm("y ~ x", random="client")
    expected = smf.mixedlm("y ~ x", EVEN, groups="herd").fit(gtol=1e-9)
    found = [fit.llf, fit.random_sd**2, *fit.params]
    np.testing.assert_allclose(
        found, [expected.llf, expected.cov_re.iloc[0, 0], *expected.fe_params], rtol=1e-6
    )
    np.testing.assert_allclose(fit.predict(EVEN), expected.predict(EVEN), rtol=1e-6)
    with pytest.raises(DataError, match="would take them for separate people"):
        herds(EVEN.assign(id=EVEN.index // 2)).glm("y ~ x", random="client")


@pytest.mark.parametrize("ratio", [1e-4, 1e14])
def test_a_very_small_or_a_very_large_variance(herds, ratio):
    """Of clients of one size, REML is the analysis of variance."""
    noise = EVEN.noise - EVEN.groupby("herd").noise.transform("mean")
    within, own = (noise**2).sum() / 16, EVEN.own - EVEN.own.mean()
    between = within * (ratio + 1 / 5)
    rows = EVEN.assign(y=noise + own / own[::5].std() * between**0.5)
    fit = herds(rows).glm("y ~ 1", random="client")
    assert fit.bse.item() == pytest.approx((between / 4) ** 0.5, rel=1e-6)
    assert fit.random_sd**2 == pytest.approx(within * ratio, rel=1e-6, abs=1e-7)


def laplace(parameters, rows, family):
    *coefficients, sd = parameters
    total = 0
    for _, own in rows.groupby("herd"):
        x, trials, y = own[["x", "trials", "cases" if family == "binomial" else "count"]].values.T
        u = 0
        for _ in range(40):
            linear = coefficients[0] + coefficients[1] * x + u
            rate = special.expit(linear) if family == "binomial" else np.exp(linear)
            bend = (trials * rate * (1 - rate * (family == "binomial"))).sum() + sd**-2
            u += np.clip(((y - trials * rate).sum() - u / sd**2) / bend, -0.5, 0.5)
        if family == "binomial":
            total += stats.binom.logpmf(y, trials, rate).sum()
        else:
            total += stats.poisson.logpmf(y, trials * rate).sum()
        total += stats.norm.logpdf(u, scale=sd) + np.log(2 * np.pi / bend) / 2
    return total


@pytest.mark.parametrize(
    ("formula", "family", "weights"),
    [
        ("I(cases / trials) ~ x", "binomial", "trials"),
        ("count ~ x + offset(log(trials))", "poisson", None),
    ],
)
def test_other_families_by_laplaces_approximation(herds, formula, family, weights):
    fit = herds(UNEVEN).glm(formula, family, weights=weights, random="client")
    found, given = np.append(fit.params, fit.random_sd), (UNEVEN, family)
    covariance = np.linalg.inv(-approx_hess3(found, laplace, 3e-4, given))
    step = covariance @ approx_fprime(found, laplace, 1e-5, given, centered=True)
    np.testing.assert_allclose(found + step, found, rtol=1e-6)
    np.testing.assert_allclose(fit.bse, np.diag(covariance)[:2] ** 0.5, rtol=1e-6)
    assert (fit.llf, fit.cov_type) == (pytest.approx(laplace(found, *given)), "nonrobust")


def test_vast_counts_leave_only_the_clients_spread(herds):
    rows = EVEN.assign(count=np.rint(np.exp(24 + 2 * EVEN.own)))
    fit, logs = herds(rows).glm("count ~ 1", "poisson", random="client"), np.log(rows["count"])
    expected = logs.mean(), logs.std(ddof=0), logs.std(ddof=0) / 2
    assert (*fit.params, fit.random_sd, *fit.bse) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("formula", "family"), [("y ~ x", "gaussian"), ("count ~ x", "poisson")])
def test_a_variance_of_zero(herds, formula, family):
    rows = pd.concat([EVEN.assign(herd=herd) for herd in range(3)], ignore_index=True)
    fit = herds(rows).glm(formula, family, random="client")
    expected = smf.ols(formula, rows).fit() if family == "gaussian" else None
    expected = expected or smf.poisson(formula, rows).fit(disp=False)
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    assert fit.random_sd == 0
    assert "have a variance of 0" in repr(fit)


def test_a_mixed_model_without_an_answer_says_why(herds):
    cohort = herds(EVEN)
    for formula, options, error, message in [
        ("y ~ C(herd)", {}, ComputationError, "the terms tell all the clients apart"),
        ("own ~ 1", {}, ComputationError, "Within each client the terms give the response"),
        ("I(herd > 1) ~ 1", {"family": "binomial"}, ComputationError, "all but decides"),
        ("count ~ 1", {"family": "poisson", "weights": "0.5"}, DataError, "must be whole"),
        ("y ~ client", {}, ArgumentError, "or the term client"),
        ("y ~ x", {"cov_type": "HC0"}, ArgumentError, "errors come from the model"),
        ("y ~ x", {"random": "herd"}, ArgumentError, 'random must be "client"'),
    ]:
        with pytest.raises(error, match=message):
            cohort.glm(formula, **{"random": "client", **options})
    with pytest.raises(ComputationError, match="each client has one complete row"):
        herds(EVEN[::5]).glm("y ~ 1", random="client")
    with pytest.raises(ArgumentError, match="two clients or more"):
        herds(EVEN[:5]).glm("y ~ 1", random="client")
