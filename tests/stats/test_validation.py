"""`Fit.validate` against every pair of rows, scikit-learn and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import roc_auc_score

from fedexec import ArgumentError, DataError
from fedexec.stats import Cohort
from tests.stats.study import CLIENTS, HOLDERS, TRIAL

SITES = {client: site for site, clients in HOLDERS.items() for client in clients}
ROWS = TRIAL.assign(site=TRIAL.client.map(SITES), one=1, start=TRIAL.months // 3)
FAMILIES = {
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gaussian": sm.families.Gaussian(),
}


def parts(rows):
    return {**dict(list(rows.groupby("client"))), "overall": rows}


def concordance(rows, time, event, weight="one", within=("one",), entry=None):
    """Harrell's. Of each pair the first has the event, and the second is known to outlast it."""
    first, second = (
        {name: column.to_numpy()[axis] for name, column in rows.items()}
        for axis in (np.s_[:, None], np.s_[None, :])
    )
    is_tied = (second[time] == first[time]) & (second[event] == 0)
    pairs = (first[event] == 1) & ((second[time] > first[time]) | is_tied)
    for name in within:
        pairs &= first[name] == second[name]
    if entry:
        pairs &= second[entry] < first[time]
    agreement = (1 + np.sign(first["score"] - second["score"])) / 2
    return np.average(agreement, weights=pairs * first[weight] * second[weight])


def assert_figures(row, name, fit):
    ours = row[[f"calibration_{name}", f"{name}_lower", f"{name}_upper"]]
    theirs = [np.asarray(fit.params)[-1], *np.asarray(fit.conf_int())[-1]]
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({}, {}),
        pytest.param({"strata": "client"}, {"within": ["client"]}, marks=pytest.mark.slow),
        (
            {"weights": "dose", "strata": "ill", "entry": "months // 3"},
            {"weight": "dose", "within": ["ill"], "entry": "start"},
        ),
    ],
)
def test_cox_with_tied_times_and_scores(cohort, options, pairs):
    fit = cohort.cox("age + sex", duration="months", event="died", **options)
    table, rows = fit.validate(), ROWS.assign(score=fit.predict(TRIAL))
    assert table.index.tolist() == [*CLIENTS, "overall"]
    assert table.calibration_slope["overall"] == pytest.approx(1)
    for name, own in parts(rows).items():
        assert table.rows[name] == len(own)
        assert table.concordance[name] == pytest.approx(concordance(own, "months", "died", **pairs))
        if not options:
            slope = sm.PHReg(own.months, own[["score"]], own.died, ties="efron").fit()
            assert_figures(table.loc[name], "slope", slope)
    assert "flatter" in str(table)


@pytest.mark.parametrize(
    ("family", "y", "weights"),
    [
        ("binomial", "ill", "dose"),
        pytest.param("binomial", "ill", None, marks=pytest.mark.slow),
        pytest.param("poisson", "visits", None, marks=pytest.mark.slow),
        pytest.param("gaussian", "months", None, marks=pytest.mark.slow),
    ],
)
def test_a_glm_on_other_clients(federation, family, y, weights):
    formula = f"{y} ~ age + sex" + " + offset(log(dose))" * (family == "poisson")
    fit = Cohort(CLIENTS[:1]).glm(formula, family, weights=weights)
    table, rows = fit.validate(Cohort(CLIENTS[2:])), ROWS[ROWS.client.isin(CLIENTS[2:])]
    link, weight = FAMILIES[family].link, weights or "one"
    rows = rows.assign(score=link(fit.predict(rows)), y=rows[y] * 1.0, falling=rows[y] * -1.0)
    assert len(table.attrs["notes"]) == ("different exposures" in str(table)) == (y == "visits")
    for name, own in parts(rows).items():
        row, offset = table.loc[name], np.log(own.dose) * (family == "poisson")
        if family == "binomial":
            expected = roc_auc_score(own.y, own.score, sample_weight=own[weight])
        else:
            expected = np.nan if family == "poisson" else concordance(own, "falling", "one")
        assert row.concordance == pytest.approx(expected, nan_ok=True)
        means = np.average([own.y, link.inverse(own.score)], axis=1, weights=own[weight])
        np.testing.assert_allclose(row[["observed", "expected"]], means)
        designs = {"slope": ([own.one, own.score - offset], offset)}
        for what, (x, known) in (designs | {"intercept": ([own.one], own.score)}).items():
            model = sm.GLM(
                own.y, np.transpose(x), FAMILIES[family], offset=known, var_weights=own[weight]
            )
            assert_figures(row, what, model.fit(cov_type="HC0" if weights else "nonrobust"))
    groups, overall = table.calibration, table.loc["overall", ["observed", "expected"]]
    assert groups.expected.is_monotonic_increasing
    assert groups.weight.sum() == pytest.approx(rows[weight].sum())
    means = np.average(groups[["observed", "expected"]], axis=0, weights=groups.weight)
    np.testing.assert_allclose(means, overall)


