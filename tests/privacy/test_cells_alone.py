"""In a private sum, no row changes what another holds, whose it is, or whether it is read."""

import csv
import io
import json
import random

import openpyxl
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet

from fedexec.cli.main import main
from fedexec.data.computations import example_fields
from fedexec.data.request import Request
from tests.data.reading import open_site, read, read_file, refused, write

# Cells as a column may have them, and how it may be asked for.
LEVELS = ["1", "7", "true", "2,5", "1.234", "männlich", "x", "y", "z"]
NUMBERS = [tf.float64, tf.int64, tf.bool, tf.string, "number", "boolean", LEVELS]
LISTS = [
    tf.TensorSpec(shape, kind) for shape in ([None], [None, None]) for kind in ("float32", "string")
]
COLUMNS = [
    (["1,234", "1,000", "2,5", "1"], NUMBERS),
    (["1.234", "1.000", "12.345", "7"], NUMBERS),
    ([1.0, 1.234, -0.0, 1e20], NUMBERS),
    ([1, 0, 2**60 + 1, None], NUMBERS + LISTS),
    ([True, False, None], NUMBERS),
    (["+nan", "nan", "1e3", "5"], NUMBERS),
    (["2024-01-31", "2024-02-01", "NaT"], [tf.float64, "number", "date"]),
    (["männlich", "José", "x"], [tf.string, LEVELS]),
    ([[1, 2], [3.0], [], None], LISTS),
    ([[[1], [2]], [[3, 4]], None], LISTS),
]
ODD = ["pending", "0,987", "0,0", "0.5", 2.5, 3, True, None, "", [1], [[2], 3], "Čačak", 1e-7]
ODD += ["Total", "2024-05-01", [True, 1.5], [None]]


@pytest.fixture(autouse=True)
def no_waiting_for_the_clock(monkeypatch):
    monkeypatch.setattr("fedexec.data.consistent_read._TICK_SECONDS", 0)


def text(cell):
    return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)


def delimited(separator):
    def save(path, rows):
        file = io.StringIO()
        writer = csv.writer(file, delimiter=separator)
        writer.writerows([rows[0], *(map(text, row.values()) for row in rows)])
        write(path, file.getvalue().encode())

    return save


def as_json(row):
    return json.dumps(row, ensure_ascii=False).encode()


def json_lines(path, rows):
    write(path, b"\n".join(map(as_json, rows)))


def json_array(path, rows):
    write(path, b"[" + b",".join(map(as_json, rows)) + b"]")


def workbook(path, rows):
    book = openpyxl.Workbook()
    book.active.append(list(rows[0]))
    for row in rows:
        book.active.append([c if isinstance(c, (int, float)) else text(c) for c in row.values()])
    book.save(path)


def parquet_of_text(path, rows):
    parquet.write_table(pa.table({n: [text(row[n]) for row in rows] for n in rows[0]}), path)


def private_rows(site, client, name, asked):
    """From each row's `n` to its person and its value, as text so that NaN equals NaN."""
    if isinstance(asked, (str, list)):
        table = site.readable_table(client, {"n": "number", name: asked})
        return {int(n): (who, repr(value)) for who, n, value in table.itertuples()}
    fields = example_fields({"a": tf.int32, "b": asked}, {"a": "n", "b": name}, None)[1]
    rows = site.readable_examples(client, Request(fields=fields, missing="nan"))
    numbers, values = rows.fields
    own = [values.keep(numbers.data == n) for n in numbers.data]
    return {
        int(n): (who, repr((value.data.tolist(), value.shapes)))
        for n, who, value in zip(numbers.data, rows.people, own)
    }


@pytest.mark.parametrize(
    "extension, save, options",
    [
        ("csv", delimited(","), {}),
        ("csv", delimited(";"), {"client_column": "ward"}),
        ("csv", delimited(";"), {"csv_decimal": ",", "dictionary": "number"}),
        ("tsv", delimited("\t"), {"dictionary": "text"}),
        ("jsonl", json_lines, {}),
        ("jsonl", json_lines, {"client_column": "ward", "dictionary": "boolean"}),
        ("json", json_array, {"client_column": "ward"}),
        # Each read of a workbook starts a process.
        ("xlsx", workbook, {"columns": len(COLUMNS)}),
        pytest.param("xlsx", workbook, {}, marks=pytest.mark.slow),
        ("parquet", parquet_of_text, {}),
    ],
)
def test_adding_a_row_changes_no_other(tmp_path, extension, save, options):
    rng, options = random.Random(f"{extension} {options}"), {"person": "who", **options}
    count = options.pop("columns", 40)
    drawn = {f"c{number}": COLUMNS[number % len(COLUMNS)] for number in range(count)}
    if kind := options.get("dictionary"):
        columns = {"n": {"type": "number"}, **{name: {"type": kind} for name in drawn}}
        options["dictionary"] = write(
            tmp_path / "d", json.dumps({"version": 1, "columns": columns})
        )
    rows = [
        {"n": n, "who": 1.0 + n, "ward": 1.0}
        | {name: cells[n % len(cells)] for name, (cells, _) in drawn.items()}
        for n in range(4)
    ]
    asked = {name: rng.choice(ways) for name, (_, ways) in drawn.items()}

    save(path := tmp_path / f"rows.{extension}", rows)
    client = "1.0" if extension == "csv" and "client_column" in options else "1"
    site = open_site(path, name=client, **options)

    def found():
        return {name: private_rows(site, client, name, way) for name, way in asked.items()}

    before = found()
    assert sum(map(len, before.values())) > 15
    was_read = False
    for who, ward in [(9, 1.0), ("p", 1.0), (9.5, "east"), (None, None)]:
        added = {"n": 9, "who": who, "ward": ward} | {name: rng.choice(ODD) for name in drawn}
        place = rng.randrange(len(rows) + 1)
        save(path, [*rows[:place], added, *rows[place:]])
        for name, others in found().items():
            was_read |= others.pop(9, None) is not None
            assert others == before[name], (added[name], asked[name])
    assert was_read


