"""Finds the rows of a CSV file or a sheet that would pass for people: totals, notes and headers."""

from __future__ import annotations

import functools
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Batch, Style, plain, to_mask
from fedexec.data.convert import numerals
from fedexec.data.faults import Fault, quote
from fedexec.data.readers.header import NUMBER

_HEADER = (
    "its header seems to go on in this row. Name the header's last row with --csv-header-row, and "
    "if need be all the columns with --csv-columns."
)
_TABLE = "another table seems to begin here. Give each a file or a sheet, or remove this header."
_NOTE = "it looks like a note, and would pass for a person. Remove it."
_TOTALS = "it looks like a row of totals or means, and would pass for a person. Remove it."

_TOTAL = (
    "(grand |sub-? ?)?totals?|totale|totaal|totalt|(zwischen|gesamt)?summe|(ins)?gesamt|sum|summa"
    "|somme|suma|mean|median|std|sd|mittelwert|moyenne|durchschnitt"
)
# These are as often levels or names, so only their numbers can tell.
_OTHERS = "all|overall|average|avg|count|media|.* total"
_LABEL = r"(?i)^\s*({})( ?[:(].*| .*\d.*)?\s*$"
_IS_TOTAL, _IS_LABEL = _LABEL.format(_TOTAL), _LABEL.format(f"({_TOTAL}|{_OTHERS})( \\w+)?")
_IS_NOTE = re.compile(r"\s*([*#†©]|[^\d:]+:(\s|$))")
# A label that stands in more rows than this is a level. So many rows show what a column holds.
_MOST_ROWS = 50


def first_stray_row(batch: Batch, may_be_header: bool, is_last: bool) -> Fault | None:
    """The last two say whether the batch's first row may be a header's, and it ends the file."""
    if not len(batch.rows):
        return None
    grid, last = _Grid(batch), len(batch.rows) - 1
    set_apart = (np.flatnonzero(np.diff(batch.rows) > 1) + 1).tolist()
    odd = pc.equal(grid.columns[0], grid.names[0])
    if grid.is_numeric(0):
        odd = pc.match_substring_regex(grid.columns[0], r"\pL\pL")
    suspects = {
        0,
        last,
        *set_apart[:_MOST_ROWS],
        *np.flatnonzero(to_mask(odd))[:_MOST_ROWS].tolist(),
    }
    for index in sorted(suspects.union(*grid.labelled.values())):
        reason, at_end = None, is_last and index == last
        if index == 0 and may_be_header and (grid.is_header(0) or grid.names_the_unnamed()):
            reason = _HEADER
        elif grid.is_copy_of_header(index) or (index in set_apart and grid.is_header(index)):
            reason = _TABLE
        elif grid.is_summary(index, at_end):
            reason = _TOTALS
        elif grid.is_note(index, at_end, bool(set_apart) and set_apart[-1] > last - 5):
            reason = _NOTE
        if reason:
            detail = f"The row is {quote(grid.row(index))}."
            return Fault(reason, int(batch.rows[index]), detail=detail)
    return None


def _is_word(cell: str) -> bool:
    return cell.lower() not in numerals.MISSING and not NUMBER.fullmatch(cell)


def _row(columns: list[pa.Array], index: int) -> list[str]:
    return [(cells[index].as_py() or "").strip() for cells in columns]


def _is_numeric(columns: list[pa.Array], place: int) -> bool:
    """Whether a column has numbers, and no more words than those."""
    cells = [cell.strip() for cell in columns[place][:_MOST_ROWS].drop_null().to_pylist()]
    return sum(map(bool, map(NUMBER.fullmatch, cells))) >= max(1, sum(map(_is_word, cells)))


def _values(columns: list[pa.Array], style: Style, place: int) -> np.ndarray:
    return numerals.respell(columns[place], style.stated_mark, lambda: style.usual_mark).floats


