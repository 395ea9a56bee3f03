"""JSON Lines, and the one JSON object that holds a client's metadata."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from fedexec.data.batches import Batch, flattened, from_objects, with_late_columns
from fedexec.data.faults import Fault, describe, reading
from fedexec.data.options import DataOptions
from fedexec.data.readers.text import utf8_blocks
from fedexec.data.request import Field


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("JSON Lines"):
        yield from with_late_columns(lambda: _batches(path), fields)


def _batches(path: Path) -> Iterator[Batch]:
    lines_before = 0
    for block in _whole_lines(path):
        lines = block.splitlines()
        filled = np.fromiter(map(bool, map(bytes.strip, lines)), bool, len(lines))
        rows = lines_before + 1 + np.flatnonzero(filled)
        lines_before += len(lines)
        if not len(rows):
            continue
        table = _parse(block)
        if table is None or table.num_rows != len(rows):
            table = _to_table(map(_record, filter(bytes.strip, lines), rows.tolist()))
        yield Batch(table, rows)


def read_metadata(path: Path, fields: Sequence[Field] | None) -> Iterator[Batch]:
    """The object as a table of one row."""
    if not path.is_file():
        raise Fault("it is not a regular file. Put the metadata itself there.")
    with reading("JSON"):
        yield Batch(_to_table([_record(b"".join(utf8_blocks(path)), 1)]), np.array([1]))


def _whole_lines(path: Path) -> Iterator[bytes]:
    rest = b""
    for block in utf8_blocks(path):
        text = rest + block
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        yield text[:end]
        rest = text[end:]
    yield rest


def _parse(block: bytes) -> pa.Table | None:
    """Returns `None` where a line is broken or a key's type varies, as with `1` and `"NA"`."""
    if not block.lstrip().startswith(b"{"):
        return None
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    try:
        table = pyarrow.json.read_json(io.BytesIO(block), options)
        # Arrow takes text that looks like a date for one, and would spell it differently.
        schema = pa.schema(_without_dates(pa.struct(table.schema)))
        if schema != table.schema:
            table = pyarrow.json.read_json(
                io.BytesIO(block), options, pyarrow.json.ParseOptions(explicit_schema=schema)
            )
    except pa.ArrowInvalid:
        return None
    return flattened(table)


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _without_dates(member.type)) for member in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _record(text: bytes, row: int) -> dict[str, Any]:
    try:
        record = json.loads(text, object_pairs_hook=_merge_keys)
    except ValueError as error:
        raise Fault(
            "it is not a whole JSON object in which each key appears once. Correct it; JSON Lines "
            "has one object on each line, and no array around them.",
            row=row + getattr(error, "lineno", 1) - 1,
            detail=describe(error),
        ) from error
    if not isinstance(record, dict):
        raise Fault('it is not a JSON object. Write each record as {"key": value}.', row=row)
    return record


def _merge_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Gives nested objects' members the names `outer.inner`."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A key appears twice.")
    record = {}
    for key, value in pairs:
        if isinstance(value, dict):
            record.update({f"{key}.{inner}": member for inner, member in value.items()})
        else:
            record[key] = value
    return record


def _to_table(records: Iterable[dict[str, Any]]) -> pa.Table:
    rows = list(records)
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: from_objects([row.get(name) for row in rows]) for name in names})
