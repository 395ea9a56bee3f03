"""Under `min_people`, no weight, prediction, entry or client shows one person."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from fedexec import ComputationError, PolicyError
from fedexec.site_stats.request import Factor
from fedexec.site_stats.steps import step_of
from fedexec.stats import Cohort
from fedexec.stats.query import _computation
from fedexec.stats.weights import weighted
from tests.stats.study import CLIENTS, TRIAL

SIZE = 300
PLACE = np.arange(SIZE)


@pytest.fixture(autouse=True)
def five_people(sites):
    for site in sites:
        site.rule(min_people=5)


def people(**changes):
    """The first is alone at 71, with seven who are older."""
    random = np.random.default_rng(0)
    rows = {"age": random.uniform(40, 70, SIZE), "income": random.normal(5000, 900, SIZE)}
    rows |= {"ill": random.random(SIZE) < 0.5, "days": random.exponential(900, SIZE)}
    rows["age"][:8] = range(71, 79)
    return pd.DataFrame(rows).assign(**{"place": PLACE, **changes})


def totals(cohort, column, weights):
    """What a site sends for a weighted table of one column: each value's rows, and its sum."""
    is_level = isinstance(cohort._kinds[column], list)
    factors = [Factor(value=["column", column], category=is_level)]
    query = weighted(cohort._query("describe"), weights).about(factors=factors)
    sums = query.sums(query.means() * 0)
    return sums.rows[0, 1:], sums.total[0, 1:]


@pytest.mark.parametrize(
    "weights",
    [
        "place > 0",
        "abs(age - 71)",
        "1 + exp(-9000 * (age - 71) ** 2)",
        "age + 0.001 * exp(-9000 * (age - 71) ** 2)",
        "1 - 0.999 * exp(-9000 * (age - 71) ** 2)",
        "fillna(gap, 2)",
    ],
)
def test_a_weight_for_one_person_does_not_show_beside_the_plain_answer(ward, weights):
    cohort = ward(people(gap=np.where(PLACE, 1, np.nan)))
    assert cohort.glm("income ~ 1").nobs == SIZE
    assert cohort.glm("income ~ 1", weights=weights).nobs <= SIZE - 5


@pytest.mark.parametrize("weights", ["exp(-place / 0.5)", "1e-9 + exp(-9 * (age - 71) ** 2)"])
def test_a_mean_by_steep_weights_is_nobodys_value(ward, weights):
    rows = people()
    try:
        count, total = totals(ward(rows), "income", weights)
    except PolicyError as error:
        assert "withheld everybody, because" in str(error)
    else:
        assert count < SIZE
        assert total < 1e-3 * rows.income[0]


@pytest.mark.parametrize(
    "ask",
    [
        lambda cohort, weights: cohort.describe(weights=weights),
        lambda cohort, weights: cohort.glm("income ~ 1", weights=weights),
        lambda cohort, weights: cohort.cox("age", duration="days", event="ill", weights=weights),
        lambda cohort, weights: cohort.kaplan_meier("days", "ill", weights=weights),
    ],
)
def test_a_condition_for_one_person_inside_a_weight_is_refused(ward, ask):
    with pytest.raises(PolicyError, match="condition on age inside some arithmetic"):
        ask(ward(people()), "age + (age == 71)")


@pytest.mark.parametrize("weights", ["1 + (place < 10)", "age + (place < 10)"])
def test_a_weight_does_not_meet_a_rare_value_in_one_person(ward, weights):
    """Ten have the weight and twenty have a debt, and only one has both."""
    owes = (PLACE >= 9) & (PLACE < 29)
    rows = people(debt=lambda rows: rows.income * owes, kind=np.where(owes, "owes", "free"))
    assert totals(ward(rows), "debt", weights)[0] < SIZE
    assert totals(ward(rows), "kind", weights)[0][0] < SIZE
    assert ward(rows).glm("debt ~ 1", weights=weights).nobs < SIZE


