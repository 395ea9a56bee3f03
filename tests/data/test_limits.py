"""Files that would cost too much, and reads that are no longer wanted."""

import gzip
import json
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image
from pyarrow import parquet

from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.data.convert import examples
from fedexec.data.data_options import DataOptions
from fedexec.data.readers import parquet as parquet_reader
from tests.data.reading import open_site, read, read_file, refused, write
from tests.data.test_formats import WRITERS, json_lines, write_tfrecord, write_workbook

# Checks a site and reads one column of each client that has it, with room for 500 MiB more.
CAPPED = """
import resource, sys
import psutil, python_calamine
from fedexec.cli.main import main
from fedexec.data import survey
from fedexec.data.data_options import DataOptions
from fedexec.data.request import Field
from fedexec.data.sources.tables import Tables

main(["data", "check", sys.argv[1] + "/small.csv"])
cap = psutil.Process().memory_info().data + 500 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
main(["data", "check", sys.argv[1] + "/refused"])
source = Tables(DataOptions(data=sys.argv[1] + "/read"), name=None, cache_bytes=0).files[0]
for client in source.catalogue().ids:
    for fields in ([Field.any("v")], None):
        print(client, sum(len(b.rows) for b in source.table(client, "train").read(fields)))
"""


def write_long_row(path, size):
    with zipfile.ZipFile(path, "w") as archive, archive.open("v.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (1, size)}
        np.lib.format.write_array_header_1_0(member, header)


def write_far_cell(path, cell):
    book = openpyxl.Workbook()
    book.active["A1"], book.active[cell] = "v", 1
    book.save(path)


def write_repeated_text(path):
    write_workbook(path, a=[["v"]])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rows = (f'<row><c r="A{n}" t="s"><v>0</v></c></row>' for n in range(1, 50_000))
    members["xl/worksheets/sheet2.xml"] = f"<worksheet><sheetData>{''.join(rows)}</sheetData>"
    members["xl/sharedStrings.xml"] = f"<sst><si><t>{'x' * 32_000}</t></si></sst>"
    write_archive(path, members)


def write_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_open_document(path, rows, columns):
    """A block of sevens, and the empty cells to the sheet's end that LibreOffice writes."""

    def row(count, *cells):
        tags = "".join(f"<table:table-cell {cell}/>" for cell in cells)
        return f'<table:table-row table:number-rows-repeated="{count}">{tags}</table:table-row>'

    sevens = f'table:number-columns-repeated="{columns}" office:value-type="float" office:value="7"'
    empty = 'table:number-columns-repeated="1000"'
    sheet = row(rows, sevens, empty) + row(1_000_000, empty)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="a">{sheet}</table:table>',
    }
    write_archive(path, members)


def test_empty_cells_beyond_a_table_do_not_count(tmp_path):
    write_open_document(tmp_path / "c.ods", 2, 1)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["A2"] = 7
    book.active["XFD1048576"].number_format = "0.00"
    book.save(tmp_path / "c.xlsx")
    for path in tmp_path.iterdir():
        assert read_file(path, {"v": tf.int32}, flags={"csv_columns": "v"}) == {"v": [7, 7]}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
@pytest.mark.slow
def test_small_files_that_unfold_stay_under_a_cap_on_memory_and_time(tmp_path):
    write(tmp_path / "small.csv", "v\n1\n")
    bad, good = tmp_path / "refused", tmp_path / "read"
    write(bad / "deep.jsonl", '{"v": 1}\n' * 99 + '{"v": ' + "[" * 50_000 + "]" * 50_000 + "}")
    write(bad / "line.csv.gz", gzip.compress(b"v\n") + gzip.compress(b"1" * 2**20) * 2000)
    write(bad / "json.jsonl.gz", gzip.compress(b"{") + gzip.compress(b"1" * 2**20) * 2000)
    write_long_row(bad / "row.npz", 400 * 10**6)
    write_far_cell(bad / "far.xlsx", "CV900000")
    write_far_cell(bad / "last.xlsx", "XFD1048576")
    write_repeated_text(bad / "text.xlsx")
    write_open_document(bad / "block.ods", 900_000, 100)
    (bad / "image/train").mkdir(parents=True)
    Image.new("1", (13_000, 13_000)).save(bad / "image/train/1.png")
    own_keys = [{"v": n, "notes": {f"{n}{k}": 1 for k in "abcde"}} for n in range(10_000)]
    write(good / "keys.jsonl", json_lines(own_keys))
    write(good / "lists.jsonl", json.dumps({"v": 1, "w": [{str(n): 1} for n in range(50_000)]}))
    write(good / "blank.csv", "v" + ",w" * 2000 + "\n" + "1," * 2000 + "1" + "\n" * 500_000)
    repeated = pa.DictionaryArray.from_arrays([0] * 4000, ["x" * 250_000])
    parquet.write_table(pa.table({"v": repeated}), good / "text.parquet", store_schema=False)
    command = [sys.executable, "-c", CAPPED, tmp_path]
    lines = subprocess.check_output(command, text=True, timeout=170).splitlines()
    problems = [line for line in lines if line.startswith("Problem")]
    assert {line.split("'")[1]: line.split("--limit ")[1] for line in problems} == {
        "deep": "json_depth=N.",
        "line": "line_bytes=N.",
        "json": "line_bytes=N.",
        "row": "row_bytes=N.",
        "far": "expanded_bytes=N.",
        "last": "expanded_bytes=N.",
        "text": "expanded_bytes=N.",
        "block": "expanded_bytes=N.",
        "image": "image_pixels=N.",
    }
    assert lines[-8::2] == lines[-7::2] == ["blank 1", "keys 10000", "lists 1", "text 4000"]


