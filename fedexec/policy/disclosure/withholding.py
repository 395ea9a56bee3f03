"""Withholds people until every figure rests on enough of them, and is far from every earlier one.

Rows are named by their positions, in an array called `index`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.policy.disclosure.memory import BUCKETS, OF_PEOPLE, Secret, Sketch, Sketches
from fedexec.policy.disclosure.outliers import Few
from fedexec.policy.rules import refusal
from fedexec.site_stats.rows import positions_of

MOST_CELLS = 1024
# Every union is remembered of this many cells in a row, or of half as many each way in a table.
_FEW_CELLS = 8
# From this many times `least` rows, a cell can spare some people, and need not be hidden.
_LARGE_CELL = 10
# Withholding some people can expose others. After this many turns, everybody is withheld.
_MOST_TURNS = 100
_NOBODY = np.empty(0, int)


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
        hide: For a table of counts. It is given some levels, and hides one more from then on.
    """

    groups: np.ndarray
    levels: np.ndarray
    outcomes: Sequence[int] = ()
    ordered: bool = False
    kind: int = 0
    entries: np.ndarray | None = None
    hide: Callable[[np.ndarray], None] | None = None


class _Union(NamedTuple):
    """The cells of some groups and some levels, since a researcher can add their figures up."""

    cells: Cells
    groups: np.ndarray
    levels: np.ndarray
    has_all_levels: bool

    def members(self) -> np.ndarray:
        return np.isin(self.cells.groups, self.groups) & np.isin(self.cells.levels, self.levels)

    def pool(self) -> np.ndarray:
        """From whom to withhold. To take only those of one level would bias that level's share."""
        is_share = self.cells.outcomes or self.cells.hide
        return np.isin(self.cells.groups, self.groups) if is_share else self.members()


TablesOf = Callable[[np.ndarray], Iterable[Cells]]
# Gives a field of `Header` as the reason, and a mask of the rows to withhold for it.
Check = Callable[[np.ndarray], tuple[str, np.ndarray]]