def test_slight_weights_are_a_condition_like_any_other(ward):
    cohort = ward(people(slight=lambda rows: rows.age * np.where(PLACE <= 100, 1, 1e-9)))
    assert cohort.subset("place < 100").glm("income ~ 1").nobs == 100
    assert cohort.glm("income ~ 1", weights="slight").nobs <= SIZE - 5


def test_two_predictions_do_not_differ_by_one_person(ward):
    def used(limit):
        weights = ["linear", 0, 1, ["column", "age"], 5, ["<", ["column", "place"], limit]]
        query = cohort._query("describe").about(weights=weights)
        query.means()
        return query.header.used

    cohort = ward(people())
    assert (used(100), used(101) <= SIZE - 5) == (SIZE, True)


def test_a_steep_prediction_from_another_cohort_shows_nobody(ward):
    """Its weights are 1 for all but the first person, whom it gets wrong."""
    random, near = np.random.default_rng(1), np.linspace(-0.1, 0.1, SIZE)
    steep = pd.DataFrame({"x": near, "ill": random.random(SIZE) < 1 / (1 + np.exp(-40 * near))})
    fit = ward(steep).glm("ill ~ x", "binomial")
    rows = people(x=lambda rows: np.where(rows.ill, 1, -1) * np.where(PLACE, rows.age / 50, -0.01))
    for estimand in ("ate", "att"):
        weights = fit.propensity_weights(estimand, stabilized=True)
        assert ward(rows).glm("income ~ 1", weights=weights).nobs < SIZE
    assert fit.validate(ward(rows)).expected.isna().all()


def test_long_odds_cost_nobody_where_the_weights_cap_them(ward):
    random = np.random.default_rng(1)
    rows = people(x=random.normal(size=SIZE))
    rows["ill"] = random.random(SIZE) < 1 / (1 + np.exp(-rows.x))
    rows.loc[0, ["x", "ill"]] = -5.5, True
    cohort = ward(rows)
    fit = cohort.glm("ill ~ x", "binomial")
    assert cohort.glm("income ~ ill", weights=fit.propensity_weights("overlap")).notes == []
    assert cohort.glm("income ~ ill", weights=fit.propensity_weights("ate")).notes


def test_a_propensitys_terms_are_not_set_beside_earlier_counts(ward):
    rows = people(smoker=PLACE < 40, treated=PLACE % 2 == 0)
    cohort = ward(rows)
    assert len(cohort.subset("treated and place < 42")) == 21
    weights = cohort.glm("treated ~ age + smoker", "binomial").propensity_weights()
    assert cohort.glm("income ~ treated", weights=weights).notes == []


@pytest.mark.parametrize("weights", ["1e-6 * age + heavy", "1 + heavy / 1000"])
def test_a_curve_does_not_show_when_each_heavy_person_had_the_event(ward, weights):
    """Six are far apart in time. In a run of five, each would make a step of their own."""
    rows = people(days=PLACE + 1.0, ill=PLACE < 240, heavy=1.0 * (PLACE % 40 == 20) * (PLACE < 240))
    steps = -np.diff(ward(rows).kaplan_meier("days", "ill", weights=weights).survival, prepend=1)
    assert len(steps) == 240
    assert np.ptp(steps) < 1e-9


def test_weighted_and_late_curves_and_quartiles_are_close_to_the_exact_ones(federation, sites):
    def ask():
        cohort = Cohort(CLIENTS, {"age": float, "days": float, "died": bool})
        curves = [
            cohort.kaplan_meier("days", "died", times=[100, 200, 400, 600], **option)
            for option in ({"weights": "age"}, {"entry": "days / 2 * (age > 60)"})
        ]
        return curves, cohort.describe(weights="age").loc["days", ["25%", "50%", "75%"]]

    curves, quartiles = ask()
    for site in sites:
        site.rule()
    exact_curves, exact_quartiles = ask()
    for curve, exact in zip(curves, exact_curves):
        np.testing.assert_allclose(curve.survival, exact.survival, atol=0.04)
        assert exact.survival.between(curve.lower, curve.upper).all()
        assert "grouped people's times" in repr(curve)
    ranks = np.sort(TRIAL.days).searchsorted([quartiles, exact_quartiles])
    np.testing.assert_allclose(*ranks, atol=15)
    assert not np.isin(quartiles, TRIAL.days).any()


