"""Finds the rows of a CSV file or a sheet that would pass for people: totals, notes and headers."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Sequence

from fedexec.data.convert.numerals import MISSING
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, quote
from fedexec.data.readers.header import NUMBER

_HEADER = (
    "its header seems to go on in this row. Name the header's last row with --csv-header-row, and "
    "if need be all the columns with --csv-columns."
)
_STRAY = (
    "it looks like {}, and would pass for a person. Remove it; or, if it is one, pass "
    "--csv-all-rows."
)

_TOTALS = "(grand |sub-? ?)?totals?|total[et]|totaal|(zwischen|gesamt)?summe|(ins)?gesamt|sum|somme"
_MEANS = "mean|average|avg|median|mittelwert|durchschnitt|moyenne|media|promedio|gemiddelde"
_OTHERS = (
    r".{0,40} total|(total|mean|average|all) \w+|all|overall|min(imum)?|max(imum)?|n|count|sd"
    r"|std\.? ?(dev)?"
)
# What may follow a label, as in "Total (n=3)" and "Mean:".
_LABEL = r"(?i)^\s*({})( ?[:(].*| \d.*)?\s*$"
_IS_TOTAL, _IS_MEAN, _IS_LABEL = (
    re.compile(_LABEL.format(words)) for words in (_TOTALS, _MEANS, f"{_TOTALS}|{_MEANS}|{_OTHERS}")
)
_IS_NOTE = re.compile(r"[*#†©(]|[^\d:]+:(\s|$)")
# A label that stands in more rows than this is a level. So many rows show what a column holds.
_MOST_ROWS = 100
# How many rows at the end of a file may be notes, or totals without a label.
_TAIL = 5


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not NUMBER.fullmatch(cell)


def _is_code(cell: str) -> bool:
    """Such as V3000 or <5, which stand among numbers as of right."""
    return " " not in cell and any(map(str.isdigit, cell))


class StrayRows:
    """Looks through one batch.

    Args:
        cells: Those of each row in turn.
        numbers: Each row's number in the file.
        mark: The likeliest decimal mark.
        starts: Whether the batch starts its file; and `ends` likewise.
    """

    def __init__(
        self,
        names: list[str],
        cells: list[str],
        numbers: Sequence[int],
        mark: str,
        starts: bool,
        ends: bool,
    ) -> None:
        self._names, self._cells, self._numbers, self._mark = names, cells, numbers, mark
        self._width, self._count, self._starts = len(names), len(numbers), starts
        self._tail = max(0, self._count - _TAIL) if ends else self._count
        self._set_apart = [n for n in range(1, self._count) if numbers[n] > numbers[n - 1] + 1]
        self._firsts = [c or self._first_filled(n) for n, c in enumerate(cells[:: self._width])]
        labels = set(filter(_IS_LABEL.match, set(self._firsts))) if self._width > 1 else ()
        self._labels = {n: cell for n, cell in enumerate(self._firsts) if cell in labels}
        if len(self._labels) > _MOST_ROWS:
            self._labels = {}

    def first(self, options: DataOptions) -> Fault | None:
        if self._count and self._starts and not options.csv_header_row and self._header_goes_on():
            return self._fault(0, _HEADER)
        if options.csv_all_rows:
            return None
        odd = re.compile(
            r".*[^\W\d]{2}" if self._is_numeric(0) else f"{re.escape(self._names[0])}$"
        )
        found = itertools.compress(itertools.count(), map(odd.match, self._firsts))
        suspects = {*itertools.islice(found, _MOST_ROWS), *self._set_apart[:_MOST_ROWS]}
        for index in sorted({*suspects, *self._labels, *range(self._tail, self._count)}):
            if self._is_summary(index):
                return self._fault(index, _STRAY.format("a row of totals or means"))
            if self._is_second_header(index):
                return self._fault(index, _STRAY.format("the header of another table"))
            if self._is_note(index):
                return self._fault(index, _STRAY.format("a note"))
        return None

    def _fault(self, index: int, reason: str) -> Fault:
        return Fault(reason, self._numbers[index], detail=f"The row is {quote(self._row(index))}.")

    def _row(self, index: int) -> list[str]:
        return list(map(str.strip, self._cells[index * self._width : (index + 1) * self._width]))

    def _first_filled(self, index: int) -> str:
        return next(filter(None, self._row(index)), "")

    def _is_numeric(self, place: int) -> bool:
        """Whether a column has numbers, and no more words than those."""
        cells = list(map(str.strip, self._cells[place : _MOST_ROWS * self._width : self._width]))
        return sum(map(bool, map(NUMBER.fullmatch, cells))) >= max(1, sum(map(_is_word, cells)))

    def _value(self, index: int, place: int) -> float:
        cell = self._cells[index * self._width + place]
        if self._mark == "," and "," in cell:
            cell = cell.replace(".", "").replace(",", ".")
        try:
            return float(cell.replace(",", ""))
        except ValueError:
            return math.nan

    def _header_goes_on(self) -> bool:
        """With units, or with what tells apart the columns across which one name is merged."""
        pairs = list(itertools.dropwhile(lambda pair: not pair[0], zip(self._names, self._row(0))))
        fills_in = any(cell and not name for name, cell in pairs) and not pairs[0][1]
        return fills_in or self._has_names(0)

    def _is_second_header(self, index: int) -> bool:
        is_copy = self._width > 1 and self._row(index) == self._names
        return is_copy or (index in self._set_apart and self._has_names(index))

    def _has_names(self, index: int) -> bool:
        """Whether it has no number, and words where others have numbers. One may be a typo."""
        row = self._row(index)
        if any(map(NUMBER.fullmatch, row)):
            return False
        words = (n for n, cell in enumerate(row) if _is_word(cell) and not _is_code(cell))
        return sum(map(self._is_numeric, words)) > bool(row[0])

    def _is_note(self, index: int) -> bool:
        filled = [(place, cell) for place, cell in enumerate(self._row(index)) if cell]
        usual = sum(map(bool, self._row(max(0, index // 2 - 1))))
        if not 0 < len(filled) < min(3, usual) or not _is_word(text := filled[0][1]):
            return False
        if index >= self._tail:
            below_a_gap = self._tail <= min(self._set_apart, default=-1) <= index
            if _IS_NOTE.match(text) or (below_a_gap and " " in text and len(filled) == 1):
                return True
        return len(filled) == 1 and not _is_code(text) and self._is_numeric(filled[0][0])

    def _is_summary(self, index: int) -> bool:
        row = self._row(index)
        if (label := self._labels.get(index)) is None:
            # Without a known label, a small sum may be chance, unless the row stands out.
            stands_out = not row[0] or (_is_word(row[0]) and self._is_numeric(0))
            return index >= self._tail and self._sums_up(index, 0 if stands_out else 100)
        if not any(map(NUMBER.fullmatch, row)):
            return False
        alike = [other for other, found in self._labels.items() if found == label]
        is_last = self._tail < self._count == index + 1 > 2
        if is_last and alike == [index] and not any(_is_word(c) for c in row if c != label.strip()):
            in_a_block = {index - 1, index - 2} <= self._labels.keys()
            in_a_block &= len(self._labels) == len({*self._labels.values()})
            if in_a_block or _IS_TOTAL.match(label):
                return True
        among_numbers = self._is_numeric(row.index(label.strip()))
        return among_numbers or all(self._sums_up(other, 0) for other in alike)

    def _sums_up(self, index: int, least: float) -> bool:
        """Whether its numbers are those of the rows above it, below it or around it."""
        places = [n for n, cell in enumerate(self._row(index)) if NUMBER.fullmatch(cell)]
        if not any(abs(self._value(index, place)) >= least for place in places):
            return False
        # A lone mean or count may be chance, unless the label says so.
        label = self._labels.get(index, "").strip()
        is_mean = bool(label) and bool(_IS_MEAN.match(label) or " " in label or len(places) > 1)

        def fits(place: int, rows: range) -> bool:
            people = (n for n in rows if n != index and n not in self._labels)
            others = list(filter(math.isfinite, (self._value(n, place) for n in people)))
            own, total = self._value(index, place), sum(others)
            if len(others) < 2 + (index not in self._labels) or own == max(others):
                return False
            # In a long file this batch has only the last of the rows.
            is_long = not self._starts and len(others) > _MOST_ROWS
            middles = [total / len(others), statistics.median(others), len(others)] * is_mean
            near = (math.isclose(own, m, rel_tol=0.05 if is_long else 0.005) for m in middles)
            return (
                math.isclose(own, total, rel_tol=1e-6) or (is_long and own > total > 0) or any(near)
            )

        start = max((n + 1 for n in self._labels if n < index), default=0)
        end = min((n for n in self._labels if n > index), default=self._count)
        groups = (range(start, index), range(index + 1, end), range(self._count))
        return any(all(fits(place, rows) for place in places) for rows in groups)
