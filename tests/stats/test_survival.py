"""Curves, tests and Cox's model, against statsmodels on the pooled rows."""

import datetime
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.duration.survfunc import survdiff

from fedexec import ArgumentError, ComputationError, DataError
from fedexec.site_stats import distinct
from fedexec.stats import Cohort
from fedexec.stats.survival import SurvivalCurves
from tests.stats.study import COLUMNS, TRIAL


def assert_like_statsmodels(curve, durations, events):
    expected = sm.SurvfuncRight(durations, events)
    np.testing.assert_allclose(curve.index, expected.surv_times, rtol=1e-14)
    assert curve.at_risk.tolist() == expected.n_risk.tolist()
    assert curve.events.tolist() == expected.n_events.tolist()
    survival, error = expected.surv_prob, expected.surv_prob_se
    np.testing.assert_allclose(curve.survival, survival)
    inside = survival > 0
    survival, error = survival[inside], error[inside]
    reach = 1.959963985 * error / (survival * np.log(survival))
    for name, sign in (("lower", -1), ("upper", 1)):
        ends = np.exp(-np.exp(np.log(-np.log(survival)) + sign * reach))
        np.testing.assert_allclose(curve[name][inside], ends, rtol=1e-6)


def test_kaplan_meier(cohort):
    curve = cohort.kaplan_meier("days", "died")
    assert list(curve) == ["at_risk", "events", "survival", "lower", "upper"]
    assert_like_statsmodels(curve, TRIAL.days, TRIAL.died)


@pytest.mark.parametrize("by", ["stage", "client"])
def test_curves_by(cohort, by):
    from matplotlib.figure import Figure

    curves = cohort.kaplan_meier("months", "died", by=by)
    axes = curves.plot(Figure().add_subplot())
    for (level, rows), line in zip(TRIAL.groupby(by), axes.lines):
        assert_like_statsmodels(curves.loc[level], rows.months, rows.died)
        assert list(dict.fromkeys(line.get_ydata())) == [1, *curves.loc[level].survival]
    assert [text.get_text() for text in axes.get_legend().texts] == sorted(
        TRIAL[by].dropna().unique()
    )


def test_times_only_say_where_to_read_the_curve(cohort):
    times = [0, 3, 12.5, 24]
    curves = cohort.kaplan_meier("months", "died", by="sex", times=times)
    for sex, rows in TRIAL.groupby("sex"):
        exact, curve = sm.SurvfuncRight(rows.months, rows.died), curves.loc[sex]
        at = np.searchsorted(exact.surv_times, times, "right")
        assert curve.index.tolist() == times
        np.testing.assert_allclose(curve.survival, np.append(1, exact.surv_prob)[at])
        assert curve.at_risk.tolist() == [(rows.months >= time).sum() for time in times]
        deaths = [(rows.died & (rows.months <= time)).sum() for time in times]
        assert curve.events.cumsum().tolist() == deaths


def test_a_curve_is_not_known_past_the_last_who_was_seen(spread):
    rows = pd.DataFrame({"days": range(1, 13), "died": [1, 0] * 6})
    curve = spread(rows).kaplan_meier("days", "died", times=[12, 13, np.inf])
    assert curve.survival.notna().tolist() == [True, False, False]
    assert curve.events.tolist() == [6, 0, 0]


@pytest.mark.parametrize(("by", "strata"), [("sex", "client"), ("stage", "sex"), ("client", "sex")])
def test_a_stratified_log_rank(cohort, by, strata):
    rows = TRIAL.dropna(subset=by)
    groups, layers = (pd.factorize(rows[name])[0] for name in (by, strata))
    expected = survdiff(rows.months.to_numpy(), rows.died.to_numpy(), groups, strata=layers)
    found = cohort.log_rank("months", "died", by=by, strata=strata)
    assert found == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("by", ["sex", "stage", "client"])
