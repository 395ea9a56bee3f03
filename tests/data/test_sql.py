"""Tables that are a site's own queries, on SQLite. `test_postgres.py` has a server."""

import gc
import importlib.util
import json
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import ArgumentError, DataError, PolicyError
from fedexec.errors import facts
from fedexec.graphs.safety import reads
from fedexec.stats import Cohort
from fedexec.stats.query import Query
from fedexec.worker.state_folders import with_state
from fedexec.worker.worker_options import WorkerOptions
from tests.consent.sites import command
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.tables import declare, execute

V = {"v": tf.int32}
ROWS = """
    CREATE TABLE t (id, ward, v);
    WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 59)
    INSERT INTO t SELECT i, iif(i % 2, 'west', 'east'), i FROM n;
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def database(tmp_path, monkeypatch):
    execute(path := tmp_path / "a clinic's.db", ROWS)
    monkeypatch.setenv("CLINIC_URL", f"sqlite:///{path}")
    return path


@pytest.fixture
def query(tmp_path, database):
    def opened(sql, *numbers, flags=None, **keys):
        dictionary = declare(tmp_path, "q", *numbers, sql=sql, **keys)
        return open_site(name="c", dictionary=dictionary, **(flags or {}))

    return opened


@pytest.fixture
def new_call():
    """What a worker does before each plan."""
    observers, token = [], reads.observer.set(0)

    def begin():
        observers[:] = [reads.Observer()]
        observers[0].pins = {}
        reads.observer.set(observers[0].number)
        return observers[0]

    yield begin
    reads.observer.reset(token)


def test_the_order_is_the_querys_own_or_else_that_of_its_columns(query):
    def values(sql, **options):
        return read(query(sql, person="row"), "c", V, **options)["v"]

    shuffled = "SELECT v FROM (SELECT v FROM t ORDER BY random() LIMIT 99) -- no ORDER BY"
    assert values(shuffled) == list(range(60))
    assert values(shuffled, holdout=0.5) == values("SELECT v FROM t", holdout=0.5)
    assert values("SELECT v FROM t WHERE ward != '(' order\nby v DESC;") == list(range(60))[::-1]


def test_a_call_keeps_to_one_result_and_the_next_sees_changes(query, database, new_call):
    site = query("SELECT * FROM t WHERE id < 2", client_column="ward")
    first = new_call()
    assert read(site, "east", V) == {"v": [0]}
    execute(database, "UPDATE t SET v = v + 100")
    new_call()
    assert [read(site, ward, V)["v"] for ward in ("east", "west")] == [[100], [101]]
    reads.observer.set(first.number)
    assert read(site, "west", V) == {"v": [1]}


def test_rows_are_converted_again_only_if_they_differ_and_old_ones_go(query, database, new_call):
    site, frames = query("SELECT * FROM t ORDER BY random()"), []
    for _ in range(2):
        new_call()
        frames.append(site.table("c", {"v": "number"}))
    assert np.shares_memory(frames[0].index, frames[1].index)
    old = weakref.ref(site.tables.queries["q"]._good.rows)
    execute(database, "DELETE FROM t WHERE id > 0")
    new_call()
    assert read(site, "c", V) == {"v": [0]}
    gc.collect()
    assert old() is None


def test_a_row_without_a_client_fails_the_start_and_a_call_but_no_private_sum(
    query, database, new_call
):
    site = query("SELECT * FROM t", client_column="ward")
    execute(database, "UPDATE t SET ward = NULL WHERE id = 0")
    new_call()
    assert len(site.readable_table("east", {"v": "number"})) == 29
    for attempt in (
        lambda: read(site, "east", V),
        lambda: query("SELECT * FROM t", client_column="ward"),
    ):
        with refused("the client's ID is missing"):
            attempt()


def test_refresh_seconds_lets_a_result_be_used_again(query, database, new_call):
    site = query("SELECT * FROM t", refresh_seconds=3600)
    for _ in range(2):
        new_call()
        assert len(read(site, "c", V)["v"]) == 60
        execute(database, "DELETE FROM t")


def test_cells_of_mixed_types_read_as_in_a_file(query, database):
    cells = [*range(20), 1.234, "2.5", None, "", *[None] * 40, 2**53]
    rows = ", ".join(f"({n}, 'a', {'NULL' if c is None else repr(c)})" for n, c in enumerate(cells))
    execute(database, f"DELETE FROM t; INSERT INTO t VALUES {rows}")
    found = query("SELECT * FROM t").table("c", {"v": "number"}).v
    np.testing.assert_array_equal(found, [np.nan if c in (None, "") else float(c) for c in cells])


def test_two_columns_of_one_name_are_an_error_only_if_one_is_meant(query):
    assert len(read(query("SELECT ward, *, '50% :a ?' FROM t"), "c", V)["v"]) == 60
    with refused("several columns have this name"):
        read(query("SELECT v, * FROM t"), "c", V)


def test_an_empty_result_has_no_rows_but_must_have_the_columns(query):
    assert read(query("SELECT * FROM t WHERE 0"), "c", V) == {"v": []}
    assert query("SELECT * FROM t WHERE 0", client_column="ward").catalogue().ids == []
    with refused("lacks the column"):
        read(query("SELECT id FROM t WHERE 0"), "c", V)


@pytest.mark.parametrize(
    "sql", ["DELETE FROM t RETURNING *", "SELECT * FROM t; DELETE FROM t", "VACUUM INTO 'copy'"]
)
def test_a_query_cannot_write(query, database, sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = database.read_bytes()
    with refused("the table 'q'", "query has failed"):
        read(query(sql), "c", V)
    assert database.read_bytes() == before
    assert not any(path.stat().st_size for path in tmp_path.glob("copy"))


def test_the_databases_own_words_stay_at_the_site(query, tmp_path):
    site = query(f"SELECT {SECRET} FROM t")
    with refused("query has failed") as caught:
        read(site, "c", V)
    assert SECRET in facts(caught.value).detail
    checked = command("data", "check", "--dictionary", tmp_path / "q.json")
    assert checked.code == 1 and f"no such column: {SECRET}" in checked.out


@pytest.mark.parametrize(
    ("sql", "limit"),
    [
        (f"{ENDLESS} SELECT i AS id, i AS v FROM n", "expanded_bytes=100000"),
        ("SELECT *, zeroblob(2000) FROM t", "row_bytes=1000"),
        (f"{ENDLESS} SELECT max(i) AS id FROM n", "query_seconds=1"),
    ],
)
def test_a_query_ends_at_a_limit(query, sql, limit):
    with refused(f"--limit {limit.partition('=')[0]}=N"):
        read(query(sql, flags={"limit": [limit]}), "c", V)


@pytest.mark.parametrize(
    ("url", "phrase"),
    [
        ("", "CLINIC_URL, which is not set"),
        (SECRET, "does not hold a URL"),
        (f"postgresql://site:{SECRET}/db", "does not hold a URL"),
        (f"postgresql://site:a@{SECRET}@127.0.0.1/db", "write @ as %40"),
        (f"postgresql://site:a@b?{SECRET}@127.0.0.1/db", "write @ as %40"),
        (f"postgresql:///site:{SECRET}@127.0.0.1/db", "does not hold a URL"),
        (f"postgresql://127.0.0.1/db&password={SECRET}", "does not hold a URL"),
        (f"postgresql+psycopg2://site:{SECRET}@127.0.0.1/db", "the driver 'psycopg2'"),
        (f"mssql://site:{SECRET}@127.0.0.1/db", "'mssql', in which fedexec cannot make sure"),
        (f"sqlite://site:{SECRET}@/db", "must name only a file"),
        ("sqlite:///db?mode=rw&uri=true", "must name only a file"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_not_quoted(query, monkeypatch, url, phrase):
    monkeypatch.setenv("CLINIC_URL", url)
    with pytest.raises(ArgumentError, match=phrase) as caught:
        query("SELECT 1")
    assert SECRET not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_missing_extra_is_named(query):
    with (
        mock.patch.object(importlib.util, "find_spec", return_value=None),
        pytest.raises(ModuleNotFoundError, match="the extra `sql`"),
    ):
        query("SELECT 1")


def test_flags_that_no_query_uses_are_refused(query, tmp_path):
    for flags in ({"path": tmp_path / "empty"}, {"csv_decimal": ","}):
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(ArgumentError, match="Each table is a query, so leave out --"):
            query("SELECT 1", flags=flags)


def test_a_query_may_name_images_inside_the_data(query, tmp_path):
    write(tmp_path / "data/1.png", tf.io.encode_png(np.full((2, 2, 1), 7, np.uint8)).numpy())
    keys = {"columns": {"scan": {"type": "image"}}, "flags": {"path": tmp_path / "data"}}
    spec = {"scan": tf.TensorSpec([2, 2], tf.uint8)}
    site = query("SELECT 1 AS id, '1.png' AS scan", **keys)
    assert read(site, "c", spec) == {"scan": [[[7, 7], [7, 7]]]}


def test_a_worker_follows_its_database(tmp_path, database, start_cluster):
    dictionary = declare(tmp_path, "q", sql="SELECT * FROM t", client_column="ward")
    cluster = start_cluster([None], dictionary=dictionary, threads=1)
    examples = fedexec.client_dataset(V)
    total = tff.tensorflow.computation(
        lambda client: examples(client).reduce(0, lambda total, row: total + row["v"]), np.str_
    )
    totals = tff.federated_computation(
        lambda ids: tff.federated_map(total, ids), tff.FederatedType(np.str_, tff.CLIENTS)
    )
    with fedexec.connect(cluster.addresses) as federation:
        assert totals(["east", "west"]) == [870, 900]
        execute(database, "UPDATE t SET v = 1")
        assert totals(["east", "west"]) == [30, 30]
        odd = "'; DROP TABLE t; --"
        execute(database, f"INSERT INTO t VALUES (60, ''{odd}', 5)")
        assert federation.client_ids == [odd, "east", "west"]
        away = database.rename(tmp_path / "away")
        with pytest.raises(DataError, match="database cannot be reached"):
            totals(["east"])
        assert not database.exists() and len(federation.client_ids) == 3
        away.rename(database)
        assert totals([odd]) == [5]


def test_a_worker_that_starts_before_its_database_lists_no_clients_until_then(
    tmp_path, database, start_cluster
):
    dictionary = declare(tmp_path, "q", sql="SELECT * FROM t", client_column="ward")
    away = database.rename(tmp_path / "away")
    checked = command("data", "check", "--dictionary", dictionary)
    assert checked.code == 1 and "cannot be reached" in checked.out + checked.err
    cluster = start_cluster([None], dictionary=dictionary, threads=1)
    with pytest.raises(DataError, match="cannot be reached.* cannot list its clients"):
        fedexec.connect(cluster.addresses)
    away.rename(database)
    with fedexec.connect(cluster.addresses) as federation:
        assert federation.client_ids == ["east", "west"]
        assert len(Cohort(federation.client_ids)) == 60


def test_a_wrong_query_with_a_client_column_fails_the_start(query):
    with refused("query has failed"):
        query("SELECT * FROM elsewhere", client_column="ward")


@pytest.fixture
def restless(tmp_path, database, start_worker):
    """Each run of its query shifts `y` by another amount."""
    sql = "SELECT id, ward, v, 3 * v + id % 7 + (SELECT random() % 1000000) AS y FROM t"
    dictionary = declare(tmp_path, "q", "v", "y", sql=sql, client_column="ward")
    worker = start_worker(
        "north", "--dictionary", dictionary, constants={"os.environ": {**os.environ}}
    )
    with fedexec.connect([worker.address]):
        yield worker


def test_a_statistic_sees_one_version_of_rows_that_never_rest(restless):
    cohort, v = Cohort(["east", "west"]), np.arange(60)
    summaries = [cohort.describe().loc["y"] for _ in range(3)]
    assert [y["std"] for y in summaries] == pytest.approx([np.std(3 * v + v % 7, ddof=1)] * 3)
    assert len({y["mean"] for y in summaries}) > 1
    fit = cohort.glm("y ~ v")
    checked, own = fit.validate(), fit.by_client().estimates["Intercept"]
    assert list(checked["observed"]) == pytest.approx(list(checked["expected"]), abs=1)
    assert list(own) == pytest.approx([fit.params["Intercept"]] * 2, abs=1)


def test_others_who_fetch_newer_rows_do_not_disturb_a_statistic(restless, monkeypatch):
    send, other = Query._send, fedexec.framework.remote_executor_factory([restless.address])
    others = fedexec.framework.ExecutionContext(other)

    def disturbed(query, *arguments):
        if query.statistic == "describe" and query.where is not None:
            with tff.framework.get_context_stack().install(others):
                Cohort(["east"], {"y": float}).histogram("y", [0, 1])
        return send(query, *arguments)

    monkeypatch.setattr(Query, "_send", disturbed)
    v = np.arange(60)
    found = Cohort(["east", "west"], where="v >= 0").describe().loc["y", "std"]
    assert found == pytest.approx(np.std(3 * v + v % 7, ddof=1))


def test_all_the_stages_of_a_call_see_one_version(restless):
    examples = fedexec.client_dataset({"y": tf.int32})

    @tff.tensorflow.computation(np.str_, np.int32)
    def above(client, level):
        return examples(client).reduce(0, lambda _, row: row["y"]) - level

    @tff.federated_computation(tff.FederatedType(np.str_, tff.CLIENTS))
    def twice(ids):
        def stage(level):
            return tff.federated_sum(
                tff.federated_map(above, (ids, tff.federated_broadcast(level)))
            )

        first = stage(tff.federated_value(0, tff.SERVER))
        return first, stage(first)

    firsts, seconds = zip(*(twice(["east"]) for _ in range(3)))
    assert len(set(firsts)) > 1 and seconds == (0, 0, 0)


def test_a_stack_that_outlives_its_calls_sees_changes(restless):
    examples, framework = fedexec.client_dataset({"y": tf.int32}), fedexec.framework
    last = tff.tensorflow.computation(lambda c: examples(c).reduce(0, lambda _, r: r["y"]), np.str_)
    remote = framework.ThreadDelegatingExecutor(framework.RemoteExecutor(restless.address))
    factory = framework.create_executor_factory(
        lambda _: framework.ReferenceResolvingExecutor(remote)
    )
    with tff.framework.get_context_stack().install(framework.ExecutionContext(factory)):
        assert len({last("east") for _ in range(3)}) > 1


def test_a_worker_with_only_a_query_is_closed(tmp_path, database, start_worker, monkeypatch):
    dictionary, state = declare(tmp_path, "q", sql="SELECT * FROM t"), tmp_path / "states"
    variables = {"os.environ": {**os.environ, "XDG_STATE_HOME": str(state)}}
    away = database.rename(tmp_path / "away")
    worker = start_worker("north", "--dictionary", dictionary, closed=True, constants=variables)
    assert "database cannot be reached" in worker.process.output
    away.rename(database)
    (folder,) = state.glob("fedexec/north-*")
    with fedexec.connect([worker.address]) as federation:
        cohort = Cohort(federation.client_ids)
        with pytest.raises(PolicyError, match="rule approved"):
            cohort.describe()
        study = federation.propose([cohort], title="A study").id
        assert command("review", "approve", study, "--state-dir", folder).code == 0
        assert cohort.describe().loc["v", "mean"] == 29.5
        with pytest.raises(PolicyError, match="min_people"):
            cohort.subset("v < 3").describe()
    last = json.loads((folder / "audit.jsonl").read_text().splitlines()[-1])
    assert last["tables"] == ["q"]

    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    with pytest.raises(ArgumentError, match=f"{folder.name}. To go on with them"):
        with_state(WorkerOptions(data=tmp_path / "files", dictionary=dictionary, name="north"))


def test_no_graph_may_reach_the_database(tmp_path, database, start_cluster):
    dictionary = declare(tmp_path, "q", sql="SELECT * FROM t")
    with pytest.raises(fedexec.FedexecError, match="is inside --allow-read"):
        start_cluster([None], dictionary=dictionary, allow_read=tmp_path)
    path = str(database)
    with fedexec.connect(start_cluster([None], dictionary=dictionary, threads=1).addresses):
        size = tff.tensorflow.computation(
            lambda _: tf.strings.length(tf.io.read_file(path)), np.str_
        )
        sizes = tff.federated_computation(
            lambda ids: tff.federated_map(size, ids), tff.FederatedType(np.str_, tff.CLIENTS)
        )
        with pytest.raises(PolicyError, match="not inside the worker's --data"):
            sizes(["worker-0"])
