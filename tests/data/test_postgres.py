"""Queries on a real PostgreSQL, beside the same tables saved as files."""

import json
import os
import signal

import numpy as np
import pandas as pd
import psutil
import pytest
import statsmodels.formula.api as smf
import tensorflow as tf

import fedexec
from fedexec import DataError
from fedexec.stats import Cohort
from harness.processes import wait_for
from tests.consent.sites import command
from tests.data.postgres import PASSWORD_PARTS, running_postgres
from tests.data.reading import open_site, read, refused, write
from tests.data.tables import declare
from tests.surface.test_manual import blocks

pytestmark = pytest.mark.slow
DIABETES, HBA1C, FEMALE, MALE = 201826, 3004410, 8532, 8507
V = {"v": tf.int32}


@pytest.fixture(scope="module")
def running():
    with running_postgres() as server:
        server.execute("CREATE TABLE t AS SELECT i AS id, i AS v FROM generate_series(1, 50) i")
        yield server


@pytest.fixture
def postgres(running, monkeypatch):
    for variable in ("CLINIC_URL", "OMOP_URL"):
        monkeypatch.setenv(variable, running.url)
    return running


def fill_omop(postgres):
    """Makes up three of OMOP's tables, and returns what the manual's query should find."""
    random = np.random.default_rng(0)

    def events(concepts, count):
        days = pd.to_timedelta(random.integers(3000, size=count), "D")
        rows = {"id": range(count), "person": random.integers(400, size=count)}
        rows |= {"concept": random.choice(concepts, count), "day": pd.Timestamp("2015") + days}
        return pd.DataFrame(rows)

    people = pd.DataFrame({"person": range(400), "gender": random.choice([FEMALE, MALE], 400)})
    people["born"] = random.integers(1930, 1990, 400)
    conditions, results = events([DIABETES, 320128], 900), events([HBA1C, 3027018], 3000)
    results["hba1c"] = random.normal(7, 1, 3000).round(3)
    columns = "person_id bigint, gender_concept_id int, year_of_birth int"
    postgres.hold("person", columns, people)
    columns = "condition_occurrence_id bigint, person_id bigint, condition_concept_id int"
    postgres.hold("condition_occurrence", f"{columns}, condition_start_date date", conditions)
    columns = "measurement_id bigint, person_id bigint, measurement_concept_id int"
    postgres.hold(
        "measurement", f"{columns}, measurement_date date, value_as_number numeric", results
    )

    first = conditions[conditions.concept == DIABETES].groupby("person").day.min()
    rows = people.join(first.rename("diagnosed"), on="person", how="inner").set_index("person")
    results = results[
        (results.concept == HBA1C) & (results.day >= first.reindex(results.person).array)
    ]
    rows["hba1c"] = results.sort_values(["day", "id"]).groupby("person").hba1c.first()
    sex = rows.gender.map({FEMALE: "female", MALE: "male"})
    return rows.assign(age=rows.diagnosed.dt.year - rows.born, sex=sex)


def test_the_manuals_query_and_its_saved_file_give_the_same(postgres, tmp_path, start_cluster):
    expected, text = fill_omop(postgres), blocks("docs/tables.md", "json")[-1]
    query, keys = write(tmp_path / "diabetes.json", text), json.loads(text)
    postgres.save("\n".join(keys["sql"]), write(tmp_path / "clinic/saved.csv", ""))
    saved = declare(tmp_path, "saved", person="person_id", columns=keys["columns"])
    checked = command("data", "check", "--dictionary", query)
    assert checked.code == 0 and f"1 client, {len(expected)} rows, 0 problems." in checked.out

    cluster = start_cluster([tmp_path / "clinic"], dictionary=[[query, saved]])
    with fedexec.connect(cluster.addresses):
        cohorts = [Cohort(["clinic"], table=table) for table in ("diabetes", "saved")]
        tables = [cohort.describe(by="sex") for cohort in cohorts]
        fits = [cohort.glm("hba1c ~ age + sex") for cohort in cohorts]
        early = [len(cohort.subset("diagnosed < '2018-01-01'")) for cohort in cohorts]
        assert fits[0].data_versions == cohorts[0].glm("hba1c ~ age + sex").data_versions
    pd.testing.assert_frame_equal(*tables, rtol=1e-12)
    assert early == [(expected.diagnosed < "2018-01-01").sum()] * 2
    women, reference = (
        expected[expected.sex == "female"],
        smf.ols("hba1c ~ age + sex", expected).fit(),
    )
    assert women.hba1c.isna().any()
    for name, value in women.hba1c.describe()[["count", "mean", "std", "50%"]].items():
        assert tables[0]["female"].loc["hba1c", name] == pytest.approx(value)
    for fit in fits:
        np.testing.assert_allclose(fit.params[reference.params.index], reference.params)
        np.testing.assert_allclose(fit.bse[reference.params.index], reference.bse)


