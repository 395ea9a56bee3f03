"""Late entry, strata, medians and the check of proportional hazards, against the pooled rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.duration.survfunc import survdiff

from fedexec import ArgumentError, DataError
from tests.stats import pooled
from tests.stats.study import TRIAL

# A third enter at 0, and the others at times at which somebody dies.
LATE = TRIAL.assign(start=TRIAL.centre - 1, stop=TRIAL.months, w=1.0).query("start < stop")
ENTERED = {"duration": "months", "event": "died", "entry": "centre - 1"}
PLAIN = TRIAL.assign(start=0, stop=TRIAL.months, w=1.0)
IN_PIECES = {"duration": "stop", "event": "died", "entry": "start"}


def make_pieces():
    """Each follow-up is cut where a treatment begins. The weight changes there too."""
    rows = PLAIN[["id", "age", "start", "stop", "died"]].assign(w=PLAIN.dose)[:180].astype(float)
    cut = PLAIN.visits[:180] + 2
    first = rows.assign(stop=np.minimum(rows.stop, cut), died=rows.died * (rows.stop <= cut), on=0)
    second = rows.assign(start=cut, on=1, w=rows.w * PLAIN.centre)[rows.stop > cut]
    return pd.concat([second, first]).astype({"id": int}).sort_values("id", ignore_index=True)


PIECES = make_pieces()


@pytest.fixture
def late(cohort):
    return cohort.subset("centre - 1 < months")


@pytest.fixture
def pieces(spread):
    for border in (len(PIECES) // 2, len(PIECES) * 5 // 6):
        assert PIECES.id[border - 1] != PIECES.id[border], "Nobody may be at two sites."
    return spread(PIECES)


@pytest.mark.parametrize("strata", [None, "client"])
def test_cox_with_late_entry(late, strata):
    fit = late.cox("age + dose", **ENTERED, strata=strata)
    pooled.assert_is_cox(fit, LATE, LATE[["age", "dose"]], "nonrobust", strata)


def test_late_entry_is_as_in_statsmodels(cohort):
    """Which takes somebody to be at risk at their entry, so here no time is tied with one."""
    rows = TRIAL[TRIAL.days > TRIAL.age]
    fit = cohort.subset("days > age").cox("dose", duration="days", event="died", entry="age")
    expected = sm.PHReg(rows.days, rows[["dose"]], rows.died, entry=rows.age).fit()
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)


@pytest.mark.parametrize(("by", "weights"), [("sex", None), ("sex", "dose"), ("client", "dose")])
def test_curves_with_late_entry(late, by, weights):
    curves = late.kaplan_meier(**ENTERED, by=by, weights=weights)
    for level, rows in LATE.assign(w=LATE.get(weights, 1.0)).groupby(by):
        pooled.assert_is_kaplan_meier(curves.loc[level], rows, robust=bool(weights))


def log_rank(strata, by):
    surplus = variance = 0
    for rows in strata:
        _, exposed, dies = pooled.risk_table(rows)
        own = rows[by].to_numpy(bool)
        drawn = stats.hypergeom(exposed.sum(0), exposed[own].sum(0), dies.sum(0))
        with np.errstate(all="ignore"):
            surplus += dies[own].sum() - np.nansum(drawn.mean())
            variance += np.nansum(drawn.var())
    return surplus**2 / variance


@pytest.mark.parametrize("strata", [["sex"], ["client", "sex"]])
def test_log_rank_with_late_entry(late, strata):
    found = late.log_rank(**ENTERED, by="ill", strata=strata)
    assert found.statistic == pytest.approx(
        log_rank(dict(list(LATE.groupby(strata))).values(), "ill")
    )


@pytest.mark.parametrize(
    ("weights", "cov_type"), [(None, None), ("w", None), (None, "nonrobust"), ("w", "HC0")]
)
def test_a_term_that_changes_over_time(pieces, weights, cov_type):
    fit = pieces.cox("age + on", **IN_PIECES, weights=weights, cov_type=cov_type)
    rows = PIECES.assign(w=PIECES.get(weights, 1.0))
    pooled.assert_is_cox(fit, rows, rows[["age", "on"]], cov_type or "cluster")


def test_pieces_of_one_follow_up_are_one_person(pieces):
    pooled.assert_is_kaplan_meier(pieces.kaplan_meier(**IN_PIECES), PLAIN[:180], robust=False)
    weighted = pieces.kaplan_meier(**IN_PIECES, weights="w")
    pooled.assert_is_kaplan_meier(weighted, PIECES, robust=True)
    curves = pieces.kaplan_meier(**IN_PIECES, by="on == 1", weights="w")
    pooled.assert_is_kaplan_meier(curves.loc[True], PIECES[PIECES.on == 1], robust=True)
    found = pieces.log_rank(**IN_PIECES, by="on == 1")
    assert found.statistic == pytest.approx(log_rank([PIECES], "on"))
    overlapping = pieces.kaplan_meier("stop", "died", entry="start / 2")
    assert overlapping.lower.isna().all()


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_a_glm_of_pieces_is_clustered_also_with_weights(pieces):
    fit = pieces.glm("died ~ on + offset(log(stop - start))", "poisson", weights="w")
    options = {"exposure": PIECES.stop - PIECES.start, "var_weights": PIECES.w}
    model = sm.GLM(PIECES.died, sm.add_constant(PIECES.on), sm.families.Poisson(), **options)
    expected = model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": PIECES.id})
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ("months", DataError, "not before the end of its row"),
        ("-1", DataError, "An entry is negative"),
        ("seen", ArgumentError, "entry must be a length of time"),
    ],
)
def test_a_wrong_entry(cohort, entry, error, message):
    with pytest.raises(error, match=message):
        cohort.kaplan_meier("months", "died", entry=entry)


def test_strata_and_groups_may_be_conditions_or_filled(cohort):
    rows = PLAIN.assign(stage=PLAIN.stage.fillna("none"), old=PLAIN.age > 60)
    strata = ["fillna(stage, 'none')", "age > 60"]
    fit = cohort.cox("dose", duration="months", event="died", strata=strata)
    pooled.assert_is_cox(fit, rows, rows[["dose"]], "nonrobust", ["stage", "old"])
    assert "stratified by fillna(stage, 'none') and age > 60" in repr(fit)
    found = cohort.log_rank("months", "died", by=strata[0], strata=strata[1])
    groups = pd.factorize(rows.stage)[0]
    expected = survdiff(*rows[["months", "died"]].to_numpy(float).T, groups, strata=rows.old.values)
    assert found == pytest.approx(expected, rel=1e-8)
    curves = cohort.kaplan_meier("months", "died", by="fillna(weight > 70, 'unweighed')")
    pooled.assert_is_kaplan_meier(curves.loc["unweighed"], rows[rows.weight.isna()], robust=False)


@pytest.mark.parametrize(
    ("strata", "weights", "entry"),
    [
        (None, None, None),
        (["sex"], None, "centre - 1"),
        (["client"], None, None),
        (["client", "sex"], "dose", "centre - 1"),
    ],
)
def test_proportional_hazards(late, strata, weights, entry):
    options = {**ENTERED, "entry": entry, "strata": strata, "weights": weights}
    fit, rows = late.cox("stage + age", **options), LATE.dropna(subset="stage")
    rows = rows.assign(start=rows.start * bool(entry), w=rows.get(weights, 1.0))
    x, tested = np.column_stack([rows.stage == "II", rows.stage == "III", rows.age]), [[0, 1], [2]]
    found, degrees = fit.check_ph(), [2, 1, 3]
    chisq = list(
        pooled.trend_tests(
            rows, x, fit.params, [*tested, [0, 1, 2]], robust=bool(weights), strata=strata
        )
    )
    expected = {"chisq": chisq, "df": degrees, "p": stats.chi2.sf(chisq, degrees)}
    expected = pd.DataFrame(expected, ["stage", "age", "GLOBAL"])
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected, rtol=1e-6, atol=0)
    assert ("are robust" in repr(found)) == bool(weights)


def test_the_check_is_clustered_and_is_of_the_rows_that_were_fitted(pieces, sites):
    fit = pieces.cox("age + on", **IN_PIECES)
    rows, x = PIECES.assign(w=1.0), PIECES[["age", "on"]]
    expected = pooled.trend_tests(rows, x, fit.params, [[0], [1], [0, 1]], robust=True)
    np.testing.assert_allclose(fit.check_ph().chisq, list(expected), rtol=1e-6)
    sites[0].hold(next(iter(fit.data_versions)), PIECES[:60])
    with pytest.raises(DataError, match="have changed since this fit"):
        fit.check_ph()
    with pytest.raises(ArgumentError, match="for a fit of cox"):
        pieces.glm("age ~ 1").check_ph()


@pytest.mark.parametrize("times", [None, [30]])
def test_median_survival(cohort, times):
    found = cohort.kaplan_meier("days", "died", by="sex", times=times).median_survival()
    for sex, rows in TRIAL.groupby("sex"):
        curve = sm.SurvfuncRight(rows.days, rows.died)
        with np.errstate(all="ignore"):
            expected = curve.quantile(0.5), *curve.quantile_ci(0.5, method="cloglog")
        np.testing.assert_allclose(found.loc[sex, ["median", "lower", "upper"]], expected)
    assert found.index.name == "sex"
    assert not found.attrs


def test_a_median_that_is_a_tie_or_is_not_reached(ward):
    """As R's survfit gives them, with conf.type="log-log"."""
    rows = pd.DataFrame({"days": [1, 2, 3, 4] * 2, "died": [1] * 5 + [0] * 3})
    curves = ward(rows.assign(arm=list("aaaabbbb"))).kaplan_meier("days", "died", by="arm")
    found = curves.median_survival()
    np.testing.assert_array_equal(found, [[2.5, 1, np.nan], [np.nan, 1, np.nan]])
    assert "not reached" in repr(found)
    with pytest.raises(ArgumentError, match="on what kaplan_meier returned"):
        curves.round(1).median_survival()


