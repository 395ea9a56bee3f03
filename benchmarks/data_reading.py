"""Measures what reading a file costs when it has ten times the rows, columns or keys.

It is a part of `benchmarks.data_scale` that also runs alone, and needs no workers. Each file is
read in a process of its own, so that its peak memory shows.
"""

import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv, parquet

from fedexec.data.convert.examples import to_examples
from fedexec.data.data_options import DataOptions
from fedexec.data.request import Field, Request
from fedexec.data.sources.files import data_table

# A name, the file's extension, and the rows and columns of the smaller and the larger file.
CASES = [
    ("CSV, 2,000 columns", ".csv", (200, 2000), (200, 20_000)),
    ("Parquet, 2,000 columns", ".parquet", (200, 2000), (200, 20_000)),
    ("CSV, 100,000 rows", ".csv", (100_000, 8), (1_000_000, 8)),
    ("JSON Lines, 20,000 rows", ".jsonl", (20_000, 8), (200_000, 8)),
    ("JSON Lines, 10,000 rows with own keys", ".ndjson", (10_000, 1), (100_000, 1)),
]


def save(path, rows, columns):
    values = np.random.default_rng(0).normal(size=(columns, rows)).round(4)
    table = pa.table({f"x{index}": column for index, column in enumerate(values)})
    if path.suffix == ".csv":
        csv.write_csv(table, path)
    elif path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        with open(path, "w") as file:
            for number, row in enumerate(table.to_pylist()):
                if path.suffix == ".ndjson":
                    row["notes"] = {f"{number}{key}": 1 for key in "abcde"}
                print(json.dumps(row), file=file)


def convert(path, columns):
    names = tuple(f"x{index}" for index in range(columns))
    request = Request(fields=[Field(name="x", dtype="float32", shape=[columns], columns=names)])
    batches = data_table(path, DataOptions()).read(request.fields)
    return sum(len(values.data) for (values,) in to_examples(batches, request, "c"))


def measure(small, path, rows, columns):
    """Seconds of CPU, and the growth of peak memory in MiB."""
    convert(small, 1)  # Imports the reader.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = psutil.Process().memory_info().rss, time.process_time()
    assert convert(path, columns) == rows
    seconds = time.process_time() - start
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return seconds, (1024 * peak_kib - before) / 2**20


def ten_times(root):
    print(f"{'':38}{'CPU, s':>8}{'x 10':>7}{'ratio':>7}{'MiB':>7}{'x 10':>7}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, extension, *sizes in CASES:
            small, path, costs = root / f"small{extension}", root / f"table{extension}", []
            save(small, 100, 1)
            for size in sizes:
                save(path, *size)
                costs.append(pool.apply(measure, (small, path, *size)))
            (short, low), (long, high) = costs
            print(f"{name:38}{short:8.2f}{long:7.2f}{long / short:7.1f}{low:7.0f}{high:7.0f}")
    print(flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ten_times(Path(folder))
