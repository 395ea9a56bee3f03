"""CSV and TSV. Every cell is read as text."""

from __future__ import annotations

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fedexec.data.batches import Batch, Style
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.readers import grid, header, text
from fedexec.data.request import Field

# Stands in for a separator of several characters, which the parser does not take.
_STAND_IN = "\0"
# In order of precedence: a file cut by tabs or semicolons often has commas in its cells.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(r'"?sep=([\t -~])"?[\t;,]*\r?\n?', re.IGNORECASE)
_ONE_COLUMN_OF_DECIMALS = re.compile(r"[^\r\n,]*[^\W\d][^\r\n,]*(?:[\r\n]+(?:-?\d+(?:,\d+)?|NA))+")
_POINT = re.compile(r"(?<![\w.])\d+\.(\d\d?|\d{4,})(?![\w.])")
_COMMA = re.compile(r",\d")
_QUOTED_COMMA = re.compile(r'"[^"\r\n,a-zA-Z]{0,40},\d{1,40} ?"')

# The limit line_bytes takes the place of the parser's own.
csv.field_size_limit(sys.maxsize)


def read(path: Path, options: DataOptions, _: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("a table in text"):
        blocks, top = map(text.lines, text.blocks(path, options)), list[str]()
        for lines in blocks:
            top += lines
            if len(top) >= header.rows_needed(options) or sum(map(len, top)) > 2**22:
                break
        declared = _SEPARATOR_LINE.fullmatch(top[0]) if top else None
        if declared:
            top[0] = "\n"  # The rows below keep their numbers.
        separator = (options.csv_separator or "").replace("\\t", "\t")
        separator = separator or (declared[1] if declared else _separator(top, options))
        head = _head(top, separator, options)
        layout = header.find_layout(head, options)
        names = next((line for line in top if separator in line), "")
        # Where the header has a space after each separator, those are not part of the cells.
        padded = not layout.skip or names.count(f"{separator} ") == names.count(separator) > 0
        if head[layout.skip :] and _has_row_names(names, head[layout.skip], layout):
            layout = layout._replace(names=["", *layout.names])
        style = Style(
            words=f"separator {separator!r}, {layout.words}",
            stated_mark=options.csv_decimal or "",
            usual_mark="," if separator == ";" else ".",
            points_are_decimal=_has_decimal_points(path, "".join(top), separator, options),
            shares_marks=separator != ",",
        )
        rows = _rows(itertools.chain([top], blocks), separator, padded, layout.skip, options)
        yield from grid.to_batches(rows, layout, style, options)


def _parsed(
    lines: Iterable[str], separator: str, padded: bool, strict: bool
) -> Iterator[list[str]]:
    if len(separator) > 1:
        joined = (line.replace(separator, _STAND_IN) for line in lines)
        rows = _parsed(joined, _STAND_IN, padded, strict)
        return ([cell.replace(_STAND_IN, separator) for cell in row] for row in rows)
    padded = padded and separator != " "
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=strict)
    return ([cell.rstrip(" ") for cell in row] for row in rows) if padded else rows


def _rows(
    blocks: Iterable[list[str]], separator: str, padded: bool, skip: int, options: DataOptions
) -> Iterator[list[str]]:
    """Those below the header. A title above it may have stray quotes."""
    limits, number, unfinished = options.limits(), skip, 0

    def counted() -> Iterator[list[str]]:
        nonlocal unfinished
        for block in blocks:
            before = number
            yield block
            unfinished = 0 if number > before else unfinished + sum(map(len, block))
            check_limit(limits, "line_bytes", unfinished, "a row whose quote may never be closed")

    lines = itertools.chain.from_iterable(counted())
    for _ in itertools.islice(_parsed(lines, separator, True, strict=False), skip):
        pass
    try:
        for row in _parsed(lines, separator, padded, strict=True):
            number += 1
            yield row
    except csv.Error as error:
        raise Fault(
            "a quote is never closed, or text follows it. Put the whole cell in quotes, and double "
            "the quotes inside it. If the separator was mistaken, pass --csv-separator.",
            row=number + 1,
        ) from error


def _head(lines: list[str], separator: str, options: DataOptions) -> list[list[str]]:
    rows = _parsed(lines, separator, padded=True, strict=False)
    return list(itertools.islice(rows, header.rows_needed(options)))


def _has_row_names(line: str, below: list[str], layout: header.Layout) -> bool:
    """R's write.table numbers its rows, and gives that column no place in the header."""
    quoted = line.count('"') == 2 * len(layout.names)
    return quoted and len(layout.names) == layout.width - 1 and below[:1] == ["1"]


def _separator(lines: list[str], options: DataOptions) -> str:
    given, start = header.given_columns(options), "".join(lines[: header.rows_needed(options)])

    def merit(separator: str) -> tuple[bool, float]:
        head = _head(lines, separator, options)[(options.csv_header_row or 1) - 1 :]
        rows, width = [row for row in head if any(row)], header.usual_width(head)
        if width < 2:
            return False, 0
        share = sum(len(row) == width for row in rows) / len(rows)
        if given is not None:
            return width == len(given), share
        return not header.is_data(head[header.header_index(head)]), share

    present = [separator for separator in _SEPARATORS if separator in start]
    if len(present) == 1 and present != [","]:
        return present[0] if merit(present[0])[1] > 0.5 else ","
    filled = list(filter(str.strip, start.splitlines()))
    for mark in "" if present or given or len(filled) < 2 else " :~^#¦":
        (width, *others), cells = {line.count(mark) for line in filled}, filled[1].split(mark)
        if width and not others and any(map(header.NUMBER.fullmatch, cells)):
            raise Fault("it may have one column or several. Pass --csv-separator.")
    best = max(present, key=merit) if len(present) > 1 else ","
    one_column = _ONE_COLUMN_OF_DECIMALS.fullmatch(start[: 2**12].rstrip(",\r\n"))
    return ";" if best == "," and one_column and given is None else best


def _has_decimal_points(path: Path, top: str, separator: str, options: DataOptions) -> bool:
    """Whether nothing in the file can make `1.234` more than a thousand, as semicolons may."""
    if options.csv_decimal or separator == ";":
        return options.csv_decimal == "."
    comma = _QUOTED_COMMA if separator == "," else _COMMA
    if comma.search(top):
        return False
    # Most files show their mark at once. Only the others have to be searched.
    return bool(_POINT.search(top)) or not any(map(comma.search, text.blocks(path, options)))
