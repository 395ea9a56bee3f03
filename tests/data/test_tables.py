"""A site with several tables, each with a dictionary of its own."""

import argparse
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fedexec
from fedexec import ArgumentError, DataError, PolicyError
from fedexec.cli.flags import read_flags
from fedexec.cli.main import main
from fedexec.clusters.plan import plan_workers
from fedexec.data.data_options import DataOptions
from fedexec.data.request import Field, Request
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.tables import declare, execute
from tests.surface.test_manual import blocks, steps

KEPT = Path(__file__).with_name("kept")
V = {"v": tf.int32}


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "data/a.csv", "id,v\n1,10\n2,20\n")
    write(tmp_path / "data/b.csv", "id,ward,v\n2,east,1\n2,west,2\n3,west,3\n")
    return tmp_path / "data"


@pytest.fixture
def both(tmp_path):
    return [declare(tmp_path, "a"), declare(tmp_path, "b", client_column="ward")]


def test_each_table_has_its_own_rows_and_clients(data, both):
    site = open_site(data, name="north", dictionary=both)
    assert site.catalogue().ids == ["east", "north", "west"]
    found = {t: [read(site, c, V, table=t)["v"] for c in site.catalogue().ids] for t in "ab"}
    assert found == {"a": [[], [10, 20], []], "b": [[1], [], [2, 3]]}
    assert [len(site.table("north", {"v": "number"}, table)) for table in "abab"] == [2, 0, 2, 0]
    with pytest.raises(fedexec.UnknownClientError):
        read(site, "south", V, table="a")
    with refused("no such column"):
        read(site, "east", {"id": tf.int32}, table="a")
    for table, trouble in [(None, "several tables"), ("c", "no table 'c'")]:
        with refused(trouble, "Choose from 'a', 'b'"):
            read(site, "north", V, table=table)


def test_an_only_table_is_the_default_and_answers_to_no_other_name(data, both):
    site = open_site(data, dictionary=both[0])
    assert read(site, "data", V) == read(site, "data", V, table="a") == {"v": [10, 20]}
    with refused("only one without a name"):
        read(open_site(data), "a", V, table="a")


def test_a_request_without_a_table_is_written_as_ever():
    text = Request(fields=[Field.any("v")]).to_json()
    assert list(json.loads(text)) == ["fields", "split", "missing", "holdout", "seed"]
    with pytest.raises(ArgumentError, match="table must be a name"):
        fedexec.client_dataset(V, table="a; DROP")


def test_a_file_may_be_a_folder_of_parts_or_of_clients(data, tmp_path):
    for name in ("parts/part-0.csv", "parts/part-1.csv", "wards/east.csv"):
        write(data / name, "id,v\n1,5\n")
    tables = [declare(tmp_path, name, file=name) for name in ("parts", "wards")]
    site = open_site(data, name="north", dictionary=tables)
    assert site.catalogue().ids == ["east", "north"]
    assert read(site, "north", V, table="parts") == {"v": [5, 5]}
    assert read(site, "east", V, table="wards") == {"v": [5]}


def test_the_kept_dictionaries_open(tmp_path, monkeypatch):
    write(tmp_path / "data/export/visits.txt", "1|Süd|80,5\n1|Süd|-9\n".encode("cp1252"))
    execute(tmp_path / "db", "CREATE TABLE patients AS SELECT 1 AS id, 63 AS age")
    monkeypatch.setenv("CLINIC_URL", f"sqlite:///{tmp_path}/db")
    kept = [KEPT / f"dictionary-v1-{kind}.json" for kind in ("file", "sql")]
    site = open_site(tmp_path / "data", name="c", dictionary=kept)
    visits = site.table("Süd", {"weight": "number"}, "visits")
    np.testing.assert_array_equal(visits.weight, [80.5, np.nan])
    patients = site.table("c", {"age": "number"}, "patients")
    assert patients.age.tolist() == [63] and set(patients.index) == set(visits.index)


@pytest.mark.parametrize(
    ("keys", "flags", "phrase"),
    [
        ({"table": None}, {}, "needs a name"),
        ({"table": "a"}, {}, "a name of its own"),
        ({"table": "two words"}, {}, "table must be a name"),
        ({"file": None}, {}, 'needs a "file"'),
        ({"file": "../a.json"}, {}, "may not leave"),
        ({"file": __file__}, {}, "may not leave"),
        ({"file": "link.csv"}, {}, "may not leave"),
        ({"file": "."}, {}, "would include a.csv"),
        ({"file": "c.csv"}, {}, "none such inside --data"),
        ({"image_folders": "labels"}, {}, "for data without a dictionary"),
        ({"sheet": "one"}, {}, "is for workbooks"),
        ({"csv_decimal": ";"}, {}, "csv_decimal must be a point or a comma"),
        ({"database": "URL"}, {}, "database is for a query"),
        ({"sql": "SELECT 1", "file": "b.csv"}, {}, "file is for a file"),
        ({"sql": "SELECT 1", "database": None}, {}, "sql needs database"),
        (
            {"sql": "SELECT 1", "database": f"postgresql://u:{SECRET}@h/d"},
            {},
            "name of the variable",
        ),
        ({"client_column": "ID"}, {}, "person is the --client-column"),
        ({"person": None}, {}, 'needs a "person"'),
        ({"person": "row"}, {}, "would count as two"),
        ({"person": "client"}, {}, "would count as two"),
        ({}, {"person": "client"}, "give only one"),
        ({}, {"encoding": "cp1252"}, 'Make it the key "encoding"'),
    ],
)
def test_tables_that_do_not_fit_are_refused_at_the_start(data, tmp_path, keys, flags, phrase):
    (data / "link.csv").symlink_to(write(tmp_path / "outside.csv", "id,v\n1,1\n"))
    tables = [declare(tmp_path, "a"), declare(tmp_path, "b", **keys)]
    with pytest.raises(ArgumentError, match=phrase) as caught:
        open_site(data, dictionary=tables, **flags)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("person", ["row", "client"])
