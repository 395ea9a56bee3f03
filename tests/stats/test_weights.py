"""Weights and robust errors, against statsmodels and NumPy on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.weightstats import DescrStatsW

from fedexec import ArgumentError, ComputationError, DataError
from fedexec.stats import Cohort
from tests.stats import pooled
from tests.stats.study import CLIENTS, TRIAL

ROWS = TRIAL.assign(ill=TRIAL.ill.astype(float), start=0, stop=TRIAL.months, w=TRIAL.dose)
TERMS = np.column_stack([ROWS.sex == "male", ROWS.age])
FOLLOWED = {"duration": "months", "event": "died"}


def expected_glm(formula, family, weights, cov_type, rows=ROWS, **options):
    family = getattr(sm.families, family.capitalize())()
    model = smf.glm(formula, rows, family=family, var_weights=np.asarray(weights), **options)
    return model.fit(tol=1e-13, cov_type=cov_type)


def assert_same(fit, expected, inflation=1):
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)
    pd.testing.assert_frame_equal(
        fit.cov_params(), inflation * expected.cov_params(), rtol=1e-6, atol=0
    )
    np.testing.assert_allclose(fit.bse**2, inflation * expected.bse**2, rtol=1e-6)
    assert fit.nobs == expected.nobs


@pytest.mark.parametrize(
    ("response", "family"), [("days", "gaussian"), ("ill", "binomial"), ("visits", "poisson")]
)
@pytest.mark.parametrize("cov_type", [None, "nonrobust"])
def test_a_weighted_glm(cohort, response, family, cov_type):
    formula, offset = f"{response} ~ sex + age", np.log(ROWS.centre)
    fit = cohort.glm(f"{formula} + offset(log(centre))", family, weights="dose", cov_type=cov_type)
    expected = expected_glm(formula, family, ROWS.dose, cov_type or "HC0", offset=offset)
    assert_same(fit, expected)
    assert (fit.cov_type, fit.llf) == (cov_type or "HC0", pytest.approx(expected.llf, rel=1e-9))


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "cluster"])
def test_robust_errors_without_weights(cohort, cov_type):
    options = {"cov_kwds": {"groups": ROWS.id}} if cov_type == "cluster" else {}
    expected = smf.ols("days ~ age", ROWS).fit(cov_type=cov_type, **options)
    assert_same(cohort.glm("days ~ age", cov_type=cov_type), expected)


def test_shares_of_trials_are_as_good_as_a_row_for_each_trial(ward):
    cells = ROWS.groupby(["sex", "centre"]).ill.agg(share="mean", trials="size").reset_index()
    formula = "share ~ sex + centre"
    fit = ward(cells).glm(formula, "binomial", weights="trials", cov_type="nonrobust")
    assert_same(fit, like := expected_glm(formula, "binomial", cells.trials, "nonrobust", cells))
    assert fit.llf == pytest.approx(like.llf, rel=1e-9)
    each = smf.logit("ill ~ sex + centre", ROWS).fit(disp=False)
    np.testing.assert_allclose([fit.params, fit.bse], [each.params, each.bse], rtol=1e-6)


def test_very_uneven_counts_are_fine_but_not_as_weights_for_robust_errors(ward):
    cells = pd.DataFrame({"y": [0, 1, 0, 1], "x": [0, 0, 1, 1], "n": [1e9, 3, 2e8, 5]})
    cohort = ward(cells)
    fit = cohort.glm("y ~ x", "binomial", weights="n", cov_type="nonrobust")
    expected = np.log(5 / 2e8 / (3 / 1e9)), (1 / cells.n).sum() ** 0.5
    assert (fit.params["x"], fit.bse["x"]) == pytest.approx(expected, rel=1e-6)
    assert not fit.notes
    with pytest.raises(DataError, match='tell as much as 1.4 .* pass cov_type="nonrobust"'):
        cohort.glm("y ~ x", "binomial", weights="n")


def test_a_level_of_little_weight_is_fitted_as_closely(cohort):
    """The men's rare outcome takes more steps than the women's, and barely moves the likelihood."""
    formula = "I(age > (87 if sex == 'male' else 50)) ~ 0 + sex"
    fit = cohort.glm(formula, "binomial", weights="1e-13 if sex == 'male' else 1")
    rows = ROWS.assign(old=1.0 * (ROWS.age > np.where(ROWS.sex == "male", 87, 50)))
    assert_same(fit, expected_glm("old ~ 0 + sex", "binomial", np.ones(len(rows)), "HC0", rows))


@pytest.mark.parametrize(
    ("strata", "cov_type"), [(None, None), (None, "nonrobust"), ("client", None), ("client", "HC1")]
)
def test_a_weighted_cox_model_with_ties(cohort, strata, cov_type):
    fit = cohort.cox("sex + age", **FOLLOWED, strata=strata, weights="dose", cov_type=cov_type)
    pooled.assert_is_cox(fit, ROWS, TERMS, cov_type or "HC0", strata)


def test_weighted_curves(cohort):
    curves = cohort.kaplan_meier(**FOLLOWED, by="sex", weights="dose")
    for sex, rows in ROWS.groupby("sex"):
        pooled.assert_is_kaplan_meier(curves.loc[sex], rows, robust=True)


def assert_described(table, rows, weights):
    for name in ("weight", "ill"):
        known = rows[name].notna()
        values, own = rows[name][known], weights[known]
        expected = DescrStatsW(values.to_numpy(), own.to_numpy())
        spread, quartiles = np.cov(values, aweights=own), expected.quantile([0.25, 0.5, 0.75])
        np.testing.assert_allclose(
            table.loc[name, ["count", "missing", "weight", "mean", "std", "25%", "50%", "75%"]],
            [known.sum(), (~known).sum(), own.sum(), expected.mean, spread**0.5, *quartiles],
            rtol=1e-9,
        )
    men = rows.sex == "male"
    expected = men.sum(), weights[men].sum(), np.average(men, weights=weights)
    np.testing.assert_allclose(table.loc["sex=male", ["count", "weight", "mean"]], expected)


def test_a_weighted_description(federation):
    columns = {"weight": float, "centre": float, "ill": bool, "died": bool}
    cohort = Cohort(CLIENTS, {**columns, "sex": ["female", "male"]})
    assert_described(cohort.describe(weights="1 / centre"), ROWS, 1 / ROWS.centre)
    by_death = cohort.describe("died", weights="centre")
    for died, rows in ROWS.groupby("died"):
        assert_described(by_death[died], rows, rows.centre)


def test_a_quartile_that_falls_between_two_values_is_their_mean(ward):
    table = ward(pd.DataFrame({"x": [1, 2, 4, 8], "w": [0.1, 0.3, 0.2, 0.2]})).describe(weights="w")
    assert table.loc["x", ["25%", "50%", "75%"]].tolist() == [2, 3, 6]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_weights_does_not_matter(cohort, scale):
    weights = f"dose * {scale}"
    for formula, family in (("ill ~ age", "binomial"), ("days ~ age", "gaussian")):
        fit = cohort.glm(formula, family, weights=weights)
        assert_same(fit, expected_glm(formula, family, ROWS.dose, "HC0"))
    fit = cohort.cox("sex + age", **FOLLOWED, weights=weights)
    pooled.assert_is_cox(fit, ROWS.assign(w=ROWS.dose * scale), TERMS, "HC0")
    (expected,) = pooled.trend_tests(ROWS, TERMS, fit.params, [[0, 1]], robust=True)
    assert fit.check_ph().chisq["GLOBAL"] == pytest.approx(expected, rel=1e-6)
    curve = cohort.kaplan_meier(**FOLLOWED, weights=weights)
    pooled.assert_is_kaplan_meier(curve, ROWS, robust=True)
    table = Cohort(CLIENTS, {"dose": float}).describe(weights=weights)
    median = DescrStatsW(ROWS.dose, ROWS.dose).quantile(0.5).item()
    expected = np.cov(ROWS.dose, aweights=ROWS.dose) ** 0.5, median
    np.testing.assert_allclose(table.loc["dose", ["std", "50%"]], expected)


def test_a_row_without_weight_is_left_out(cohort):
    rows = ROWS[ROWS.weight.notna() & (ROWS.visits > 0)]
    fit = cohort.glm("days ~ age", weights="visits * weight", cov_type="HC1")
    expected = smf.wls("days ~ age", rows, weights=rows.visits * rows.weight).fit(cov_type="HC1")
    assert_same(fit, expected)
    assert f"{len(ROWS) - len(rows)} left out for missing values or a weight of 0" in repr(fit)
    options = {"weights": "visits * weight"}
    for result in (cohort.describe(**options), cohort.kaplan_meier(**FOLLOWED, **options)):
        assert f"a weight above 0: {len(ROWS) - len(rows)} rows" in repr(result)


def test_extreme_weights_are_named(cohort):
    worth = (ROWS.dose**2).sum() ** 2 / (ROWS.dose**4).sum()
    fit = cohort.glm("days ~ age", weights="dose ** 2")
    for result in (fit, cohort.kaplan_meier(**FOLLOWED, weights="dose ** 2")):
        assert f"extreme: these 540 rows tell as much as {worth:.0f} of" in repr(result)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "age - 50"}, DataError, "A weight is negative"),
        ({"weights": "0 * age"}, DataError, "a weight above 0"),
        ({"weights": "1 / visits"}, DataError, "'/' of visits is not a finite"),
        ({"weights": "exp(2 * age)"}, DataError, "A weight is over"),
        ({"weights": "dose * 1e-160"}, DataError, "too small"),
        ({"weights": "dose ** 20"}, DataError, "so uneven"),
        ({"weights": "sex"}, ArgumentError, "sex is a category"),
        ({"weights": np.ones(540)}, ArgumentError, "must be an expression"),
        ({"weights": "seen"}, ArgumentError, "is a date"),
        ({"cov_type": "HC3"}, ArgumentError, "one of nonrobust, HC0, HC1, cluster"),
    ],
)
def test_wrong_weights_and_errors(cohort, options, error, message):
    with pytest.raises(error, match=message):
        cohort.glm("days ~ age", **options)


@pytest.mark.parametrize(("family", "mean"), [("gaussian", 3), ("poisson", np.log(3))])
def test_a_constant_response_has_no_tests(cohort, family, mean):
    fit = cohort.glm("I(3 + 0 * age) ~ age", family, weights="dose")
    np.testing.assert_allclose(fit.params, [mean, 0], atol=1e-12)
    assert fit.bse.tolist() == [0, 0]
    assert fit.pvalues.isna().all()
    assert "its variance is 0" in repr(fit)


def test_a_response_without_cases_has_no_fit(cohort):
    with pytest.raises(ComputationError, match="every complete row has the same outcome"):
        cohort.glm("I(age > 200) ~ dose", "binomial")


def chances(rows):
    return smf.logit("ill ~ age + client", ROWS).fit(disp=False, tol=1e-12).predict(rows)


def test_propensity_weights(cohort):
    fit, chance, share = (
        cohort.glm("ill ~ age + client", "binomial"),
        chances(ROWS),
        ROWS.ill.mean(),
    )
    for estimand, stabilized, of_treated, of_others in [
        ("ate", False, 1 / chance, 1 / (1 - chance)),
        ("ate", True, share / chance, (1 - share) / (1 - chance)),
        ("att", False, 1, chance / (1 - chance)),
        ("att", True, 1, chance / (1 - chance) * (1 - share) / share),
        ("overlap", False, 1 - chance, chance),
        ("overlap", True, (1 - chance) * share, chance * (1 - share)),
    ]:
        weights = fit.propensity_weights(estimand, stabilized)
        expected = np.where(ROWS.ill, of_treated, of_others)
        # These errors also show the weights' scale.
        found = cohort.glm("visits ~ 1", "poisson", weights=weights, cov_type="nonrobust")
        assert_same(found, expected_glm("visits ~ 1", "poisson", expected, "nonrobust"))

    rows = ROWS[ROWS.age > 40]
    rows = rows.assign(w=1 / np.where(rows.ill, chances(rows), 1 - chances(rows)))
    curve = cohort.subset("age > 40").kaplan_meier(**FOLLOWED, weights=fit.propensity_weights())
    pooled.assert_is_kaplan_meier(curve, rows, robust=True)
    with pytest.raises(ArgumentError, match="random="):
        cohort.glm("days ~ ill", weights=weights, random="client")
    with pytest.raises(ArgumentError, match="needs the same clients"):
        Cohort(CLIENTS[::-1]).describe(weights=weights)
    for arguments, message in [(["atc"], "one of ate, att, overlap"), (["ate", 1.0], "True or")]:
        with pytest.raises(ArgumentError, match=message):
            fit.propensity_weights(*arguments)


def test_propensity_weights_in_another_cohort(federation):
    weights = Cohort(["ada"]).glm("ill ~ age", "binomial").propensity_weights()
    rows = ROWS[ROWS.client == "cy"]
    chance = smf.logit("ill ~ age", ROWS[ROWS.client == "ada"]).fit(disp=False).predict(rows)
    expected = 1 / np.where(rows.ill, chance, 1 - chance)
    fit = Cohort(["cy"]).glm("days ~ dose", weights=weights)
    assert_same(fit, expected_glm("days ~ dose", "gaussian", expected, "HC0", rows))
    with pytest.raises(ArgumentError, match="needs the column age"):
        Cohort(["cy"], {"ill": bool}).describe(weights=weights)
    for other in (fit, Cohort(["cy"]).glm("I(age / 100) ~ 1", "binomial")):
        with pytest.raises(ArgumentError, match="needs a binomial fit.*0 or 1"):
            other.propensity_weights()
