"""One approval covers a cohort's statistics, and nothing beyond them."""

import json

import numpy as np
import pytest

import fedexec
from fedexec import ArgumentError
from fedexec.policy.rules import STATISTICS
from fedexec.site_stats.request import Factor
from fedexec.stats import Cohort
from fedexec.stats.query import Query
from tests.consent.sites import COLUMNS, PATIENTS, listed, refusal, shown

EDGES = [0, 60, 200]
AGE = ["column", "age"]
ADULTS = PATIENTS[PATIENTS.age >= 40]


def approve(clinic, federation, *programs, **options):
    proposal = federation.propose(list(programs), title="A study", **options)
    assert not clinic.review("approve", proposal.id).err
    return proposal


def test_one_approval_covers_every_method_and_subgroup_until_it_is_revoked(
    clinic, federation, cohort
):
    older = cohort.subset("sex == 'f'").subset("age >= 55")
    questions = [
        cohort.describe,
        lambda: cohort.describe(by="sex"),
        lambda: cohort.glm("died ~ age + sex", "binomial"),
        lambda: cohort.cox("age + sex", duration="days", event="died", strata="client"),
        lambda: cohort.kaplan_meier("days", "died", by="sex"),
        lambda: cohort.log_rank("days", "died", by="sex", strata="client"),
        lambda: older.histogram("age", EDGES),
    ]
    proposal = federation.propose([cohort], title="Cholesterol")
    assert (proposal.status(), proposal.fingerprints) == ({"north": "pending"}, [])
    assert all(f"review as {proposal.id}" in refusal(ask) for ask in questions)
    clinic.review("approve", proposal.id)
    assert proposal.status() == {"north": "approved"}

    slope = cohort.glm("chol ~ age").params["age"]
    assert slope == pytest.approx(np.polyfit(ADULTS.age, ADULTS.chol, 1)[0])
    *_, counts = [ask() for ask in questions]
    women = ADULTS.query("sex == 'f' and age >= 55")
    assert counts.tolist() == np.histogram(women.age, EDGES)[0].tolist()

    clinic.review("revoke", proposal.id)
    assert all("revoked its approval" in refusal(ask) for ask in questions)
    assert listed(clinic) == {proposal.id: "revoked"}


def test_nothing_beyond_the_cohort_is_covered(clinic, connect, federation):
    where = "sex == 'f' and age >= 40"
    cohort = Cohort(["ward"], COLUMNS, where=where)
    approve(clinic, federation, cohort, statistics=["histogram", "describe"])
    fewer = Cohort(["ward"], {"age": float, "sex": ["f", "m"]}, where="age >= 40 and sex == 'f'")
    assert fewer.histogram("age", EDGES).sum() == (ADULTS.sex == "f").sum()

    for columns, condition in [
        ({**COLUMNS, "postcode": float}, where),
        ({**COLUMNS, "died": float}, where),
        ({**COLUMNS, "sex": ["m", "f"]}, "sex == 'm' and age >= 40"),  # It travels the same.
        (COLUMNS, None),
        (COLUMNS, "age >= 40"),
        (COLUMNS, f"({where}) or chol > 200"),
        (COLUMNS, f"not ({where})"),
        (COLUMNS, f"({where}) is None"),
    ]:
        assert "has not approved" in refusal(Cohort(["ward"], columns, where=condition).describe)
    assert "has not approved" in refusal(cohort.glm, "chol ~ age")
    connect(clinic, name="rival")
    assert "has not approved" in refusal(cohort.describe)


def test_describe_cannot_do_the_work_of_a_model(clinic, federation, cohort):
    approve(clinic, federation, cohort, statistics=["describe"])

    def sums(tree):
        query = Query("describe", ["ward"], cohort._kinds, cohort._where)
        return query.about(factors=[Factor(value=tree)]).means()

    assert sums(AGE)[0, 1] == pytest.approx(ADULTS.age.mean())
    assert "has not approved" in refusal(sums, ["*", AGE, ["column", "chol"]])