class _Grid:
    def __init__(self, batch: Batch) -> None:
        self.columns, self.names = list(map(plain, batch.table.columns)), batch.table.column_names
        self._count = len(batch.rows)
        self.row = functools.cache(functools.partial(_row, self.columns))
        self.is_numeric = functools.cache(functools.partial(_is_numeric, self.columns))
        self._values = functools.cache(functools.partial(_values, self.columns, batch.style))
        # The rows that have each label in one of their first cells.
        found: dict[tuple[int, str], list[int]] = {}
        for place, cells in enumerate(self.columns[:3] if len(self.columns) > 1 else ()):
            marked = np.flatnonzero(to_mask(pc.match_substring_regex(cells, _IS_LABEL)))
            for index, label in zip(marked.tolist(), cells.take(marked).to_pylist()):
                found.setdefault((place, label.strip()), []).append(index)
        few = (pair for pair in found.items() if len(pair[1]) <= _MOST_ROWS)
        self.labelled = dict(itertools.islice(few, _MOST_ROWS))

    def is_header(self, index: int) -> bool:
        """Whether it has no number, and words where others have numbers. One may be a typo."""
        row = self.row(index)
        if any(map(NUMBER.fullmatch, row)):
            return False
        words = sum(_is_word(cell) and self.is_numeric(place) for place, cell in enumerate(row))
        return words > bool(row[0])

    def is_copy_of_header(self, index: int) -> bool:
        return len(self.names) > 1 and self.row(index) == self.names

    def names_the_unnamed(self) -> bool:
        """As when one name is merged across several columns, which the row below tells apart."""
        pairs = list(itertools.dropwhile(lambda pair: not pair[0], zip(self.names, self.row(0))))
        return any(cell and not name for name, cell in pairs) and not pairs[0][1]

    def is_note(self, index: int, at_end: bool, below_a_gap: bool) -> bool:
        filled = [(place, cell) for place, cell in enumerate(self.row(index)) if cell]
        if len(self.names) < 2 or not filled or not _is_word(text := filled[0][1]):
            return False
        if len(filled) > 1:
            return at_end and len(filled) == 2 < len(self.names) and text.endswith(":")
        others_are_fuller = sum(map(bool, self.row(self._count // 2 - 1))) > 1
        worded = _IS_NOTE.match(text) or (below_a_gap and " " in text)
        return others_are_fuller and bool((at_end and worded) or self.is_numeric(filled[0][0]))

    def is_summary(self, index: int, at_end: bool) -> bool:
        row = self.row(index)
        place, label = next(((n, cell) for n, cell in enumerate(row) if cell), (0, ""))
        if (alike := self.labelled.get((place, label))) is None:
            may_be = at_end and len(row) > 1 and self._count > 3
            is_odd = may_be and (not row[0] or (_is_word(row[0]) and self.is_numeric(0)))
            return is_odd and self._sums_up(index, means=False)
        if not any(map(NUMBER.fullmatch, row)):
            return False
        alone = alike == [index] and not any(_is_word(cell) for cell in row if cell != label)
        if self.is_numeric(place) or (
            at_end and alone and index > 1 and re.match(_IS_TOTAL, label)
        ):
            return True
        return all(self._sums_up(other, means=True) for other in alike)

    def _sums_up(self, index: int, means: bool) -> bool:
        """Whether its numbers are those of the rows above it, below it or around it."""
        plain_rows = np.ones(self._count, bool)
        plain_rows[[index, *itertools.chain(*self.labelled.values())]] = False
        runs = np.cumsum(~plain_rows)
        places = [place for place, cell in enumerate(self.row(index)) if NUMBER.fullmatch(cell)]

        def fits(place: int, rows: np.ndarray) -> bool:
            values = self._values(place)
            own, others = values[index], values[rows & ~np.isnan(values)]
            if len(others) < 2 or own == others.max():
                return False
            is_mean = np.isclose(own, [others.mean(), len(others)], rtol=0.005, atol=0).any()
            return bool(np.isclose(own, others.sum(), rtol=1e-6) or (means and is_mean))

        groups = (runs == runs[index] - 1, runs == runs[index], True)
        return any(all(fits(p, plain_rows & g) for p in places) for g in groups if places)
