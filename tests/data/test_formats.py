"""Parquet, JSON Lines, Excel, npz and TFRecord."""

import contextlib
import datetime
import decimal
import gzip
import json
import os
import sqlite3
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet

from tests.data.reading import SECRET, read_file, refused, write

ROWS = 150
TABLE = {
    "n": list(range(ROWS)),
    "dose": [n / 4 for n in range(ROWS)],
    "name": [f"é{n:03}" for n in range(ROWS)],
    "pair": [[n, -n] for n in range(ROWS)],
    "tokens": [list(range(n % 4)) for n in range(ROWS)],
}
SPEC = {
    "n": tf.int32,
    "dose": tf.float32,
    "name": tf.string,
    "pair": tf.TensorSpec([2]),
    "tokens": tf.TensorSpec([None], tf.int64),
}
VECTOR = {"v": tf.TensorSpec([2])}


def records(table):
    return [dict(zip(table, row)) for row in zip(*table.values())]


def json_lines(rows):
    return "\n".join(map(json.dumps, rows))


def write_tfrecord(path, rows, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, str):
                    feature.bytes_list.value.append(value.encode())
                elif isinstance(value, float):
                    feature.float_list.value.append(value)
                elif value is not None:
                    feature.int64_list.value.extend(np.ravel(value).astype(int))
            writer.write(example.SerializeToString())
    return path


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


