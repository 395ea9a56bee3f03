"""Turns the rows of a CSV file or a sheet into batches."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Batch, Style, batch_bytes
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, quote
from fedexec.data.readers.header import Layout
from fedexec.data.readers.stray_rows import StrayRows

_FLAGS = (
    "If the file was misread, pass --csv-header-row, --csv-columns, --csv-separator or --sheet."
)
_DECIMAL = re.compile(r"(-?\d+)(?:[.,](\d*?)0*)?")


def to_batches(
    rows: Iterable[list[str]], layout: Layout, style: Style, options: DataOptions
) -> Iterator[Batch]:
    """Takes the rows below the header, and leaves out those that are empty."""
    style, width = dataclasses.replace(style, advice=_FLAGS), len(layout.names)
    cells: list[str] = []
    numbers: list[int] = []
    size, most, is_first = 0, batch_bytes(width), True

    def batch(is_last: bool) -> Batch:
        every, count = pa.array(cells, pa.large_string()), len(numbers)
        if options.csv_missing:
            gaps = pc.is_in(pc.utf8_trim_whitespace(every), _spellings(options.csv_missing))
            every = pc.if_else(gaps, None, every)
        every = every.take(np.arange(len(cells)).reshape(count, width).T.ravel())
        columns = [every.slice(n * count, count) for n in range(width)]
        table = pa.Table.from_arrays(columns, layout.names)
        mark = style.stated_mark or style.usual_mark
        doubt = StrayRows(layout.names, cells, numbers, mark, is_first, is_last).first(options)
        return Batch(table, np.array(numbers, np.int64), style, doubt=doubt)

    for number, row in enumerate(rows, layout.skip + 1):
        if not (length := len("".join(row).strip())):
            continue
        if size >= most:
            yield batch(is_last=False)
            cells, numbers, size, is_first = [], [], 0, False
        cells += row if len(row) == width else _fitted(row, number, layout)
        numbers.append(number)
        size += length + width
    yield batch(is_last=True)


def _fitted(row: list[str], number: int, layout: Layout) -> list[str]:
    width = len(layout.names)
    if len(row) == layout.width and not "".join(row[width:]).strip():
        return row[:width]
    reason = f"it should have {layout.width} cells, but has {len(row)}"
    if len(row) == layout.width:
        reason = f"it has more cells than the {width} columns that have names"
    raise Fault(
        f"{reason}. Give it one for each name, with quotes around any that holds the separator, or "
        f"remove it if it is a note. {_FLAGS}",
        row=number,
        detail=f"The row is {quote(row)}.",
    )


def _spellings(markers: Iterable[str]) -> pa.Array:
    """A column of floats may write -9 as -9.0, and 99.9 as 99,90."""
    spellings = [marker.strip() for marker in markers]
    for number in filter(None, map(_DECIMAL.fullmatch, spellings.copy())):
        whole, fraction = number[1], number[2] or ""
        spellings += [whole] * (not fraction)
        spellings += [f"{whole}{mark}{fraction}{'0' * n}" for mark in ".," for n in range(7)]
    return pa.array(spellings, pa.large_string())
