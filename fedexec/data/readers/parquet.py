"""Parquet. Only the columns that are asked for leave the disk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, Header, flattened, plain, rows_per_batch
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.request import Field

# A buffer for each column, or a row group is read whole. Reading ahead would hold the whole file.
_IN_PIECES = {"buffer_size": 2**16, "pre_buffer": False}
# How many times too large a batch gets if every row in it repeats the longest text.
_LEEWAY = 16


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("Parquet"), open(path, "rb") as stream:
        file = _open(stream)
        empty = pa.Table.from_batches([], file.schema_arrow)
        wanted = set(Header(flattened(empty).column_names).select(fields))
        columns = [field.name for field in empty.schema if not wanted.isdisjoint(_names(field))]
        if not file.metadata.num_rows:
            yield Batch.following(0, flattened(empty))
            return
        usual, longest = _row_bytes(file, stream, columns)
        check_limit(options.limits(), "row_bytes", max(usual, longest), "the size of a row")
        rows_before, step = 0, rows_per_batch(max(usual, longest // _LEEWAY), len(columns))
        for part in file.iter_batches(step, columns=columns, use_threads=False):
            part.validate(full=True)
            yield Batch.following(rows_before, flattened(pa.Table.from_batches([part])))
            rows_before += part.num_rows
        if columns and rows_before != file.metadata.num_rows:
            raise ValueError("The file has fewer rows than it says.")


def _open(stream: IO[bytes]) -> parquet.ParquetFile:
    try:
        return parquet.ParquetFile(
            stream,
            page_checksum_verification=True,
            # In nanoseconds, Spark's and Hive's 9999-12-31 would wrap round to 1816.
            coerce_int96_timestamp_unit="us",
            **_IN_PIECES,
        )
    except OSError as error:
        if "too deeply nested" not in str(error):
            raise
        raise Fault("its columns are nested deeper than Arrow reads. Flatten them.") from error


def _names(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [name for member in field.flatten() for name in _names(member)]


def _row_bytes(file: parquet.ParquetFile, stream: IO[bytes], columns: list[str]) -> tuple[int, int]:
    """The most that an average row of any group takes, and the most that repeated text may."""
    metadata, schema, tops = file.metadata, file.schema, set(columns)
    leaves = {index: schema.column(index) for index in range(metadata.num_columns)}
    leaves = {i: leaf for i, leaf in leaves.items() if _is_under(leaf.path, tops)}
    texts = [leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"]
    encoded = file
    if texts:
        encoded = parquet.ParquetFile(
            stream, metadata=metadata, read_dictionary=texts, **_IN_PIECES
        )
    usual, longest, flat_texts = 0, 0, tops.intersection(texts)
    for number in range(metadata.num_row_groups):
        cancellation.current().check()
        group = metadata.row_group(number)
        if not group.num_rows:
            continue
        chunks = list(map(group.column, leaves))
        # A value that repeats takes next to no room in the file, but does in memory.
        size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        usual = max(usual, size // group.num_rows)
        names = flat_texts.intersection(c.path_in_schema for c in chunks if c.has_dictionary_page)
        longest = max(longest, sum(_longest_entry(encoded, number, name) for name in names))
    return usual, longest


def _is_under(path: str, tops: set[str]) -> bool:
    steps = path.split(".")
    return any(".".join(steps[: depth + 1]) in tops for depth in range(len(steps)))


def _longest_entry(encoded: parquet.ParquetFile, group: int, name: str) -> int:
    """The first row comes with the whole dictionary."""
    first = next(encoded.iter_batches(1, [group], [name], use_threads=False)).column(0)
    if not pa.types.is_dictionary(first.type):
        return 0
    return pc.max(pc.binary_length(plain(first.dictionary))).as_py() or 0
