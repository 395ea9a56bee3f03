"""Dictionaries and schemas on real workers, and drafting a dictionary."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.cli.main import main
from fedexec.clusters.plan import plan_workers
from tests.data.reading import SECRET, open_site, write
from tests.data.test_dictionary import KEPT, WRITERS
from tests.data.test_on_workers import at_clients

PLAIN = "age,sex,name,seen,ill\n" + "".join(
    f"{40 + n},{'fm'[n % 2]},{SECRET}{n},2024-01-0{n + 1},{['no', 'yes'][n % 2]}\n"
    for n in range(4)
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("schema")
    WRITERS["c.csv"](write(root / "bonn/ward.csv", ""))
    write(root / "leeds.csv", PLAIN)
    write(root / "bonn.json", KEPT.read_bytes())
    return root


@pytest.fixture(scope="module")
def cluster(root):
    data, dictionaries = [root / "bonn", root / "leeds.csv"], [root / "bonn.json", None]
    with fedexec.LocalCluster(data, dictionary=dictionaries, allow_read=root, threads=1) as cluster:
        yield cluster


@pytest.fixture
def federation(cluster):
    with fedexec.connect(cluster.addresses) as federation:
        yield federation


def test_the_schema_is_what_is_declared_or_found(federation):
    schema = federation.schema()
    assert list(schema.columns) == ["worker", "table", "column", "type", "unit", "levels"]
    assert set(schema["table"]) == {None}
    assert schema.drop(columns="table").to_numpy().tolist() == [
        ["bonn", "age", "number", "years", None],
        ["bonn", "cholesterol", "number", "mg/dl", None],
        ["bonn", "temperature", "number", "K", None],
        ["bonn", "sex", "category", None, ["female", "male"]],
        ["bonn", "stage", "category", None, ["I", "II", "III"]],
        ["bonn", "smoker", "boolean", None, None],
        ["bonn", "diagnosed", "date", None, None],
        ["bonn", "ward", "text", None, None],
        ["leeds", "age", "number", None, None],
        ["leeds", "sex", "category", None, ["f", "m"]],
        ["leeds", "name", "text", None, None],
        ["leeds", "seen", "date", None, None],
        ["leeds", "ill", "boolean", None, None],
    ]


def test_one_computation_reads_both_until_a_dictionary_is_wrong(federation, root):
    data = fedexec.client_dataset({"age": tf.int32})
    total = tff.tensorflow.computation(
        lambda client: data(client).reduce(0, lambda total, row: total + row["age"]), np.str_
    )
    assert at_clients(total)(["ward", "leeds"]) == [168, 166]
    write(root / "bonn.json", "{}")
    try:
        for call in (federation.schema, lambda: at_clients(total)(["ward"])):
            with pytest.raises(fedexec.PolicyError, match="dictionary is wrong"):
                call()
    finally:
        write(root / "bonn.json", KEPT.read_bytes())
    assert at_clients(total)(["ward"]) == [168]


def test_no_graph_opens_described_files_even_under_allow_read(federation, root):
    def at(client, function):
        return at_clients(tff.tensorflow.computation(function, np.str_))([client])[0]

    def reading(path):
        return lambda _: tf.io.read_file(path)

    assert at("leeds", reading("leeds.csv")) == PLAIN.encode()
    for path in ("ward.csv", str(root / "bonn/ward.csv")):
        with pytest.raises(fedexec.PolicyError, match="has a dictionary"):
            at("ward", reading(path))
    assert at("ward", lambda _: tf.size(tf.io.matching_files(f"{root}/*/*.csv"))) == 0


def test_the_plain_protocol_shares_nothing(cluster):
    with fedexec.connect(cluster.addresses, rpc_mode="REQUEST_REPLY") as federation:
        with pytest.warns(RuntimeWarning, match="share no schema") as caught:
            assert federation.schema().empty
        assert all(name in str(caught[0].message) for name in federation.workers)


@pytest.mark.slow
def test_a_site_that_shares_nothing_is_named(cluster, root):
    with fedexec.LocalCluster(root / "leeds.csv", name="york", share_schema=False) as silent:
        federation = fedexec.connect([cluster.addresses[0], *silent.addresses])
        with federation, pytest.warns(RuntimeWarning, match="share no schema: york"):
            assert set(federation.schema()["worker"]) == {"bonn"}


def test_a_cluster_takes_one_dictionary_or_one_for_each_site(root):
    sites = [root / "bonn", root / "leeds.csv"]
    planned = plan_workers(sites, None, {"dictionary": KEPT})
    assert [options.dictionary for options in planned.values()] == [(str(KEPT),)] * 2
    with pytest.raises(fedexec.ArgumentError, match="each of the 2 workers"):
        plan_workers(sites, None, {"dictionary": [KEPT]})
    with pytest.raises(fedexec.ArgumentError, match="the same dictionary"):
        plan_workers(sites[0], 2, {"dictionary": [KEPT, None]})


def test_a_found_schema_follows_the_files(tmp_path):
    site = open_site(write(tmp_path / "a.csv", "x\n1\n").parent)
    assert [column.name for column in site.schemas[None].columns()] == ["x"]
    write(tmp_path / "a.csv", "y\n1\n")
    assert [column.name for column in site.schemas[None].columns()] == ["y"]
    write(tmp_path / "b.csv", "z\n1\n")
    assert [column.name for column in site.schemas[None].columns()] == ["y", "z"]


def test_a_draft_is_checked_and_never_overwritten(tmp_path, capsys):
    data = write(tmp_path / "c.csv", PLAIN.replace("2024-01-0", "01/01/202"))
    draft, check = tmp_path / "d.json", ["data", "check", str(data)]
    assert main([*check, "--write-dictionary", str(draft)]) == 0
    content = json.loads(draft.read_text())
    assert content["columns"]["sex"] == {"type": "category", "levels": ["f", "m"]}
    assert main([*check, "--dictionary", str(draft)]) == 1
    assert "ambiguous" in capsys.readouterr().out
    content["columns"]["seen"]["format"] = "%d/%m/%Y"
    write(draft, json.dumps(content))
    assert main([*check, "--dictionary", str(draft)]) == 0
    assert "category" in capsys.readouterr().out
    assert main([*check, "--write-dictionary", str(draft)]) != 0
    assert json.loads(draft.read_text()) == content


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("01.02.2024", "15.11.2023", "%d.%m.%Y"),
        ("1/2/2024", "11/15/2023", "%m/%d/%Y"),
        ("01-02-2024 9:30", "15-11-2023 17:05", "%d-%m-%Y %H:%M"),
        ("2024-02-01", "15.11.2023", "%d.%m.%Y"),
        ("01.02.2024", "03.04.2023", None),
        ("13/02/2024", "02/13/2024", None),
        ("01.02.24", "15.11.23", None),
        ("2024-02-01", "2023-11-15", None),
    ],
)
def test_a_draft_gives_the_only_format_that_fits_every_client(tmp_path, one, other, expected):
    write(tmp_path / "data/a.csv", f"n,seen\n1,{one}\n2,NA\n")
    write(tmp_path / "data/b.csv", f"n,seen\n3,{other}\n")
    draft, check = tmp_path / "d.json", ["data", "check", str(tmp_path / "data")]
    assert main([*check, "--write-dictionary", str(draft)]) == 0
    seen = json.loads(draft.read_text())["columns"]["seen"]
    assert (seen["type"], seen.get("format")) == ("date", expected)
    if expected:
        assert main([*check, "--dictionary", str(draft)]) == 0


@pytest.mark.slow
def test_the_manual(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()

    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)

    monkeypatch.chdir(tmp_path)
    write(tmp_path / "clinic/alice.csv", blocks("csv")[0])
    write(tmp_path / "bonn.csv", blocks("csv")[1])
    assert main(blocks("sh")[0].split()[1:]) == 0
    write(tmp_path / "bonn-dictionary.json", blocks("json")[1])
    capsys.readouterr()
    command, _, output = blocks("console")[1].partition("\n")
    assert main(command.split()[2:]) == 0
    assert capsys.readouterr().out == output
    exec("".join(blocks("python")[1:3]), {"fedexec": fedexec, "tf": tf})
    assert blocks("text")[0] in capsys.readouterr().out