TEXT = "x" * 2000
SIZED = {
    "c.csv": ("line_bytes", lambda path: write(path, f"v\n{TEXT}\n")),
    "c.tsv": ("line_bytes", lambda path: write(path, 'v\n"' + "x\n" * 1000 + '"\n')),
    "c.jsonl": ("line_bytes", lambda path: write(path, json.dumps({"v": TEXT}))),
    "c.json": ("expanded_bytes", lambda path: write(path, json.dumps([{"v": TEXT}], indent=1))),
    "c.xlsx": ("expanded_bytes", lambda path: write_workbook(path, a=[["v"], [TEXT]])),
    "c.npz": ("row_bytes", lambda path: np.savez(path, v=[TEXT])),
    "c.parquet": ("row_bytes", lambda path: parquet.write_table(pa.table({"v": [TEXT]}), path)),
    "c.tfrecord": ("row_bytes", lambda path: write_tfrecord(path, [{"v": TEXT}], "GZIP")),
}


@pytest.mark.parametrize("name", SIZED)
def test_a_limit_refuses_what_it_admits_once_it_is_raised(tmp_path, small_batches, name):
    limit, save = SIZED[name]
    save(tmp_path / name)
    with refused(f"--limit {limit}=N"):
        read_file(tmp_path / name, {"v": tf.string}, flags={"limit": [f"{limit}=1000"]})
    found = read_file(tmp_path / name, {"v": tf.string}, flags={"limit": [f"{limit}=99999"]})
    assert list(map(len, found["v"])) == [2000]


def test_brackets_in_text_are_not_nesting(tmp_path):
    text = '\\"' + "[" * 500
    path = write(tmp_path / "c.jsonl", json.dumps({"v": text}))
    assert read_file(path, {"v": tf.string}) == {"v": [text]}


@pytest.mark.parametrize("name", ["c.parquet", "c.jsonl", "c.tsv.gz", "c.tfrecord"])
def test_a_cancelled_read_stops_and_leaves_nothing_behind(
    tmp_path, small_batches, monkeypatch, name
):
    WRITERS[name](tmp_path / name)
    site, call, batches = open_site(tmp_path), Cancellation(), []

    def cancel_after_one(batch, *arguments, read_field=examples.read_field):
        batches.append(batch)
        found = read_field(batch, *arguments)
        call.cancel()
        return found

    with monkeypatch.context() as patch, pytest.raises(Cancelled), call.applied():
        patch.setattr(examples, "read_field", cancel_after_one)
        read(site, "c", {"n": tf.int32})
    assert len(batches) == 1
    assert read(site, "c", {"n": tf.int32}) == {"n": list(range(150))}


def test_a_parquet_file_is_not_held_whole_while_it_is_read(tmp_path, cleanup):
    table = pa.table({"x": np.random.default_rng(0).random(2**21)})
    parquet.write_table(table, tmp_path / "long.parquet", row_group_size=2**14)
    cleanup.callback(tracemalloc.stop)
    tracemalloc.start()  # Arrow holds what it has read of a Python file as bytes.
    batches = parquet_reader.read(tmp_path / "long.parquet", DataOptions(data=str(tmp_path)), None)
    assert max(tracemalloc.get_traced_memory()[0] for _ in batches) < table.nbytes / 2


ON_A_FULL_POOL = """
import sys
from tests.data.reading import dataset, open_site, tf

tf.config.threading.set_inter_op_parallelism_threads(1)
site = open_site(sys.argv[1], cache_bytes=30_000)

def ask():
    for client in ("short", "streamed"):
        for shape in ([], [None]):
            print(int(dataset(site, client, {"v": tf.TensorSpec(shape)}).cardinality()))
    return 0.0

tf.function(lambda: tf.py_function(ask, [], tf.float32), autograph=False)()
"""


@pytest.mark.slow
def test_a_graph_gets_its_data_while_tensorflow_has_no_thread_to_spare(tmp_path):
    np.savez(tmp_path / "short.npz", v=np.arange(3))
    np.savez(tmp_path / "streamed.npz", v=np.arange(9000))
    command = [sys.executable, "-c", ON_A_FULL_POOL, str(tmp_path)]
    sizes = subprocess.check_output(command, text=True, timeout=100).split()
    assert sizes == ["3", "3", *[str(int(tf.data.UNKNOWN_CARDINALITY))] * 2]
