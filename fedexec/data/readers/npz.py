"""NumPy's archives, in which each array is a column. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from fedexec.data.batches import Batch, Header, from_numpy, rows_per_batch
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.request import Field
from fedexec.limits import Limits


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    limits = options.limits()
    with (
        reading("an .npz archive"),
        zipfile.ZipFile(path) as archive,
        contextlib.ExitStack() as stack,
    ):
        stored = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        arrays = [
            _Array(name, stack.enter_context(archive.open(f"{name}.npy")), limits)
            for name in Header(stored).select(fields)
        ]
        if fields is None:
            arrays = [array for array in arrays if array.shape]
        count = _row_count(arrays)
        row_bytes = sum(array.row_bytes for array in arrays)
        check_limit(limits, "row_bytes", row_bytes, "the size of a row")
        step = rows_per_batch(row_bytes, len(arrays))
        for start in range(0, max(count, 1), step):
            size = min(step, count - start)
            columns = {array.name: from_numpy(array.take(size)) for array in arrays}
            yield Batch.following(start, pa.table(columns))


class _Array:
    """Reads an array a few rows at a time, which `np.load` cannot."""

    def __init__(self, name: str, file: IO[bytes], limits: Limits) -> None:
        self.name = name
        self._file = file
        first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, by_column, self._dtype = read_header(file)
        if self._dtype.kind not in "biufSUMm":
            raise Fault(
                "it holds Python objects, records or complex numbers, and nothing is unpickled. "
                "Store plain numbers or text; Parquet and JSON Lines hold varying lengths.",
                column=name,
            )
        if self._dtype.kind == "f" and self._dtype.itemsize > 8:
            raise Fault("it holds long doubles. Store float64.", column=name)
        # An empty list takes room too.
        self.row_bytes = math.prod(max(1, size) for size in self.shape[1:]) * self._dtype.itemsize
        # In Fortran's order, which pandas often leaves, no row is complete before the end.
        self._whole = by_column
        self._rest: np.ndarray | None = None
        if by_column:
            size = math.prod(self.shape) * self._dtype.itemsize
            check_limit(limits, "expanded_bytes", size, "an array in Fortran's order", column=name)

    def take(self, count: int) -> np.ndarray:
        if not self._whole:
            return self._read((count, *self.shape[1:]))
        if self._rest is None:
            self._rest = self._read(self.shape[::-1]).T
        rows, self._rest = self._rest[:count], self._rest[count:]
        return rows

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = self._file.read(math.prod(shape) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype).reshape(shape)


def _row_count(arrays: Sequence[_Array]) -> int:
    if not arrays:
        raise Fault("it holds no arrays. Save them with np.savez(file, x=..., y=...).")
    for array in arrays:
        if not array.shape:
            raise Fault("it is one value, not one for each example.", column=array.name)
        if array.shape[0] != arrays[0].shape[0]:
            raise Fault(
                f"it has {array.shape[0]} rows, but {arrays[0].name!r} has {arrays[0].shape[0]}. "
                "Give each array one row for each example.",
                column=array.name,
            )
    return arrays[0].shape[0]
