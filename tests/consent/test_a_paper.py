"""All that a paper asks for runs at a closed site under one approval, and is audited in words."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

from fedexec.stats import Cohort
from tests.consent.sites import COLUMNS, PATIENTS, refusal, shown
from tests.stats.study import forget_answers

WARDS = ["ward", "annex"]
ROWS = PATIENTS.assign(client=np.repeat(WARDS, [250, 150]), y=1 * PATIENTS.died)
ROWS = ROWS.assign(male=1 * (ROWS.sex == "m"), start=ROWS.days // 4)
ADULTS = ROWS[ROWS.age >= 40]
FOLLOWED = {"duration": "days", "event": "died"}


@pytest.fixture
def cohort(clinic, connect):
    forget_answers(clinic.state)
    clinic.hold(PATIENTS[:250])
    PATIENTS[250:].to_csv(clinic.data / "annex.csv", index=False)
    connect(clinic)
    yield Cohort(WARDS, COLUMNS, where="age >= 40")
    (clinic.data / "annex.csv").unlink()
    clinic.hold(PATIENTS)


@pytest.fixture
def approve(clinic, cohort, federation):
    def approved(proposed=cohort, **options):
        proposal = federation.propose(proposed, title="A paper", **options)
        clinic.review("approve", proposal.id)
        return proposal.id

    return approved


def asked(clinic, ask):
    """The questions that a call adds to the audit log."""
    clinic.log.write_text("")
    ask()
    return [line["question"] for line in clinic.audited("question")]


def by_method(cohort):
    """A call of each new method and option, by the method whose approval it needs."""
    weighted, late = {"weights": "chol"}, {"entry": "days // 4"}
    return {
        "describe": [lambda: len(cohort), lambda: cohort.table1("sex", **weighted)],
        "histogram": [lambda: cohort.flow(["chol > 170", "client == 'ward'"])],
        "glm": [
            lambda: cohort.glm("chol ~ age", random="client"),
            lambda: cohort.glm("died ~ fillna(chol, 0) + client", "binomial", cov_type="HC1"),
        ],
        "cox": [
            lambda: cohort.cox("age", **FOLLOWED, strata=["sex", "client"], **weighted, **late)
        ],
        "kaplan_meier": [lambda: cohort.kaplan_meier(**FOLLOWED, **weighted, **late)],
        "log_rank": [lambda: cohort.log_rank(**FOLLOWED, by="sex", **late)],
    }


def test_each_option_needs_the_approval_of_its_method_and_no_other(clinic, cohort, approve):
    approve(statistics=["features"])
    for method, calls in by_method(cohort).items():
        assert all("has not approved" in refusal(call) for call in calls)
        study = approve(statistics=[method])
        clinic.log.write_text("")
        for call in calls:
            call()
        ran = {(line["study"], line["outcome"]) for line in clinic.audited("call")}
        assert ran == {(study, "ok")}


def test_a_weighted_study_is_exact_under_one_approval(clinic, cohort, approve):
    study = approve()
    propensity = cohort.glm(
        "I(sex == 'm') ~ cr(age, knots=[45, 60, 75]) + chol + client", "binomial"
    )
    spline = "cr(age, knots=[60], lower_bound=45, upper_bound=75)"
    formula = f"male ~ 0 + {spline} + chol + I(1 * (client == 'ward'))"
    chance = smf.logit(formula, ADULTS).fit(disp=False).predict()
    w, weights = 1 / np.where(ADULTS.male, chance, 1 - chance), propensity.propensity_weights()

    table = cohort.describe("sex", weights=weights)
    men = ADULTS.male == 1
    assert table["m"].loc["chol", "mean"] == pytest.approx(
        np.average(ADULTS.chol[men], weights=w[men])
    )
    fit = cohort.glm("chol ~ sex", weights=weights)
    expected = smf.wls("chol ~ male", ADULTS, weights=w).fit(cov_type="HC0")
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
    cox = cohort.cox("sex", **FOLLOWED, strata="client", weights=weights)
    assert (fit.notes, cox.notes, cox.nobs, len(cohort)) == ([], [], len(ADULTS), len(ADULTS))
    assert cox.check_ph().p.between(0, 1).all()
    assert {line["study"] for line in clinic.audited("call")} == {study}


def test_a_fits_checks_are_exact_and_end_with_the_approval(clinic, cohort, approve):
    study = approve(statistics=["glm", "cox"])
    fit = cohort.glm("died ~ age + chol", "binomial")
    cox = cohort.cox("age", **FOLLOWED, entry="days // 4", strata="client")
    each, checked = cox.by_client(), fit.validate()
    for client, rows in ADULTS.groupby("client"):
        # There, a row is already at risk at the time of its entry.
        own = sm.PHReg(rows.days, rows[["age"]], rows.died, entry=rows.start + 0.5, ties="efron")
        assert each.estimates.loc[client, "age"] == pytest.approx(own.fit().params[0])
        expected = roc_auc_score(rows.died, fit.predict(rows))
        assert checked.loc[client, "concordance"] == pytest.approx(expected)
    assert not each.notes
    assert "only within each site" in repr(checked)
    clinic.review("revoke", study)
    for check in (fit.validate, fit.by_client, cox.check_ph, cox.validate):
        assert "revoked" in refusal(check)


def test_a_proposals_condition_on_client_promises_nothing(clinic, cohort, approve):
    """A site knows only a client's number in a question, which the researcher chooses."""
    ward = cohort.subset("client == 'ward'")
    text = shown(clinic, approve(ward))
    assert "Only the rows where age >= 40 The methods" in text
    assert [len(ward), len(cohort)] == [(ADULTS.client == "ward").sum(), len(ADULTS)]
    assert "has not approved" in refusal(len, Cohort(WARDS, COLUMNS, where="client == 'ward'"))


def test_the_review_says_where_predictions_go(clinic, approve):
    study = approve(statistics=["glm"])
    stay, leave = "leave only within sums", "single people's predictions and outcomes leave"
    assert [words in shown(clinic, study) for words in (stay, leave)] == [True, False]
    clinic.rule(min_people=False)
    assert [words in shown(clinic, study) for words in (stay, leave)] == [False, True]


def test_the_log_has_each_new_question_once_and_in_words(clinic, cohort, approve):
    approve(Cohort(WARDS, COLUMNS))
    cohort = Cohort(WARDS, COLUMNS)
    assert asked(clinic, lambda: cohort.flow(["chol > 170", "client == 'ward'"])) == [
        "histogram of first_unmet(chol > 170, client == <number 0 in the question>), with the "
        "bins [0, 1, 2, 3]"
    ]
    fit = cohort.glm("died ~ age", "binomial")
    assert set(asked(clinic, fit.by_client)) == {"glm of died ~ age (binomial)"}
    assert {line["clients"] for line in clinic.audited("question")} == {1}
    intercept, slope = smf.logit("y ~ age", ROWS).fit(disp=False).params
    score = f"score({intercept:.4g} {'+-'[int(slope < 0)]} {abs(slope):.4g} * age)"
    ages = Cohort(WARDS, {"age": float, "died": bool})
    (words,) = asked(clinic, lambda: ages.describe("client", weights=fit.propensity_weights()))
    assert words.startswith("describe of age, died, weighted by 1 + exp(")
    assert words.endswith(f"{score}), by client")
