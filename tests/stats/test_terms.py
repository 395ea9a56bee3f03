"""`client`, `fillna` and `cr` in formulas, and predictions, against statsmodels and patsy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from fedexec import ArgumentError
from fedexec.stats import Cohort
from tests.stats.study import TRIAL

ROWS = TRIAL.assign(ill=TRIAL.ill.astype(float))
SPLINE = "cr(age, knots=[40, 60], lower_bound=25, upper_bound=80)"


def assert_same(fit, expected):
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    assert fit.nobs == expected.nobs


def test_client_is_a_category(cohort):
    fit, expected = cohort.glm("days ~ client * age"), smf.ols("days ~ client * age", ROWS).fit()
    assert_same(fit, expected)
    assert list(fit.params.index) == list(expected.params.index)
    pd.testing.assert_series_equal(fit.predict(ROWS), expected.predict(ROWS), rtol=1e-6)
    formula = "days ~ C(client, Treatment('di')) + I(age * (client == 'bo'))"
    fit = Cohort(["bo", "cy", "ada", "di"], where="client not in ['ada']").glm(formula)
    assert_same(fit, smf.ols(formula, ROWS[ROWS.client != "ada"]).fit())


def test_fillna_keeps_the_rows(cohort):
    fit = cohort.glm("days ~ fillna(stage, 'none') + fillna(weight, age) + fillna(weight / 9, 8)")
    stage = pd.Categorical(ROWS.stage.fillna("none"), ["I", "II", "III", "none"])
    rows = ROWS.assign(stage=stage, a=ROWS.weight.fillna(ROWS.age), b=(ROWS.weight / 9).fillna(8))
    assert_same(fit, expected := smf.ols("days ~ stage + a + b", rows).fit())
    assert fit.params.index[3] == "fillna(stage, 'none')[T.none]"
    np.testing.assert_allclose(fit.predict(ROWS), expected.fittedvalues)
    known = ROWS.assign(stage=ROWS.stage.fillna("II"))
    assert_same(cohort.glm("days ~ fillna(stage, 'II')"), smf.ols("days ~ stage", known).fit())


@pytest.mark.parametrize("spline", [SPLINE, "cr(age, knots=[25, 40, 60, 80])"])
def test_a_spline_is_patsys_less_its_first_column(cohort, spline):
    fit = cohort.glm(f"ill ~ {spline}", "binomial")
    expected = smf.logit(f"ill ~ 0 + {SPLINE}", ROWS).fit(disp=False)
    from_first = expected.t_test(np.eye(4) - np.outer([0, 1, 1, 1], [1, 0, 0, 0]))
    np.testing.assert_allclose([fit.params, fit.bse], [from_first.effect, from_first.sd], rtol=1e-6)
    assert list(fit.params.index[1:]) == [f"{spline}[{knot}]" for knot in (40, 60, 80)]
    new = pd.DataFrame({"age": [0, 33.3, 120]})
    np.testing.assert_allclose(fit.predict(new), expected.predict(new), rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "in_patsy"),
    [
        ("stage * {}", "0 + stage:{}"),
        ("sex / {}", "0 + sex:{}"),
        ("{} * dose", "0 + {0} + {0}:dose"),
        ("0 + sex + {}", "0 + {} + I(1 * (sex == 'male'))"),
    ],
)
def test_a_spline_among_other_terms(cohort, terms, in_patsy):
    fit = cohort.glm(f"days ~ {terms.format(SPLINE)}")
    expected = smf.ols(f"days ~ {in_patsy.format(SPLINE)}", ROWS).fit()
    assert (len(fit.params), fit.llf) == (len(expected.params), pytest.approx(expected.llf))
    pd.testing.assert_series_equal(fit.predict(ROWS).dropna(), expected.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (f"0 + {SPLINE}", "needs the intercept too"),
        (f"{SPLINE} + sex:{SPLINE}", "needs the term sex too"),
        ("cr(age, df=4)", "Write cr"),
        ("cr(age, knots=[40, 60])", "3 to 20 rising numbers"),
        ("cr(age, knots=[60, 40, 80])", "3 to 20 rising numbers"),
        ("cr(age, knots=[40, 'a', [80]])", "3 to 20 rising numbers"),
        ("cr(sex, knots=[0, 1, 2])", "sex is a category"),
        (f"log({SPLINE})", "only be a term of a formula"),
        ("fillna(weight)", r"Write fillna\(weight, 70\)"),
        ("fillna(weight, 'none')", "Text stands only for a level"),
        ("fillna(seen, 0)", "a date in only some rows"),
        ("fillna(client, 'none')", "never missing"),
        ("I(client == 'ed')", "client has no level 'ed'"),
        ("ecog.ps", r'with a dot as Q\("ecog.ps"\)'),
        ("age + strata(sex)", "as by= or strata="),
        ("I(client + 1)", "client is a category"),
    ],
)
def test_a_wrong_term(cohort, terms, message):
    with pytest.raises(ArgumentError, match=message):
        cohort.glm(f"days ~ {terms}")


def test_predictions_have_the_offset_and_the_frames_gaps(cohort):
    fit = cohort.glm("visits ~ stage + C(centre) + weight + offset(log(dose))", "poisson")
    model = smf.glm(
        "visits ~ stage + C(centre) + weight",
        ROWS,
        family=sm.families.Poisson(),
        exposure=ROWS.dose,
    )
    new = ROWS[::-7].assign(dose=2.0)
    expected = 2 * model.fit(tol=1e-12).predict(new)
    assert expected.isna().any()
    pd.testing.assert_series_equal(fit.predict(new), expected, rtol=1e-6)
    for frame, message in [
        (new.assign(stage="IV"), "stage has a level in this frame that the fit has no term for"),
        (new.assign(centre=4), r"C\(centre\) has a level"),
        (new.assign(stage="V"), "stage has no level 'V'"),
        (new.assign(weight="heavy"), "weight must be a number"),
        (new.assign(dose=0), "row 539, a term is not a finite number"),
        (new.drop(columns="dose"), "takes a data frame with.*dose"),
        (pd.concat([new, new.dose], axis=1), "two columns called dose"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fit.predict(frame)


def test_cox_predicts_log_hazard_ratios(cohort):
    fit = cohort.cox("ill + age", duration="days", event="died")
    expected = sm.PHReg(ROWS.days, ROWS[["ill", "age"]], ROWS.died).fit().predict()
    np.testing.assert_allclose(fit.predict(TRIAL), expected.predicted_values, rtol=1e-6)
