"""JSON Lines, a JSON document that holds a table, and the object that holds a client's metadata."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, Style, from_objects, name_key, rows_per_batch, wanted_keys
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe, quote, reading
from fedexec.data.readers import text
from fedexec.data.request import Field
from fedexec.limits import Limits

# Where records have keys of their own, a batch ends before it has this many cells for each value.
_CELLS_PER_VALUE = 16
# The column that gets the names of LEAF's users.
_USER = "user"
_ROW_OR_TABLE = (
    "it may be one row or a whole table. Save a table as an array of objects, as pandas does with "
    'orient="records", and a single row as .jsonl.'
)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    wanted, parser, before = wanted_keys(fields), _Parser(options.limits()), 0
    with reading("JSON"):
        if _is_document(path, options):
            records = _table_records(_document(path, options), options)
            yield from _to_batches(enumerate(records, 1), wanted)
            return
        for lines in map(text.lines, text.blocks(path, options)):
            filled = (pair for pair in enumerate(lines, before + 1) if not pair[1].isspace())
            yield from _to_batches(((n, parser.parse(line, n)) for n, line in filled), wanted)
            before += len(lines)


def read_metadata(
    path: Path, options: DataOptions, fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """The object as a table of one row."""
    if not path.is_file():
        raise Fault("it is not a regular file. Put the metadata itself there.")
    with reading("JSON"):
        yield from _to_batches([(1, _document(path, options))], None)


def _is_document(path: Path, options: DataOptions) -> bool:
    """Whether the file is one value, and not an object on each of several lines."""
    may_be_object = bool(re.search(r"(?i)\.json(\.gz)?$", path.name))
    blocks = text.blocks(path, options, "expanded_bytes" if may_be_object else "line_bytes")
    lines = (match[0] for block in blocks for match in re.finditer(r"\S[^\r\n]*", block))
    first, second = next(lines, "").rstrip(), next(lines, "")
    if first.startswith("["):
        return True
    return may_be_object and bool(first) and not (first.endswith("}") and second[:1] == "{")


def _document(path: Path, options: DataOptions) -> Any:
    limits, parts, size = options.limits(), [], 0
    for block in text.blocks(path, options, "expanded_bytes"):
        parts.append(block)
        check_limit(limits, "expanded_bytes", size := size + len(block), "its size")
    return _Parser(limits).parse("".join(parts), 1)


def _to_batches(values: Iterable[tuple[int, Any]], wanted: set[str] | None) -> Iterator[Batch]:
    """Takes each row's number and value, and keeps the `wanted` keys, or all for `None`.

    Records share a batch only if they spell each key alike and nest its lists as deep. Otherwise
    one would change what another's value is.
    """
    rows: list[int] = []
    records: list[dict[str, Any]] = []
    forms = _Forms()

    def batch() -> Batch:
        columns = {n: from_objects([record.get(n) for record in records]) for n in forms.depths}
        return Batch(pa.table(columns), np.array(rows), Style())

    last, cells, most = None, 0, rows_per_batch(0)
    for row, value in values:
        record = _to_record(value, row)
        # Most records are like the one before, and need no closer look.
        outline = (*record, *map(type, record.values()))
        if outline != last or list in outline or len(rows) >= most:
            cancellation.current().check()
            kept = (name for name in record if wanted is None or name_key(name) in wanted)
            own = {name: _list_depth(record[name]) for name in kept}
            spread = len(rows) * len(forms.depths) > _CELLS_PER_VALUE * cells + 4096
            if len(rows) >= most or (spread and wanted is None) or not forms.fit(own):
                yield batch()
                rows, records, forms, cells = [], [], _Forms(), 0
            forms.add(own)
        rows.append(row)
        records.append(record)
        last, cells = outline, cells + len(record)
    if rows:
        yield batch()


class _Forms:
    """The names in a batch, and the depth of each one's values unless all are null."""

    def __init__(self) -> None:
        self.depths: dict[str, int | None] = {}
        self._keys: set[str] = set()

    def fit(self, own: dict[str, int | None]) -> bool:
        if len(self._keys) < len(self.depths):  # Some of its names are spellings of one.
            return own == self.depths
        known = {name for name in own if name in self.depths}
        as_deep = all(None in (own[n], self.depths[n]) or own[n] == self.depths[n] for n in known)
        return as_deep and self._keys.isdisjoint(map(name_key, own.keys() - known))

    def add(self, own: dict[str, int | None]) -> None:
        for name, depth in own.items():
            if self.depths.get(name) is None:
                self.depths[name] = depth
                self._keys.add(name_key(name))


def _list_depth(cell: Any) -> int | None:
    if type(cell) is not list:
        return None if cell is None else 0
    if list not in map(type, cell):
        return 1
    # One whose parts differ in depth is no tensor, and keeps apart from those that are.
    depths = set(map(_list_depth, cell)) - {None}
    return 1 + (depths.pop() or 0) if len(depths) == 1 else -100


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
    members, tables = list(document.values()), [n for n in document if _is_records(document[n])]
    is_wrapped = "data" in tables or data == []
    if is_wrapped or (tables and all(isinstance(member, (list, dict)) for member in members)):
        if tables not in (["data"], []) and len(document) > 1:
            detail = f"Its members are {', '.join(map(quote, list(document)[:20]))}."
            raise Fault("it may hold several tables. Give each a file of its own.", detail=detail)
        return document[tables[0]] if tables else []
    lengths = {len(member) if isinstance(member, list) else 0 for member in members}
    if len(members) > 1 and len(lengths) == 1 and min(lengths) > 1:
        raise Fault(_ROW_OR_TABLE)
    if not all(isinstance(member, dict) for member in members):
        return [document]
    labels = members[0].keys()
    by_column = all(member.keys() == labels for member in members) and _is_index(labels)
    if by_column and _is_index(document):
        raise Fault('its rows cannot be told from its columns. Save it with orient="records".')
    if by_column:
        return ({name: cells[label] for name, cells in document.items()} for label in labels)
    if _is_index(document):
        return members
    if len(members) > 1 and all(member.keys() == labels for member in members):
        raise Fault(_ROW_OR_TABLE)
    return [document]


def _is_records(member: Any) -> bool:
    return isinstance(member, list) and bool(member) and all(isinstance(r, dict) for r in member)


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

    def parse(self, line: str, row: int) -> Any:
        """`row` is the number of the text's first line."""
        if line.count("[") + line.count("{") > self._limits.json_depth:
            check_limit(self._limits, "json_depth", _depth(line.encode()), "its nesting", row=row)
        try:
            return self._decoder.decode(line)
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


def _depth(content: bytes) -> int:
    whole = pa.array([content], pa.large_binary())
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