def test_a_level_that_the_fit_has_not_seen_is_left_out_and_counted(federation):
    fit = Cohort(["di"]).glm("ill ~ age + stage", "binomial")
    table, own = fit.validate(Cohort(["cy"])), TRIAL[TRIAL.client == "cy"]
    rows = own[own.stage.isin(["I", "II"])]
    assert table.concordance.tolist() == pytest.approx(
        [roc_auc_score(rows.ill, fit.predict(rows))] * 2
    )
    assert table.attrs["notes"] == [
        "cy: Left out, for lack of a value or a level that the fit has seen: "
        f"{len(own) - len(rows)} rows."
    ]
    everybody = Cohort(CLIENTS)
    adjusted = everybody.subset("client != 'di'").glm("ill ~ age + client", "binomial")
    with pytest.raises(DataError, match="levels that the fit has seen"):
        adjusted.validate(everybody.subset("client == 'di'"))
    with pytest.raises(ArgumentError, match="needs the column"):
        fit.validate(Cohort(["cy"], {"age": float}))
    with pytest.raises(ArgumentError, match="use predict"):
        fit.validate(own)


def test_weights_that_are_trials_stay_so(federation):
    cohort, rows = Cohort(["cy"]), TRIAL[TRIAL.client == "cy"]
    fit = cohort.glm("ill ~ age", "binomial", weights="centre", cov_type="nonrobust")
    x = sm.add_constant(FAMILIES["binomial"].link(fit.predict(rows)))
    expected = sm.GLM(rows.ill * 1.0, x, FAMILIES["binomial"], var_weights=rows.centre).fit()
    assert_figures(fit.validate().loc["cy"], "slope", expected)


def test_a_client_without_cases_still_has_its_means(federation):
    fit, rows = Cohort(["cy"]).glm("ill ~ age", "binomial"), TRIAL.query("client == 'di' and ~ill")
    row = fit.validate(Cohort(["di"], where="not ill")).loc["di"]
    assert [row.observed, row.expected] == pytest.approx([0, fit.predict(rows).mean()])
    assert row[["concordance", "calibration_intercept"]].isna().all()


def test_closed_sites_compare_people_only_within_each(sites, cohort):
    for site in sites:
        site.rule(min_people=5)
    fit = cohort.cox("age + dose", duration="months", event="died")
    table, rows = fit.validate(), ROWS.assign(score=fit.predict(TRIAL))
    expected = [concordance(own, "months", "died", within=["site"]) for own in parts(rows).values()]
    assert table.concordance.tolist() == pytest.approx(expected)
    assert "only within each site" in str(table)


def test_a_site_that_answers_for_no_single_client_is_in_the_overall_row(sites, federation):
    sites[0].rule(min_clients=2)
    fit = Cohort(CLIENTS[:2]).cox("age + dose", duration="months", event="died")
    table = fit.validate()
    assert table.rows.isna().tolist() == [True, True, False]
    assert "ada, bo: No figures." in str(table)
    assert "min_clients" in str(table)


def test_leaving_one_closed_site_out_with_a_client_too_small_to_tell(sites, spread):
    random = np.random.default_rng(2)
    rows = pd.DataFrame({"x": random.uniform(-2, 2, 900)})
    rows["y"] = (rows.x + random.logistic(size=900) > 0) * 1
    rows.loc[753:, "x"] = np.nan
    cohort = spread(rows)
    for site in sites:
        site.rule(min_people=5)
    first, second, third = cohort._clients
    fit = cohort.subset(f"client == '{first}'").glm("y ~ x", "binomial")
    table, own = fit.validate(cohort.subset(f"client != '{first}'")), rows[450:750]
    assert table.index.tolist() == [second, third, "overall"]
    score = fit.params["Intercept"] + fit.params["x"] * own.x
    for name in (second, "overall"):
        assert table.concordance[name] == pytest.approx(roc_auc_score(own.y, score))
        assert_figures(table.loc[name], "slope", sm.Logit(own.y, sm.add_constant(score)).fit())
    assert table.loc[third].isna().all()
    assert f"{third}: No figures." in str(table)
    assert "overall: Any rows without a value" in str(table)
    assert f"{second},300," in table.to_csv()
