"""Where people have several rows, an interval is right or there is none."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedexec
from fedexec import DataError
from fedexec.stats import Cohort
from tests.stats.study import declared

COLUMNS = {"x": float, "y": float, "ill": bool, "days": float, "arm": ["a", "b"]}


def make_visits(people=90, each=4):
    random, size = np.random.default_rng(0), people * each
    own = random.normal(size=(3, people)).repeat(each, 1)
    rows = {"id": np.arange(size) // each, "visit": np.arange(size) % each}
    rows |= {"x": own[0] + 0.3 * random.normal(size=size), "arm": np.where(own[2] > 0, "a", "b")}
    rows["y"] = 0.5 * rows["x"] + own[1] + 0.3 * random.normal(size=size)
    rows["ill"] = rows["y"] + random.normal(size=size) > 0
    return pd.DataFrame(rows).assign(days=random.exponential(np.exp(-rows["y"])))


VISITS = make_visits()


@pytest.fixture
def by_visit(sites, federation):
    """Half of the people are at each of two sites, where each visit is another client."""

    def make(rows=VISITS, **rules):
        clients = []
        for (side, visit), part in rows.groupby([rows.id % 2, "visit"]):
            clients.append(f"visit-{side}-{visit}")
            sites[side].hold(clients[-1], part)
            sites[side].declare({name: declared(kind) for name, kind in COLUMNS.items()})
            sites[side].rule(**rules)
        return Cohort(clients, COLUMNS)

    return make


def assert_clustered(fit, formula, rows, family=None):
    model = smf.glm(formula, rows.astype({"ill": float}), family=family)
    expected = model.fit(tol=1e-12, cov_type="cluster", cov_kwds={"groups": rows.id})
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    assert f"clustered by person, over {rows.id.nunique()} people" in repr(fit)


@pytest.mark.parametrize("rules", [{}, {"min_people": 5}])
def test_a_glm_is_clustered_across_a_sites_clients(by_visit, rules):
    cohort = by_visit(**rules)
    assert_clustered(cohort.glm("y ~ x + arm"), "y ~ x + arm", VISITS)
    fit = cohort.glm("ill ~ 0 + x", "binomial")
    assert_clustered(fit, "ill ~ 0 + x", VISITS, sm.families.Binomial())
    assert not fit.notes


@pytest.mark.parametrize(
    ("rules", "strata", "layers"),
    [
        ({}, None, 0 * VISITS.id),
        ({}, "arm", VISITS.arm == "a"),
        ({}, "client", VISITS.id % 2 * 4 + VISITS.visit),
        ({"min_people": 5}, None, VISITS.id % 2),
    ],
)
def test_cox_is_clustered(by_visit, rules, strata, layers):
    fit = by_visit(**rules).cox("x + y", duration="days", event="ill", strata=strata)
    model = sm.PHReg(VISITS.days, VISITS[["x", "y"]], VISITS.ill, strata=layers.to_numpy(int))
    plain = model.fit()
    scores = pd.DataFrame(model.score_residuals(plain.params)).groupby(VISITS.id).sum().to_numpy()
    expected = plain.cov_params() @ scores.T @ scores @ plain.cov_params()
    np.testing.assert_allclose([fit.params, fit.bse**2], [plain.params, np.diag(expected)], 1e-6)


def test_with_ties_each_row_has_its_part_of_efrons_gradient(by_visit):
    rows = VISITS.assign(days=np.ceil(VISITS.days))
    fit = by_visit(rows).cox("x", duration="days", event="ill")
    risk, scores = np.exp(fit.params.iloc[0] * rows.x), 0 * rows.x
    for time in rows.days[rows.ill].unique():
        tied = rows.ill & (rows.days == time)
        for gone in np.arange(tied.sum()) / tied.sum():
            weights = risk * ((rows.days >= time) - gone * tied)
            surplus = tied / tied.sum() - weights / weights.sum()
            scores += surplus * (rows.x - np.average(rows.x, weights=weights))
    plain = sm.PHReg(rows.days, rows[["x"]], rows.ill, ties="efron").fit()
    expected = plain.bse**2 * np.linalg.norm(scores.groupby(rows.id).sum())
    np.testing.assert_allclose(fit.bse, expected, rtol=1e-6)


def test_replicas_do_not_part_a_persons_clients(tmp_path):
    for visit, part in VISITS.groupby("visit"):
        part.to_csv(tmp_path / f"{visit}.csv", index=False)
    with (
        fedexec.LocalCluster(tmp_path, workers=2, person="id") as cluster,
        fedexec.connect(cluster.addresses) as federation,
    ):
        assert_clustered(Cohort(federation.client_ids, COLUMNS).glm("y ~ x"), "y ~ x", VISITS)


def test_what_takes_rows_for_people_says_so_or_is_refused(by_visit):
    cohort = by_visit()
    for table in (cohort.describe(), cohort.histogram("x", [0, 1])):
        assert "several rows, and these figures count each" in repr(table)
    curve = cohort.kaplan_meier("days", "ill")
    np.testing.assert_allclose(curve.survival, sm.SurvfuncRight(VISITS.days, VISITS.ill).surv_prob)
    assert curve[["lower", "upper"]].isna().all(axis=None)
    assert "has no intervals" in repr(curve)
    assert cohort.kaplan_meier("days", "ill", by="client").lower.notna().all()
    with pytest.raises(DataError, match="several rows.*or use cox"):
        cohort.log_rank("days", "ill", by="arm")


def test_too_few_people_to_cluster_by(by_visit):
    with pytest.raises(DataError, match="2 terms need more than the cohort's 2 people"):
        by_visit(VISITS.assign(id=VISITS.id % 2)).glm("y ~ x")


def test_the_only_person_with_several_rows_is_withheld(by_visit):
    """The clustered errors less the plain ones would show that person's residuals."""
    rows = VISITS[(VISITS.visit == 0) | (VISITS.id == 0)]
    fit = by_visit(rows, min_people=5).glm("y ~ x")
    expected = smf.ols("y ~ x", rows[rows.id > 0]).fit()
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse])
    assert "withheld some people" in repr(fit)


def test_someone_who_is_alone_in_two_levels_is_withheld(by_visit):
    rows = VISITS.copy()
    rows.loc[0, "arm"] = {"a": "b", "b": "a"}[rows.arm[0]]
    fit = by_visit(rows, min_people=5).glm("y ~ arm + x")
    assert_clustered(fit, "y ~ arm + x", rows[rows.id > 0])
    assert "withheld some people" in repr(fit)