@pytest.mark.parametrize("option", [{"entry": "entry"}, {"strata": "pair"}])
def test_a_model_does_not_rest_on_one_pair_at_risk_together(ward, option):
    rows = people(days=PLACE + 1.0, entry=np.where(PLACE == 1, 0, PLACE + 0.5), ill=True)
    rows["pair"] = [f"p{place:03}" for place in PLACE.clip(1)]
    with pytest.raises(PolicyError, match="withheld everybody"):
        ward(rows).cox("income", duration="days", event="ill", **option)


def crossing(count):
    """Only so many people, from the fortieth down, are in both `a` and `b`."""
    return people(a=PLACE < 40, b=(40 - count <= PLACE) & (PLACE < 90))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("numbers", ["age", "age + income"])
@pytest.mark.parametrize("count", [1, 4])
def test_a_covariance_does_not_give_the_predictions_of_a_few_in_two_levels(
    ward, family, numbers, count
):
    """Its inverse has their sum, and each further model would give one more of their values."""
    fit = ward(crossing(count)).glm(f"ill ~ a + b + {numbers}", family)
    assert np.linalg.inv(fit.cov_params())[1, 2] == pytest.approx(0, abs=1e-9)
    assert fit.nobs == SIZE - count


def test_a_number_of_two_values_has_two_levels(ward):
    """Of the first forty only one has the commoner value, and the others can be taken away."""
    rows = people(a=PLACE < 40, b=1.0 * ((PLACE > 0) & (PLACE < 90)))
    fit = ward(rows).glm("ill ~ a + b + age + income", "poisson")
    of_all, _, of_others = np.linalg.inv(fit.cov_params())[1, :3]
    assert of_all == pytest.approx(of_others)
    assert fit.nobs == SIZE - 1


@pytest.mark.parametrize("term", ["b:age", "I(b * age)"])
def test_a_linear_model_does_not_give_a_slopes_value_of_someone_alone_in_two_levels(ward, term):
    fit = ward(crossing(1)).glm(f"income ~ a + {term}")
    assert np.linalg.inv(fit.cov_params())[1, -1] == pytest.approx(0, abs=1e-9)
    assert fit.nobs == SIZE - 1


def test_coxs_model_does_not_give_the_hazard_of_someone_alone_in_two_levels(ward):
    """A site sends the sum of each two terms' products, by risk and by hazard so far."""
    assert ward(crossing(1)).cox("a + b", duration="days", event="ill").nobs == SIZE - 1


@pytest.mark.parametrize(
    ("count", "formula", "family"),
    [
        (5, "ill ~ a + b + age + income", "binomial"),
        (1, "income ~ a + b + age", "gaussian"),
        (1, "income ~ a + I(1 * b) + c * age", "gaussian"),
    ],
)
def test_two_levels_cost_nobody_if_enough_have_both_or_only_their_count_leaves(
    ward, count, formula, family
):
    rows = crossing(count).assign(c=PLACE % 2 == 0)
    assert ward(rows).glm(formula, family).notes == []


def test_a_spline_does_not_isolate_the_oldest(ward):
    rows = people()
    rows.loc[:7, "age"] = [95, *[60] * 7]
    with pytest.raises(ComputationError, match="stood out"):
        ward(rows).glm("income ~ cr(age, knots=[40, 55, 70, 80, 90, 95])")