def values(path, asked, **options):
    site = open_site(path, name="c", **options)
    table = site.readable_table("c", {"a": asked})
    return table.a.tolist()


@pytest.mark.parametrize(
    "cells, options, wanted",
    [
        ('b,a\n0,"1,234"\n0,"0,987"\n0,1.234\n0,"1,234.5"', {}, [0.987, 1.234, 1234.5]),
        ("b;a\n0;1,234\n0;0,987\n0;1.234\n0;1.234,5", {}, [1.234, 0.987, 1234.5]),
        ("b;a\n0;1,234\n0;0.5\n0;1.234", {"csv_decimal": ","}, [1.234, 1234]),
        ("b\ta\n0\t1,234\n0\t0,5\n0\t1.234", {"csv_decimal": "."}, [1234, 1.234]),
        ("b,a\n0,2024-05-01\n0,2.5", {}, [2.5]),
    ],
)
def test_an_ambiguous_cell_is_settled_by_the_separator_and_flags_or_left_out(
    tmp_path, cells, options, wanted
):
    assert values(write(tmp_path / "a.csv", cells), "number", **options) == wanted


def test_without_a_header_the_first_row_does_not_say_how_cells_are_spaced(tmp_path):
    for number, first in enumerate(["", "0,x\n"]):
        path = write(tmp_path / f"{number}.csv", first + '1, "y"\n2, z\n')
        assert values(path, LEVELS, csv_columns="b,a")[-2:] == ["y", "z"]


def test_a_key_that_one_record_spells_otherwise_hides_no_other(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"A": 1}\n{"a": 2}\n{"A": 3, "a": 4}\n{"A": 5}\n')
    assert values(path, "number") == [1, 2, 4, 5]


def test_a_feature_that_a_record_lacks_is_the_same_in_every_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("fedexec.data.readers.tfrecord.rows_per_batch", lambda _: 2)
    with tf.io.TFRecordWriter(str(path := tmp_path / "a.tfrecord")) as writer:
        for n in range(4):
            example = tf.train.Example()
            for name in ("n", "a") if n == 0 else ("n",):
                example.features.feature[name].int64_list.value.append(n)
            writer.write(example.SerializeToString())
    found = private_rows(open_site(path, name="c"), "c", "a", LISTS[0])
    assert found[1][1] == found[2][1] == found[3][1]


@pytest.mark.parametrize("options", [{}, {"client_column": "ward"}])
def test_an_ordinary_read_settles_nothing_for_a_private_one(tmp_path, options):
    site = open_site(write(tmp_path / "a.csv", "ward\ta\nc\t1,234\nc\t0,5\n"), name="c", **options)
    assert read(site, "c", {"a": tf.float64}) == {"a": [1.234, 0.5]}
    assert site.table("c", {"a": "number"}).a.tolist() == [1.234, 0.5]
    assert site.readable_table("c", {"a": "number"}).a.tolist() == [0.5]


@pytest.mark.parametrize("separator, is_needed", [("\t", True), (";", False)])
def test_the_operator_is_told_which_flag_they_need(tmp_path, capsys, separator, is_needed):
    path = write(tmp_path / "a.csv", "b;a\n0;1,234\n0;0,5\n".replace(";", separator))
    for flags in ([], ["--csv-decimal", ","]):
        assert main(["data", "check", str(path), *flags]) == 0
        assert ("private sums need" in capsys.readouterr().out) == (is_needed and not flags)


def test_the_decimal_mark_settles_an_ordinary_read_too(tmp_path):
    path = write(tmp_path / "a.csv", "b;a\n0;1,234\n")
    with refused("--csv-decimal"):
        read_file(path, {"a": tf.float64})
    assert read_file(path, {"a": tf.float64}, flags={"csv_decimal": ","}) == {"a": [1.234]}
