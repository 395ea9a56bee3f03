"""Generalised linear models, against statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from fedexec import ArgumentError, ComputationError, DataError
from fedexec.stats import Cohort, newton, parsing
from tests.stats.study import CLIENTS, TRIAL

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}


def assert_like_statsmodels(fit, formula, family, rows, **options):
    expected = smf.glm(formula, rows, family=FAMILIES[family], **options).fit(tol=1e-12)
    for name in ("params", "bse", "pvalues"):
        found = getattr(fit, name)
        pd.testing.assert_series_equal(found, getattr(expected, name), rtol=1e-6, atol=1e-12)
    pd.testing.assert_frame_equal(fit.conf_int(0.1), expected.conf_int(0.1), rtol=1e-6)
    assert (fit.llf, fit.nobs) == (pytest.approx(expected.llf, rel=1e-9), expected.nobs)


def test_spector(spread):
    rows, formula = sm.datasets.spector.load_pandas().data, "GRADE ~ GPA + TUCE + PSI"
    fit = spread(rows).glm(formula, "binomial")
    assert fit.params["GPA"] == pytest.approx(2.826113, abs=1e-6)
    assert_like_statsmodels(fit, formula, "binomial", rows)


def test_randhie(spread):
    rows = sm.datasets.randhie.load_pandas().data
    formula = "mdvis ~ " + " + ".join(rows.columns.drop("mdvis"))
    fit = spread(rows).glm(formula, "poisson")
    assert fit.llf == pytest.approx(-62419.588535, rel=1e-9)
    assert_like_statsmodels(fit, formula, "poisson", rows)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("ill ~ age * sex + np.log(dose)", "binomial"),
        ("weight ~ stage * sex + died + I(age ** 2)", "gaussian"),
        ("visits ~ 0 + C(stage, Treatment('II')):age + I(dose > 1)", "poisson"),
        ("weight ~ age * sex * died - age:sex:died - 1", "gaussian"),
        ("I(age / 100) ~ C(sex, Treatment(reference='male'))", "binomial"),
    ],
)
def test_formulas(cohort, formula, family):
    rows = TRIAL.assign(ill=TRIAL.ill.astype(float))
    assert_like_statsmodels(cohort.glm(formula, family), formula, family, rows)


def test_an_offset_and_a_number_as_a_category(cohort):
    fit = cohort.glm("visits ~ C(centre) + age + offset(log(dose))", "poisson")
    rows = TRIAL.astype({"centre": int})
    assert_like_statsmodels(
        fit, "visits ~ C(centre) + age", "poisson", rows, offset=np.log(rows.dose)
    )


def test_a_large_mean_costs_no_digits(cohort):
    fit = cohort.glm("age ~ stamp")
    expected = smf.ols("age ~ I(stamp - 1.7e9)", TRIAL).fit()
    assert fit.params["stamp"] == pytest.approx(expected.params.iloc[1], rel=1e-10)
    assert fit.bse["stamp"] == pytest.approx(expected.bse.iloc[1], rel=1e-10)


def test_the_reference_is_the_first_level_that_the_cohort_has(federation):
    fit = Cohort(CLIENTS, where="stage != 'I'").glm("weight ~ stage")
    rows = TRIAL[TRIAL.stage.isin(["II", "III"])]
    assert_like_statsmodels(fit, "weight ~ stage", "gaussian", rows)
    used, left_out = rows.weight.count(), rows.weight.isna().sum()
    for shown in (str(fit.summary()), repr(fit), fit._repr_html_()):
        assert f"{used} rows used, {left_out} left out" in shown
        assert "stage[T.III]" in shown


def test_intervals_are_drawn_as_odds_ratios(cohort):
    from matplotlib.figure import Figure

    fit = cohort.glm("ill ~ age + sex", "binomial")
    axes = fit.plot(Figure().add_subplot())
    assert [label.get_text() for label in axes.get_yticklabels()] == ["sex[T.male]", "age"]
    ends = np.array(axes.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, np.exp(fit.conf_int()[1:]))


@pytest.mark.parametrize(
    ("formula", "family", "error", "message"),
    [
        (
            "ill ~ age + dose + I(2 * age)",
            "binomial",
            ComputationError,
            r"age\) follows from age\.",
        ),
        ("ill ~ age + I(0 * age)", "gaussian", ComputationError, "does not vary"),
        ("I(age > 50) ~ age + dose", "binomial", ComputationError, "separation"),
        (
            "I(ill and age < 80) ~ dose + I(age >= 80)",
            "binomial",
            ComputationError,
            r"and I\(age >= 80",
        ),
        ("I(visits * died) ~ died", "poisson", ComputationError, r"separation.*died\[T"),
        ("age ~ dose", "binomial", DataError, "from 0 to 1"),
        ("age ~ log(visits)", "gaussian", DataError, "'log' of visits is not a finite"),
        ("age ~ I(age > 0)", "gaussian", DataError, "only one level"),
        ("sex ~ age", "binomial", ArgumentError, "sex == 'male'"),
        ("age", "gaussian", ArgumentError, "needs a response"),
        ("age ~ (dose", "gaussian", ArgumentError, "Cannot read the formula"),
        ("age ~ open('x')", "gaussian", ArgumentError, "Cannot use open"),
        ("dose ~ age + age**2", "gaussian", ArgumentError, r"as I\(age \*\* 2\)"),
        ("dose ~ age + age^2", "gaussian", ArgumentError, r"as I\(age \*\* 2\)"),
        ("dose ~ age + (1|centre)", "gaussian", ArgumentError, 'pass random="client"'),
        ("weight - dose ~ age", "gaussian", ArgumentError, r"I\(after - before\)"),
        ("age ~ weight - dose", "gaussian", ArgumentError, r"I\(after - before\)"),
        ("age ~ I(dose * 10**400)", "gaussian", ArgumentError, "400 is not a finite number"),
        ("age ~ dose", "gamma", ArgumentError, "family must be"),
        (
            "age ~ (" + "+".join(f"x{n}" for n in range(40)) + ")**9",
            "gaussian",
            ArgumentError,
            "500 terms",
        ),
    ],
)
def test_a_model_without_an_answer_says_why(cohort, formula, family, error, message):
    with pytest.raises(error, match=message):
        cohort.glm(formula, family)


def test_a_column_called_intercept_is_not_the_intercept(spread):
    rows = pd.DataFrame({"y": TRIAL.age, "Intercept": TRIAL.dose, "x": TRIAL.days})
    cohort, formula = spread(rows), "y ~ 0 + Q('Intercept') + x"
    with pytest.raises(ArgumentError, match="Write the column Intercept as"):
        cohort.glm("y ~ 0 + Intercept + x")
    assert_like_statsmodels(cohort.glm(formula), formula, "gaussian", rows)


def test_no_convergence_is_no_answer(cohort, monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 2)
    with pytest.raises(ComputationError, match="did not converge in 2 steps"):
        cohort.glm("ill ~ age + sex", "binomial")


def test_a_term_that_allows_for_a_gap_keeps_its_row(cohort):
    fit = cohort.glm("age ~ I(weight is None or weight < 70) + I(visits > 0 and log(visits) > 1)")
    rows = TRIAL.assign(light=~(TRIAL.weight >= 70), often=TRIAL.visits > 2)
    np.testing.assert_allclose(fit.params, smf.ols("age ~ light + often", rows).fit().params)
    assert fit.nobs == len(TRIAL)


def test_a_saturated_poisson_model(ward):
    rows = pd.DataFrame({"n": [18, 7, 11, 30], "arm": list("aabb"), "sex": list("fmfm")})
    fit = ward(rows).glm("n ~ arm * sex", "poisson")
    assert fit.params.iloc[-1] == pytest.approx(np.log(18 * 30 / 7 / 11))
    assert fit.bse.iloc[-1] == pytest.approx((1 / rows.n).sum() ** 0.5)
    with pytest.raises(DataError, match="4 terms need more than the cohort's 4"):
        ward(rows).glm("n ~ arm * sex")


def test_a_name_is_taken_letter_for_letter(spread):
    micro, mu = "\xb5mol", "\u03bcmol"
    cohort = spread(pd.DataFrame({"y": TRIAL.age, micro: TRIAL.dose}))
    expected = smf.ols("age ~ dose + np.log(dose)", TRIAL).fit()
    np.testing.assert_allclose(cohort.glm(f"y ~ {micro} + log({mu})").params, expected.params)
    both = parsing.parse(f"{micro} / {mu}", {mu: "number", micro: "number"}, "text")
    assert both.tree == ["/", ["column", micro], ["column", mu]]


def test_the_summary_names_each_reference_level(cohort):
    fit = cohort.glm("age ~ 0 + sex + C(stage, Treatment('II')) + ill")
    named = "Reference levels: C(stage, Treatment('II')) = II; ill = False\n"
    assert named in repr(fit.summary())
    assert "levels: sex = female\n" in repr(cohort.cox("sex", duration="days", event="died"))
