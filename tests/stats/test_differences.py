"""Two answers to one researcher never differ by only a few people."""

import contextlib
import itertools
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedexec
from fedexec import DataError, PolicyError
from fedexec.limits import WorkerLimits
from fedexec.policy.disclosure.release import Disclosure
from fedexec.site_stats.request import Factor, Request
from fedexec.site_stats.rows import select
from fedexec.site_stats.service import Answer
from fedexec.site_stats.steps import step_of
from fedexec.stats import Cohort
from tests.stats.study import CLIENTS, TRIAL, declared

KEPT = Path(__file__).with_name("kept") / "answers-v1.sqlite"


def people(size=150, seed=0):
    """The first is the oldest, and the only one without an arm."""
    random = np.random.default_rng(seed)
    rows = {
        "id": range(size),
        "age": random.integers(40, 71, size),
        "ill": random.random(size) < 0.5,
    }
    rows |= {"income": random.normal(5000, 900, size), "arm": random.choice(["a", "b"], size)}
    rows = pd.DataFrame(rows)
    rows.loc[0, ["age", "arm"]] = 71, None
    return rows


def total(cohort):
    fit = cohort.glm("income ~ 1")
    return fit.nobs, fit.nobs * fit.params.iloc[0]


@pytest.fixture(autouse=True)
def five_people(sites):
    sites[0].rule(min_people=5)


def test_the_second_answer_lacks_further_people_and_says_so(ward):
    cohort = ward(rows := people())
    assert total(cohort.subset("age <= 70")) == (149, pytest.approx(rows.income[1:].sum()))
    fit = cohort.glm("income ~ 1")
    assert 141 <= fit.nobs <= 145
    assert "would otherwise differ by only a few people" in repr(fit)


def test_the_same_question_gets_the_same_answer_after_others_and_a_restart(ward, sites):
    cohort = ward(people())
    asked = [cohort.subset(f"age <= {age}") for age in (70, 71)]
    first = [total(each) for each in asked]
    tables = [each.describe(by="ill") for each in asked]
    sites[0].process.kill()
    sites[0].start()
    assert total(cohort.subset("age < 71 or income < 0")) == first[0]
    assert [total(each) for each in reversed(asked)] == first[::-1]
    for each, table in zip(asked, tables):
        pd.testing.assert_frame_equal(each.describe(by="ill"), table, check_exact=True)
    assert total(cohort)[0] < 146


def test_a_difference_of_enough_people_is_exact(ward):
    rows = people().assign(place=np.arange(150))
    cohort = ward(rows)
    assert [total(cohort.subset(f"place >= {n}"))[0] for n in (0, 5, 10)] == [150, 145, 140]


def test_rows_of_one_person_are_one_person(ward):
    rows = pd.concat([people(), *[people()[:1].assign(age=72)] * 9], ignore_index=True)
    cohort = ward(rows)
    assert cohort.histogram("age", [0, 99]).sum() == 159
    assert total(cohort.subset("age < 72"))[0] < 146


@pytest.mark.parametrize("change", ["add", "remove", "correct"])
def test_a_change_to_one_row_does_not_show_where_rows_are_people(ward, sites, change):
    rows = people()
    cohort = ward(rows[1:] if change == "add" else rows).subset("age > 50")
    sites[0].declare({name: {"type": "number"} for name in ("age", "income")}, person="row")
    before, _ = total(cohort)
    if change == "correct":
        rows.loc[0, "income"] += 1
    sites[0].hold(cohort._clients[0], rows[1:] if change == "remove" else rows)
    assert total(cohort)[0] <= before - 4


def test_nor_does_it_show_in_a_small_group(ward, sites):
    rows = people(900)[["id", "income"]].assign(rare=np.arange(900) % 50 == 0)
    cohort = ward(rows)
    sites[0].declare({"income": declared(float), "rare": declared(bool)}, person="row")
    assert cohort.describe(by="rare")[True].loc["income", "count"] == 18
    sites[0].hold(cohort._clients[0], rows[1:])
    assert not cohort.describe(by="rare")[True].loc["income", "count"] > 13