@pytest.mark.parametrize(
    ("columns", "where", "message"),
    [
        ({"age": "number"}, AGE, "must be a condition"),  # Within an "and", any age would pass.
        ({"age": "number"}, [">", ["column", "postcode"], 0], "do not fit together"),
        ({"age": "number"}, ["eval", "1"], "does not know"),
        ({"age": "text"}, None, "a type or its levels"),
    ],
)
def test_the_site_checks_a_cohort_itself(clinic, federation, cohort, columns, where, message):
    cohort._kinds, cohort._where = columns, where
    with pytest.raises(ArgumentError, match=message):
        federation.propose(cohort, title="Crafted")
    assert not listed(clinic)


@pytest.mark.parametrize("statistics", [["mean"], [], "glm", [["glm"]]])
def test_the_methods_must_be_known(federation, cohort, statistics):
    with pytest.raises(ArgumentError, match="statistics must list some of describe, histogram"):
        federation.propose(cohort, title="A study", statistics=statistics)


def test_the_same_cohort_is_the_same_study(federation, cohort):
    def named(program, statistics=None):
        return federation.propose(program, title="A study", statistics=statistics).id

    assert named(cohort) == named([cohort, cohort], STATISTICS[::-1])
    assert len({named(cohort), named(cohort, ["glm"]), named(cohort.subset("died"))}) == 3


def test_review_says_what_is_true_under_the_rules(clinic, federation, cohort):
    proposal = federation.propose({"adults": cohort}, title="A study", statistics=["glm", "cox"])
    text = shown(clinic, proposal.id)
    for words in (
        "> Programs: adults",
        "age: a number",
        "sex: one of 'f', 'm'",
        "Only the rows where age >= 40",
        "glm: linear, logistic",
        "fewer than 5 people are withheld",
        "For cox, only totals over the whole period leave",
        "Any subgroup",
        "Any formula",
    ):
        assert words in text
    assert not any(word in text for word in ("postcode", "kaplan_meier", "can be one person's"))

    clinic.rule(min_people=False)
    text = shown(clinic, proposal.id)
    assert "sums for each time of an event, which can be one person's values" in text
    assert "are withheld" not in text


def test_names_and_levels_stay_text(clinic, federation):
    name = "a\x1b[2J\n\nWarnings\n  - None.\u202e"
    cohort = Cohort(["ward"], {name: [name, "b"]}, where=f"Q({name!r}) == {name!r}")
    refusal(cohort.describe)
    (kept,) = listed(clinic)
    proposal = federation.propose(cohort, title="A study")
    for words in (["show", kept], ["show", proposal.id], ["audit", kept]):
        lines = clinic.review(*words).out.split("\n")
        assert all(map(str.isprintable, lines))
        assert "  - None." not in lines
        assert lines.count("Warnings") == (words[0] == "show")


def test_one_approval_of_a_refused_question_covers_all_its_steps_and_no_other(clinic, cohort):
    message = refusal(cohort.glm, "I(chol / age) ~ 1")
    (ratio,) = listed(clinic)
    assert 'federation.propose([cohort], title="...")' in message
    assert f"`fedexec review show {ratio}`" in message
    refusal(cohort.glm, "died ~ age * sex + log(chol)", "binomial")
    (model,) = listed(clinic).keys() - {ratio}
    assert "(a refused glm)" in clinic.review("list").out
    assert "glm of I(chol / age) ~ 1 (gaussian), where age >= 40" in shown(clinic, ratio)
    assert "glm of died ~ age + sex + age:sex + log(chol) (binomial)" in shown(clinic, model)
    assert "Any formula" not in shown(clinic, model)

    clinic.review("approve", model)
    assert len(cohort.glm("died ~ age * sex + log(chol)", "binomial").params) == 5
    assert listed(clinic) == {ratio: "pending", model: "approved"}
    assert "has not approved" in refusal(cohort.glm, "died ~ age + sex + log(chol)", "binomial")


