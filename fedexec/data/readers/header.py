"""Finds the header near the top of a CSV file or a sheet."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fedexec.data.batches import name_key
from fedexec.data.convert.numerals import MISSING
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault
from fedexec.errors import ArgumentError

Rows = Sequence[Sequence[str]]
NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_MARKERS = set(MISSING) - {""}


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
    if is_data(head[index]):
        raise Fault(
            "it starts with numbers instead of a header. Name its columns with --csv-columns, or "
            "its header with --csv-header-row.",
            row=index + 1,
        )
    return _layout_under(head, index, usual)


def _has_numbers_below(head: Rows, index: int) -> bool:
    return index + 1 < len(head) and any(map(NUMBER.fullmatch, head[index + 1]))


def _layout_under(head: Rows, index: int, usual: int) -> Layout:
    names = [cell.strip() for cell in head[index]]
    while len(names) > usual and not names[-1]:
        names.pop()
    if index and len(head[index - 1]) == len(names) and _filled(head[index - 1]) > 1:
        # In a header of two rows, a name that spans both stands in the upper one.
        names = [name or above.strip() for name, above in zip(names, head[index - 1])]
    blocks = [set(block) for named, block in itertools.groupby(names, bool) if named]
    if len(blocks) > 1 and blocks[0] & blocks[1]:
        raise Fault("it holds tables side by side. Give each a file or a sheet.", row=index + 1)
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
        if not any(NUMBER.fullmatch(c) or c.strip().lower() in _MARKERS for c in head[index]):
            candidates.append(index)

    def merit(index: int) -> tuple[bool, int, bool]:
        row = head[index]
        # pandas and R leave the first name empty, and "Site:" starts a note.
        names = _filled(row) + (not row[0].strip()) - row[0].rstrip().endswith(":")
        below_a_title = index - 1 not in filled and " " in "".join(head[first]).strip()
        return len(row) == usual, names, below_a_title and _has_numbers_below(head, index)

    best = max(candidates, key=merit)
    # The header is at the top: a row of words below rows of numbers is a row of data.
    above = [head[index] for index in filled if first < index < best]
    return first if any(is_data(row) or _is_record(row, usual) for row in above) else best


def _is_record(row: Sequence[str], usual: int) -> bool:
    return usual > 2 and _filled(row) == usual and any(map(NUMBER.fullmatch, row))


def is_data(row: Sequence[str]) -> bool:
    """Whether a row has only numbers, other than the 0, 1, 2 that pandas calls its columns."""
    cells = [cell.strip() for cell in row if cell.strip().lower() not in MISSING]
    counting = len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
    return bool(cells) and not counting and all(map(NUMBER.fullmatch, cells))


def _filled(row: Sequence[str]) -> int:
    return len(list(filter(str.strip, row)))
