"""Withholds people until every figure rests on enough of them, and is far from every earlier one.

Rows are named by their positions, in an array called `index`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.policy.disclosure.memory import BUCKETS, Secret, Sketch, Sketches
from fedexec.policy.rules import refusal

MOST_CELLS = 1024
# Up to this many cells, every union of them is remembered.
_FEW_CELLS = 4
# Withholding some people can expose others. After this many turns, everybody is withheld.
_MOST_TURNS = 100


class Cells(NamedTuple):
    """A table of groups by levels, for each of whose cells a figure leaves.

    Attributes:
        groups: Each row's, from 0.
        levels: Each row's, from 0, or -1 if it is in no cell.
        outcomes: The levels that a study is about. To withhold only their people would bias it, so
            their whole group goes, or a fair sample of it.
        ordered: Whether the levels are bins, whose running totals are figures too.
        kind: As in `Sketch`.
        entries: As from `Secret.entries`, if rows are to be known by something else than usual.
        beside: The rows of other answers, which count as part of each cell.
    """

    groups: np.ndarray
    levels: np.ndarray
    outcomes: Sequence[int] = ()
    ordered: bool = False
    kind: int = 0
    entries: np.ndarray | None = None
    beside: Sketch | None = None


class _Rows(NamedTuple):
    """Masks of those in a union of cells, and of those from whom it withholds."""

    members: np.ndarray
    pool: np.ndarray


TablesOf = Callable[[np.ndarray], Iterable[Cells]]
# Gives a field of `Header` as the reason, and a mask of the rows to withhold for it.
Check = Callable[[np.ndarray], tuple[str, np.ndarray]]


class Withholding:
    """For one question. It adds the sketches of all that it lets through to `known`.

    Args:
        ids: For each row, a number that is the same in every question.

    Attributes:
        reasons: Why anybody was withheld.
        most_rows: That one person has.
    """

    def __init__(
        self, people: np.ndarray, ids: np.ndarray, least: int, secret: Secret, known: Sketches
    ) -> None:
        self.least, self.secret, self.known = least, secret, known
        self.reasons: set[str] = set()
        self._people, self._entries = people, secret.entries(people, ids)
        self._numbers = pd.factorize(people)[0]
        self.most_rows = int(np.bincount(self._numbers).max(initial=1))

    def settle(
        self,
        index: np.ndarray,
        tables_of: TablesOf,
        checks: Sequence[Check] = (),
    ) -> np.ndarray:
        """Returns the rows that are left."""
        for _ in range(_MOST_TURNS):
            cancellation.current().check()
            if not len(index):
                break
            small = (self._in_small_cells(index, cells) for cells in tables_of(index))
            found = itertools.chain(
                [("small_group", functools.reduce(np.logical_or, small))],
                (check(index) for check in checks),
            )
            reason, withheld = next((each for each in found if each[1].any()), ("", None))
            if withheld is None:
                sets = self._sets(index, tables_of(index))
                reason, withheld = "near_answer", self._too_near(index, sets)
                if not withheld.any():
                    self.known.add(sets)
                    return index
            self.reasons.add(reason)
            index = index[~withheld]
        return index[:0]

    def admits(self, index: np.ndarray, cells: Cells) -> bool:
        """Whether a table may leave as it is."""
        if self._in_small_cells(index, cells).any():
            return False
        if self._too_near(index, sets := self._sets(index, [cells])).any():
            return False
        self.known.add(sets)
        return True

    def people_in(self, index: np.ndarray, cells: np.ndarray, count: int = 0) -> np.ndarray:
        """How many there are in each of at least `count` cells, from each row's."""
        if self.most_rows > 1:
            cells = pd.unique(cells * len(self._people) + self._numbers[index]) // len(self._people)
        return np.bincount(cells, minlength=count)

    def count(self, index: np.ndarray) -> int:
        return int(self.people_in(index, np.zeros_like(index), 1)[0])

    def _in_small_cells(self, index: np.ndarray, cells: Cells) -> np.ndarray:
        numbers = pd.factorize(cells.groups * (cells.levels.max() + 2) + cells.levels + 1)[0]
        small = (self.people_in(index, numbers) < self.least)[numbers] & (cells.levels >= 0)
        spoilt = cells.groups[small & np.isin(cells.levels, cells.outcomes)]
        return small | np.isin(cells.groups, spoilt)

    def _too_near(self, index: np.ndarray, sets: dict[Sketch, Callable[[], _Rows]]) -> np.ndarray:
        withheld, own = np.zeros(len(index), bool), Sketches(sets)
        new = sorted((s for s in sets if s not in self.known), key=lambda s: s.rows)
        for sketch in new:
            for other in own.near(sketch, self.least):
                withheld |= sets[sketch]().members ^ sets[other]().members
        if withheld.any():
            return withheld
        near = [sketch for sketch in new if self.known.near(sketch, self.least)]
        # To draw only from the cells that differ would show in which cells those few people are.
        near = [sketch for sketch in near if sketch.rows >= len(index)][-1:] or near
        for sketch in near:
            rows = sets[sketch]()
            if self.count(index[rows.members & withheld]) < self.least:
                withheld |= self._drawn(index, sketch, rows)
        return withheld

    def _drawn(self, index: np.ndarray, sketch: Sketch, rows: _Rows) -> np.ndarray:
        """The first of the pool in a secret order, until enough of the members are among them.

        The order is new for each set, so that no two answers lack the same people by design.
        """
        order = self.secret.hashes(sketch.buckets, self._people[index])
        members = pd.unique(order[rows.members])
        last = min(self.least + self.secret.number(sketch.buckets) % self.least, len(members)) - 1
        return rows.pool & (order <= np.partition(members, last)[last])

    def _sets(
        self, index: np.ndarray, tables: Iterable[Cells]
    ) -> dict[Sketch, Callable[[], _Rows]]:
        sets: dict[Sketch, Callable[[], _Rows]] = {}
        for cells in tables:
            for sketch, rows in self._unions(index, cells):
                sets.setdefault(sketch, rows)
        return sets

    def _unions(
        self, index: np.ndarray, cells: Cells
    ) -> Iterator[tuple[Sketch, Callable[[], _Rows]]]:
        """Of the cells, since a researcher can add their figures up."""
        inside = cells.levels >= 0
        groups, names = pd.factorize(cells.groups)
        levels = np.zeros_like(groups)
        levels[inside], level_names = pd.factorize(cells.levels[inside], sort=True)
        shape = len(names), len(level_names)
        if (size := shape[0] * shape[1]) > MOST_CELLS:
            reason = f"a table may have {MOST_CELLS:,} cells. Use fewer levels, groups or bins"
            raise refusal("min_people", reason)
        numbers = (groups * shape[1] + levels)[inside]
        entries = self._entries[:, index] if cells.entries is None else cells.entries
        sums = np.bincount(
            numbers * BUCKETS + entries[0][inside], entries[1][inside], size * BUCKETS
        )
        sums = np.column_stack(
            [np.bincount(numbers, minlength=size), sums.reshape(size, BUCKETS)]
        ).reshape(*shape, 1 + BUCKETS)
        of_groups, of_levels = _subsets(shape[0], False), _subsets(shape[1], cells.ordered)

        most = self.most_rows + (cells.beside.most if cells.beside else 0)

        def rows(some_groups: np.ndarray, some_levels: np.ndarray) -> _Rows:
            members = some_groups[groups] & some_levels[levels] & inside
            return _Rows(members, some_groups[groups] if cells.outcomes else members)

        for some_groups in of_groups:
            totals = (of_levels @ sums[some_groups].sum(0)).astype(np.int64)
            for some_levels, total in zip(of_levels, totals):
                if total[0] and cells.beside:
                    total += [cells.beside.rows, *np.frombuffer(cells.beside.buckets, "<u2")]
                if total[0]:
                    sketch = Sketch(
                        cells.kind, int(total[0]), total[1:].astype("<u2").tobytes(), most
                    )
                    yield sketch, functools.partial(rows, some_groups, some_levels)


def _subsets(count: int, ordered: bool) -> np.ndarray:
    """A mask of the cells for each."""
    if count <= _FEW_CELLS:
        return (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    some = np.vstack([np.eye(count), np.tri(count) if ordered else np.ones(count)]).astype(bool)
    return np.vstack([some, ~some])