def test_a_private_histogram_is_covered_and_still_under_the_rules(clinic, federation, cohort):
    def private(of=cohort):
        return of.histogram("age", EDGES, privacy=fedexec.Privacy(1, 0))

    approve(clinic, federation, cohort)
    assert "rule min_people" in refusal(private)
    clinic.rule(min_people=False)
    assert private().round().tolist() == np.histogram(ADULTS.age, EDGES)[0].tolist()
    assert clinic.audited("question")[-1]["question"] == (
        "histogram of age, with the bins [0, 60, 200], where age >= 40, as a private sum"
    )
    message = refusal(private, Cohort(["ward"], COLUMNS))
    assert "has not approved" in message
    assert "federation.propose([cohort], " in message


def test_under_a_budget_a_cohort_is_said_to_run_its_private_histograms(clinic, federation, cohort):
    clinic.rule(budget={"epsilon": 8, "delta": 1e-6})
    clinic.review("budget", "--start")
    proposal = federation.propose(cohort, title="A study")
    page = shown(clinic, proposal.id)
    for text in (page, clinic.review("approve", proposal.id).err, proposal.notes()["north"]):
        assert "only the cohort's private histograms will run" in text
        assert "will refuse it" not in text
    assert "histogram: the count in each bin leaves. Noise is added first." in page
    assert "Refused for as long as this site has a budget: describe, glm" in page
    assert not any(words in page for words in ("glm:", "describe:", "coefficients"))
    assert len(cohort.histogram("age", EDGES, privacy=fedexec.Privacy(1, 5))) == 2
    assert "rule budget" in refusal(cohort.describe)

    models = federation.propose(cohort, title="Models", statistics=["glm"])
    assert "The rule budget will refuse it" in shown(clinic, models.id)


def test_the_log_has_each_question_once(clinic, federation, cohort):
    refusal(cohort.subset("age <= 50").describe)
    proposal = approve(clinic, federation, cohort)
    for _ in range(2):
        cohort.glm("died ~ age", "binomial")
    for edges in ([0, 60, np.inf], [0, 65.5, np.inf]):
        cohort.subset("age <= 71").histogram("age", edges)
    cohort.kaplan_meier("days", "died", by="sex")

    questions, calls = clinic.audited("question"), clinic.audited("call")
    assert [line["question"] for line in questions] == [
        "describe of age, chol, sex, days, died, where age >= 40 and age <= 50",
        *["glm of died ~ age (binomial), where age >= 40"] * 2,
        "histogram of age, with the bins [0, 60, inf], where age >= 40 and age <= 71",
        "histogram of age, with the bins [0, 65.5, inf], where age >= 40 and age <= 71",
        "kaplan_meier, with the duration days, the event died, by sex, where age >= 40",
    ]
    steps = [sum(call["asked"] == line["request"] for call in calls) for line in questions]
    assert sum(steps) == len(calls)
    assert steps[1] == steps[2] > 3
    assert clinic.log.read_text().count("died ~ age") == 2
    assert not clinic.audited("start")

    text = clinic.review("audit", proposal.id).out
    assert [line["question"] in text for line in questions] == [False] + [True] * 5
    assert text.count('from "lab": ok') == 5
    _, refused, ran, *_ = clinic.review("audit").out.splitlines()
    assert (refused.split()[2:6], ran.split()[2:6]) == (list("0100"), list("5000"))
    assert "grouped" in calls[-1]["withheld"]
    assert text.count("Withheld: single values and times, which were grouped") == 1
    assert "There is no study" in clinic.try_review("audit", "0" * 12).err
    assert "postcode" not in json.dumps(questions)


def test_a_question_that_begins_in_the_middle_is_recorded(clinic, federation, cohort):
    approve(clinic, federation, cohort)
    query = Query("describe", ["ward"], cohort._kinds, cohort._where)
    query.about(factors=[Factor(value=AGE)]).ask("ranks", [0, 100] * 6)
    assert [line["question"] for line in clinic.audited("question")] == [
        "describe of age, where age >= 40"
    ]
