"""What a site with `min_people` withholds or groups, and how each result says so."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import tensorflow as tf
from matplotlib.figure import Figure
from statsmodels.duration.survfunc import survdiff

import fedexec
from fedexec import PolicyError
from fedexec.site_stats.request import Factor
from fedexec.site_stats.steps import step_of
from fedexec.stats import Cohort
from tests.stats.study import CLIENTS, TRIAL

STAGES = ["I", "II", "III", "IV"]


@pytest.fixture(autouse=True)
def five_people(sites):
    for site in sites:
        site.rule(min_people=5)


def patients(size=200, **changes):
    random = np.random.default_rng(size)
    rows = {"age": random.uniform(40, 70, size), "dose": random.normal(50, 10, size)}
    rows |= {"ill": random.random(size) < 0.4, "days": random.exponential(900, size)}
    rows |= {"arm": np.resize(["a", "b"], size), "stage": np.resize(STAGES[:3], size)}
    return pd.DataFrame(rows).assign(**changes)


def shown(result):
    return str(result) + getattr(result, "_repr_html_", str)()


def test_what_is_large_enough_is_exact_and_has_no_note(cohort):
    counts = cohort.histogram("age", [0, 50, 100])
    assert counts.tolist() == np.histogram(TRIAL.age, [0, 50, 100])[0].tolist()
    fit = cohort.glm("ill ~ age * sex + log(dose)", "binomial")
    expected = smf.logit("I(1 * ill) ~ age * sex + np.log(dose)", TRIAL).fit(disp=False)
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    clients, x = pd.factorize(TRIAL.client)[0], np.column_stack([TRIAL.sex == "male", TRIAL.age])
    cox = cohort.cox("sex + age", duration="days", event="died", strata="client")
    expected = sm.PHReg(TRIAL.days, x, TRIAL.died, strata=clients, ties="efron").fit()
    np.testing.assert_allclose([cox.params, cox.bse], [expected.params, expected.bse], rtol=1e-6)
    test = cohort.log_rank("days", "died", by="sex", strata="client")
    expected = survdiff(TRIAL.days.to_numpy(), TRIAL.died.to_numpy(), x[:, 0], strata=clients)
    assert test == pytest.approx(expected, rel=1e-8)
    assert not any([counts.attrs, fit.notes, cox.notes, test.notes])


def test_a_small_cell_goes_with_another_and_the_rest_of_the_table_comes(ward):
    rows = patients(stage=["I"] * 120 + ["II"] * 78 + ["III"] * 2, rare=np.arange(200) < 3)
    table = ward(rows).describe()
    assert table["count"][["stage", "stage=I", "arm=a", "rare"]].tolist() == [200, 120, 100, 200]
    assert table.loc[["stage=II", "stage=III"], ["count", "mean"]].isna().all(axis=None)
    assert table.loc["rare", ["mean", "std", "75%"]].isna().all()
    assert table.loc["dose", "mean"] == pytest.approx(rows.dose.mean(), rel=1e-12)
    for view in (table, table.round(1), table.T, table.iloc[:3], table["count"]):
        assert "withheld these counts" in shown(view)
        assert "stage=II, stage=III, rare" in shown(view)


def test_the_sites_own_numbers_do_not_hold_a_hidden_cell(ward):
    rows = patients(stage=["I"] * 120 + ["II"] * 78 + ["III"] * 2)
    factors = [Factor(value=["column", "stage"], category=True)]
    sums = ward(rows)._query("describe").about(factors=factors).ask("sums", np.zeros(4))
    assert sums[0].tolist() == [[200] * 3 + [count] * 3 for count in (200, 120, 0, 0)]


def test_a_hidden_cell_cannot_be_worked_out_from_another_answer(ward):
    rows = patients(stage=["I"] * 120 + ["II"] * 60 + ["III", "II"] * 2 + ["III"] * 16)
    rows.loc[184:, "arm"] = "b"
    cohort = ward(rows)
    assert cohort.describe().loc["stage=III", "count"] == 18
    by_arm = cohort.describe(by="arm").xs("count", axis=1, level=1)
    assert by_arm.loc["stage=I"].tolist() == [60, 60]
    assert by_arm.loc[["stage=II", "stage=III"]].isna().all(axis=None)
    # The 32 of arm a who are not of stage I are these and the two.
    assert cohort.subset("arm == 'a' and stage == 'II'").histogram("age", [0, 99]).sum() <= 25


def test_a_pooled_cell_says_what_the_other_sites_have(spread, sites):
    doses = np.resize([1.0, 2, 3], 120)
    doses[100:] = [1] * 10 + [2] * 8 + [3] * 2
    counts = spread(pd.DataFrame({"dose": doses})).histogram("dose", [0.5, 1.5, 2.5, 3.5])
    np.testing.assert_array_equal(counts, [44, np.nan, np.nan])
    assert "[1.5, 2.5) (at least 33), [2.5, 3.5) (at least 33)" in shown(counts)
    assert [site.audited()[-1].get("withheld") for site in sites] == [None, None, ["small_cell"]]


@pytest.mark.parametrize("weights", [None, "1 + size / 10"])
def test_a_pooled_level_says_what_the_other_sites_have(spread, weights):
    table = pd.DataFrame({"rare": np.resize([1, 0], 120), "size": np.arange(120) % 7})
    table.loc[100:, "rare"] = [1] * 2 + [0] * 18
    clients = spread(table)._clients
    cohort = fedexec.stats.Cohort(clients, {"rare": bool, "size": float})
    assert "rare (at least 50)" in shown(cohort.describe(weights=weights))


def test_fine_bins_do_not_show_where_people_are(ward):
    counts = ward(patients(20)).histogram("dose", np.arange(0, 100, 0.25))
    assert counts.isna().all()


def test_a_few_missing_values_are_a_small_cell(ward):
    rows = patients()
    rows.loc[:1, "dose"] = np.nan
    table = ward(rows).describe()
    assert table.loc["age", ["count", "missing", "withheld"]].tolist() == [200, 0, 0]
    assert 189 <= table.loc["dose", "count"] <= 193
    assert table.loc["dose", "withheld"] == 10
    assert np.isnan(table.loc["dose", "missing"])


def test_a_model_is_exact_without_the_count_of_a_few_missing_values(ward):
    rows = patients()
    rows.loc[:1, "dose"] = np.nan
    fit = ward(rows).glm("age ~ dose")
    np.testing.assert_allclose(fit.params, smf.ols("age ~ dose", rows).fit().params)
    assert "198 rows used, an unknown number left out" in shown(fit)


def test_a_studys_criteria_may_exclude_a_few(ward):
    rows = patients()
    rows.loc[:1, "age"] = 22
    fit = ward(rows, where="age >= 25").glm("dose ~ age")
    assert (fit.nobs, fit.notes) == (198, [])


def test_a_model_leaves_out_the_people_of_a_small_level(ward):
    rows = patients(stage=["III"] * 2 + ["I", "II"] * 99)
    fit = ward(rows).glm("dose ~ age + stage")
    assert fit.params.to_dict() == pytest.approx(
        dict(smf.ols("dose ~ age + stage", rows[2:]).fit().params)
    )
    axes = fit.plot(Figure().add_subplot())
    views = [fit, fit.summary(), np.exp(fit.params), fit.conf_int(), axes.texts[0].get_text()]
    for view in views:
        assert "withheld some people from this result, fewer than 10" in shown(view)


def test_a_site_with_too_few_is_left_out_and_the_others_answer(spread, sites):
    rows = patients(120)[["age", "dose"]].assign(rare=np.arange(120) % 6 == 0)
    cohort = spread(rows.astype(float)).subset("rare == 1")
    fit = cohort.glm("dose ~ 1")
    assert fit.params.iloc[0] == pytest.approx(rows.dose[:100:6].mean())
    assert "a group had too few people" in shown(fit)
    assert cohort.describe(by="client").loc["age"].xs("count", level=1).isna().tolist()[2]
    with pytest.raises(PolicyError, match="rule min_people.*withheld everybody"):
        cohort.subset(f"dose == {rows.dose[0]}").describe()


def test_a_few_events_take_their_group_with_them(ward):
    rows = patients(ill=[True] * 3 + [False] * 197)
    for ask in (
        lambda: ward(rows).glm("ill ~ age", "binomial"),
        lambda: ward(rows).cox("age", duration="days", event="ill", strata="client"),
        lambda: ward(rows).kaplan_meier("days", "ill"),
    ):
        with pytest.raises(PolicyError, match="withheld everybody"):
            ask()
    rows["ill"] |= (rows.arm == "b") & (rows.age > 55)
    curves = ward(rows).kaplan_meier("days", "ill", by="arm", times=[500])
    assert curves.index.tolist() == [("b", 500)]
    for words in ("fewer than 110 in all", "biases the result", "Nobody is left for a."):
        assert words in shown(curves)


def test_an_error_that_withholding_may_have_caused_says_so(ward):
    rows = patients(stage=["I", "II"] * 100)
    rows.loc[(rows.stage == "II") & (rows.index > 6), "arm"] = "a"
    rows.loc[:40:2, "arm"] = "b"
    with pytest.raises(fedexec.ComputationError, match="withheld some people.*may be the cause"):
        ward(rows).glm("dose ~ arm * stage")


def test_a_lost_reference_level_is_told(ward):
    fit = ward(patients(stage=["I"] * 2 + ["II", "III"] * 99)).glm("dose ~ stage")
    assert "even the reference. Here stage has II, III." in shown(fit)


def test_a_slope_is_not_fitted_to_one_case(ward):
    """With Table 1's mean and deviation, the slope in that arm would give the case's age."""
    rows = patients()
    rows["ill"] = (rows.index == 1) | ((rows.arm == "a") & rows.ill)
    with pytest.raises(fedexec.DataError, match="only one level.*biases the result"):
        ward(rows).glm("ill ~ arm * age")


def test_a_few_whom_the_terms_single_out_together_are_withheld(ward):
    rows = patients()
    rows.loc[:2, "age"] = 89, 90, 92
    cohort = ward(rows.assign(other=rows.age.clip(upper=88)))
    with pytest.raises(fedexec.ComputationError, match="other follows from.*stood out"):
        cohort.glm("dose ~ age + other")


def test_two_nearly_equal_columns_are_both_exact(ward):
    rows = patients(diabetes=np.arange(200) < 7, insulin=np.arange(200) < 6)
    cohort = ward(rows)
    shares = cohort.describe().loc[["diabetes", "insulin"], "mean"]
    assert shares.tolist() == pytest.approx([0.035, 0.03])
    assert cohort.subset("insulin").histogram("age", [0, 99]).sum() == 6


def test_a_small_count_near_an_earlier_one_is_hidden_and_not_lowered(ward):
    rows = patients(stage=["III"] * 12 + ["I", "II"] * 94, place=np.arange(200))
    cohort = ward(rows)
    assert cohort.describe().loc["stage=III", "count"] == 12
    table = cohort.subset("2 <= place < 150").describe()
    assert table["count"][["stage", "stage=II"]].tolist() == [148, 69]
    assert np.isnan(table.loc["stage=III", "count"])


def test_a_plotted_histogram_shows_its_note(ward):
    counts = ward(patients(20)).histogram("dose", [0, 35, 99])
    assert "withheld" in counts.plot.bar(ax=Figure().add_subplot()).texts[0].get_text()


def followed(size, scale, end):
    days = np.random.default_rng(0).exponential(scale, size)
    return pd.DataFrame({"days": days.clip(max=end), "died": 1.0 * (days < end)})


@pytest.mark.parametrize(("size", "scale", "end"), [(600, 1000, 365), (120, 365, 1000)])
def test_a_curve_starts_at_1_and_ends_with_those_who_survive(spread, size, scale, end):
    rows = followed(size, scale, end)
    curve = spread(rows).kaplan_meier("days", "died")
    assert 0 < curve.index.min() < curve.index.max() <= end
    assert curve.survival.iloc[-1] == pytest.approx(1 - rows.died.mean(), abs=0.06)


def test_a_log_rank_test_does_not_rest_on_groups_that_were_withheld_for_their_events(ward):
    rows = patients()
    rows["ill"] = (rows.ill & (rows.arm == "a")) | (rows.index < 6)
    test = ward(rows).log_rank("days", "ill", by="arm")
    assert test == pytest.approx(survdiff(rows.days, rows.ill, rows.arm.to_numpy(str)))
    assert "only within each site" in repr(test)


def test_a_model_needs_three_people_for_each_term(spread):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 7)), columns=list("yabcdef"))
    cohort = spread(rows)
    assert cohort.glm("y ~ a + b + c + d + e").nobs == 120
    fit = cohort.glm("y ~ a + b + c + d + e + f")
    assert (fit.nobs, "too many terms" in shown(fit)) == (100, True)


@pytest.mark.parametrize(
    "formula",
    [
        "dose ~ I(exp(-9000 * (age - 71) ** 2) + age)",
        "I(outlier / 1e9 + age) ~ 1",
        "dose ~ age + nearly_age",
        "I((age * 1e6 * (1 + 1e9 * (age - 71) ** 2) + dose) / (1 + 1e9 * (age - 71) ** 2)) ~ 1",
        "I((age > 50) * 1e6 + (age <= 71) * dose - (age <= 70.5) * dose) ~ 1",
    ],
)
def test_someone_whom_the_terms_single_out_is_withheld(ward, formula):
    rows = patients()
    rows.loc[:7, "age"] = [71, *range(72, 79)]
    first = rows.index == 0
    rows = rows.assign(outlier=rows.dose + 1e9 * first, nearly_age=rows.age + first)
    try:
        assert ward(rows).glm(formula).nobs == 199
    except fedexec.ComputationError as error:  # Without that person the two are one term.
        assert "nearly_age follows from" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "(age > 50) * 1e6 + (age == 71) * dose",
        "dose if age == 71 else (age > 50) * 1e6",
        "1e6 + (age == 71) * dose if age > 50 else 0",
    ],
)
@pytest.mark.parametrize(
    "ask",
    [
        lambda cohort, text: cohort.glm(f"I({text}) ~ 1"),
        lambda cohort, text: cohort.glm(f"age ~ I({text})"),
        lambda cohort, text: cohort.glm(f"age ~ offset({text})"),
        lambda cohort, text: cohort.kaplan_meier(text, "ill"),
    ],
)
def test_a_crafted_formula_is_refused(ward, ask, text):
    rows = patients()
    rows.loc[0, "age"] = 71
    with pytest.raises(PolicyError, match="condition on age inside some arithmetic singles out"):
        ask(ward(rows), text)


@pytest.mark.parametrize(
    ("statistic", "family", "centre", "slope"),
    [("glm", "poisson", 70, 50), ("glm", "binomial", 55, 20), ("cox", "gaussian", 70, 50)],
)
def test_a_newton_step_may_not_put_its_weight_on_a_few(ward, statistic, family, centre, slope):
    rows = patients(age=np.arange(200) % 30 + 40.0)
    rows.loc[0, "age"] = 70
    fields = {"factors": [Factor(value=["column", "age"])], "terms": [[0]], "family": family}
    fields["outcome"] = ["column", "ill" if statistic == "glm" else "days"]
    fields["event"] = None if statistic == "glm" else ["column", "ill"]
    query = ward(rows)._query(statistic).about(design=[[(0, None)]], **fields)
    step, start = ("glm", [0]) if statistic == "glm" else ("own_cox", [])
    assert query.ask(step, [centre + 0.5, 0.05, *start]).ravel()[-2:].all()
    assert not query.ask(step, [centre + 0.5, slope, *start]).any()
    assert query.header.concentrated


def test_a_model_whose_weight_ends_on_a_few_is_refused(ward):
    with pytest.raises(PolicyError, match="weight comes to rest on a few people"):
        ward(patients()).glm("I(age > 55) ~ age", "binomial")


def test_a_curve_comes_from_groups_and_its_interval_allows_for_that(cohort, sites):
    times = [100, 200, 400, 600]
    everything = cohort.kaplan_meier("days", "died", by="sex")
    curves = cohort.kaplan_meier("days", "died", by="sex", times=times)
    assert not np.isclose(
        everything.index.get_level_values(1).to_numpy()[:, None], TRIAL.days, 1e-9
    ).any()
    for site in sites:
        site.rule()
    exact = cohort.kaplan_meier("days", "died", by="sex", times=times)
    np.testing.assert_allclose(curves.survival, exact.survival, atol=0.03)
    assert (curves.upper - curves.lower > exact.upper - exact.lower).all()
    assert "grouped" not in shown(exact)
    for view in (curves, curves.round(2), curves.plot(Figure().add_subplot()).texts[0].get_text()):
        assert "The sites grouped people's times" in shown(view)


def test_the_last_times_of_two_curves_do_not_differ_by_one_persons(ward):
    """With plain means, the last run of six less the last run of five would be that person."""
    days = np.array([*range(100, 105), 400.125])
    rows = pd.DataFrame({"days": days.tolist() + [9.0] * 20, "ill": np.arange(26) < 6})
    others = rows.drop(5).assign(id=range(100, 125))
    more, fewer = (ward(part).kaplan_meier("days", "ill") for part in (rows, others))
    assert [more.events.tolist(), fewer.events.tolist()] == [[6], [5]]
    assert 6 * more.index[0] - 5 * fewer.index[0] != pytest.approx(days[-1], rel=1e-7)


def test_times_that_enough_people_share_are_exact(ward):
    rows = patients(days=np.arange(200) % 4 + 1.0)
    curve = ward(rows).kaplan_meier("days", "ill")
    np.testing.assert_allclose(curve.survival, sm.SurvfuncRight(rows.days, rows.ill).surv_prob)
    assert "grouped" not in shown(curve)


def test_without_strata_log_rank_is_from_groups_and_cox_is_by_site(cohort):
    test = cohort.log_rank("days", "died", by="sex")
    expected, _ = survdiff(TRIAL.days, TRIAL.died, TRIAL.sex.to_numpy(str))
    assert test.statistic**0.5 == pytest.approx(expected**0.5, abs=1)
    assert "approximate" in repr(test)
    fit = cohort.cox("age", duration="days", event="died")
    by_site = pd.factorize(TRIAL.client.replace("bo", "ada"))[0]
    expected = sm.PHReg(TRIAL.days, TRIAL[["age"]], TRIAL.died, strata=by_site, ties="efron").fit()
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    assert "stratified by site" in shown(fit)


@pytest.mark.parametrize("step", ["event_times", "risk_sets"])
def test_no_sums_by_time_leave_for_cox(cohort, step):
    days, died = ["column", "days"], ["column", "died"]
    query = cohort._query("cox").about(outcome=days, event=died)
    with pytest.raises(PolicyError, match="may not have sums for each time"):
        query.ask(step, [0, 1.0] * (step == "risk_sets"))


@pytest.mark.parametrize(
    ("statistic", "step", "more"),
    [
        *(("cox", step, {}) for step in ("at_times", "shared_scores")),
        *(("cox", step, {"trend": "shared"}) for step in ("own_cox", "scores")),
        *(("glm", step, {}) for step in ("event_times", "event_scores", "shared_pairs")),
        ("kaplan_meier", "carried", {}),
    ],
)
def test_no_step_that_the_sites_share_times_or_scores_in_runs(cohort, statistic, step, more):
    fields = {"outcome": ["column", "days"], "robust": True, **more}
    fields |= {} if statistic == "glm" else {"event": ["column", "died"]}
    if statistic != "kaplan_meier":
        fields |= {"factors": [Factor(value=["column", "age"])], "terms": [[0]]}
        fields["design"] = [[(0, None)]]
    query = cohort._query(statistic).about(**fields)
    with pytest.raises(PolicyError, match="may not have sums for each time"):
        query.ask(step, [np.zeros(step_of(query.request(step)).parameters)])


def test_quartiles_come_from_runs_of_people(ward):
    rows = patients()
    table = ward(rows).describe()
    quartiles = table.loc["dose", ["25%", "50%", "75%"]].to_numpy(float)
    np.testing.assert_allclose(np.sort(rows.dose).searchsorted(quartiles), [50, 100, 150], atol=4)
    assert not np.isclose(quartiles, rows.dose.quantile([0.25, 0.5, 0.75]), 1e-9).any()
    assert "Quartiles are approximate" in shown(table)
    few = ward(patients(9)[["dose"]]).describe()
    assert few.loc["dose"].notna().tolist() == [True] * 4 + [False] * 3


def test_five_people_are_enough(ward):
    rows = pd.DataFrame({"dose": [1.0, 2, 3, 4, 5]})
    assert ward(rows).describe().loc["dose", ["count", "mean"]].tolist() == [5, 3]
    with pytest.raises(PolicyError, match="withheld everybody"):
        ward(rows[:4]).describe()


def test_a_feature_of_a_few_people_is_refused_also_once_the_data_changes(ward, sites):
    rows = patients()
    cohort = ward(rows)
    features = cohort.features(["age", "stage"], "ill")
    process = fedexec.learning.build_fed_avg(
        lambda: tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(1)]),
        data=features.train,
        loss="mse",
    )
    state = process.next(process.initialize(), cohort._clients).state
    rows = rows.assign(id=rows.index, stage=["III"] * 4 + ["I", "II"] * 98)
    sites[0].hold(cohort._clients[0], rows)
    with pytest.raises(PolicyError, match="among the features, stage has a level"):
        process.next(state, cohort._clients)
    with pytest.raises(PolicyError, match="among the features, stage has a level"):
        cohort.features(["age", "stage"], "ill")
    with pytest.raises(PolicyError, match="among the features, age has a level or a value"):
        cohort.features([f"dose + (age <= {rows.age.nsmallest(4).max()})"], "ill")


def test_a_subset_is_narrower(federation, sites):
    for site in sites:
        site.rule()
    subset = Cohort(CLIENTS, where="age > 40 or ill").subset("dose < 1").subset("sex == 'male'")
    expected = ((TRIAL.age > 40) | TRIAL.ill) & (TRIAL.dose < 1) & (TRIAL.sex == "male")
    assert subset.histogram("age", [0, 100]).sum() == expected.sum()
    assert "((age > 40 or ill) and (dose < 1)) and (sex == 'male')" in repr(subset)


def test_the_rows_that_a_term_keeps_are_those_that_are_counted(ward):
    rows = patients(place=np.arange(200))
    rows.loc[3:, "dose"] = np.nan
    assert ward(rows).glm("age ~ I(dose is None and ill)").nobs == 200
    with pytest.raises(PolicyError, match="withheld everybody"):
        ward(rows).glm("I(dose > 0 or place < 0) ~ 1")
