"""Excel and OpenDocument workbooks. Their cells become text, and go on as those of a CSV file."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import operator
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedexec.data.batches import Batch, Style, name_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, quote, reading
from fedexec.data.readers import apart, delimited, grid, header
from fedexec.data.request import Field

# A zip archive, and the container of Excel 97 to 2003.
_ZIP, _OLD = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# A workbook has only floats, but shows 7 and not 7.0, which matters in a label or an ID.
_AS_TEXT = json.JSONDecoder(parse_float=operator.methodcaller("removesuffix", ".0"), parse_int=str)
_POINT_IN_TEXT = re.compile(r'\d\.\d{3}\s*"')
# The library does not tell which cells of .ods and .xlsb files are merged. In the latter, record
# 177 begins a list of records 176, each of which starts with a first and a last row.
_SPANS_ROWS = {
    r"content\.xml": rb"""number-rows-spanned=["'](?!1["'])""",
    r".*worksheets/.*\.bin": rb"(?s)\xb1\x01\x04.{4}(\xb0\x01\x10.{16})*?\xb0\x01\x10(.{4})(?!\2)",
}


@dataclasses.dataclass
class _Sheet:
    """`merged` has the first and the last cell of each range, and `lines` each row as JSON."""

    name: str
    merged: list[list[list[int]]]
    lines: list[str] = dataclasses.field(default_factory=list)

    def head(self, options: DataOptions) -> list[list[str]]:
        return list(map(_AS_TEXT.decode, self.lines[: header.rows_needed(options)]))

    def body(self, skip: int) -> Iterator[list[str]]:
        """The rows below the header. A merged cell's value is in each place that it covers."""
        starting = collections.defaultdict(list)
        covering: list[tuple[int, int, int, str]] = []
        for (top, left), (bottom, right) in self.merged:
            starting[top].append((bottom, left, right + 1))
        for number, row in enumerate(map(_AS_TEXT.decode, self.lines[skip:]), skip):
            covering = [span for span in covering if span[0] >= number]
            covering += [(*span, row[span[1]]) for span in starting[number] if span[1] < len(row)]
            # A note across the table, or a row that is merely tall, has nothing else in it.
            for _, left, end, value in covering:
                if any(row[:left] + row[end:]):
                    row[left:end] = [value] * len(row[left:end])
            yield row


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with open(path, "rb") as file:
        signature = file.read(4)
    if signature not in (_ZIP, _OLD):  # Many systems export a table in text under the name .xls.
        yield from delimited.read(path, options, fields)
        return
    if signature == _ZIP:
        _check_archive(path, options)
    sheet = _choose(_sheets(path, options), options)
    layout = header.find_layout(sheet.head(options), options)
    style = Style(
        words=f"sheet {quote(sheet.name)}, {layout.words}",
        points_are_decimal=not any(map(_POINT_IN_TEXT.search, sheet.lines)),
        shares_marks=True,
    )
    yield from grid.to_batches(sheet.body(layout.skip), layout, style, options)


def _check_archive(path: Path, options: DataOptions) -> None:
    with reading("a workbook"), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_limit(options.limits(), "expanded_bytes", size, "the workbook's unpacked size")
        for (member, spanning), name in itertools.product(_SPANS_ROWS.items(), archive.namelist()):
            if re.fullmatch(member, name) and re.search(spanning, archive.read(name)):
                raise Fault("it has cells that are merged across rows. Save it as .xlsx.")


def _sheets(path: Path, options: DataOptions) -> list[_Sheet]:
    request = [str(path), options.sheet, options.limits().expanded_bytes]
    sheets: list[_Sheet] = []
    for line in apart.parse("excel_parser.py", "python_calamine", request).decode().splitlines():
        if line.startswith("{"):
            sheets.append(_Sheet(**json.loads(line)))
        else:
            sheets[-1].lines.append(line)
    if not sheets:
        raise Fault("it has no sheet of the name that --sheet gives, or none that is visible.")
    return sheets


def _choose(sheets: list[_Sheet], options: DataOptions) -> _Sheet:
    """The only sheet that holds a table. A page of prose is none, and nor is a code book."""
    heads = [(sheet, sheet.head(options)) for sheet in sheets]
    filled = [(sheet, head) for sheet, head in heads if any(map(str.strip, itertools.chain(*head)))]
    headers = [set(map(name_key, head[header.header_index(head)])) - {""} for _, head in filled]

    def is_table(head: list[list[str]], own: set[str]) -> bool:
        rows = [list(filter(None, row)) for row in head if any(row)]
        if all(len(row) == 1 and not header.NUMBER.fullmatch(row[0]) for row in rows):
            return len(rows) > 1 and not any(" " in row[0] for row in rows)
        # Most rows of a code book each start with another name of a header that is unlike its own.
        words = (itertools.filterfalse(header.NUMBER.fullmatch, row) for row in rows[1:])
        starts, most = {name_key(next(row, "")) for row in words}, max(2, len(rows) - 1) / 2
        return not any(len(starts & names) > most and not own & names for names in headers)

    tables = [sheet for (sheet, head), own in zip(filled, headers) if is_table(head, own)]
    tables = tables or [sheet for sheet, _ in filled] or sheets[:1]
    if len(tables) > 1:
        raise Fault(
            f"{len(tables)} of its sheets hold a table. Choose one with --sheet.",
            detail=f"They are {', '.join(quote(sheet.name) for sheet in tables)}.",
        )
    return tables[0]
