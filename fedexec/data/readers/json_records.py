"""JSON Lines, a JSON document that holds a table, and the object that holds a client's metadata."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, from_objects, name_key, rows_per_batch, spelled, wanted_keys
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, Unread, check_limit, describe, reading
from fedexec.data.readers.text import TextFile
from fedexec.data.request import Field
from fedexec.limits import Limits

# How many lines of a block show Arrow the keys and their types.
_SAMPLE_LINES = 64
# Where records have keys of their own, a batch ends before it has this many cells for each value.
_CELLS_PER_VALUE = 16
# The column that gets the names of LEAF's users.
_USER = "user"
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    text, wanted = TextFile(path, options), wanted_keys(fields)
    with reading("JSON"):
        batches: Iterable[Batch]
        if _is_document(text, may_be_object=bool(re.search(r"(?i)\.json(\.gz)?$", path.name))):
            document = _document(text, options)
            notes = _table_doubts(document)
            records = enumerate(_table_records(document, options), 1)
            batches = _to_batches(records, wanted, options.alone)
            batches = (dataclasses.replace(batch, notes=notes) for batch in batches)
        else:
            batches = _read_lines(text, _Parser(options.limits()), wanted, options.alone)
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
    return _Parser(limits).parse(bytes(content), 1)


def _read_lines(
    text: TextFile, parser: _Parser, wanted: set[str] | None, alone: bool
) -> Iterator[Batch]:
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
        if len(lines) > len(sample) and not alone:
            table = _parse_alike(block, lines, next(_to_batches(sample, None)).table.schema)
        if table is None:
            yield from _to_batches(itertools.chain(sample, records), wanted, alone)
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


def _to_batches(
    values: Iterable[tuple[int, Any]], wanted: set[str] | None, alone: bool = False
) -> Iterator[Batch]:
    """Takes each row's number and value, and keeps the `wanted` keys, or all for `None`.

    If cells are read `alone`, all values are text, and only rows of one form share a batch.
    """
    rows: list[int] = []
    records: list[dict[str, Any]] = []
    names: dict[str, Any] = {}
    count, call = 0, cancellation.current()
    forms, form, last_form = _Forms(wanted), None, None
    to_column = _to_text_column if alone else from_objects

    def batch() -> Batch:
        kept = [name for name in names if wanted is None or name_key(name) in wanted]
        columns = {name: to_column([record.get(name) for record in records]) for name in kept}
        return Batch(pa.table(columns), np.array(rows))

    for row, value in values:
        call.check()
        record = _to_record(value, row)
        columns = 0 if wanted else len(names) + sum(name not in names for name in record)
        sparse = (len(rows) + 1) * columns > _CELLS_PER_VALUE * (count + len(record)) + 4096
        if alone:
            form, last_form = forms.of(record), form
        if rows and (sparse or form != last_form or len(rows) >= rows_per_batch(0)):
            yield batch()
            rows, records, names, count = [], [], {}, 0
        rows.append(row)
        records.append(record)
        names.update(record)
        count += len(record)
    if rows:
        yield batch()


class _Forms:
    """Tells apart the records whose values could not share columns without changing them."""

    def __init__(self, wanted: set[str] | None) -> None:
        self._wanted, self._key = wanted, functools.cache(name_key)
        self._first_spellings: dict[str, str] = {}

    def of(self, record: dict[str, Any]) -> dict[str, int]:
        """The depth of each list, and of each value whose key has several spellings."""
        keys = {name: self._key(name) for name in record}
        repeats_a_key = len(set(keys.values())) < len(keys)
        return {
            name: depth
            for name, key in keys.items()
            if self._wanted is None or key in self._wanted
            if (depth := _list_depth(record[name]))
            or repeats_a_key
            or self._first_spellings.setdefault(key, name) != name
        }


def _list_depth(cell: Any) -> int:
    if not isinstance(cell, list):
        return 0
    return 1 + (max(map(_list_depth, cell)) if list in map(type, cell) else 0)


def _to_text_column(cells: list[Any]) -> pa.Array:
    """Takes cells of one depth. A value that stands beside lists is none, and so is missing."""

    def spell(cell: Any, depth: int) -> Any:
        if depth < 2 and isinstance(cell, list) == bool(depth):
            return spelled(cell)
        return [spell(part, depth - 1) for part in cell] if isinstance(cell, list) else None

    depth, kind = _list_depth(cells[0]), pa.string()
    for _ in range(depth):
        kind = pa.list_(kind)
    return pa.array([spell(cell, depth) for cell in cells], kind)


def _table_records(document: Any, options: DataOptions) -> Iterable[Any]:
    """The document's rows. An object that is laid out in none of these ways is one row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    if "users" in document and isinstance(document.get("user_data"), dict):
        return _leaf(document["user_data"], options)
    data = document.get("data")
    if isinstance(data, list) and isinstance(document.get("columns"), list):
        return _under_names(document["columns"], data)
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        return data
    members = list(document.values())
    if not all(isinstance(member, dict) for member in members):
        return [document]
    labels = members[0].keys()
    by_column = all(member.keys() == labels for member in members) and _is_index(labels)
    if by_column and _is_index(document):
        raise Fault('its rows cannot be told from its columns. Save it with orient="records".')
    if by_column:
        return ({name: cells[label] for name, cells in document.items()} for label in labels)
    return members if _is_index(document) else [document]