def sums_in(answer):
    """Of income: each that an answer gives, and their total."""
    if isinstance(answer, fedexec.stats.Fit):
        return [answer.nobs * answer.params.iloc[0]]
    row = answer.loc["income"]
    table = row.unstack() if row.index.nlevels > 1 else row.to_frame().T
    sums = (table["count"] * table["mean"]).dropna()
    return [*sums, sums.sum(), *table[["25%", "50%", "75%"]].stack().dropna()]


def incomes_found(site, rows, seed):
    """Asks pairs of ordinary questions, and returns whose income shows in them."""
    random, found = np.random.default_rng(seed), []
    wards = {f"{seed}-alone": rows[:1], f"{seed}-east": rows[1:80], f"{seed}-west": rows[80:]}
    for client, part in wards.items():
        site.hold(client, part)
    columns = {"age": float, "income": float, "ill": bool, "arm": ["a", "b"]}
    site.declare({name: declared(kind) for name, kind in columns.items()})
    conditions = ["age > 0", "age <= 70", "age >= 71", "arm in ['a', 'b']", "income < 9000"]
    questions = [
        lambda cohort: cohort.describe(),
        *(lambda cohort, by=by: cohort.describe(by=by) for by in ("arm", "ill", "client")),
        lambda cohort: cohort.glm("income ~ 1"),
    ]
    for _ in range(6):
        shared = random.choice(["age > 0", "age >= 60", "ill", "not ill", "age >= 69"])
        for condition in random.choice(conditions, 2, replace=False):
            clients = list(wards)[random.choice([0, 0, 0, 1]) :]
            cohort = Cohort(clients, columns, where=str(shared)).subset(str(condition))
            with contextlib.suppress(PolicyError, DataError):
                found += sums_in(questions[random.integers(len(questions))](cohort))
    assert len(found) > 30
    figures = np.array([*found, *(abs(a - b) for a, b in itertools.combinations(found, 2))])
    return [i for i, income in enumerate(rows.income) if np.isclose(figures, income, 1e-11).any()]


@pytest.mark.parametrize(
    ("seed", "income"),
    [
        pytest.param(0, 98_765_432.1, marks=pytest.mark.slow),
        pytest.param(1, 12_345.678, marks=pytest.mark.slow),
        (2, 9_876.543),
    ],
)
def test_a_planted_persons_value_is_in_no_answer_and_no_difference(federation, sites, seed, income):
    rows = people(seed=seed)
    rows.loc[0, "income"] = income
    assert incomes_found(sites[0], rows, seed) == []
    sites[0].rule()
    assert 0 in incomes_found(sites[0], rows, seed)


