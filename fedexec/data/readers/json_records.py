"""JSON Lines, a JSON document that holds a table, and the object that holds a client's metadata."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, from_objects, name_key, rows_per_batch, wanted_keys
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.readers import json_tables
from fedexec.data.readers.json_values import Parser, to_record
from fedexec.data.readers.text import TextFile
from fedexec.data.request import Field

# How many lines of a block show Arrow the keys and their types.
_SAMPLE_LINES = 64
# Where records have keys of their own, a batch ends before it has this many cells for each value.
_CELLS_PER_VALUE = 16


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    text, wanted = TextFile(path, options), wanted_keys(fields)
    with reading("JSON"):
        batches: Iterable[Batch]
        if _is_document(text, may_be_object=bool(re.search(r"(?i)\.json(\.gz)?$", path.name))):
            document = _document(text, options)
            notes = json_tables.doubts(document)
            records = enumerate(json_tables.records(document, options), 1)
            batches = (dataclasses.replace(b, notes=notes) for b in _to_batches(records, wanted))
        else:
            batches = _read_lines(text, Parser(options.limits()), wanted)
        yield from map(text.with_doubts, batches)


def read_metadata(
    path: Path, options: DataOptions, fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """The object as a table of one row."""
    if not path.is_file():
        raise Fault("it is not a regular file. Put the metadata itself there.")
    text = TextFile(path, options)
    with reading("JSON"):
        yield from map(text.with_doubts, _to_batches([(1, _document(text, options))], None))


def _is_document(text: TextFile, may_be_object: bool) -> bool:
    """Whether the file is one value, and not an object on each of several lines."""
    blocks = text.blocks("expanded_bytes" if may_be_object else "line_bytes")
    lines = (match[0] for block in blocks for match in re.finditer(rb"\S[^\r\n]*", block))
    first, second = next(lines, b"").rstrip(), next(lines, b"")
    if first.startswith(b"["):
        return True
    return may_be_object and bool(first) and not (first.endswith(b"}") and second[:1] == b"{")


def _document(text: TextFile, options: DataOptions) -> Any:
    limits, content = options.limits(), bytearray()
    for piece in text.pieces():
        content += piece
        check_limit(limits, "expanded_bytes", len(content), "its size")
    return Parser(limits).parse(bytes(content), 1)


def _read_lines(text: TextFile, parser: Parser, wanted: set[str] | None) -> Iterator[Batch]:
    lines_before = 0
    for block in text.blocks():
        every = block.splitlines()
        filled = np.fromiter(map(bool, map(bytes.strip, every)), bool, len(every))
        rows = lines_before + 1 + np.flatnonzero(filled)
        lines_before += len(every)
        lines = list(itertools.compress(every, filled))
        records = ((row, parser.parse(line, row)) for row, line in zip(map(int, rows), lines))
        sample = list(itertools.islice(records, _SAMPLE_LINES))
        table = None
        if len(lines) > len(sample):
            table = _parse_alike(block, lines, next(_to_batches(sample, None)).table.schema)
        if table is None:
            yield from _to_batches(itertools.chain(sample, records), wanted)
        else:
            yield Batch(table, rows)


def _parse_alike(block: bytes, lines: list[bytes], schema: pa.Schema) -> pa.Table | None:
    """The quick way, for lines that all have the schema's keys and types. Otherwise `None`.

    Arrow is never left to infer. It would round long integers, respell dates, make a column for
    every stray key, and return an invalid table for a list that starts with null.
    """
    if not 0 < len(schema) * len(lines) <= len(block) or any(line[:1] != b"{" for line in lines):
        return None
    with contextlib.suppress(pa.ArrowException):
        table = pyarrow.json.read_json(
            io.BytesIO(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        if table.num_rows == len(lines) and all(map(_is_exact, table.columns)):
            return table
    return None


def _is_exact(column: pa.ChunkedArray) -> bool:
    while pa.types.is_list(column.type):
        column = pc.list_flatten(column)
        if pa.types.is_null(column.type):
            return False
    return not pa.types.is_floating(column.type) or (pc.max(pc.abs(column)).as_py() or 0) < 2**53


def _to_batches(values: Iterable[tuple[int, Any]], wanted: set[str] | None) -> Iterator[Batch]:
    """Takes each row's number and value, and keeps the `wanted` keys, or all for `None`."""
    rows: list[int] = []
    records: list[dict[str, Any]] = []
    names: dict[str, Any] = {}
    count, call = 0, cancellation.current()

    def batch() -> Batch:
        kept = [name for name in names if wanted is None or name_key(name) in wanted]
        columns = {name: from_objects([record.get(name) for record in records]) for name in kept}
        return Batch(pa.table(columns), np.array(rows))

    for row, value in values:
        call.check()
        record = to_record(value, row)
        columns = 0 if wanted else len(names) + sum(name not in names for name in record)
        sparse = (len(rows) + 1) * columns > _CELLS_PER_VALUE * (count + len(record)) + 4096
        if rows and (sparse or len(rows) >= rows_per_batch(0)):
            yield batch()
            rows, records, names, count = [], [], {}, 0
        rows.append(row)
        records.append(record)
        names.update(record)
        count += len(record)
    if rows:
        yield batch()
