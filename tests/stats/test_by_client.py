"""`Fit.by_client` against statsmodels at each client, and REML by Fisher's scoring."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure

from fedexec import ArgumentError, DataError
from tests.stats.study import CLIENTS, TRIAL


def reml(y, v):
    """The mean, its error, tau² and I², from Viechtbauer's matrices."""
    y, v, tau2 = np.asarray(y), np.asarray(v), 0.0

    def projection(w):
        return np.diag(w) - np.outer(w, w) / w.sum()

    for _ in range(2000):
        p = projection(1 / (v + tau2))
        tau2 = max(0, tau2 + (y @ p @ p @ y - np.trace(p)) / np.trace(p @ p) / 2)
    w, typical = 1 / (v + tau2), (len(y) - 1) / np.trace(projection(1 / v))
    return np.average(y, weights=w), w.sum() ** -0.5, tau2, tau2 / (tau2 + typical)


def assert_pooled(found, fits):
    """`fits` has statsmodels' for each client, with only the terms that it can estimate."""
    params, errors = (pd.DataFrame({n: f[k] for n, f in fits.items()}).T for k in (0, 1))
    for ours, theirs in ((found.estimates, params), (found.errors, errors)):
        np.testing.assert_allclose(ours, theirs.reindex_like(ours), rtol=1e-6)
    for term in params.columns[params.count() > 1]:
        ours = [each[term] for each in (found.params, found.bse, found.tau2, found.i2)]
        expected = reml(params[term].dropna(), errors[term].dropna() ** 2)
        np.testing.assert_allclose(ours, expected, rtol=1e-6)


def at_each(rows, fit):
    fits = {name: fit(own) for name, own in rows.groupby("client")}
    return {name: (each.params, each.bse) for name, each in fits.items()}


def test_a_weighted_model_keeps_its_robust_errors(cohort):
    found = cohort.glm("days ~ age + sex + log(dose)", weights="centre").by_client()

    def fit(rows):
        formula = "days ~ age + sex + I(np.log(dose))"
        return smf.wls(formula, rows, weights=rows.centre).fit(cov_type="HC0")

    names = {"I(np.log(dose))": "log(dose)"}
    assert_pooled(found, {n: [x.rename(names) for x in f] for n, f in at_each(TRIAL, fit).items()})
    assert 0 == found.tau2.min() < found.tau2.max()
    assert "differ no more than by chance" in str(found.summary(found.tau2.idxmin()))
    table, term = found.summary(found.tau2.idxmax()), found.tau2.idxmax()
    weights = 1 / (found.errors[term] ** 2 + found.tau2[term])
    np.testing.assert_allclose(table.share, [*weights / weights.sum(), 1])
    assert table.rows.tolist() == [*TRIAL.client.value_counts()[CLIENTS], len(TRIAL)]


def test_cox(cohort):
    found = cohort.cox("age + dose", duration="months", event="died").by_client()
    fits = at_each(
        TRIAL, lambda r: sm.PHReg(r.months, r[["age", "dose"]], r.died, ties="efron").fit()
    )
    assert_pooled(found, {n: [pd.Series(x, ["age", "dose"]) for x in f] for n, f in fits.items()})


def test_a_client_that_lacks_a_level_gives_the_other_terms(cohort):
    found = cohort.glm("ill ~ age + stage", "binomial").by_client()
    rows = TRIAL.assign(ill=TRIAL.ill * 1)
    assert_pooled(found, at_each(rows, lambda r: smf.logit("ill ~ age + stage", r).fit(disp=0)))
    assert found.summary().clients.to_dict()["stage[T.III]"] == 3
    assert "di: No estimate of stage[T.III]" in str(found.summary("stage[T.III]"))
    assert found.summary("age").attrs["notes"] == []


def test_without_the_reference_level_neither_the_others_nor_the_intercept_are_known(cohort):
    found = cohort.glm("days ~ age + C(stage, Treatment('III'))").by_client()
    assert found.estimates.loc["di"].dropna().index.tolist() == ["age"]
    expected = smf.ols("days ~ age + stage", TRIAL[TRIAL.client == "di"]).fit()
    assert found.estimates.age["di"] == pytest.approx(expected.params.age)


def test_a_client_term_is_left_out_at_each(cohort):
    """Four rows are enough for the two terms that remain."""
    stamps = TRIAL.stamp[TRIAL.client == "di"].nsmallest(5).iloc[-2:].mean()
    rows = TRIAL[(TRIAL.client != "di") | (TRIAL.stamp < stamps)]
    found = cohort.subset(f"client != 'di' or stamp < {stamps}").glm("days ~ dose + client")
    found, fits = found.by_client(), at_each(rows, lambda r: smf.ols("days ~ dose", r).fit())
    assert_pooled(found, {n: [x if n == "ada" else x[1:] for x in f] for n, f in fits.items()})
    assert "No one client can estimate client[T.bo], client[T.cy], client[T.di]." in found.notes
    with pytest.raises(DataError, match="No one client can estimate"):
        found.plot("client[T.bo]")
    with pytest.raises(ArgumentError, match=r"no term 'doses'\. It has dose\."):
        found.plot("doses")


@pytest.mark.parametrize(("rules", "cause"), [({}, "separation"), ({"min_people": 5}, "withheld")])
def test_a_small_client_is_named_and_spoils_nothing(sites, spread, rules, cause):
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"x": random.normal(size=600), "id": range(600)})
    slopes = np.repeat([0.3, 1.5, 1], [300, 200, 100])
    rows["y"] = (rows.x * slopes + random.logistic(size=600) > 0) * 1
    rows.loc[500:502, ["x", "y"]] = [[-1, 0], [0, 0], [1, 1]]
    rows.loc[503:, "x"] = np.nan
    cohort = spread(rows)
    for site in sites:
        site.rule(**rules)
    found = cohort.glm("y ~ x", "binomial").by_client()
    *large, small = found.estimates.index
    rows = rows[:500].assign(client=np.repeat(large, [300, 200]))
    assert_pooled(found, at_each(rows, lambda r: smf.logit("y ~ x", r).fit(disp=0)))
    assert list(found.unfit) == [small]
    assert cause in found.unfit[small]
    assert f"\n{small}: No fit." in str(found)
    assert found.summary("x").to_csv().splitlines()[-1].startswith("pooled,500,")
    axes = found.plot("x", Figure().add_subplot())
    ends = np.exp(found.summary("x").iloc[:, [1, 5, 6]].to_numpy())
    texts = ["{:.2f} ({:.2f} to {:.2f})".format(*row) for row in ends]
    assert [text.get_text() for text in axes.texts[1:]] == [*texts[:2], "no estimate", texts[3]]
    assert 1 in axes.get_xticks()


def test_one_client_is_its_own_pool_and_none_is_an_error(cohort):
    fit = cohort.subset("client == 'cy'").glm("days ~ age")
    found = fit.by_client()
    np.testing.assert_allclose([found.params, found.bse], [fit.params, fit.bse])
    assert found.tau2.isna().all()
    with pytest.raises(DataError, match="no answer at any one client"):
        cohort.cox("client", duration="days", event="died").by_client()
