"""Queries on a real MariaDB."""

import contextlib
import getpass
import subprocess

import portpicker
import pymysql
import pytest
import tensorflow as tf

from harness.processes import wait_for
from tests.data.reading import open_site, read, refused
from tests.data.tables import declare
from tests.programs import program

pytestmark = pytest.mark.slow


def execute(port, *statements):
    with pymysql.connect(host="127.0.0.1", port=port, user="site", autocommit=True) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchall()


def is_up(port):
    with contextlib.suppress(pymysql.OperationalError):
        return execute(port, "SELECT 1")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mariadb"), portpicker.pick_unused_port()
    flags = [f"--datadir={folder}", "--socket=socket", f"--user={getpass.getuser()}"]
    flags += ["--bind-address=127.0.0.1", f"--port={port}", "--skip-grant-tables"]
    with subprocess.Popen([program("mariadbd", "/usr/sbin"), "--no-defaults", *flags]) as server:
        try:
            wait_for(lambda: is_up(port), "MariaDB")
            table = "CREATE TABLE t (id INT, v FLOAT)", "INSERT INTO t VALUES (1, 5.7), (2, 8)"
            execute(port, "CREATE DATABASE clinic", "USE clinic", *table)
            yield port
        finally:
            server.kill()


@pytest.fixture
def values(port, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINIC_URL", f"mariadb://site@127.0.0.1:{port}/clinic")

    def run(sql, *limit):
        site = open_site(name="c", dictionary=declare(tmp_path, "q", sql=sql), limit=limit)
        return read(site, "c", {"v": tf.float64})["v"]

    return run


@pytest.mark.parametrize(
    "sql", ["DELETE FROM t RETURNING *", "SELECT * FROM t; DELETE FROM t", "DROP TABLE t"]
)
def test_a_query_cannot_write(values, sql):
    with refused("query has failed"):
        values(sql)
    assert values("SELECT *, '50% :a %s' FROM t") == [5.7, 8]


@pytest.mark.parametrize(
    ("sql", "limit"),
    [
        ("SELECT seq AS id FROM seq_1_to_1000000000000", "expanded_bytes=100000"),
        ("SELECT sleep(3600)", "query_seconds=1"),
    ],
)
def test_an_endless_result_is_cut_off_and_a_slow_query_is_stopped(values, port, sql, limit):
    with refused(f"--limit {limit.partition('=')[0]}=N"):
        values(sql, limit)
    others = "SELECT 1 FROM information_schema.processlist WHERE db = 'clinic'"
    wait_for(lambda: not execute(port, others), "the query's end")
