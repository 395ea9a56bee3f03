"""CSV and TSV. Every cell is read as text, and gets its type from the request."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fedexec.data.batches import Batch, batch_bytes
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, quote, reading
from fedexec.data.readers import grid
from fedexec.data.readers.text import TextFile
from fedexec.data.request import Field

# Stands in for a separator that is not one byte, which is all that Arrow takes.
_STAND_IN = "\x1f"
_QUOTED = r'"(?:[^"]|"")*"'
# In order of precedence: a file cut by tabs or semicolons often has commas in its cells.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(r'"?sep=([\t -~])"?[\t;,]*(?:\r\n|\r|\n)', re.IGNORECASE)
_ONE_COLUMN_OF_DECIMALS = re.compile(r"[^\r\n,]*[^\W\d][^\r\n,]*(?:[\r\n]+-?\d+(?:,\d+)?)+")


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    text = TextFile(path, options)
    separator = options.csv_separator and options.csv_separator.replace("\\t", "\t")
    if separator is None or len(separator.encode()) == 1:
        batches = _read(text.blocks(), separator, options, fields)
    else:
        blocks = (_with_stand_in(block, separator) for block in text.blocks())
        batches = (_restored(b, separator) for b in _read(blocks, _STAND_IN, options, fields))
    return map(text.with_doubts, batches)


def _with_stand_in(block: bytes, separator: str) -> bytes:
    if _STAND_IN.encode() in block:
        raise Fault("it holds control characters, so --csv-separator must be one character.")
    return block.replace(separator.encode(), _STAND_IN.encode())


def _restored(batch: Batch, separator: str) -> Batch:
    """Puts the separator back in the quoted cells that hold it."""
    columns = [pc.replace_substring(cells, _STAND_IN, separator) for cells in batch.table.columns]
    names = [name.replace(_STAND_IN, separator) for name in batch.table.column_names]
    return dataclasses.replace(batch, table=pa.Table.from_arrays(columns, names))


def _read(
    blocks: Iterator[bytes],
    separator: str | None,
    options: DataOptions,
    fields: Sequence[Field] | None,
) -> Iterator[Batch]:
    with reading("a table in text"):
        first, enough = b"", grid.HEAD_ROWS + (options.csv_header_row or 0)
        for lines in blocks:
            first += lines
            if max(first.count(b"\n"), first.count(b"\r")) >= enough or len(first) > 2**22:
                break
        dialect = _sniff(first, separator, options, grid.wanted_columns(options, fields))
        rows_before = dialect.layout.skip
        to_batch = functools.partial(
            grid.to_batch, layout=dialect.layout, options=options, mark=dialect.decimal_mark
        )
        batch = None
        # Without this, a file whose only row was taken for its header would seem to be empty.
        grid.require_columns(dialect.layout, fields)
        body = itertools.chain([first[dialect.start :]], blocks)
        for block in _whole_rows(body, dialect, options):
            if block is None:
                raise Fault(
                    "a quote is never closed, or text follows it. Put the whole cell in quotes, "
                    "and double the quotes inside it. If the separator was mistaken, pass "
                    "--csv-separator.",
                    row=rows_before + 1,
                )
            table, rows, rows_before = _parse(block, dialect, rows_before)
            following = to_batch(table.columns, rows)
            # The last rows are held back, so that totals are refused for what they are.
            if batch is None or len(following.rows):
                if batch is not None:
                    yield batch
                batch = following
        if batch is None:
            batch = to_batch([pa.array([], pa.string())] * dialect.layout.width, np.arange(0))
        grid.refuse_totals(batch)
        yield batch


def _whole_rows(
    blocks: Iterable[bytes], dialect: _Dialect, options: DataOptions
) -> Iterator[bytes | None]:
    """Cuts text between rows. It ends with `None` at a row that is not properly quoted.

    Arrow would take all that follows a stray quote as one cell, and say nothing.
    """
    separator = f"\\x{ord(dialect.separator):02x}"
    bare = rf'[^"{separator}\r\n][^{separator}\r\n]*'
    cell = rf" *{_QUOTED} *|{bare}|" if dialect.padded else rf"{_QUOTED} *|{bare}|"
    if dialect.padded:
        cell = cell.replace(bare, rf' *(?:[^ "{separator}\r\n][^{separator}\r\n]*)?')
    rows = rf"^(?:(?:{cell})(?:{separator}(?:{cell}))*[\r\n])*"
    unfinished = rf'^(?:(?:{cell}){separator})* *"(?:[^"]|"")*$'
    limits, least = options.limits(), batch_bytes(dialect.layout.width) // 2
    waiting, size, tried = [], 0, 0
    for block in itertools.chain(filter(None, blocks), [b""]):
        waiting.append(block)
        size += len(block)
        # An unfinished row is looked at again only when it has doubled.
        if block and size < max(least, min(2 * tried, limits.line_bytes)):
            continue
        text = b"".join(waiting)
        if text and not text.endswith((b"\r", b"\n")):
            text += b"\n"
        rest = _replace(text, rows, "") if b'"' in text else b""
        if len(rest) < len(text):
            yield text[: len(text) - len(rest)]
        waiting, size, tried = [rest], len(rest), len(rest)
        if _replace(rest, unfinished, ""):
            break
        check_limit(limits, "line_bytes", size, "a row whose quote may never be closed")
    if size:
        yield None


def _replace(text: bytes, pattern: str, replacement: str) -> bytes:
    # Arrow's regular expressions take linear time and constant memory, as Python's do not.
    whole = pa.array([text], pa.large_binary())
    return pc.replace_substring_regex(whole, pattern, replacement)[0].as_py()


def _parse(block: bytes, dialect: _Dialect, rows_before: int) -> tuple[pa.Table, np.ndarray, int]:
    """Returns the cells, their rows' numbers, and the number of the block's last row."""
    if dialect.padded:
        block = _replace(block, rf"({_QUOTED})| *(\x{ord(dialect.separator):02x}) *", r"\1\2")
    skipped, misshapen = [], []

    def on_other_width(row: arrow_csv.InvalidRow) -> str:
        if re.fullmatch(rf'(?:[\s{re.escape(dialect.separator)}]|"")*', row.text):
            skipped.append(row.number - 1)
            return "skip"
        misshapen.append(row)
        return "error"

    names = [str(position) for position in range(dialect.layout.width)]
    # Arrow makes a whole row of each empty line. Where that would cost far more than the text
    # does, they are skipped, and the rows below them are numbered too low.
    lines = max(block.count(b"\n"), block.count(b"\r"))
    mostly_empty = lines * len(names) > 4 * len(block) + 2**22
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(block),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                ignore_empty_lines=mostly_empty,
                invalid_row_handler=on_other_width,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not misshapen:
            raise
        row = misshapen[0]
        raise Fault(
            f"it should have {row.expected_columns} cells, but has {row.actual_columns}. Complete "
            "the row, or put quotes around a cell that holds the separator. If the separator or "
            "the header was mistaken, pass --csv-separator or --csv-header-row.",
            row=rows_before + row.number,
            detail=f"The row is {quote(row.text)}.",
        ) from error
    count = table.num_rows + len(skipped)
    return table, rows_before + 1 + np.delete(np.arange(count), skipped), rows_before + count


@dataclass(frozen=True)
class _Dialect:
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


def _sniff(block: bytes, separator: str | None, options: DataOptions, wanted: set[str]) -> _Dialect:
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
    spaced = separator in line and line.count(f"{separator} ") == line.count(separator)
    # Without a header, that line is somebody's row.
    padded = separator.strip(" ") != "" and (spaced or (options.alone and not layout.skip))
    if 0 < layout.skip < len(head) and len(layout.names) == layout.width - 1:
        # R's write.table quotes its rows' names, and gives them no place in the header.
        below = text[ends[layout.skip] : ends[layout.skip + 1]]
        if line.count('"') == 2 * len(layout.names) and below.startswith(f'"1"{separator}'):
            layout = dataclasses.replace(layout, names=["", *layout.names])
    start = hidden + len(text[: ends[layout.skip]].encode())
    mark = options.csv_decimal or _decimal_mark(head[layout.skip :], separator, options.alone)
    return _Dialect(separator, padded, mark, layout, start)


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


def _decimal_mark(body: grid.Rows, separator: str, alone: bool) -> str:
    if separator == ",":
        return "."
    if alone:
        return ""
    # Semicolons come from places where 1.234 is more than a thousand.
    return grid.decimal_mark(body, "" if separator == ";" else ".")