def test_a_client_of_two_is_in_no_figure_of_its_own(federation, sites):
    rows = people(id=PLACE)
    parts = np.split(PLACE, [2, 3, 4, 5, 6, 7, 100, 200])
    clients = [f"tiny-{number}" for number in range(len(parts))]
    for client, part in zip(clients, parts):
        sites[0].hold(client, rows.iloc[part])
    sites[0].declare({"income": {"type": "number"}})
    cohort = Cohort(clients)
    # The five clients of one person blend.
    assert cohort.glm("income ~ 1", random="client").nobs == SIZE - 2
    fit = cohort.glm("income ~ client")
    assert [client in "".join(fit.params.index) for client in clients] == [False] * 7 + [True] * 2
    with pytest.raises(PolicyError, match="withheld everybody"):
        cohort.subset("client == 'tiny-0'").glm("income ~ 1")


def test_each_client_cannot_have_bins_of_its_own(federation, sites):
    """The bins that are checked are those that are counted, whichever client brought them."""
    query = Cohort(["ada", "bo"], where="client is not None")._query("histogram")
    request = query.about(factors=[Factor(value=["column", "dose"])]).request("bins")
    step, top = step_of(request), TRIAL.dose[:300].max()
    ask = _computation(request.to_json(), step.size, each=True)
    _, counts, marks = step.unpack(ask(["ada", "bo"], [[0, 0, 0, 1e9], [1, 0, top - 1e-9, 1e9]]))
    assert (counts[0], marks.hidden[0, 0]) == (0, 1)


def test_a_group_of_risk_with_one_case_shares_it(ward):
    random = np.random.default_rng(2)
    rows = people(x=np.linspace(-3, 3, SIZE))
    rows["ill"] = (random.random(SIZE) < 1 / (1 + np.exp(-rows.x))) & (rows.x > -0.7)
    rows.loc[0, "ill"] = True
    groups = ward(rows).glm("ill ~ x", "binomial").validate().calibration
    cases = groups.weight * groups.observed
    chance = smf.glm("I(1 * ill) ~ x", rows, family=sm.families.Binomial()).fit().predict()
    ends = groups.weight.cumsum().astype(int).tolist()
    assert rows.ill[: ends[0]].sum() == 1
    assert cases[0] != pytest.approx(1, abs=0.1)
    assert [cases[0] + cases[1], cases[2]] == pytest.approx(
        [rows.ill[: ends[1]].sum(), rows.ill[ends[1] :].sum()]
    )
    np.testing.assert_allclose(groups.expected, [x.mean() for x in np.split(chance, ends[:-1])])


def test_sites_with_and_without_the_rule_work_together(federation, sites):
    sites[1].rule()
    cohort = Cohort(CLIENTS, {"age": float, "days": float, "died": bool, "ill": bool})
    rows = TRIAL.assign(y=1 * TRIAL.ill, site=TRIAL.client.replace("bo", "ada"))
    fit = cohort.glm("ill ~ age", "binomial")
    chance = smf.logit("y ~ age", rows).fit(disp=False).predict()
    w, weights = 1 / np.where(rows.y, chance, 1 - chance), fit.propensity_weights()
    expected = smf.wls("days ~ y", rows, weights=w).fit(cov_type="HC0")
    np.testing.assert_allclose(cohort.glm("days ~ ill", weights=weights).bse, expected.bse, 1e-6)
    assert "within each site" in repr(fit.validate())
    late = {"duration": "days", "event": "died", "entry": "days / 4"}
    cox = cohort.cox("age", **late)
    own = sm.PHReg(rows.days, rows[["age"]], rows.died, rows.days / 4, pd.factorize(rows.site)[0])
    assert cox.params["age"] == pytest.approx(own.fit().params[0])
    assert "its own survival curve" in repr(cox.check_ph())
    curve = cohort.kaplan_meier(**late, weights=weights)
    assert curve.events.sum() == rows.died.sum()
    assert "grouped" in repr(curve.median_survival())
