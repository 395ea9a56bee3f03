"""Excel and OpenDocument workbooks. Their cells become text, and go on as those of a CSV file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, name_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, Unread, check_limit, describe, quote, reading
from fedexec.data.readers import delimited, grid
from fedexec.data.request import Field
from fedexec.limits import Limits

# A zip archive, and the container of Excel 97 to 2003.
_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_Contents = dict[str, list[list[Any]]]

_TOO_MANY_CELLS = (
    "a sheet is too large: it spans more cells than can be read, whatever expanded_bytes is. "
    "Delete stray cells far from the table, or save it as CSV."
)
# Every cell up to the last one takes this much, even an empty one.
_CELL_BYTES = 40
_PIECE_BYTES = 2**21
_FILLED_CELL = re.compile(
    rb"""<(?:\w+:)?c\s(?=[^<>]*[^/<>]>)[^<>]*?\br=["']([A-Z]{1,4})(\d{1,10})"""
)
_SHARED_TEXT = re.compile(rb"""\bt=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,10})""")
_OPEN_DOCUMENT_TAG = re.compile(rb"<table:(?:covered-)?table(-row|-cell|)([\s/][^<>]*)?>")
_REPEATED = re.compile(rb"""number-(?:rows|columns)-repeated=["'](\d{1,12})""")


@dataclass(frozen=True)
class _Sheet:
    name: str
    rows: list[list[Any]]
    layout: grid.Layout

    @property
    def keys(self) -> set[str]:
        return set(map(name_key, self.layout.names)) - {""}


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    if not _is_workbook(path):  # Many systems export a table in text under the name .xls.
        yield from delimited.read(path, options, fields)
        return
    wanted = grid.wanted_columns(options, fields)
    contents = _contents(path, options)
    sheet = _choose(_sheets(contents, options, wanted), wanted)
    grid.require_columns(sheet.layout, fields)
    body = sheet.rows[sheet.layout.skip :]
    columns = []
    for cells in zip(*body):
        cancellation.current().check()
        columns.append(pa.array(list(map(_spell, cells)), pa.string()))
    columns += [pa.repeat("", len(body))] * (sheet.layout.width - len(columns))
    rows = sheet.layout.skip + 1 + np.arange(len(body))
    head = [] if options.alone else [list(map(_spell, row)) for row in body[: grid.HEAD_ROWS]]
    mark = grid.decimal_mark(head, ".")
    batch = grid.to_batch(columns, rows, sheet.layout, options, mark)
    grid.refuse_totals(batch)
    if fields is None and len(contents) > 1:
        others = ", ".join(quote(name) for name in contents if name != sheet.name)
        reason = "only one of its sheets was read. Choose another with --sheet."
        detail = f"It is {quote(sheet.name)}, and the others are {others}."
        batch = dataclasses.replace(batch, notes=(Unread(reason, detail=detail),))
    yield batch