def test_tables_without_ids_may_agree_on_another_person(data, tmp_path, person):
    own = [declare(tmp_path, name, person=person) for name in "ab"]
    assert list(open_site(data, dictionary=own).tables.each) == ["a", "b"]
    bare = [declare(tmp_path, name, person=None) for name in "ab"]
    assert list(open_site(data, dictionary=bare, person=person).tables.each) == ["a", "b"]


def test_a_mistyped_client_column_names_its_dictionary(data, tmp_path):
    tables = [declare(tmp_path, "a"), declare(tmp_path, "b", client_column="wrad")]
    with pytest.raises(DataError, match=r"Correct the site's client column\..*b\.json"):
        open_site(data, dictionary=tables)


def test_a_file_that_becomes_a_link_out_of_the_data_is_not_read(data, both, tmp_path):
    site = open_site(data, name="north", dictionary=both)
    for table, client in [("a", "north"), ("b", "east")]:
        (data / f"{table}.csv").unlink()
        (data / f"{table}.csv").symlink_to(write(tmp_path / "out.csv", "id,ward,v\n1,other,1\n"))
        with refused("leads out of --data"):
            read(site, client, V, table=table)
    assert "other" not in site.catalogue().ids


@pytest.mark.parametrize("change", [{"table": "b"}, {"file": "b.csv"}, {"person": None}])
def test_a_running_site_does_not_follow_a_table_that_becomes_another(data, both, tmp_path, change):
    site = open_site(data, name="north", dictionary=both)
    assert read(site, "north", V, table="a") == {"v": [10, 20]}
    declare(tmp_path, "a", **change)
    with pytest.raises(PolicyError, match="dictionary is wrong"):
        read(site, "north", V, table="a")
    declare(tmp_path, "a", columns={"v": {"type": "number", "scale": 2}})
    assert read(site, "north", V, table="a") == {"v": [20, 40]}


def test_a_person_is_on_one_side_of_a_holdout_in_every_table(data, both):
    ids = np.arange(100)
    pd.DataFrame({"id": ids, "v": ids}).to_csv(data / "a.csv", index=False)
    visits = pd.DataFrame({"id": [f"{n:05}" for n in ids], "ward": "east", "v": ids})
    pd.concat([visits[::-1], visits]).to_csv(data / "b.csv", index=False)
    site = open_site(data, name="north", dictionary=both)
    first, second = (
        set(read(site, client, V, table=table, holdout=0.3, split="test")["v"])
        for client, table in [("north", "a"), ("east", "b")]
    )
    assert first == second and 15 < len(first) < 45


def test_the_variable_takes_several_paths(monkeypatch):
    monkeypatch.setenv("FEDEXEC_DICTIONARY", "/a.json,/b.json")
    assert read_flags(argparse.Namespace(), DataOptions).dictionary == ("/a.json", "/b.json")


def test_a_cluster_takes_a_list_for_each_site(data):
    def planned(paths, dictionary, workers=None):
        options = plan_workers(paths, workers, {"dictionary": dictionary}).values()
        return [(each.dictionary, each.shared) for each in options]

    assert planned([data, None], [["/a", "/b"], "/c"]) == [(("/a", "/b"), False), (("/c",), False)]
    assert planned(data, ["/a", "/b"]) == planned(data, [["/a", "/b"]]) == [(("/a", "/b"), False)]
    assert planned(None, "/a", workers=2) == [(("/a",), True)] * 2
    with pytest.raises(ArgumentError, match="for each of the 2 workers"):
        planned([data, data], [["/a", "/b"]])


def test_the_check_notes_a_table_that_shares_nobody(data, both, capsys):
    write(data / "b.csv", "id,ward,v\nP1,east,1\nP2,east,heavy\n")
    command = ["data", "check", str(data), *(f"--dictionary={path}" for path in both)]
    assert main(command) == 1
    assert "not a number" in capsys.readouterr().out.partition("Table b")[2]
    write(data / "b.csv", "id,ward,v\nP1,east,1\nP2,east,2\n")
    assert main(command) == 0
    assert "nobody in 'b' is in another table" in capsys.readouterr().out


def test_the_manuals_two_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/tables.md"
    for name, rows, keys in zip(("patients", "visits"), blocks(page, "csv"), blocks(page, "json")):
        write(tmp_path / f"clinic/{name}.csv", rows)
        write(tmp_path / f"{name}.json", keys)
    assert main(shlex.split(blocks(page, "sh")[0].splitlines()[0])[1:]) == 0
    assert capsys.readouterr().out.split()[-6:] == ["patients", "3", "2", "visits", "2", "2"]
    ((code, shown),) = steps(page)
    exec(code, {})
    assert capsys.readouterr().out == shown


def test_a_cohort_says_which_site_has_other_tables(data, both, start_cluster):
    cluster = start_cluster([data, data / "a.csv"], dictionary=[both, None], threads=1)
    with fedexec.connect(cluster.addresses):
        with pytest.raises(
            DataError, match="At data: The site has several tables. Choose from 'a'"
        ):
            fedexec.stats.Cohort(["east"])
        with pytest.raises(DataError, match="At a: The site has no table 'b'"):
            fedexec.stats.Cohort(["east", "a"], table="b")