def test_each_type_has_the_value_that_it_has_in_a_file(postgres, tmp_path):
    cells = {
        "exact": ("1.234::numeric(10, 3)", "number", 1.234),
        "tiny": ("1e-12::numeric", "number", 1e-12),
        "single": ("5.7::real", "number", 5.7),
        "day": ("'2024-02-01'::date", "date", "2024-02-01"),
        "moment": ("'2024-02-01 23:30'::timestamp", "date", "2024-02-01 23:30:00"),
        "zoned": ("'2024-07-01 23:30+00'::timestamptz", "date", "2024-07-02 01:30:00"),
        "truth": ("true", "boolean", 1.0),
        "uuid": (
            "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid",
            "text",
            "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        ),
        "big": ("9007199254740993", "text", "9007199254740993"),
        "huge": ("12345678901234567890123", "text", "12345678901234567890123"),
        "marks": ("'50% :a %s %(b)s ü'", "text", "50% :a %s %(b)s ü"),
    }
    listed = ", ".join(f"{cell} AS {name}" for name, (cell, _, _) in cells.items())
    unused = "ARRAY[1], '{}'::json, interval '1 day'"
    sql = f"SELECT 9007199254740993 AS id, {listed}, {unused} UNION ALL SELECT 9007199254740992"
    sql += ", NULL" * (len(cells) + 3)
    postgres.save(f"{sql} ORDER BY id", write(tmp_path / "data/saved.csv", ""))
    columns = {name: {"type": kind} for name, (_, kind, _) in cells.items()}
    tables = [declare(tmp_path, "q", sql=f"{sql};", columns=columns)]
    site = open_site(
        tmp_path / "data", dictionary=[*tables, declare(tmp_path, "saved", columns=columns)]
    )
    spec = {name: tf.string if isinstance(c[2], str) else tf.float64 for name, c in cells.items()}
    expected = {name: ["" if isinstance(c[2], str) else np.nan, c[2]] for name, c in cells.items()}
    for table in ("q", "saved"):
        np.testing.assert_equal(read(site, "data", spec, table=table, missing="nan"), expected)
    people = [site.table("data", {}, table).index.tolist() for table in ("q", "saved")]
    assert people[0] == people[1] and len(set(people[0])) == 2


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM t RETURNING *",
        "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
        "SELECT * FROM t; COMMIT; DELETE FROM t; COMMIT",
        "SELECT *, wipe() FROM t",
        "SELECT *, set_config('transaction_read_only', 'off', true), wipe() FROM t",
    ],
)
def test_a_query_cannot_write(postgres, tmp_path, sql):
    postgres.execute(
        "CREATE OR REPLACE FUNCTION wipe() RETURNS void AS 'DELETE FROM t' LANGUAGE sql"
    )
    with refused("query has failed"):
        read(open_site(name="c", dictionary=declare(tmp_path, "q", sql=sql)), "c", V)
    assert postgres.execute("SELECT count(*) FROM t") == [(50,)]


def test_an_endless_result_is_cut_off_and_a_slow_query_is_stopped(postgres, tmp_path):
    for sql, limit in [
        ("SELECT generate_series(1, 1e15::bigint) AS id", "expanded_bytes=100000"),
        ("SELECT pg_sleep(3600)", "query_seconds=1"),
    ]:
        site = open_site(name="c", dictionary=declare(tmp_path, "q", sql=sql), limit=[limit])
        with refused(limit.partition("=")[0]):
            read(site, "c", V)
        others = "SELECT 1 FROM pg_stat_activity WHERE usename = 'site' AND client_port > 0"
        wait_for(lambda others=others: len(postgres.execute(others)) == 1, "the query's end")


def test_a_site_outlasts_its_database_and_never_shows_the_password(
    postgres, tmp_path, start_worker
):
    dictionary, log = declare(tmp_path, "q", sql="SELECT * FROM t"), tmp_path / "audit"
    flags = ["--dictionary", dictionary, "--share-errors", "--audit-log", log]
    shown = []

    def fails(cohort, phrase):
        with pytest.raises(DataError, match=phrase) as caught:
            len(cohort)
        shown.append(str(caught.value))

    postgres.stop()
    try:
        variables = {"os.environ": dict(os.environ)}
        worker = start_worker("north", *flags, "--limit", "query_seconds=3", constants=variables)
        shown += vars(command("data", "check", "--dictionary", dictionary)).values()
        with fedexec.connect([worker.address]):
            fails(cohort := Cohort(["north"]), "cannot be reached")
    finally:
        postgres.start()
    with fedexec.connect([worker.address]):
        assert len(cohort) == 50
        with postgres.connect() as connection:
            server = psutil.Process(connection.info.backend_pid).parent()
        server.send_signal(signal.SIGSTOP)
        try:
            fails(cohort, "has not answered")
        finally:
            server.send_signal(signal.SIGCONT)
        assert len(cohort) == 50
        with postgres.connect() as connection, connection.transaction(force_rollback=True):
            connection.execute("LOCK TABLE t")
            fails(cohort, "has not answered")
        assert len(cohort) == 50
    everything = str([*shown, worker.process.output, log.read_text()])
    assert not any(part in everything for part in PASSWORD_PARTS)


@pytest.mark.parametrize("url", ["{}/postgres?sslmode={}", "{}/postgres?{}=1"])
def test_a_message_that_quotes_the_password_loses_it(postgres, tmp_path, monkeypatch, url):
    start = postgres.url.rpartition("/")[0]
    password = start.split(":")[2].partition("@")[0]
    monkeypatch.setenv("CLINIC_URL", url.format(start, password))
    checked = command("data", "check", "--dictionary", declare(tmp_path, "q", sql="SELECT 1"))
    assert checked.code == 1 and "***" in checked.out
    assert not any(part in checked.out + checked.err for part in PASSWORD_PARTS)


@pytest.mark.parametrize("login", ["user=hunter2&password=x", "password=x&hunter2=1"])
def test_what_may_be_part_of_a_password_is_not_shown(postgres, tmp_path, monkeypatch, login):
    place = postgres.url.rpartition("@")[2]
    monkeypatch.setenv("CLINIC_URL", f"postgresql://{place}?{login}")
    checked = command("data", "check", "--dictionary", declare(tmp_path, "q", sql="SELECT 1"))
    assert checked.code == 1 and "***" in checked.out and "hunter2" not in checked.out
