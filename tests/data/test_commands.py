"""`fedexec data check` and `fedexec data split`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from fedexec.cli.main import main
from tests.data.reading import open_site, read, write
from tests.data.test_formats import write_workbook

N = {"n": tf.int32}


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(["data", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, [" ".join(line.split()) for line in (out + err).splitlines()]

    return run


def test_check_shows_what_a_worker_would_find(tmp_path, run):
    write(tmp_path / "ada.csv", "Age;dose;ill;sex\n63;1,5;yes;F\n?;2;no;M\n50;;no;F\n")
    write(tmp_path / "ada.json", '{"beds": 3}')
    write(tmp_path / "bo/train.jsonl", '{"tokens": [1]}\n{"tokens": [1, 2]}\n')
    np.savez(tmp_path / "bo/test.npz", x=np.zeros([4, 3], np.float32))
    (tmp_path / "cy/train/cat").mkdir(parents=True)
    Image.new("RGB", (5, 4)).save(tmp_path / "cy/train/cat/1.png")
    write(tmp_path / "di.dcm", "")
    write(tmp_path / "README.md", "")
    status, lines = run("check", tmp_path)
    assert status == 0
    assert {
        "ada train 3 2 ada.csv",
        "bo test 4 0 bo/test.npz",
        "cy train 1 0 cy/train",
        "Age integer 1 1 of 4 splits",
        "dose number 1 1 of 4 splits",
        "ill boolean 0 1 of 4 splits",
        "sex text 0 1 of 4 splits",
        "tokens int64 [None] 0 1 of 4 splits",
        "x float32 [3] 0 1 of 4 splits",
        "image uint8 [4, 5, 3] 0 1 of 4 splits",
        "ada beds",
    } <= set(lines)
    assert lines[-2].startswith("Note:") and "'di.dcm'" in lines[-2]
    assert lines[-1] == "4 clients, 10 rows, 1 file not read in full."


def test_check_lists_every_problem_and_fails(tmp_path, run):
    write(tmp_path / "ada.csv", 'v,w\n1,1\n"1,234",2\n3,\x1b[2Jtwo\n4,4\n')
    write(tmp_path / "bo.csv", "v,w\n1,2\n1,2\n1,2,3\n")
    write(tmp_path / "cy.parquet", "half")
    write(tmp_path / "cy.json", "{")
    write(tmp_path / "di.csv", "v,v,\x1b[2J\n1,2,3\n")
    (tmp_path / "eve").mkdir()
    status, lines = run("check", tmp_path)
    problems = sorted(line.split(": ")[1] for line in lines if line.startswith("Problem"))
    assert status == 1
    assert [problem.removeprefix("Cannot read client ") for problem in problems] == [
        "'ada', file 'ada.csv', row 3, column 'v'",
        "'ada', file 'ada.csv', row 4, column 'w'",
        "'bo', file 'bo.csv', row 4",
        "'cy', file 'cy.json', row 1",
        "'cy', file 'cy.parquet'",
        "'di', file 'di.csv', column 'v'",
        "'eve'",
    ]
    assert "The cell holds '1,234'." in lines
    assert "\x1b" not in "".join(lines)


def test_check_takes_the_workers_flags(tmp_path, run):
    path = write(tmp_path / "all.data", "1,-9\n1,2\nx,3\n")
    flags = ["--client-column", "id", "--csv-columns", "id,v", "--csv-missing", "-9"]
    status, lines = run("check", path, *flags)
    assert (status, lines[1:3]) == (0, ["1 train 2 1 all.data", "x train 1 0 all.data"])


def test_check_fails_where_there_is_nothing(tmp_path, run):
    assert run("check", tmp_path)[0] == run("check", tmp_path / "absent")[0] == 1


def test_checking_tables_does_not_load_tensorflow(tmp_path):
    write(tmp_path / "ada.csv", "v\n1\n")
    code = "import sys, fedexec.cli.main as m; sys.exit(m.main() or 'tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "data", "check", tmp_path], check=True, timeout=100)


def served(out, spec=N):
    sites = [open_site(folder) for folder in sorted(out.iterdir())]
    return [{c: read(site, c, spec) for c in site.catalogue().ids} for site in sites]


@pytest.fixture
def table(tmp_path):
    pd.DataFrame({"n": range(400), "y": np.arange(400) // 100}).to_csv(tmp_path / "t.csv")
    return tmp_path / "t.csv"


def test_an_even_split_deals_each_row_once_and_follows_its_seed(tmp_path, table, run):
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        flags = ["--out", tmp_path / out, "--sites", 2, "--clients", 3, "--seed", seed]
        assert run("split", table, *flags)[0] == 0
    sites = served(tmp_path / "a")
    assert [list(site) for site in sites] == [["client-1", "client-2"], ["client-3"]]
    rows = [client["n"] for site in sites for client in site.values()]
    assert sorted(map(len, rows)) == [133, 133, 134]
    assert sorted(sum(rows, [])) == list(range(400))
    assert sites == served(tmp_path / "b") != served(tmp_path / "c")


@pytest.mark.parametrize("alpha, least, most", [(0.01, 0.85, 1), (1000, 0.25, 0.4)])
def test_alpha_sets_the_label_skew(tmp_path, table, run, alpha, least, most):
    flags = ["--sites", 2, "--clients", 8, "--label", "y", "--alpha", alpha]
    assert run("split", table, "--out", tmp_path / "out", *flags)[0] == 0
    clients = [pd.read_csv(path) for path in tmp_path.glob("out/*/*.csv")]
    assert len(clients) == 8 and all(map(len, clients))
    assert sorted(pd.concat(clients)["n"]) == list(range(400))
    assert least <= np.mean([c["y"].value_counts(normalize=True).max() for c in clients]) <= most


def test_a_split_by_column_keeps_ids_and_the_meaning_of_numbers(tmp_path, run):
    path = write(tmp_path / "t.csv", "id;v\n007;1,234\nZoë;2,5\n1.50;3\n")
    assert (
        run("split", path, "--out", tmp_path / "o", "--sites", 2, "--client-column", "id")[0] == 0
    )
    first, second = served(tmp_path / "o", {"v": tf.float64})
    assert first | second == {"007": {"v": [1.234]}, "Zoë": {"v": [2.5]}, "1.50": {"v": [3]}}


def test_splitting_arrays_and_sequences(tmp_path, run, small_batches):
    arrays = {"x": np.arange(8, dtype=np.uint8).reshape(2, 2, 2), "file": np.array(["é", "b"])}
    np.savez(tmp_path / "t.npz", x=arrays["x"], name=arrays["file"])
    rows = [{"x": list(range(n % 3)), **({"late": n} if n > 90 else {})} for n in range(99)]
    write(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)))
    for kind in ("npz", "jsonl"):
        flags = ["--out", tmp_path / kind, "--sites", 1, "--clients", 1]
        assert run("split", tmp_path / f"t.{kind}", *flags)[0] == 0
    with np.load(tmp_path / "npz/site-1/client-1.npz") as saved:
        assert saved["x"].dtype == np.uint8 and saved["x"].tolist() == arrays["x"].tolist()
        assert saved["name"].tolist() == ["é", "b"]
    (site,) = served(tmp_path / "jsonl", {"x": tf.TensorSpec([None])})
    assert site["client-1"]["x"] == [row["x"] for row in rows]


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--sites 0 --clients 1", "at least 1"),
        ("--sites 2 --clients 1", "at least 2"),
        ("--sites 1 --clients 3", "too few"),
        ("--sites 3 --client-column n", "too few"),
        ("--sites 1 --clients 2 --alpha 1", "go together"),
        ("--sites 1 --clients 2 --label n --alpha nan", "above 0"),
        ("--sites 1 --clients 2 --label absent --alpha 1", "no such column"),
        ("--sites 1 --client-column n --label n --alpha 1", "leave out"),
        ("--sites 1 --client-column path", "row 3, column 'path'"),
        ("--sites 1 --client-column stray", "row 2, column 'stray'"),
    ],
)
def test_a_split_that_cannot_work_writes_nothing(tmp_path, run, flags, phrase):
    path = write(tmp_path / "t.csv", "n,path,stray\n1,a,readme\n2,x/../../../up,b\n")
    status, lines = run("split", path, "--out", tmp_path / "out", *flags.split())
    assert status == 1 and phrase in lines[0]
    assert list(tmp_path.iterdir()) == [path]


def test_a_split_overwrites_nothing(tmp_path, table, run):
    status, lines = run("split", table, "--out", tmp_path, "--sites", 1, "--clients", 1)
    assert status == 1 and "new or empty" in lines[0]


def test_check_names_infinite_cells(tmp_path, run):
    write(tmp_path / "ada.csv", "v,t\n1,flu\nInfinity,inf\n2,cold\n")
    np.savez(tmp_path / "bo.npz", x=[[1, 2], [3, -np.inf]])
    status, lines = run("check", tmp_path)
    assert status == 1 and lines[-1].endswith("2 problems.")
    assert "'ada.csv', row 3, column 'v': the value is infinite" in "".join(lines)
    assert "'bo.npz', row 2, column 'x': the value is infinite" in "".join(lines)


def test_check_shows_what_was_settled(tmp_path, run):
    write_workbook(tmp_path / "ada.xlsx", about=[["Ward 7, March"]], data=[[], ["v"], [1], [2]])
    write(tmp_path / "bo.csv", "Ward 8\nv;w\n1;2,5\n")
    status, lines = run("check", tmp_path)
    assert status == 0
    assert "ada.xlsx sheet 'data', header in row 2" in lines
    assert "bo.csv separator ';', header in row 2, decimal mark ','" in lines


def test_check_fails_on_what_may_be_read_in_two_ways(tmp_path, run):
    write_workbook(tmp_path / "ada.xlsx", first=[["v"], [1], [2]], second=[["w"], [3]])
    write(tmp_path / "bo.txt", "v w\n1 2\n")
    write(tmp_path / "cy.json", '{"v": [1, 2], "w": [3, 4]}')
    status, lines = run("check", tmp_path)
    assert (status, lines[-1]) == (1, "3 clients, 0 rows, 3 problems.")
    assert all(words in "".join(lines) for words in ("--sheet", "--csv-separator", "one row"))


def test_tables_show_ids_as_they_are(tmp_path, run):
    for name in ("007", "1e3", "1.50"):
        write(tmp_path / f"{name}.csv", "v\n1\n")
    assert [line.split()[0] for line in run("check", tmp_path)[1][1:4]] == ["007", "1.50", "1e3"]


def test_check_and_split_take_the_flags_that_settle_a_file(tmp_path, run):
    path = write(tmp_path / "t.csv", "7,8\nid:n\nČačak:1\n".encode("cp1250"))
    flags = ["--csv-separator", ":", "--csv-header-row", 2, "--client-column", "id"]
    split = ["split", path, "--out", tmp_path / "out", "--sites", 1, *flags]
    for command in (["check", path, *flags], split):
        status, lines = run(*command)
        assert status == 1 and "--encoding" in lines[0]
        assert run(*command, "--encoding", "cp1250")[0] == 0
    assert served(tmp_path / "out") == [{"Čačak": {"n": [1]}}]
