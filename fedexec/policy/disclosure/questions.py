"""Decides on a question: which figures each statistic lets out, and so whom the site withholds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedexec.policy.disclosure import grouping, outliers
from fedexec.policy.disclosure.arithmetic import Arithmetic, Number
from fedexec.policy.disclosure.memory import content_ids
from fedexec.policy.disclosure.models import Model
from fedexec.policy.disclosure.withholding import Cells, Check, TablesOf, Withholding
from fedexec.site_stats.columns import bin_numbers
from fedexec.site_stats.request import MODELS, Request
from fedexec.site_stats.rows import Rows
from fedexec.site_stats.steps import Header


@dataclasses.dataclass
class Verdict:
    """What every step of a question may use.

    Attributes:
        rows: Those that are left. A factor is NaN where only that one is withheld.
        grouped: What stands in for them where quartiles or times are asked for.
        hidden: For a factor, the levels or bins whose figures do not leave.
        left_out: For a factor, a bound on the people who are withheld from it alone.
        run: As in `Marks`.
        groups: Those that had any rows.
    """

    rows: Rows
    header: Header
    few: outliers.Few
    grouped: Rows
    hidden: dict[int, np.ndarray]
    left_out: dict[int, int]
    run: int
    groups: np.ndarray

    @property
    def nbytes(self) -> int:
        both = [self.rows] if self.grouped is self.rows else [self.rows, self.grouped]
        return 4096 + sum(8 * len(r) * (10 + len(r.factors) + len(r.factor_weights)) for r in both)


class Question:
    """Of all the site's clients in a call.

    Args:
        withholding: It has the `rows` first, and after them the cohort's that lack a value.
        clients: Their IDs, in the order of the rows.
    """

    def __init__(
        self, request: Request, rows: Rows, withholding: Withholding, clients: Sequence[str]
    ) -> None:
        self._request, self._rows, self._withholding = request, rows, withholding
        self._clients, self._least = clients, withholding.least
        self._arithmetic = Arithmetic(request, rows, withholding)
        self._everyone = self._arithmetic.everyone
        self._hidden: dict[int, np.ndarray] = {}
        self._left_out: dict[int, int] = {}

    def decide(self, cohort_rows: int, parameters: np.ndarray) -> Verdict:
        """Raises `PolicyError` for an expression that is built to single people out."""
        request, withholding = self._request, self._withholding
        everyone, rule = np.arange(len(self._rows)), (withholding.few, withholding.secret)
        grouped, run = None, 0
        if request.statistic in ("describe", "features"):
            groups = self._rows.group
            weights = self._arithmetic.weights([groups], everyone)

            def tables(some: np.ndarray) -> list[Cells]:
                sizes = Cells(groups[some], self._everyone[some])
                return [sizes, *self._arithmetic.tables(weights, some)]

            index = self._settle(everyone, tables, self._arithmetic.checks(weights, [groups]))
            factors = [self._column(i, index, weights) for i in range(len(request.factors))]
            rows = dataclasses.replace(self._rows, factors=factors, columns={})[index]
            if request.statistic == "describe":
                grouped, run = grouping.for_quartiles(rows, request, *rule)
        elif request.statistic == "histogram":
            rows = self._kept(index := self._bins(everyone, parameters))
        elif request.statistic in MODELS or request.step == "own_log_rank":
            model = Model(request, self._rows, withholding, self._arithmetic)
            rows = self._kept(index := self._settle(everyone, model.tables, model.checks))
        else:
            rows = self._kept(index := self._curves(everyone))
            grouped, run = grouping.with_times(rows, request, *rule)

        cohort = np.arange(cohort_rows)
        is_counted = len(index) == cohort_rows or (
            len(index) == len(everyone)
            and withholding.admits(cohort, Cells(0 * cohort, 1 * (cohort >= len(index))))
        )
        header = Header(
            rows=cohort_rows if is_counted else len(index),
            used=len(index),
            guarded=1,
            least=self._least,
            left_out=self._bound(everyone, index),
            uncounted=not is_counted,
            grouped=run > 0,
            **dict.fromkeys(withholding.reasons, 1),
        )
        groups, grouped = pd.unique(self._rows.group), rows if grouped is None else grouped
        few = withholding.few
        return Verdict(rows, header, few, grouped, self._hidden, self._left_out, run, groups)

    def _kept(self, index: np.ndarray) -> Rows:
        return dataclasses.replace(self._rows, columns={})[self._arithmetic.chosen(index)]

    def _column(self, number: int, index: np.ndarray, weights: list[Number]) -> np.ndarray:
        """One factor of a table, from which the site withholds without touching the others."""
        factor, values = self._request.factors[number], self._rows.factors[number]
        known = index[~np.isnan(values[index])]
        if factor.category and self._request.statistic == "features":
            kept = known = known[:0]  # Only numbers are scaled, so nothing about a level leaves.
        elif factor.category:
            levels = np.nan_to_num(values).astype(int)
            kept = self._hiding(number, known, levels, self._request.levels(factor.value))
        else:
            numbers = self._arithmetic.with_parts(
                [Number(factor.value, self._rows.group, True)], known
            )
            numbers += weights * (len(known) < len(index))  # Otherwise they are settled.
            summed = [number for number in numbers if not number.in_prediction]
            tables = functools.partial(self._arithmetic.tables, summed)
            weighed = [self._rows.group]
            if self._request.weights is not None:
                weighed += [2 * self._rows.group]
                weighed[1][known] += outliers.unusual(values[known], self._rows.group[known])
            checks = self._arithmetic.checks(numbers, weighed)
            kept = self._withholding.settle(known, tables, checks)
        self._left_out[number] = self._bound(known, kept)
        shown = np.full(len(values), np.nan)
        shown[kept] = values[kept]
        return shown

    def _bins(self, index: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """What lies below the bins and what lies above them are cells too."""
        values = self._rows.factors[0]
        levels = np.where(values > edges[-1], len(edges), bin_numbers(values, edges) + 1)
        kept = self._hiding(0, index, levels, len(edges) + 1)
        self._hidden[0] = self._hidden[0][1:-1]
        return kept

    def _hiding(self, number: int, index: np.ndarray, levels: np.ndarray, count: int) -> np.ndarray:
        """Settles a table of counts, whose hidden levels are one cell."""
        groups, is_histogram = self._rows.group, self._request.statistic == "histogram"
        value, near = self._request.factors[number].value, np.zeros(count, bool)
        is_column = isinstance(value, list) and value[0] == "column"
        kind = -self._withholding.secret.number(value) if is_column else 0

        def tables(some: np.ndarray) -> list[Cells]:
            hidden = self._hidden_levels(some, groups[some], levels[some], near)
            sizes = np.bincount(levels[some], minlength=count) * ~hidden

            def hide(among: np.ndarray) -> None:
                shown = among[among < count] if (among < count).any() else np.flatnonzero(sizes)
                near[shown[sizes[shown].argmin()]] = True

            merged = np.where(hidden[levels[some]], count, levels[some])
            return [Cells(groups[some], merged, ordered=is_histogram, kind=kind, hide=hide)]

        settle = self._settle if is_histogram else self._withholding.settle
        kept = settle(index, tables, self._arithmetic.checks([], [groups * count + levels]))
        self._hidden[number] = self._hidden_levels(kept, groups[kept], levels[kept], near)
        return kept

    def _hidden_levels(
        self, index: np.ndarray, groups: np.ndarray, levels: np.ndarray, near: np.ndarray
    ) -> np.ndarray:
        """Those that are `near` or have a small cell, and enough others to keep that from totals.

        They are hidden in every group, or the level's own total would give the cell away. Empty
        levels go with them, or it would show in which levels the few people are.
        """
        people_in, size, count = self._withholding.people_in, self._request.groups, len(near)
        people = people_in(index, groups * count + levels, size * count).reshape(size, count)
        hidden = near | ((people > 0) & (people < self._least)).any(0)
        if hidden.any():
            hidden |= ~people.any(0)
            behind = people_in(index[hidden[levels]], groups[hidden[levels]], size)
            for own in people[(behind > 0) & (behind < self._least)]:
                if own[hidden].max() < self._least and own[~hidden].any():
                    hidden[np.where(hidden | (own == 0), np.inf, people.sum(0)).argmin()] = True
        return hidden

    def _curves(self, index: np.ndarray) -> np.ndarray:
        curves = self._rows.curves(self._request)
        parts = self._arithmetic.parts_of_time(index) + self._arithmetic.weights([curves], index)
        rule = self._least, self._withholding.secret

        def tables(some: np.ndarray) -> Iterator[Cells]:
            events, _ = grouping.followed(self._rows[some], curves[some], *rule)
            yield Cells(curves[some], events, outcomes=[1])
            yield from self._arithmetic.tables(parts, some)

        times = [self._request.outcome, self._request.entry]
        numbers = [*(Number(each, curves) for each in times if each is not None), *parts]
        sides = [2 * curves + self._rows.event.astype(int)]
        return self._settle(index, tables, self._arithmetic.checks(numbers, sides))

    def _settle(
        self, index: np.ndarray, tables_of: TablesOf, checks: Sequence[Check]
    ) -> np.ndarray:
        """For the rows of the whole question, which are also compared by their values."""
        withholding, question = self._withholding, self._request.question
        contents = withholding.secret.entries(*[content_ids(self._rows)] * 2)
        again = withholding.secret.number([question, self._clients])

        def tables(some: np.ndarray) -> Iterator[Cells]:
            whole, entries = Cells(self._everyone[some], self._everyone[some]), contents[:, some]
            for cells in itertools.chain(filter(_divides, tables_of(some)), [whole]):
                yield cells
                if cells.kind <= 0:  # A change to a file may correct a row, or move all the others.
                    yield cells._replace(kind=again, entries=entries)

        return withholding.settle(index, tables, checks)

    def _bound(self, before: np.ndarray, after: np.ndarray) -> int:
        """More than the people who were withheld. Their very number would undo that."""
        count = self._withholding.count(np.setdiff1d(before, after, assume_unique=True))
        return count and (count // (2 * self._least) + 1) * 2 * self._least


def _divides(cells: Cells) -> bool:
    """Whether a table says more than that everybody is in it."""
    return bool(cells.kind or cells.hide or cells.groups.any() or cells.levels.any())