class Withholding:
    """For one question. It adds the sketches of all that it lets through to `known`.

    Args:
        ids: For each row, a number that is the same in every question.
        table: The name of the rows' table, if it has one.

    Attributes:
        reasons: Why anybody was withheld.
    """

    def __init__(
        self,
        people: np.ndarray,
        ids: np.ndarray,
        least: int,
        secret: Secret,
        known: Sketches,
        table: str | None = None,
    ) -> None:
        self.least, self.secret, self.known = least, secret, known
        self.reasons: set[str] = set()
        self._people, self._entries = people, secret.entries(people, ids)
        self._numbers, self._distinct = pd.factorize(people)
        self._table = table
        self.few = Few(least, most_rows=int(np.bincount(self._numbers).max(initial=1)))

    def settle(
        self, index: np.ndarray, tables_of: TablesOf, checks: Sequence[Check] = ()
    ) -> np.ndarray:
        """Returns the rows that are left."""
        for _ in range(_MOST_TURNS):
            cancellation.current().check()
            if not len(index):
                break
            tables = list(tables_of(index))
            found = itertools.chain(self._small(index, tables), (c(index) for c in checks))
            reason, withheld = next((each for each in found if each[1].any()), ("", None))
            if withheld is None:
                sets = self._sets(index, tables)
                reason, withheld = "near_answer", self._too_near(index, sets)
                if withheld is None:
                    self.known.add(sets)
                    return index
            if withheld.any():
                self.reasons.add(reason)
            index = index[~withheld]
        return index[:0]

    def admits(self, index: np.ndarray, cells: Cells) -> bool:
        """Whether a table may leave as it is."""
        if any(found.any() for _, found in self._small(index, [cells])):
            return False
        if self._too_near(index, sets := self._sets(index, [cells])) is not None:
            return False
        self.known.add(sets)
        return True

    def people_in(self, index: np.ndarray, cells: np.ndarray, count: int = 0) -> np.ndarray:
        """How many there are in each of at least `count` cells, from each row's."""
        if self.few.most_rows > 1:
            cells = pd.unique(cells * len(self._people) + self._numbers[index]) // len(self._people)
        return np.bincount(cells, minlength=count)

    def are_few(self, index: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """A mask of the rows in small cells, from each row's."""
        numbers = pd.factorize(cells)[0]
        return (self.people_in(index, numbers) < self.least)[numbers]

    def count(self, index: np.ndarray) -> int:
        return int(self.people_in(index, np.zeros_like(index), 1)[0])

    def _small(self, index: np.ndarray, tables: Iterable[Cells]) -> list[tuple[str, np.ndarray]]:
        """The rows in small cells, and those in groups in which an outcome's cell is small."""
        in_small, spoilt = np.zeros((2, len(index)), bool)
        for cells in tables:
            numbers = cells.groups * (cells.levels.max() + 2) + cells.levels + 1
            small = self.are_few(index, numbers) & (cells.levels >= 0)
            is_outcome = np.isin(cells.levels, cells.outcomes)
            in_small |= small & ~is_outcome
            in_small |= (self.people_in(index, cells.groups) < self.least)[cells.groups]
            spoilt |= np.isin(cells.groups, cells.groups[small & is_outcome])
        return [("small_group", in_small), ("few_outcomes", spoilt)]

    def _too_near(self, index: np.ndarray, sets: dict[Sketch, _Union]) -> np.ndarray | None:
        """A mask of the rows to withhold, which is empty if levels were hidden instead, or None."""
        withheld, own = np.zeros(len(index), bool), Sketches()
        own.add(sets)
        new = sorted((s for s in sets if s not in self.known), key=lambda s: s.rows)
        for sketch in new:
            for other in own.near(sketch, self.least):
                withheld |= sets[sketch].members() ^ sets[other].members()
        if withheld.any():
            return withheld
        if not (near := [sketch for sketch in new if self.known.near(sketch, self.least)]):
            return None
        # To draw only from the cells that differ would show in which cells those few people are.
        near = [sketch for sketch in near if self._is_whole(sketch, index)][-1:] or near
        small = [sets[sketch] for sketch in near if sketch.rows < _LARGE_CELL * self.least]
        if hiding := [
            (u.cells.hide, u.levels) for u in small if u.cells.hide and not u.has_all_levels
        ]:
            for hide, levels in hiding:
                if len(levels) == len(hiding[0][1]):  # Larger unions are near because these are.
                    hide(levels)
            return withheld
        for sketch in near:
            union = sets[sketch]
            if self.count(index[(members := union.members()) & withheld]) < self.least:
                withheld |= union.pool() & self._drawn(index, sketch, members)
        return withheld

    def _is_whole(self, sketch: Sketch, index: np.ndarray) -> bool:
        return sketch.rows == (self.count(index) if sketch.kind >= OF_PEOPLE else len(index))

    def _drawn(self, index: np.ndarray, sketch: Sketch, members: np.ndarray) -> np.ndarray:
        """The first people in a secret order, until enough of the members are among them.

        The order is new for each set, so that no two answers lack the same people by design.
        """
        order = self.secret.hashes(sketch.buckets, self._people[index])
        own = pd.unique(order[members])
        last = min(self.least + self.secret.number(sketch.buckets) % self.least, len(own)) - 1
        return order <= np.partition(own, last)[last]

    def _sets(self, index: np.ndarray, tables: Iterable[Cells]) -> dict[Sketch, _Union]:
        sets: dict[Sketch, _Union] = {}
        for cells in tables:
            unions = list(self._unions(index, cells))
            for sketch, union in unions:
                sets.setdefault(sketch, union)
            if self._table is not None and cells.kind <= 0 and unions:
                sets.update(self._of_people(index, cells, [union for _, union in unions]))
        return sets

    def _of_people(
        self, index: np.ndarray, cells: Cells, unions: Sequence[_Union]
    ) -> Iterator[tuple[Sketch, _Union]]:
        """Another table has other rows for the same people, so only those can be compared."""
        kind = OF_PEOPLE + self.secret.number(["table", self._table])
        buckets, hashes = self.secret.entries(self._distinct, self._distinct)
        width = int(cells.levels.max()) + 2
        in_cell = positions_of(cells.groups * width + cells.levels + 1)
        people = {divmod(cell, width): self._numbers[index[rows]] for cell, rows in in_cell.items()}
        for union in unions:
            cancellation.current().check()
            inside = np.zeros(len(self._distinct), bool)
            for cell in itertools.product(union.groups.tolist(), (union.levels + 1).tolist()):
                inside[people.get(cell, _NOBODY)] = True
            sums = np.bincount(buckets[inside], hashes[inside], BUCKETS).astype(np.int64)
            yield Sketch(kind, int(inside.sum()), sums.astype("<u2").tobytes(), 1), union

    def _unions(self, index: np.ndarray, cells: Cells) -> Iterator[tuple[Sketch, _Union]]:
        inside = cells.levels >= 0
        groups, group_names = pd.factorize(cells.groups[inside])
        levels, level_names = pd.factorize(cells.levels[inside], sort=True)
        shape = len(group_names), len(level_names)
        if (size := shape[0] * shape[1]) > MOST_CELLS:
            reason = f"a table may have {MOST_CELLS:,} cells. Use fewer levels, groups or bins"
            raise refusal("min_people", reason)
        numbers = groups * shape[1] + levels
        buckets, hashes = self._entries[:, index] if cells.entries is None else cells.entries
        sums = np.bincount(numbers * BUCKETS + buckets[inside], hashes[inside], size * BUCKETS)
        sums = np.column_stack([np.bincount(numbers, minlength=size), sums.reshape(size, BUCKETS)])
        few = _FEW_CELLS if min(shape) == 1 else _FEW_CELLS // 2
        of_levels = _subsets(shape[1], few, cells.ordered)
        for some_groups in _subsets(shape[0], few, False):
            # Several groups are crossed only with single levels, and with all of them.
            is_plain = some_groups.sum() in (1, shape[0])
            some = of_levels[is_plain | np.isin(of_levels.sum(1), (1, shape[1]))]
            totals = some @ sums.reshape(*shape, -1)[some_groups].sum(0)
            for some_levels, total in zip(some, totals.astype(np.int64)):
                if rows := int(total[0]):
                    sketch = Sketch(
                        cells.kind, rows, total[1:].astype("<u2").tobytes(), self.few.most_rows
                    )
                    names = group_names[some_groups], level_names[some_levels]
                    yield sketch, _Union(cells, *names, some_levels.all())


def _subsets(count: int, few: int, ordered: bool) -> np.ndarray:
    """A mask of the cells for each."""
    if count <= few:
        return (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    some = np.vstack([np.eye(count), np.tri(count) if ordered else np.ones(count)]).astype(bool)
    return np.vstack([some, ~some])
