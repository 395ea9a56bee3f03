"""What CSV files and spreadsheets share: a grid of text with a header somewhere near its top."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, Header, name_key, plain, to_mask
from fedexec.data.convert.numerals import MISSING, decimal_marks
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, quote
from fedexec.data.request import Field
from fedexec.errors import ArgumentError

# How many rows from the top decide the layout.
HEAD_ROWS = 50

Rows = Sequence[Sequence[str]]
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_MARKERS = set(MISSING) - {""}
_TOTAL = r"(?i)^\s*(grand )?(totals?|sum|summe|gesamt|totale|totaal)\s*:?\s*$"


@dataclass(frozen=True)
class Layout:
    """Where a grid's data is.

    Attributes:
        skip: The number of rows above the data.
        width: The number of cells in a row. Any beyond `names` must be empty.
    """

    names: list[str]
    skip: int
    width: int


def given_columns(options: DataOptions) -> list[str] | None:
    if options.csv_columns is None:
        return None
    names = [name.strip() for name in options.csv_columns.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise ArgumentError(
            "--csv-columns must list different names with commas between them, but is "
            f"{options.csv_columns!r}."
        )
    return names


def wanted_columns(options: DataOptions, fields: Sequence[Field] | None) -> set[str]:
    """The keys of the names that the header must have."""
    names = [options.client_column, *(name for field in fields or () for name in field.columns)]
    return {name_key(name) for name in names if name is not None}


def require_columns(layout: Layout, fields: Sequence[Field] | None) -> None:
    advice = (
        "If the file was misread there, pass --csv-header-row, --csv-columns, --csv-separator, "
        "--encoding or --sheet."
    )
    Header(layout.names, advice).select(fields)


def find_layout(head: Rows, options: DataOptions, wanted: set[str]) -> Layout:
    """Finds the header among a grid's first rows."""
    given = given_columns(options)
    if (row_number := options.csv_header_row) is not None:
        if len(head) < row_number or not _filled(head[row_number - 1]):
            raise Fault("it has no names there. Correct --csv-header-row.", row=row_number)
        layout = _layout_under(head, row_number - 1, usual_width(head[row_number - 1 :]))
        return layout if given is None else Layout(given, row_number, max(len(given), layout.width))
    usual = usual_width(head)
    if given is not None:
        for index, row in enumerate(head):
            # Some of a site's files may have the header that others lack.
            if sorted(name_key(cell) for cell in row if cell.strip()) == sorted(
                map(name_key, given)
            ):
                return _layout_under(head, index, usual)
        return Layout(given, 0, max(len(given), usual))
    if not usual:
        raise Fault("it is empty. A client without examples still needs a header.")
    index = header_index(head)
    named = (i for i, row in enumerate(head) if wanted and wanted <= set(map(name_key, row)))
    # The wanted names settle a doubt, but are no reason to skip what may be examples.
    if (other := next(named, index)) < index or (other > index and _follows_notes(head, other)):
        index = other
    if is_data(head[index]):
        raise Fault(
            "it starts with numbers instead of a header. Name its columns with --csv-columns, or "
            "its header with --csv-header-row.",
            row=index + 1,
        )
    return _layout_under(head, index, usual)


def _follows_notes(head: Rows, index: int) -> bool:
    usual = usual_width(head)
    if any(is_data(row) or _is_record(row, usual) for row in head[:index]):
        return False
    return _filled(head[index - 1]) < usual or _has_numbers_below(head, index)


def _has_numbers_below(head: Rows, index: int) -> bool:
    return index + 1 < len(head) and any(map(_NUMBER.fullmatch, head[index + 1]))


def _layout_under(head: Rows, index: int, usual: int) -> Layout:
    names = [cell.strip() for cell in head[index]]
    while len(names) > usual and not names[-1]:
        names.pop()
    return Layout(names, index + 1, max(len(names), usual))


def usual_width(head: Rows) -> int:
    """The commonest number of cells. Titles have one, so that counts only if all rows do."""
    widths = [len(row) for row in head if _filled(row)]
    first_wide = next((index for index, width in enumerate(widths) if width > 1), 0)
    return collections.Counter(widths[first_wide:]).most_common(1)[0][0] if widths else 0


