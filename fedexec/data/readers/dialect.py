"""Works out from its first lines how a CSV file is written."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re
from dataclasses import dataclass

from fedexec.data.data_options import DataOptions
from fedexec.data.readers import grid

# In order of precedence: a file cut by tabs or semicolons often has commas in its cells.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(r'"?sep=([\t -~])"?[\t;,]*(?:\r\n|\r|\n)', re.IGNORECASE)
_ONE_COLUMN_OF_DECIMALS = re.compile(r"[^\r\n,]*[^\W\d][^\r\n,]*(?:[\r\n]+-?\d+(?:,\d+)?)+")


@dataclass(frozen=True)
class Dialect:
    """How a file is written.

    Attributes:
        padded: A space follows each separator, and is not part of the cell.
        start: The number of bytes above the data.
    """

    separator: str
    padded: bool
    decimal_mark: str
    layout: grid.Layout
    start: int


def sniff(block: bytes, separator: str | None, options: DataOptions, wanted: set[str]) -> Dialect:
    text = block.decode()
    declared = _SEPARATOR_LINE.match(text)
    hidden = 0
    if declared:
        # Emptied rather than removed, so that the rows below keep their numbers.
        hidden, text = declared.end() - 1, "\n" + text[declared.end() :]
    separator = separator or (declared[1] if declared else _separator(text, options))
    head, ends = _head(text, separator, options)
    layout = grid.find_layout(head, options, wanted)
    first = max(layout.skip - 1, 0)
    line = text[ends[first] : ends[first + 1]] if head else ""
    padded = (
        separator.strip(" ") != ""
        and separator in line
        and line.count(f"{separator} ") == line.count(separator)
    )
    if 0 < layout.skip < len(head) and len(layout.names) == layout.width - 1:
        # R's write.table quotes its rows' names, and gives them no place in the header.
        below = text[ends[layout.skip] : ends[layout.skip + 1]]
        if line.count('"') == 2 * len(layout.names) and below.startswith(f'"1"{separator}'):
            layout = dataclasses.replace(layout, names=["", *layout.names])
    start = hidden + len(text[: ends[layout.skip]].encode())
    return Dialect(separator, padded, _decimal_mark(head[layout.skip :], separator), layout, start)


def _head(text: str, separator: str, options: DataOptions) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the places in the text at which they begin and end."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(
        iter(lines.readline, ""), delimiter=separator, skipinitialspace=separator != " "
    )
    rows, ends = [], [0]
    try:
        for row in itertools.islice(reader, grid.HEAD_ROWS + (options.csv_header_row or 0)):
            rows.append(row)
            ends.append(lines.tell())
    except csv.Error:
        pass  # The rows above a vast cell will do, and the parser judges the rest.
    return rows, ends


def _separator(text: str, options: DataOptions) -> str:
    given = grid.given_columns(options)

    def merit(separator: str) -> tuple[bool, float]:
        head = _head(text, separator, options)[0][(options.csv_header_row or 1) - 1 :]
        width = grid.usual_width(head)
        if width < 2:
            return False, 0
        if given is not None:
            return width == len(given), _share(head, width)
        return not grid.is_data(head[grid.header_index(head)]), _share(head, width)

    present = [separator for separator in _SEPARATORS if separator in text[: 2**16]]
    if len(present) == 1 and present != [","]:
        return present[0] if merit(present[0])[1] > 0.5 else ","
    best = max(present, key=merit, default=",")
    one_column = _ONE_COLUMN_OF_DECIMALS.fullmatch(text[: 2**12].rstrip(",\r\n"))
    return ";" if best == "," and one_column and given is None else best


def _share(head: grid.Rows, width: int) -> float:
    rows = [row for row in head if any(row)]
    return sum(len(row) == width for row in rows) / len(rows)


def _decimal_mark(body: grid.Rows, separator: str) -> str:
    if separator == ",":
        return "."
    # Semicolons come from places where 1.234 is more than a thousand.
    return grid.decimal_mark(body, "" if separator == ";" else ".")
