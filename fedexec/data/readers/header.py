"""Finds the header near the top of a CSV file or a sheet."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from fedexec.data.batches import is_text, name_key
from fedexec.data.convert.numerals import MISSING
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault
from fedexec.errors import ArgumentError

Rows = Sequence[Sequence[str]]
NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"\s*[-+<>]?[.,]?\d")


class Layout(NamedTuple):
    """Where a grid's data is.

    Attributes:
        skip: The number of rows above the data.
        width: The number of cells in a row. Any beyond `names` must be empty.
    """

    names: list[str]
    skip: int
    width: int

    @property
    def words(self) -> str:
        return f"header in row {self.skip}" if self.skip else "no header"


def rows_needed(options: DataOptions) -> int:
    """How many rows from the top decide the layout."""
    return 50 + (options.csv_header_row or 0)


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


def find_layout(head: Rows, options: DataOptions) -> Layout:
    given = given_columns(options)
    if (row_number := options.csv_header_row) is not None:
        if len(head) < row_number or not _filled(head[row_number - 1]):
            raise Fault("it has no names there. Correct --csv-header-row.", row=row_number)
        layout = _layout_under(head, row_number - 1, usual_width(head[row_number - 1 :]))
        return layout if given is None else Layout(given, row_number, max(len(given), layout.width))
    usual = usual_width(head)
    if given is not None:
        keys = sorted(map(name_key, given))
        for index, row in enumerate(head):
            # Some of a site's files may have the header that others lack.
            if sorted(name_key(cell) for cell in row if cell.strip()) == keys:
                return _layout_under(head, index, usual)
            if _filled(row) > 1 and any(map(NUMBER.fullmatch, row)):
                break
        return Layout(given, 0, max(len(given), usual))
    if not usual:
        raise Fault("it is empty. A client without examples still needs a header.")
    index = header_index(head)
    if is_data(head[index]):
        raise Fault(
            "it starts with numbers instead of a header. Name its columns with --csv-columns, or "
            "its header with --csv-header-row.",
            row=index + 1,
        )
    return _layout_under(head, index, usual)


def _layout_under(head: Rows, index: int, usual: int) -> Layout:
    names = [cell.strip() for cell in head[index]]
    while len(names) > usual and not names[-1]:
        names.pop()
    if index and len(head[index - 1]) == len(names) and _filled(head[index - 1]) > 1:
        # In a header of two rows, a name that spans both stands in the upper one.
        names = [name or above.strip() for name, above in zip(names, head[index - 1])]
    starts = [next(block) for named, block in itertools.groupby(names, bool) if named]
    if len(set(starts)) < len(starts):
        raise Fault("it holds tables side by side. Give each a file or a sheet.", row=index + 1)
    return Layout(names, index + 1, max(len(names), usual))


def usual_width(head: Rows) -> int:
    """The commonest number of cells. Titles have one, so that counts only if all rows do."""
    widths = [len(row) for row in head if any(map(str.strip, row))]
    first_wide = next((index for index, width in enumerate(widths) if width > 1), 0)
    return collections.Counter(widths[first_wide:]).most_common(1)[0][0] if widths else 0


def header_index(head: Rows) -> int:
    """Skips titles and notes, but nothing that may be a person's row."""
    usual = usual_width(head)
    filled = [index for index, row in enumerate(head) if any(map(str.strip, row))]
    first = next((index for index in filled if _filled(head[index]) > 1), filled[0])
    # A header that has one name stands directly above data, as a title does not.
    if first != filled[0] and is_data(head[first]) and len(head[first - 1]) == usual:
        return filled[filled.index(first) - 1]

    def is_note(row: Sequence[str], names: int) -> bool:
        return len(row) != usual or row[0].rstrip().endswith(":") or 2 * _filled(row) <= names

    def takes_over(index: int) -> bool:
        """From the only row above it, which is then a title or the upper half of the header."""
        row, upper = head[index], head[first]
        numbers_below = any(map(NUMBER.fullmatch, (*head[index + 1 : index + 2], [])[0]))
        if any(name.strip() and not above.strip() for name, above in zip(row, upper)):
            return numbers_below or index > first + 1
        return numbers_below and index > first + 1 and " " in "".join(upper).strip()

    above: list[Sequence[str]] = []
    for index in filled[filled.index(first) :]:
        row = head[index]
        has_names = not any(map(_STARTS_AS_NUMBER.match, row)) and not is_note(row, 0)
        if above and has_names:
            only_notes = all(is_note(note, _filled(row)) for note in above)
            if only_notes or (len(above) == 1 and takes_over(index)):
                return index
        above.append(row)
    return first


def is_data(row: Sequence[str]) -> bool:
    """Whether a row has only numbers, other than the 0, 1, 2 that pandas calls its columns."""
    cells = [cell.strip() for cell in row if cell.strip().lower() not in MISSING]
    counting = len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
    return bool(cells) and not counting and all(map(NUMBER.fullmatch, cells))


def names_above_numbers(table: pa.Table) -> list[str | None]:
    """None stands for each other name, which in a file without a header is a person's cell."""

    def has_numbers(column: pa.ChunkedArray) -> bool:
        is_flat = is_text(column) or pa.types.is_primitive(column.type)
        return is_flat and is_data([str(cell) for cell in column[:1000].to_pylist()])

    pairs = zip(table.column_names, table.columns)
    names = [name if has_numbers(column) else None for name, column in pairs]
    words = {name.lower() for name in names if name}.difference(MISSING)
    # One word alone may be a row's "unknown".
    is_row = len(words) < 2 or any(map(_STARTS_AS_NUMBER.match, table.column_names))
    return [None if is_row else name for name in names]


def _filled(row: Sequence[str]) -> int:
    return len(list(filter(str.strip, row)))
