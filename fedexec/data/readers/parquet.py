"""Parquet. Only the columns that are asked for leave the disk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from fedexec.data.batches import Batch, Header, flattened, rows_per_batch
from fedexec.data.faults import reading
from fedexec.data.options import DataOptions
from fedexec.data.request import Field

# For each column. Without a buffer, a row group is read whole.
_BUFFER_BYTES = 2**16


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("Parquet"), open(path, "rb") as stream:
        file = parquet.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )
        empty = pa.Table.from_batches([], file.schema_arrow)
        wanted = set(Header(flattened(empty).column_names).select(fields))
        columns = [
            name
            for position, name in enumerate(empty.column_names)
            if wanted & set(flattened(empty.select([position])).column_names)
        ]
        if not file.metadata.num_rows:
            yield Batch.following(0, flattened(empty))
            return
        rows_before = 0
        for part in file.iter_batches(_batch_rows(file), columns=columns, use_threads=False):
            yield Batch.following(rows_before, flattened(pa.Table.from_batches([part])))
            rows_before += part.num_rows


def _batch_rows(file: parquet.ParquetFile) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    group = next(group for group in groups if group.num_rows)
    # A value that repeats takes next to no room in the file, but does in memory.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return rows_per_batch(max(group.total_byte_size, 4 * values) // group.num_rows)
