"""Writes random tables in random forms, and reads them back."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.data.reading import read_file, write

SPEC = {"count": tf.int64, "dose": tf.float64, "ill": tf.bool, "note": tf.string}
often = settings(max_examples=20, deadline=None, database=None, derandomize=True)

notes = st.lists(
    st.sampled_from(["José", "Müller", "a", "007", "NA", ",", ";", "\t", '"', "\n", " ", "1.5"]),
    max_size=4,
).map("".join)
rows = st.fixed_dictionaries(
    {
        "count": st.integers(-(10**15), 10**15),
        "dose": st.none() | st.integers(-(10**7), 10**7).map(lambda cents: cents / 100),
        "ill": st.booleans(),
        "note": notes,
    }
)
tables = st.lists(rows, min_size=1, max_size=6)


def either(*choices):
    return st.sampled_from(choices)


@st.composite
def grids(draw, table, decimal_mark="."):
    """The cells of a table, as somebody might have typed them."""
    names = draw(st.permutations([*SPEC, *draw(either([], ["extra"]))]))
    yes, no = draw(either(("true", "false"), ("TRUE", "FALSE"), ("yes", "No"), ("1", "0")))
    gap, whole = draw(either("", "NA", "NaN", "null", "?")), draw(either("", decimal_mark + "0"))
    spell = {
        "count": lambda value: f"{value}{whole}",
        "dose": lambda value: gap if value is None else str(value).replace(".", decimal_mark),
        "ill": lambda value: yes if value else no,
        "note": str,
        "extra": lambda value: "x",
    }
    grid = [[spell[name](row.get(name)) for name in names] for row in table]
    for _ in range(draw(st.integers(0, 2))):
        grid.insert(draw(st.integers(0, len(grid))), draw(either([], [""] * len(names))))
    case = draw(either(str, str.upper, str.title, "{} ".format))
    title = draw(either([], [["Ward 7"]], [["Ward 7", *[""] * (len(names) - 1)], []]))
    return [*title, list(map(case, names)), *grid]


def assert_reads_back(name, save, table):
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, name))
        found = read_file(Path(folder, name), SPEC, missing="nan")
    found["dose"] = [None if np.isnan(dose) else dose for dose in found["dose"]]
    assert found == {key: [row[key] for row in table] for key in SPEC}


@settings(often, max_examples=80)
@given(tables, st.data())
def test_text_tables(table, data):
    separator, mark = data.draw(either(",.", "\t.", "\t,", ";,", ";."))
    ending, text = data.draw(either("\n", "\r\n", "\r")), io.StringIO()
    text.write(data.draw(either("", f"sep={separator}{ending}")))
    quoting = data.draw(either(csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
    for row in data.draw(grids(table, mark)):
        line = io.StringIO()
        csv.writer(line, delimiter=separator, quoting=quoting).writerow(row)
        text.write(line.getvalue().removesuffix("\r\n") + ending)
    content = text.getvalue().encode(data.draw(either("utf-8", "utf-8-sig", "utf-16")))
    name = data.draw(either("c.csv", "c.TSV", "c.txt", "c.csv.gz"))
    content = gzip.compress(content) if name.endswith(".gz") else content
    assert_reads_back(name, lambda path: write(path, content), table)


@settings(often, max_examples=15)
@given(tables, st.data())
def test_workbooks(table, data):
    book = openpyxl.Workbook()
    # A workbook does not keep a cell of nothing but spaces.
    table = [{**row, "note": row["note"].strip()} for row in table]
    for row in data.draw(grids(table)):
        book.active.append(row)
    assert_reads_back("c.xlsx", book.save, table)


@often
@given(tables, either("c.jsonl", "c.parquet", "c.npz"))
def test_typed_formats(table, name):
    def save(path):
        if name == "c.jsonl":
            write(path, "\r\n".join(map(json.dumps, table)))
        elif name == "c.parquet":
            parquet.write_table(pa.Table.from_pylist(table), path)
        else:
            arrays = {key: [row[key] for row in table] for key in SPEC}
            np.savez(path, **{**arrays, "dose": np.array(arrays["dose"], float)})

    assert_reads_back(name, save, table)
