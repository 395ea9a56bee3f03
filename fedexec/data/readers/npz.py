"""NumPy's archives, in which each array is a column. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import functools
import io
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
        every = [_Array(name, stack.enter_context(archive.open(f"{name}.npy"))) for name in stored]
        columns = {array.name: array for array in every if array.shape}
        count = _row_count(list(columns.values()))
        advice = "An array of a single value is no column." * (len(columns) < len(every))
        arrays = [columns[name] for name in Header(list(columns), advice).select(fields)]
        for array in arrays:
            array.check(limits)
        row_bytes = sum(array.row_bytes for array in arrays)
        check_limit(limits, "row_bytes", row_bytes, "the size of a row")
        step = rows_per_batch(row_bytes, len(arrays))
        for start in range(0, max(count, 1), step):
            size = min(step, count - start)
            taken = {array.name: from_numpy(array.take(size)) for array in arrays}
            yield Batch.following(start, pa.table(taken))


class _Array:
    """Reads an array a few rows at a time, which `np.load` cannot."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file
        length = file.read(2 if npy.read_magic(file) == (1, 0) else 4)
        header = file.read(int.from_bytes(length, "little"))
        # In Fortran's order, which pandas often leaves, no row is complete before the end.
        self.shape, self._whole, self._dtype = _parsed(length, header)
        # An empty list takes room too.
        self.row_bytes = math.prod(max(1, size) for size in self.shape[1:]) * self._dtype.itemsize
        self._rest: np.ndarray | None = None

    def check(self, limits: Limits) -> None:
        name = self.name
        if self._dtype.kind not in "biufSUMm":
            raise Fault(
                "it holds Python objects, records or complex numbers, and nothing is unpickled. "
                "Store plain numbers or text; Parquet and JSON Lines hold varying lengths.",
                column=name,
            )
        if self._dtype.kind == "f" and self._dtype.itemsize > 8:
            raise Fault("it holds long doubles. Store float64.", column=name)
        if self._whole:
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


@functools.lru_cache(2**10)
def _parsed(length: bytes, header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy compiles a header, which takes longer than reading a small array. Most recur."""
    read_header = npy.read_array_header_1_0 if len(length) == 2 else npy.read_array_header_2_0
    return read_header(io.BytesIO(length + header))


def _row_count(arrays: Sequence[_Array]) -> int:
    if not arrays:
        raise Fault("it holds no arrays. Save them with np.savez(file, x=..., y=...).")
    if len(counts := {array.shape[0] for array in arrays}) > 1:
        raise Fault(
            "its arrays differ in length, so it holds several tables. Give each a file of its own, "
            "such as train.npz and test.npz.",
            detail=", ".join(f"{array.name!r} has {array.shape[0]} rows" for array in arrays[:20]),
        )
    return counts.pop()