def test_log_rank(cohort, by):
    rows = TRIAL.dropna(subset=by)
    expected = survdiff(rows.months, rows.died, rows[by].to_numpy(str))
    assert cohort.log_rank("months", "died", by=by) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("duration", "strata"),
    [("days", None), ("months", None), ("months", "sex"), ("months", "client")],
)
def test_cox(cohort, duration, strata):
    fit = cohort.cox(
        "age + stage + log(dose) + weight", duration=duration, event="died", strata=strata
    )
    rows = TRIAL.dropna()
    x = [rows.stage == "II", rows.stage == "III", rows.age, np.log(rows.dose), rows.weight]
    groups = strata and pd.factorize(rows[strata])[0]
    model = sm.PHReg(rows[duration], np.array(x, float).T, rows.died, strata=groups, ties="efron")
    expected = model.fit()
    assert list(fit.params.index) == ["stage[T.II]", "stage[T.III]", "age", "log(dose)", "weight"]
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=1e-6)
    assert (fit.llf, fit.nobs) == (pytest.approx(expected.llf, rel=1e-9), len(rows))


def test_survival_without_an_answer_says_why(cohort):
    def cox(formula, event="died", **options):
        return lambda: cohort.cox(formula, duration="months", event=event, **options)

    for call, error, message in [
        (cox("age + sex", strata="sex"), ComputationError, r"sex\[T.male\] does not vary"),
        (cox("age + died"), ComputationError, r"separation.*died\[T.True\]"),
        (cox("age", event="age > 200"), DataError, "no events"),
        (cox("age", event="visits"), DataError, "event must be 0 or 1"),
        (cox("days ~ age"), ArgumentError, "only a right-hand side"),
        (lambda: cohort.kaplan_meier("-days", "died"), DataError, "negative"),
        (lambda: cohort.kaplan_meier("seen", "died"), ArgumentError, "seen is a date"),
        (lambda: cohort.kaplan_meier("died", "days"), ArgumentError, "died is a boolean"),
        (lambda: cohort.log_rank("days", "died", by=None), ArgumentError, "by must"),
        (cox("age", event="age > 200", strata="client"), DataError, "no events"),
        (lambda: cohort.log_rank("days", "died", by="sex", strata="sex"), ArgumentError, "not the"),
        (lambda: cohort.log_rank("days", "died", by="sex", strata="age"), ArgumentError, "strata"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_distinct_values_come_back_from_a_sum_or_not_at_all():
    random = np.random.default_rng(0)
    for count in (0, 2, 100, 5000):
        values = np.unique(random.normal(size=count) * 10.0 ** random.integers(-9, 9, count))
        parts = [values[::2], values[::3], values[1::2]]
        for slots, fits in ((max(64, 2 * count), True), (count // 8 + 1, count == 0)):
            table = sum(distinct.table_of({0: x, 7: x[x > 0]}, slots) for x in parts)
            found = distinct.lists_in(table)
            if fits:
                assert np.array_equal(found.get(0, []), values)
                assert np.array_equal(found.get(7, []), values[values > 0])
            else:
                assert found is None


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "fedexec.stats.plots", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        SurvivalCurves().plot()


@pytest.fixture
def follow_up(sites, federation):
    """Ten patients, of whom two die, after 100 and 200 days. The others are seen for 300."""
    died_on = ["2020-04-10", "2020-07-19", *[None] * 8]
    rows = {"enrolled": "2020-01-01", "died_on": died_on, "last": ["2020-10-27"] * 10}
    rows = pd.DataFrame(rows).assign(days=[100, 200, *[300] * 8], id=range(10))
    sites[0].hold("followed", rows)
    dates = dict.fromkeys(["enrolled", "died_on", "last"], {"type": "date"})
    sites[0].declare({**dates, "days": {"type": "number"}})
    return Cohort(["followed"], {**dict.fromkeys(dates, datetime.date), "days": float})


@pytest.mark.parametrize("duration", ["days", "(last if died_on is None else died_on) - enrolled"])
def test_an_event_may_be_that_a_date_is_there(follow_up, duration):
    curve = follow_up.kaplan_meier(duration, "died_on is not None")
    assert curve.survival.to_dict() == pytest.approx({100: 0.9, 200: 0.8})


@pytest.mark.parametrize("rules", [{}, {"min_people": 2}])
@pytest.mark.parametrize(
    ("duration", "event"),
    [
        ("died_on - enrolled", "died_on is not None"),
        ("died_on - enrolled", "died_on > enrolled"),
        ("days", "died_on <= '2020-12-31'"),
        ("died_on - enrolled", "died_on is None"),
    ],
)
def test_gaps_that_take_one_side_away_are_refused(follow_up, sites, rules, duration, event):
    sites[0].rule(**rules)
    with pytest.raises(DataError, match="so only the others would count"):
        follow_up.kaplan_meier(duration, event)


def test_a_cause_that_only_the_dead_have(spread):
    cause = np.tile([1, 2, np.nan, np.nan, np.nan], 24)
    cohort = spread(rows := pd.DataFrame({"days": range(1, 121), "cause": cause}))
    with pytest.raises(DataError, match="cause is not None and"):
        cohort.kaplan_meier("days", "cause == 1")
    curve = cohort.kaplan_meier("days", "cause is not None and cause == 1")
    assert_like_statsmodels(curve, rows.days, rows.cause == 1)


def test_one_site_that_leaves_its_survivors_blank(spread):
    rows = pd.DataFrame({"days": range(1, 61), "died": [1.0, 1, 0] * 20})
    rows.loc[(rows.index < 30) & (rows.died == 0), "died"] = np.nan
    with pytest.raises(DataError, match="so only the others would count"):
        spread(rows).kaplan_meier("days", "died")


def test_ordinary_gaps_leave_their_rows_out(spread):
    """Most were never followed, the last site has no events at all, and a few lack one value."""
    rows = pd.DataFrame({"days": np.arange(1.0, 241), "died": [1.0, 0] * 120})
    rows[rows.index % 9 > 2] = rows.loc[200:, "died"] = np.nan
    rows.loc[::28, "days"] = rows.loc[1::27, "died"] = np.nan
    curve = spread(rows).kaplan_meier("days", "died")
    assert_like_statsmodels(curve, *rows.dropna().to_numpy().T)


def test_no_average_of_a_curves_rows_passes_for_a_survival_time(cohort):
    curves = cohort.kaplan_meier("days", "died", by="sex")
    views = (curves, curves.loc["male"], curves.round(2), groups := curves.groupby("sex"))
    views += (curves.survival, curves.loc["male"]["survival"], groups.survival, groups[["lower"]])
    for average in (curves.mean, *(view.median for view in views)):
        with pytest.raises(ArgumentError, match="is no survival time"):
            average()
    assert curves.describe().loc["max", "events"] == 1
    assert type(pickle.loads(pickle.dumps(curves.survival))) is pd.Series
    assert (curves.upper - curves.lower).median() > 0
    assert groups.events.sum().sum() == TRIAL.died.sum()


@pytest.mark.parametrize("strata", ["client", "site"])
@pytest.mark.parametrize(
    ("formula", "gone"), [("sex * site", "site"), ("sex + sex:site", "sex[female]:site")]
)
def test_strata_may_stand_for_a_term_of_an_interaction(federation, sites, strata, formula, gone):
    rows = TRIAL.assign(site=TRIAL.client)
    for site, client in zip(sites, ["ada", "cy", "di"]):
        site.hold(f"all-{client}", rows[rows.site == client])
        levels = {"type": "category", "levels": ["ada", "cy", "di"]}
        site.declare({**COLUMNS, "site": levels})
    cohort, rows = Cohort(["all-ada", "all-cy", "all-di"]), rows[rows.site != "bo"]
    fit = cohort.cox(formula, duration="days", event="died", strata=strata)
    male, layers = rows.sex == "male", pd.factorize(rows.site)[0]
    x = np.array([male, male & (layers == 1), male & (layers == 2)], float).T
    expected = sm.PHReg(rows.days, x, rows.died, strata=layers).fit()
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    assert f"The strata stand for {gone}[T.cy], {gone}[T.di]." in repr(fit)
    men_at_cy = cohort.subset("site != 'cy' or sex == 'male'")
    with pytest.raises(ComputationError, match="collinear"):
        men_at_cy.cox(formula, duration="days", event="died", strata=strata)
