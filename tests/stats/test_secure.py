"""With `secure=True` the answers are the same, and no site's own sums arrive."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedexec
from fedexec import ArgumentError, DataError, PolicyError
from fedexec.executors.strategies import residues, secure_sums
from fedexec.executors.strategies.composing import FederatedComposingStrategy
from tests.consent.sites import command
from tests.stats.study import CLIENTS, TRIAL

COLUMNS = {"age": float, "dose": float, "months": float, "sex": ["female", "male"]}
COLUMNS |= {"ill": bool, "died": bool}


@pytest.fixture
def secure(federation):
    return fedexec.stats.Cohort(CLIENTS, COLUMNS, secure=True)


def summed(*parts):
    encoded = [residues.encode(np.array(part, float)) for part in parts]
    total = encoded[0]
    for other in encoded[1:]:
        total = list(map(secure_sums.add, total, other, residues.MODULI))
    return residues.decode(total)


def test_floats_add_up_to_their_exact_sum():
    random = np.random.default_rng(0)
    parts = random.normal(size=(5, 2000)) * 10.0 ** random.integers(-40, 59, (5, 2000))
    parts[:, 0], parts[:, 1] = [1e50, 1, -1e50, 0, 0], [0, -0.0, 0, 0, 0]
    np.testing.assert_allclose(summed(*parts), list(map(math.fsum, parts.T)), rtol=1e-15)


@pytest.mark.parametrize(
    "parts", [(np.nan, 1), (np.inf, -np.inf), (1e61, -1e61), (1e60, 1e60), (1e-45, 0), (-1e-300, 0)]
)
def test_a_total_that_does_not_fit_is_nan_and_spoils_no_other(parts):
    np.testing.assert_array_equal(summed(*([part, 2] for part in parts)), [np.nan, 4])


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_a_regression_is_statsmodels(sites, rpc_mode):
    with fedexec.connect([site.address for site in sites], rpc_mode=rpc_mode):
        cohort = fedexec.stats.Cohort(CLIENTS, COLUMNS, secure=True).subset("age > 20")
        fit = cohort.glm("ill ~ age + sex", "binomial", cov_type="HC0")
    pooled = TRIAL[TRIAL.age > 20].astype({"ill": int})
    expected = smf.glm("ill ~ age + sex", pooled, family=sm.families.Binomial()).fit(cov_type="HC0")
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-7)
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=1e-6)


QUESTIONS = {
    "describe": lambda c: c.describe(by="sex"),
    "histogram": lambda c: c.histogram("age", [0, 40, 60, np.inf]),
    "mixed": lambda c: c.glm("ill ~ age", "binomial", random="client").params,
    "weights": lambda c: (
        c.glm("dose ~ ill", weights=c.glm("ill ~ age", "binomial").propensity_weights()).bse
    ),
    "cox": lambda c: c.cox("age + sex", duration="months", event="died").check_ph(),
    "curves": lambda c: c.kaplan_meier("months", "died", by="sex"),
    "log_rank": lambda c: [c.log_rank("months", "died", by="sex").pvalue],
    "validation": lambda c: c.glm("ill ~ age", "binomial").validate().loc["overall"],
    "features": lambda c: c.features(["age"], "ill").transform(TRIAL),
}


@pytest.mark.parametrize(
    "rules", [{"min_people": 5, "aggregates_only": True}, pytest.param({}, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("question", QUESTIONS)
def test_answers_are_the_plain_ones(sites, secure, question, rules):
    for site in sites:
        site.rule(**rules)
    found = QUESTIONS[question](secure)
    plain = QUESTIONS[question](fedexec.stats.Cohort(CLIENTS, COLUMNS))
    np.testing.assert_allclose(np.array(found, float), np.array(plain, float), rtol=1e-6)


def test_a_step_that_overshoots_the_range_is_taken_back(spread):
    days = np.arange(1, 1201)
    table = pd.DataFrame({"days": days, "x": np.isin(days, [1, 4]) * 1})
    cohort = fedexec.stats.Cohort(spread(table)._clients, secure=True)
    expected = sm.PHReg(days, table[["x"]]).fit(start_params=[6.0]).params
    found = cohort.cox("x", duration="days", event="days > 0").params
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_only_masked_parts_arrive(secure, monkeypatch):
    arrived, run_child = [], FederatedComposingStrategy._run_child

    async def record(*arguments):
        fetched, kept = await run_child(*arguments)
        arrived.append(fetched)
        return fetched, kept

    monkeypatch.setattr(FederatedComposingStrategy, "_run_child", record)
    counts = secure.histogram("age", [0, 50, 100])
    assert counts.tolist() == [(TRIAL.age < 50).sum(), (TRIAL.age >= 50).sum()]
    assert len(arrived) == 3
    for ((remainders, _),) in arrived:
        assert np.isnan(residues.decode(list(map(np.asarray, remainders)))).all()


def test_one_approval_covers_it_and_the_log_has_the_question(sites, secure, federation):
    for site in sites:
        site.rule(approved=[], min_people=5, aggregates_only=True)
    with pytest.raises(PolicyError, match="has not approved"):
        secure.histogram("age", [0, 50, 100])
    proposal = federation.propose(secure, title="Masked")
    for site in sites:
        assert not command("review", "approve", proposal.id, "--state-dir", site.state).code
    assert secure.histogram("age", [0, 50, 100]).sum() == len(TRIAL)
    assert any("age" in line.get("question", "") for line in sites[0].audited())


def test_two_sites_are_too_few(federation):
    with pytest.raises(PolicyError, match="min_secure_workers"):
        fedexec.stats.Cohort(["ada", "cy"], COLUMNS, secure=True).describe()


@pytest.mark.parametrize(
    "ask",
    [
        lambda c: c.describe(by="client"),
        lambda c: c.glm("age ~ sex + client"),
        lambda c: c.subset("client == 'cy'").describe(),
        lambda c: c.glm("age ~ sex").by_client(),
        lambda c: c.histogram("age", [0, 100], privacy=fedexec.Privacy(1.0, 1.0)),
    ],
)
def test_what_would_show_one_site_is_refused(secure, ask):
    with pytest.raises(ArgumentError, match="secure=True"):
        ask(secure)


@pytest.mark.parametrize("scale", ["1e-30", "1e40"])
def test_numbers_that_do_not_fit_are_refused(secure, scale):
    with pytest.raises(DataError, match="Rescale"):
        secure.glm(f"age ~ I(dose * {scale})")
