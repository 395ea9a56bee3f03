"""CSV and TSV. Every cell is read as text, and gets its type from the request."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fedexec.data.batches import Batch, Header
from fedexec.data.faults import Fault, quote, reading
from fedexec.data.options import DataOptions
from fedexec.data.readers import grid
from fedexec.data.readers.dialect import Dialect, sniff
from fedexec.data.readers.text import utf8_blocks
from fedexec.data.request import Field

_LONGEST_ROW_BYTES = 2**26
_QUOTED = r'"(?:[^"]|"")*"'


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("a table in text"):
        blocks = utf8_blocks(path)
        first = next(blocks, b"")
        dialect = sniff(first, options, grid.wanted_columns(options, fields))
        rows_before = dialect.layout.skip
        to_batch = functools.partial(
            grid.to_batch, layout=dialect.layout, options=options, mark=dialect.decimal_mark
        )
        batch = None
        # Without this, a file whose only row was taken for its header would seem to be empty.
        Header(dialect.layout.names).select(fields)
        for block in _whole_rows(itertools.chain([first[dialect.start :]], blocks), dialect):
            if block is None:
                raise Fault(
                    "a quote is never closed, or text follows it. Put the whole cell in quotes, "
                    "and double the quotes inside it.",
                    row=rows_before + 1,
                )
            table, rows, rows_before = _parse(block, dialect, rows_before)
            yield (batch := to_batch(table.columns, rows))
        if batch is None:
            yield to_batch([pa.array([], pa.string())] * dialect.layout.width, np.arange(0))
        else:
            grid.refuse_totals(batch)


def _whole_rows(blocks: Iterable[bytes], dialect: Dialect) -> Iterator[bytes | None]:
    """Cuts text between rows. It ends with `None` at a row that is not properly quoted.

    Arrow would take all that follows a stray quote as one cell, and say nothing.
    """
    separator = f"\\x{ord(dialect.separator):02x}"
    bare = rf'[^"{separator}\r\n][^{separator}\r\n]*'
    cell = rf" *{_QUOTED} *|{bare}|" if dialect.padded else rf"{_QUOTED} *|{bare}|"
    rows = rf"^(?:(?:{cell})(?:{separator}(?:{cell}))*[\r\n])*"
    if dialect.padded:
        rows = rows.replace(bare, rf' *(?:[^ "{separator}\r\n][^{separator}\r\n]*)?')
    rest = b""
    for block, following in _with_next(blocks):
        text = rest + block
        if following is None and not text.endswith((b"\r", b"\n")):
            text += b"\n"
        # A carriage return at the very end may be the first half of a line ending.
        end = len(text) - (following is not None and text.endswith(b"\r"))
        if b'"' in text:
            end -= len(_replace(text[:end], rows, ""))
        else:
            end = max(text.rfind(b"\n", 0, end), text.rfind(b"\r", 0, end)) + 1
        if end:
            yield text[:end]
        rest = text[end:]
        if len(rest) > _LONGEST_ROW_BYTES:
            break
    if rest:
        yield None


def _with_next(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    current, ahead = itertools.tee(blocks)
    return itertools.zip_longest(current, itertools.islice(ahead, 1, None))


def _replace(text: bytes, pattern: str, replacement: str) -> bytes:
    # Arrow's regular expressions take linear time and constant memory, as Python's do not.
    whole = pa.array([text], pa.large_binary())
    return pc.replace_substring_regex(whole, pattern, replacement)[0].as_py()


def _parse(block: bytes, dialect: Dialect, rows_before: int) -> tuple[pa.Table, np.ndarray, int]:
    """Returns the cells, their rows' numbers, and the number of the block's last row."""
    if dialect.padded:
        block = _replace(block, rf"({_QUOTED})| *(\x{ord(dialect.separator):02x}) *", r"\1\2")
    skipped, misshapen = [], []

    def on_other_width(row: csv.InvalidRow) -> str:
        if re.fullmatch(rf'(?:[\s{re.escape(dialect.separator)}]|"")*', row.text):
            skipped.append(row.number - 1)
            return "skip"
        misshapen.append(row)
        return "error"

    names = [str(position) for position in range(dialect.layout.width)]
    try:
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not misshapen:
            raise
        row = misshapen[0]
        raise Fault(
            f"it should have {row.expected_columns} cells, but has {row.actual_columns}. Complete "
            "the row, or put quotes around a cell that holds the separator.",
            row=rows_before + row.number,
            detail=f"The row is {quote(row.text)}.",
        ) from error
    count = table.num_rows + len(skipped)
    return table, rows_before + 1 + np.delete(np.arange(count), skipped), rows_before + count