def _is_workbook(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in _SIGNATURES


def _sheets(contents: _Contents, options: DataOptions, wanted: set[str]) -> list[_Sheet]:
    """The visible sheets that have a header, the longest first."""
    ordered = sorted(contents.items(), key=lambda item: -len(item[1])) or [("", [])]
    sheets, faults = [], []
    for name, rows in ordered:
        head = [
            list(map(_spell, row)) for row in rows[: grid.HEAD_ROWS + (options.csv_header_row or 0)]
        ]
        try:
            sheets.append(_Sheet(name, rows, grid.find_layout(head, options, wanted)))
        except Fault as fault:
            faults.append(fault)
    if not sheets:
        raise faults[0]
    return sheets


def _contents(path: Path, options: DataOptions) -> _Contents:
    try:
        import python_calamine as calamine
    except ModuleNotFoundError:
        raise Fault("workbooks need a library. Run: pip install python-calamine") from None
    limits, contents = options.limits(), {}
    with reading("a workbook without a password"), open(path, "rb") as file:
        _check_archive(path, limits)
        try:
            with contextlib.closing(calamine.CalamineWorkbook.from_filelike(file)) as book:
                for name in _sheet_names(book, calamine, options.sheet):
                    cancellation.current().check()
                    sheet = book.get_sheet_by_name(name)
                    last_row, last_column = sheet.end or (0, 0)
                    _check_cells(last_row + 1, last_column + 1, limits)
                    if rows := sheet.to_python(skip_empty_area=False):
                        contents[name] = rows
        except calamine.CalamineError as error:
            if "limit exceeded" not in str(error):
                raise
            raise Fault(_TOO_MANY_CELLS, detail=describe(error)) from error
    return contents


def _sheet_names(book: Any, calamine: Any, chosen: str | None) -> list[str]:
    sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    if chosen is None:
        return [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
    # Excel does not let two sheets' names differ only in case.
    names = [s.name for s in sheets if s.name.casefold() == chosen.casefold()]
    if not names:
        raise Fault(
            "it has no sheet of the name that --sheet gives. Correct that.",
            detail=f"Its sheets are {', '.join(quote(s.name) for s in sheets)}.",
        )
    return names


def _choose(sheets: list[_Sheet], wanted: set[str]) -> _Sheet:
    """The one sheet that has the columns. Notes and code books lack them, and so do not count."""
    wanted = wanted or sheets[0].keys
    fitting = [sheet for sheet in sheets if wanted <= sheet.keys]
    if len(fitting) > 1:
        raise Fault(
            f"{len(fitting)} of its sheets have the columns. Choose one with --sheet.",
            detail=f"They are {', '.join(quote(sheet.name) for sheet in fitting)}.",
        )
    return (fitting or sheets)[0]


def _spell(cell: Any) -> str:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    # A workbook has only floats, but shows 7 and not 7.0, which matters in a label or an ID.
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _check_archive(path: Path, limits: Limits) -> None:
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_limit(limits, "expanded_bytes", size, "the workbook's unpacked size")
        names = archive.namelist()
        lengths: list[int] = []
        for name in filter(re.compile(r"(?i)sharedStrings\.xml$").search, names):
            lengths = list(_text_lengths(_pieces(archive, name)))
        for name in filter(re.compile(r"worksheets/[^/]+\.xml$").search, names):
            rows, columns, text_bytes = _measure_sheet(_pieces(archive, name), lengths)
            _check_cells(rows, columns, limits)
            check_limit(limits, "expanded_bytes", text_bytes, "the size of a sheet's text")
        if "content.xml" in names:
            _check_open_document(_pieces(archive, "content.xml"), limits)


def _check_cells(rows: int, columns: int, limits: Limits) -> None:
    what = "the size of a sheet, with every empty cell up to its last filled one,"
    check_limit(limits, "expanded_bytes", rows * columns * _CELL_BYTES, what)


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """A member's XML, in pieces that end between tags, and if they can between cells."""
    rest = b""
    with archive.open(name) as member:
        while block := member.read(_PIECE_BYTES):
            cancellation.current().check()
            text = rest + block
            end = text.rfind(b"</c>") + 1 or text.rfind(b">") + 1 or len(text)
            yield text[:end]
            rest = text[end:]
    yield rest


def _text_lengths(pieces: Iterable[bytes]) -> Iterator[int]:
    """A text is stored once, but takes memory in every cell that holds it."""
    length = 0
    for piece in pieces:
        *whole, last = re.split(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>", piece)
        for text in whole:
            yield length + len(text)
            length = 0
        length += len(last)


def _measure_sheet(pieces: Iterable[bytes], lengths: list[int]) -> tuple[int, int, int]:
    """The last filled row and column, which sheets often declare wrongly, and the text's size."""
    rows = columns = text_bytes = 0
    for piece in pieces:
        if cells := _FILLED_CELL.findall(piece):
            letters, numbers = map(set, zip(*cells))
            rows = max(rows, *map(int, numbers))
            columns = max(columns, *map(_column_number, letters))
        places = map(int, _SHARED_TEXT.findall(piece))
        text_bytes += sum(lengths[place] for place in places if place < len(lengths))
    return rows, columns, text_bytes


def _check_open_document(pieces: Iterable[bytes], limits: Limits) -> None:
    """There one tag may stand for a million rows."""
    row = column = widest = 0
    for piece in pieces:
        for kind, attributes in _OPEN_DOCUMENT_TAG.findall(piece):
            count = int(repeated[1]) if (repeated := _REPEATED.search(attributes)) else 1
            if not kind:
                row = widest = 0
            elif kind == b"-row":
                row, column = row + count, 0
            else:
                column += count
                if b"value" in attributes:
                    widest = max(widest, column)
                    _check_cells(row, widest, limits)


def _column_number(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: 26 * number + letter - ord("@"), letters, 0)