WRITERS = {
    "c.parquet": lambda path: parquet.write_table(pa.table(TABLE), path, row_group_size=40),
    "c.jsonl": lambda path: write(path, json_lines(records(TABLE))),
    "c.ndjson.gz": lambda path: write(path, gzip.compress(json_lines(records(TABLE)).encode())),
    "c.tsv.gz": lambda path: pd.DataFrame(TABLE).to_csv(path, sep="\t"),
    "c.xls": lambda path: pd.DataFrame(TABLE).to_csv(path, sep="\t", encoding="utf-16"),
    "c.xlsx": lambda path: pd.DataFrame(TABLE).to_excel(path),
    "c.tfrecord": lambda path: write_tfrecord(path, records(TABLE)),
    "c.tfrecord.gz": lambda path: write_tfrecord(path, records(TABLE), "GZIP"),
    "c.tfrecords": lambda path: write_tfrecord(path, records(TABLE), "ZLIB"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_holds_every_kind_of_field(tmp_path, small_batches, name):
    WRITERS[name](tmp_path / name)
    assert read_file(tmp_path / name, SPEC) == TABLE
    with refused(f"file {name!r}, column 'absent'", "no such column"):
        read_file(tmp_path / name, {"absent": tf.int32})


@pytest.mark.parametrize("name", [*WRITERS, "c.npz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS.get(name, lambda path: np.savez(path, n=TABLE["n"]))(path)
    os.truncate(path, path.stat().st_size // 2 | 1)
    with refused(f"file {name!r}"):
        read_file(path, {"n": tf.int32})


def test_npz_in_any_order_of_bytes_and_axes(tmp_path, small_batches):
    cube = np.arange(ROWS * 6).reshape(ROWS, 2, 3)
    arrays = {"a": cube.astype(">i4"), "b": np.asfortranarray(cube), "name": TABLE["name"]}
    np.savez_compressed(tmp_path / "c.npz", version=3, **arrays)
    spec = {"a": tf.TensorSpec([2, 3]), "b": tf.TensorSpec([6], tf.int16), "name": tf.string}
    expected = {"a": cube.tolist(), "b": cube.reshape(-1, 6).tolist(), "name": TABLE["name"]}
    assert read_file(tmp_path / "c.npz", spec) == expected
    with refused("the shape [2, 3]", "needs [3, 2]"):
        read_file(tmp_path / "c.npz", {"a": tf.TensorSpec([3, 2])})


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npz_files_that_share_a_header_keep_their_own_values(tmp_path, version):
    path = tmp_path / "c.npz"
    for values in (np.int32([1, 2]), np.int32([3, 4]), np.float32([5, 6]), np.int32([7])):
        with zipfile.ZipFile(path, "w") as archive, archive.open("v.npy", "w") as member:
            np.lib.format.write_array(member, values, version)
        assert read_file(path, {"v": tf.int32}) == {"v": values.tolist()}
    with zipfile.ZipFile(path) as archive:
        whole = archive.read("v.npy")
    for length in (9, 40):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("v.npy", whole[:length])
        with refused("cut short"):
            read_file(path, {"v": tf.int32})


def test_npz_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.savez(tmp_path / "c.npz", v=np.array([Trap()]))
    with refused("column 'v'", "unpickled"):
        read_file(tmp_path / "c.npz", {"v": tf.int32})
    assert not (tmp_path / "sprung").exists()


def test_npz_arrays_must_agree_in_length(tmp_path):
    np.savez(tmp_path / "c.npz", x=[1, 2, 3], y=[1, 2])
    with refused("several tables"):
        read_file(tmp_path / "c.npz", {"x": tf.int32})


def test_parquet_types(tmp_path):
    table = {
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "cost": [decimal.Decimal("1.25"), decimal.Decimal("2.50")],
        "day": [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)],
        "lab": [{"hb": 1.5, "note": "x"}, {"hb": 2.5, "note": "y"}],
        "grid": [[[1, 2]], [[3, 4], [5, 6]]],
        "words": [["a"], ["b", "c"]],
    }
    parquet.write_table(pa.table(table), tmp_path / "c.parquet")
    spec = {
        "kind": tf.int32,
        "cost": tf.float32,
        "day": tf.string,
        "lab.hb": tf.float32,
        "grid": tf.TensorSpec([None, 2]),
        "words": tf.TensorSpec([None], tf.string),
    }
    assert read_file(tmp_path / "c.parquet", spec, classes=["a", "b"]) == {
        "kind": [1, 0],
        "cost": [1.25, 2.5],
        "day": ["2024-01-31", "2024-02-01"],
        "lab.hb": [1.5, 2.5],
        "grid": table["grid"],
        "words": table["words"],
    }
    assert read_file(tmp_path / "c.parquet", {"day": tf.int32}) == {"day": [19753, 19754]}


def test_empty_files_are_clients_without_examples(tmp_path):
    parquet.write_table(pa.table(TABLE).slice(0, 0), tmp_path / "c.parquet")
    write_tfrecord(tmp_path / "c.tfrecord", [])
    np.savez(tmp_path / "c.npz", pair=np.empty([0, 2]))
    write(tmp_path / "c.jsonl", "")
    for path in tmp_path.iterdir():
        assert read_file(path, {"pair": SPEC["pair"]}) == {"pair": []}


@pytest.mark.parametrize("name", ["c.jsonl", "c.tfrecord"])
def test_a_key_that_many_rows_lack_is_missing_from_them(tmp_path, small_batches, name):
    rows = [{"n": n, **({"v": [n, n]} if n == 70 else {})} for n in range(ROWS)]
    path = tmp_path / name
    write(path, json_lines(rows)) if name == "c.jsonl" else write_tfrecord(path, rows)
    assert read_file(path, VECTOR, missing="drop") == {"v": [[70, 70]]}
    with refused("row 1, column 'v'", "is missing"):
        read_file(path, VECTOR)


def test_json_values_of_mixed_types_and_dates(tmp_path):
    rows = [{"v": 1, "t": "2024-01-31"}, {"v": "NA", "t": "2024-02-01"}, {"v": "2.5", "t": "x"}]
    spec = {"v": tf.float32, "t": tf.string}
    path = write(tmp_path / "c.jsonl", json_lines(rows).encode("utf-16"))
    assert read_file(path, spec, missing="drop") == {"v": [1, 2.5], "t": ["2024-01-31", "x"]}
    assert read_file(write(path, json_lines(rows[:1])), spec)["t"] == ["2024-01-31"]


@pytest.mark.parametrize(
    "line, reason",
    [
        (f'{{"v": {SECRET}}}', "JSON object"),
        (f'["{SECRET}"]', "JSON object"),
        ('{"v": [1, 2], "v": [3, 4]}', "appears once"),
        ('{"v": [1, 2]} {"v": [1, 2]}', "JSON object"),
        ('{"v": [1, 2, 3]}', "needs [2]"),
        (f'{{"v": [1, "{SECRET}"]}}', "not a number"),
        ('{"v": [1, null]}', "missing"),
    ],
)
def test_a_bad_line_of_json_is_named(tmp_path, line, reason):
    with refused("row 3", reason):
        read_file(write(tmp_path / "c.jsonl", f'{{"v": [1, 2]}}\n\n{line}\n'), VECTOR)


def test_a_feature_whose_kind_varies_is_refused(tmp_path):
    path = write_tfrecord(tmp_path / "c.tfrecord", [{"v": 1}, {"v": SECRET}])
    with refused("column 'v'", "kind differs"):
        read_file(path, {"v": tf.int32})


def test_a_workbook_with_a_title_notes_and_a_hidden_sheet(tmp_path):
    data = [[], [None, "Ward 7"], [], [None, "ID", " Dose", "Ill"], [None, "007", 1.234, True]]
    data += [[], [None, 12, "2.5", "no"]]
    notes = [["column", "meaning"], ["id", "as on the card"], ["dose", "in grams"]]
    path = write_workbook(tmp_path / "c.xlsx", notes=notes, hidden=data, data=data)
    spec = {"id": tf.string, "dose": tf.float64, "ill": tf.bool}
    assert read_file(path, spec) == {"id": ["007", "12"], "dose": [1.234, 2.5], "ill": [1, 0]}
    with refused("row 5, column 'dose'", "whole number"):
        read_file(path, {"dose": tf.int32})


def test_two_sheets_that_both_fit_are_refused(tmp_path):
    path = write_workbook(tmp_path / "c.xlsx", first=[["v"], [1]], **{SECRET: [["v"], [2]]})
    with refused("2 of its sheets"):
        read_file(path, {"v": tf.int32})


def test_a_workbook_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with refused("pip install python-calamine"):
        read_file(write_workbook(tmp_path / "c.xlsx", data=[["v"], [1]]), {"v": tf.int32})


def test_a_sheet_can_be_named(tmp_path):
    path = write_workbook(tmp_path / "c.xlsx", a=[["v"], [1]], hidden=[[7, 8], ["v"], [2]])
    flags = {"sheet": "Hidden", "csv_header_row": 2}
    assert read_file(path, {"v": tf.int32}, flags=flags) == {"v": [2]}
    with refused("no sheet", "--sheet"):
        read_file(path, {"v": tf.int32}, flags={"sheet": "b"})


@pytest.mark.parametrize("name", ["c.csv", "c.xlsx", "c.parquet", "c.jsonl", "c.json"])
@pytest.mark.parametrize("gap", [None, ""])
def test_a_gap_in_text_gives_the_same_rows_in_every_format(tmp_path, name, gap):
    frame, path = pd.DataFrame({"n": [1, 2, 3], "t": ["a", gap, "c"]}), tmp_path / name
    if name == "c.jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, "to_excel" if name == "c.xlsx" else f"to_{name[2:]}")(path)
    spec = {"n": tf.int32, "t": tf.string}
    assert read_file(path, spec, missing="drop") == {"n": [1, 3], "t": ["a", "c"]}
    assert read_file(path, spec, missing="nan") == {"n": [1, 2, 3], "t": ["a", "", "c"]}
    with refused("column 't'", "is missing"):
        read_file(path, spec)


def test_a_missing_integer_is_not_advised_to_become_nan(tmp_path):
    with refused('missing="drop"') as caught:
        read_file(write(tmp_path / "c.csv", "v\nNA\n"), {"v": tf.int32})
    assert "nan" not in str(caught.value)


def test_a_database_is_pointed_to_a_query(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "c.db")) as database:
        database.execute("CREATE TABLE t (v INT)")
    with refused("SQLite database", "--dictionary"):
        read_file(tmp_path / "c.db", {"v": tf.int32})


def test_a_table_of_another_program_is_refused_for_its_format(tmp_path):
    pd.DataFrame({"v": [1]}).to_feather(tmp_path / "c.feather")
    with refused("does not read this format"):
        read_file(tmp_path / "c.feather", {"v": tf.int32})
