"""Writes rows in a form from which a worker reads the same values again."""

from __future__ import annotations

import csv
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fedexec.data.batches import is_bytes, is_text, plain
from fedexec.data.convert import shapes
from fedexec.data.readers import formats


def writer_for(reader: str) -> tuple[str, Callable[[pa.Table, Path], None]]:
    """The extension and the function for rows that came from a reader."""
    if reader in formats.GRIDS:
        return ".csv", _write_csv
    return (".npz", _write_npz) if reader == "npz" else (".parquet", _write_parquet)


def _write_csv(table: pa.Table, path: Path) -> None:
    # Arrow's writer would put every cell in quotes, the numbers too.
    with open(path, "x", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(table.column_names)
        writer.writerows(zip(*(column.to_pylist() for column in table.columns)))


def _write_npz(table: pa.Table, path: Path) -> None:
    # np.savez would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "x") as archive:
        for name, column in zip(table.column_names, table.columns):
            nested = shapes.unnest(plain(column))
            values = nested.values.to_numpy(zero_copy_only=False)
            if is_text(nested.values) or is_bytes(nested.values):
                values = values.astype(str if is_text(nested.values) else bytes)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.reshape(len(column), *nested.shapes[0]), allow_pickle=False)


def _write_parquet(table: pa.Table, path: Path) -> None:
    with open(path, "xb") as file:
        parquet.write_table(table.replace_schema_metadata(), file)