def test_results_can_be_pickled_and_copied(cohort):
    weights = cohort.glm("ill ~ age", "binomial").propensity_weights()
    options = {"duration": "months", "event": "died", "weights": weights}
    fit = cohort.cox("stage", **options)
    curves = cohort.kaplan_meier(**options, by="sex", times=[3])
    check, medians = fit.check_ph(), curves.median_survival()
    for again in (copy.copy, copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))):
        assert (repr(again(fit)), repr(again(curves))) == (repr(fit), repr(curves))
        pd.testing.assert_series_equal(again(fit).predict(TRIAL), fit.predict(TRIAL))
        pd.testing.assert_frame_equal(again(curves).median_survival(), medians)
    pd.testing.assert_frame_equal(again(fit).check_ph(), check)


def test_late_entry_names_a_thin_start_and_a_group_that_is_never_at_risk(ward):
    start = np.array([0.5, 0.5, *[5] * 30, 6.1])
    rows = pd.DataFrame({"start": start, "stop": [1, *range(7, 38), 6.2], "died": start < 6})
    cohort = ward(rows.assign(arm=["a"] * 32 + ["b"]))
    notes = " ".join(cohort.kaplan_meier(**IN_PIECES, by="arm").attrs["notes"])
    assert "Only a few had entered" in notes
    assert "Nobody is at risk at any of the curves' times for b." in notes
    assert not cohort.subset("stop > 5").kaplan_meier(**IN_PIECES).attrs