def _table_doubts(document: Any) -> tuple[Fault, ...]:
    """Says so if an object that is taken for one row may be a table."""
    if not isinstance(document, dict) or len(document) < 2 or "columns" in document:
        return ()
    members = list(document.values())
    if all(isinstance(member, list) for member in members):
        alike = len(set(map(len, members))) == 1 and len(members[0]) > 1
    elif all(isinstance(member, dict) for member in members):
        indexed = _is_index(document) or _is_index(members[0])
        alike = not indexed and all(member.keys() == members[0].keys() for member in members)
    else:
        return ()
    reason = (
        "it is read as one row, but may be a whole table. Save a table as an array of objects, "
        'as pandas does with orient="records", and a single row as .jsonl.'
    )
    return (Unread(reason),) if alike else ()


def _is_index(labels: Iterable[str]) -> bool:
    return all(map(str.isdecimal, labels))


def _under_names(names: list[Any], rows: list[Any]) -> Iterator[dict[str, Any]]:
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise Fault("several columns have the same name. Rename one.")
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise Fault(f"it should be a list of {len(names)} values. Complete it.", row=number)
        yield dict(zip(names, cells))


def _leaf(users: dict[str, Any], options: DataOptions) -> Iterator[dict[str, Any]]:
    if len(users) > 1 and name_key(options.client_column or "") != _USER:
        raise Fault(
            "it is in LEAF's format, and holds several users. Give this file alone to the worker "
            f"or to `fedexec data split`, with --client-column {_USER}."
        )
    for user, columns in users.items():
        lists = isinstance(columns, dict) and all(isinstance(c, list) for c in columns.values())
        if not lists or len(set(map(len, columns.values()))) > 1:
            raise Fault(
                "it is in LEAF's format, but a user's lists, such as x and y, differ in length. "
                "Give each one value for each example.",
                detail=f"The user is {user!r}.",
            )
        for cells in zip(*columns.values()):
            yield {**dict(zip(columns, cells)), _USER: user}


class _Parser:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._call = limits, cancellation.current()
        self._decoder = json.JSONDecoder(object_pairs_hook=self._to_object)

    def parse(self, text: bytes, row: int) -> Any:
        """`row` is the number of the text's first line."""
        if text.count(b"[") + text.count(b"{") > self._limits.json_depth:
            check_limit(self._limits, "json_depth", _depth(text), "its nesting", row=row)
        try:
            return self._decoder.decode(text.decode())
        except RecursionError:
            raise Fault("it is nested too deep for Python. Flatten it.", row=row) from None
        except ValueError as error:
            raise Fault(
                "it is not a whole JSON object in which each key appears once. Correct it: write "
                "one object on each line, or one array of objects.",
                row=row + getattr(error, "lineno", 1) - 1,
                detail=describe(error),
            ) from error

    def _to_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        self._call.check()
        members = dict(pairs)
        if len(members) < len(pairs):
            raise ValueError("A key appears twice.")
        return members


def _depth(text: bytes) -> int:
    whole = pa.array([text], pa.large_binary())
    bare = pc.replace_substring_regex(whole, r'(?s)"(?:[^"\\]|\\.)*"', "")[0].as_py()
    steps = np.frombuffer(bare.translate(_STEPS, _NOT_BRACKETS), np.int8)
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _to_record(value: Any, row: int) -> dict[str, Any]:
    """Gives nested objects' members the names `outer.inner`."""
    if not isinstance(value, dict):
        raise Fault('it is not a JSON object. Write each record as {"key": value}.', row=row)
    if {dict, list}.isdisjoint(map(type, value.values())):
        return value
    pairs: list[tuple[str, Any]] = []
    for key, member in value.items():
        if isinstance(member, dict):
            pairs += [(f"{key}.{name}", inner) for name, inner in _to_record(member, row).items()]
        else:
            pairs.append((key, _without_objects(member)))
    record = dict(pairs)
    if len(record) < len(pairs):
        raise Fault("a key with a dot has the name of a nested one. Rename it.", row=row)
    return record


def _without_objects(value: Any) -> Any:
    """An object in a list stays JSON text. As a record, each of its keys would cost a column."""
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value)):
        return list(map(_without_objects, value))
    return value