def header_index(head: Rows) -> int:
    """Skips titles and notes. A wrong choice loses the names, so it cannot go unnoticed."""
    usual = usual_width(head)
    filled = [index for index, row in enumerate(head) if _filled(row)]
    several = [index for index in filled if _filled(head[index]) > 1]
    first = several[0] if several else filled[0]
    # A header that has one name stands directly above data, as a title does not.
    if several and first != filled[0] and is_data(head[first]) and len(head[first - 1]) == usual:
        return filled[filled.index(first) - 1]
    candidates = [first]
    for index in filled[filled.index(first) + 1 :]:
        if not any(_NUMBER.fullmatch(c) or c.strip().lower() in _MARKERS for c in head[index]):
            candidates.append(index)

    def merit(index: int) -> tuple[bool, int, bool]:
        row = head[index]
        # pandas and R leave the first name empty, and "Site:" starts a note.
        names = _filled(row) + (not row[0].strip()) - row[0].rstrip().endswith(":")
        return len(row) == usual, names, index - 1 not in filled and _has_numbers_below(head, index)

    best = max(candidates, key=merit)
    # The header is at the top: a row of words below rows of numbers is a row of data.
    above = [head[index] for index in filled if first < index < best]
    return first if any(is_data(row) or _is_record(row, usual) for row in above) else best


def _is_record(row: Sequence[str], usual: int) -> bool:
    return usual > 2 and _filled(row) == usual and any(map(_NUMBER.fullmatch, row))


def is_data(row: Sequence[str]) -> bool:
    """Whether a row has only numbers, other than the 0, 1, 2 that pandas calls its columns."""
    cells = [cell.strip() for cell in row if cell.strip().lower() not in MISSING]
    counting = len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
    return bool(cells) and not counting and all(map(_NUMBER.fullmatch, cells))


def _filled(row: Sequence[str]) -> int:
    return len(list(filter(str.strip, row)))


def to_batch(
    columns: Sequence[pa.Array],
    rows: np.ndarray,
    layout: Layout,
    options: DataOptions,
    mark: str,
) -> Batch:
    """Names the columns of some rows of text, and leaves out the rows that are empty."""
    columns = list(map(plain, columns))
    for surplus in columns[len(layout.names) :]:
        if (filled := ~_blank(surplus)).any():
            index = int(filled.argmax())
            raise Fault(
                f"it has more cells than the {len(layout.names)} columns that have names. Name "
                "every column, and put quotes around a cell that holds the separator. If the "
                "header was mistaken, pass --csv-header-row.",
                row=int(rows[index]),
                detail=f"One of them holds {quote(surplus[index].as_py())}.",
            )
    columns = columns[: len(layout.names)]
    empty = np.ones(len(rows), bool)
    for column in columns:
        cancellation.current().check()
        empty &= _blank(column)
        if not empty.any():
            break
    if options.csv_missing is not None:
        columns = [_with_nulls(column, options.csv_missing) for column in columns]
    table = pa.Table.from_arrays(columns, layout.names)
    if empty.any():
        table, rows = table.filter(~empty), rows[~empty]
    return Batch(table, rows, mark)


def refuse_totals(last: Batch) -> None:
    """A row of totals at a grid's end would pass for one more example."""
    if last.table.num_columns < 2 or len(last.rows) < 3:
        return
    named = to_mask(pc.match_substring_regex(plain(last.table.column(0)), _TOTAL))
    others = [column[-1].as_py() or "" for column in last.table.columns[1:]]
    if named[-1] and named.sum() == 1 and is_data(others):
        raise Fault(
            "it looks like a row of totals. Remove it; or move it up, if it is an example.",
            row=int(last.rows[-1]),
        )


def decimal_mark(body: Rows, default: str) -> str:
    """The mark that some cells show to be decimal, unless they show neither or both."""
    marks = decimal_marks(pa.array([cell for row in body for cell in row], pa.string()))
    return marks.pop() if len(marks) == 1 else default


def _blank(column: pa.Array) -> np.ndarray:
    return to_mask(pc.equal(pc.utf8_trim_whitespace(column), ""))


def _with_nulls(column: pa.Array, marker: str) -> pa.Array:
    spellings = [marker.strip()]
    if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", spellings[0]):
        # A column of floats writes -9 as -9.0.
        spellings += [whole[1], *(whole[1] + mark + "0" * n for mark in ".," for n in range(1, 7))]
    return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(column), pa.array(spellings)), None, column)