@pytest.mark.parametrize("pooled_first", [True, False])
def test_the_clients_tables_do_not_add_up_to_all_but_a_few(federation, sites, pooled_first):
    rows = people(300).assign(place=np.arange(300) % 100, client=np.arange(300) // 100)
    rows["lab"] = rows.income.where(rows.place < rows.client.map({0: 70, 1: 60, 2: 1}))
    rows["rare"] = rows.place < rows.client.map({0: 20, 1: 15, 2: 1})
    for number, part in rows.groupby("client"):
        sites[0].hold(f"third-{number}", part)
    columns = {"lab": float, "rare": bool}
    sites[0].declare({name: declared(kind) for name, kind in columns.items()})
    cohort = Cohort([f"third-{number}" for number in range(3)], columns)
    tables = {by: cohort.describe(by) for by in [None, "client"][:: 1 if pooled_first else -1]}
    each = tables["client"].loc["lab"].xs("count", level=1)
    assert abs(tables[None].loc["lab", "count"] - each.sum()) >= 4
    assert tables["client"].loc["rare"].xs("mean", level=1).isna().all()


def test_a_client_at_a_site_that_withholds_nothing_is_exact(federation, sites):
    sites[1].rule(min_people=5)
    cohort = Cohort(CLIENTS, {"stage": ["I", "II", "III", "IV"], "days": float, "died": bool})
    table, curves = cohort.describe(by="client"), cohort.kaplan_meier("days", "died", by="client")
    for client, rows in TRIAL.groupby("client"):
        assert table[client].loc["days", "mean"] == pytest.approx(rows.days.mean())
        assert curves.loc[client].events.sum() == rows.died.sum()
    assert table["di"].loc["days", "50%"] == pytest.approx(rows.days.median())
    np.testing.assert_allclose(curves.loc["di"].index, np.sort(rows.days[rows.died]))


def test_a_subgroup_is_compared_with_any_sum_of_a_tables_groups(ward):
    rows = people(300).assign(stage=np.resize(list("abcde"), 300))
    cohort = ward(rows)
    cohort.describe(by="stage")
    assert total(cohort.subset("stage in ['a', 'b'] and age <= 70"))[0] < 115


def count(site, first, researcher="lab"):
    """How many of the people from `first` to 99 the site's own code counts."""
    table = pd.DataFrame({"place": np.arange(100.0)}, np.arange(100, dtype=np.uint64))
    place = ["column", "place"]
    request = Request(
        statistic="describe",
        step="sums",
        columns={"place": "number"},
        where=[">=", place, first],
        factors=[Factor(value=place)],
    )
    answer = Answer([], "ada", request, select(table, request), np.zeros(2))
    return step_of(request).unpack(site.release([answer], researcher, 5)[0])[0].used


def test_each_researcher_has_a_record_of_their_own(tmp_path):
    site = Disclosure(str(tmp_path), WorkerLimits())
    assert [count(site, 0), count(site, 1, "other"), count(site, 2, None)] == [100, 99, 98]
    assert count(site, 1) < 95
    assert (tmp_path / "answers.sqlite").stat().st_mode & 0o077 == 0


def test_a_worker_without_a_state_folder_remembers_while_it_runs():
    site = Disclosure(None, WorkerLimits())
    assert count(site, 0) == 100
    assert count(site, 1) < 95


def test_the_kept_record_of_version_1_is_still_known(tmp_path):
    """It has the answers from 0 and from 1, the second of which lacked further people."""
    shutil.copy(KEPT, tmp_path / "answers.sqlite")
    site = Disclosure(str(tmp_path), WorkerLimits())
    assert [count(site, 1), count(site, 0), count(site, 10)] == [91, 100, 90]
    assert count(site, 2) < 94


def test_a_full_record_refuses_new_questions_and_forgets_none(tmp_path):
    site = Disclosure(str(tmp_path), WorkerLimits(remembered_groups=5))
    assert count(site, 0) == 100
    with pytest.raises(PolicyError, match="--limit remembered_groups=N"):
        count(site, 10)
    assert count(site, 0) == 100


def test_a_full_disk_under_the_record_is_named(tmp_path, monkeypatch):
    def connect(*arguments, real=sqlite3.connect, **options):
        (store := real(*arguments, **options)).execute("PRAGMA max_page_count = 1")
        return store

    site = Disclosure(str(tmp_path), WorkerLimits())
    with monkeypatch.context() as patch, pytest.raises(PolicyError, match=r"disk is full\), so"):
        patch.setattr(sqlite3, "connect", connect)
        count(site, 0)
    assert count(site, 0) == 100


@pytest.mark.parametrize("damage", ["bytes", "version"])
def test_a_record_that_cannot_be_read_stops_all_answers(tmp_path, damage):
    site, path = Disclosure(str(tmp_path), WorkerLimits()), tmp_path / "answers.sqlite"
    assert count(site, 0) == 100
    kept = path.read_bytes()
    if damage == "bytes":
        path.write_bytes(kept[::-1])
    else:
        with contextlib.closing(sqlite3.connect(path)) as store:
            store.execute("PRAGMA user_version = 2")
    with pytest.raises(PolicyError, match="record of earlier answers"):
        count(site, 0)
    path.write_bytes(kept)
    assert count(site, 1) < 95
