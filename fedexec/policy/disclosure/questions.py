"""Decides on a question: which figures each statistic lets out, and so whom the site withholds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.policy.disclosure import grouping, outliers
from fedexec.policy.disclosure.memory import content_ids
from fedexec.policy.disclosure.withholding import Cells, Check, TablesOf, Withholding
from fedexec.policy.rules import refusal
from fedexec.site_stats import survival
from fedexec.site_stats.columns import bin_numbers
from fedexec.site_stats.expressions import (
    CONDITIONS,
    Expression,
    columns_in,
    operators_in,
    value_of,
)
from fedexec.site_stats.request import MAX_TERMS, MODELS, Product, Request
from fedexec.site_stats.rows import Rows
from fedexec.site_stats.steps import Header

PEOPLE_PER_TERM = 3
MOST_PARTS = 1000
_COMPARING = set(CONDITIONS) - {"and", "or", "not", "missing"}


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


class _Number(NamedTuple):
    """An expression that is summed within `groups`, unless it is only part of a prediction."""

    value: Expression
    groups: np.ndarray
    is_outcome: bool = False
    in_prediction: bool = False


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
        self._few = outliers.Few(withholding.least, withholding.most_rows)
        self._everyone = np.zeros(len(rows), int)
        self._curve = rows.curves(request)
        self._hidden: dict[int, np.ndarray] = {}
        self._left_out: dict[int, int] = {}
        self._is_weighted = request.weights is not None

    def decide(self, cohort_rows: int, parameters: np.ndarray) -> Verdict:
        """Raises `PolicyError` for an expression that is built to single people out."""
        request, withholding = self._request, self._withholding
        everyone, rule = np.arange(len(self._rows)), (self._few, withholding.secret)
        grouped, run = None, 0
        if request.statistic in ("describe", "features"):
            groups = self._rows.group
            weights = self._weights([groups], everyone)

            def tables(some: np.ndarray) -> list[Cells]:
                return [Cells(groups[some], self._everyone[some]), *self._tables(weights, some)]

            index = self._settle(everyone, tables, self._checks(weights, [groups]))
            factors = [self._column(i, index, weights) for i in range(len(request.factors))]
            rows = dataclasses.replace(self._rows, factors=factors, columns={})[index]
            if request.statistic == "describe":
                grouped, run = grouping.for_quartiles(rows, request, *rule)
        elif request.statistic == "histogram":
            rows = self._kept(index := self._bins(everyone, parameters))
        elif request.statistic in MODELS or request.step == "own_log_rank":
            rows = self._kept(index := self._model(everyone))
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
        return Verdict(rows, header, self._few, grouped, self._hidden, self._left_out, run, groups)

    def _kept(self, index: np.ndarray) -> Rows:
        return dataclasses.replace(self._rows, columns={})[self._chosen(index)]

    def _chosen(self, index: np.ndarray) -> np.ndarray | slice:
        """Mostly it is everybody, and then nothing need be copied."""
        return index if len(index) < len(self._rows) else slice(None)

    def _column(self, number: int, index: np.ndarray, weights: list[_Number]) -> np.ndarray:
        """One factor of a table, from which the site withholds without touching the others."""
        factor, values = self._request.factors[number], self._rows.factors[number]
        known = index[~np.isnan(values[index])]
        if factor.category and self._request.statistic == "features":
            kept = known = known[:0]  # Only numbers are scaled, so nothing about a level leaves.
        elif factor.category:
            levels = np.nan_to_num(values).astype(int)
            kept = self._hiding(number, known, levels, self._request.levels(factor.value))
        else:
            numbers = self._with_parts([_Number(factor.value, self._rows.group, True)], known)
            numbers += weights * (len(known) < len(index))  # Otherwise they are settled.
            summed = [number for number in numbers if not number.in_prediction]
            tables = functools.partial(self._tables, summed)
            weighed = [self._rows.group]
            if self._is_weighted:
                weighed += [2 * self._rows.group]
                weighed[1][known] += outliers.unusual(values[known], self._rows.group[known])
            kept = self._withholding.settle(known, tables, self._checks(numbers, weighed))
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
        kept = settle(index, tables, self._checks([], [groups * count + levels]))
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
        parts = self._parts_of_time(index) + self._weights([self._curve], index)
        rule = self._least, self._withholding.secret

        def tables(some: np.ndarray) -> Iterator[Cells]:
            events, _ = grouping.followed(self._rows[some], self._curve[some], *rule)
            yield Cells(self._curve[some], events, outcomes=[1])
            yield from self._tables(parts, some)

        times = [self._request.outcome, self._request.entry]
        numbers = [*(_Number(each, self._curve) for each in times if each is not None), *parts]
        sides = [2 * self._curve + self._rows.event.astype(int)]
        return self._settle(index, tables, self._checks(numbers, sides))

    def _model(self, index: np.ndarray) -> np.ndarray:
        """Also a log-rank test by client, which like Cox's model sends nothing about any time."""
        rows, request = self._rows, self._request
        divided = [term_cells(rows, request, term) for term in request.terms]
        numbers = [
            _Number(functools.reduce(lambda a, b: ["*", a, b], values), groups)
            for term, groups in zip(request.terms, divided)
            if (values := [f.value for i in term if not (f := request.factors[i]).category])
        ]
        slopes = list(numbers)
        # Where a number has a slope in each cell, its sum over that cell's cases leaves.
        sloped = [self._everyone, *(number.groups for number in numbers if number.groups.any())]
        if request.statistic == "glm":
            numbers += [_Number(request.outcome, groups, True) for groups in sloped]
            numbers += [_Number(request.offset, self._everyone)]
        numbers = self._with_parts(numbers, index)
        if request.event is not None:
            numbers += self._parts_of_time(index)
        weighed = [self._everyone, *filter(np.any, divided)]
        numbers += self._weights(weighed, index)
        if self._is_weighted and request.event is not None:
            weighed += [rows.event.astype(int)]
        elif self._is_weighted:  # A sum over the cases leaves, and one of logarithms.
            weighed += [outliers.unusual(rows.outcome, self._everyone)]
            numbers += [_Number(["log", request.weights], self._everyone)] * (
                request.family == "gaussian"
            )
        events, repeats = map(self._withholding.secret.number, ("events", "repeats"))
        # A model is clustered if anybody has several rows, so this site need not wait to be told.
        has_repeats = self._withholding.count(index) < len(index)
        is_robust = request.statistic in MODELS and (request.robust or has_repeats)

        def tables(some: np.ndarray) -> Iterator[Cells]:
            nobody = self._everyone[some]
            yield Cells(nobody, rows.group[some])
            yield from (Cells(nobody, groups[some]) for groups in divided if groups.any())
            yield from self._tables(numbers, some)
            # No total of the events leaves, to set beside other sets'.
            for groups in sloped if request.event is not None else ():
                yield Cells(groups[some], rows.event[some].astype(int) - 1, [0], kind=events)
            if is_robust:  # Clustered errors less plain ones are about those with several rows.
                several = pd.Series(rows.people[some]).duplicated(keep=False).to_numpy()
                yield Cells(nobody, several - 1, kind=repeats)
            if request.random:  # Each client has a part, and only those of one size blend.
                clients = rows.client[some]
                sizes = self._withholding.people_in(some, clients)[clients]
                yield Cells(nobody, np.where(sizes < self._least, sizes, self._least + clients))

        def compared(some: np.ndarray) -> tuple[str, np.ndarray]:
            """Strata and entries can leave all but a few events alone in their risk sets."""
            count = self._withholding.count(some[survival.compared(self._kept(some), request)])
            return "few_outcomes", np.full(len(some), 0 < count < self._least)

        def pairs(some: np.ndarray) -> tuple[str, np.ndarray]:
            cells = [groups[some] for groups in divided if groups.any()]
            sums = (outliers.unusual(self._values(n.value, some), n.groups[some]) for n in slopes)
            cells += [levels - 1 for levels in sums if levels.any()]
            least = self._least if is_robust or self._is_weighted else 2
            return "small_group", outliers.by_pairs(cells, rows.people[some], least)

        def terms(some: np.ndarray) -> tuple[str, np.ndarray]:
            design = [
                _product_at(rows, request, term, row)
                for term, groups in zip(request.terms, divided)
                for row in some[np.unique(groups[some], return_index=True)[1]]
            ]
            if len(design) <= 2 * MAX_TERMS:
                alone, rank = outliers.by_terms(self._kept(some), design, self._few)
                if self._withholding.count(some) >= PEOPLE_PER_TERM * rank:
                    return "stands_out", alone
            return "many_terms", np.ones(len(some), bool)

        checks = [*self._checks(numbers, weighed), terms]
        # The information has the prediction of someone who is alone in two cells. If that rests on
        # only one number, it gives their value.
        inputs = columns_in([request.offset, *(number.value for number in slopes)])
        shows_value = request.family != "gaussian" and len(inputs) == 1
        checks += [pairs] * (is_robust or self._is_weighted or shows_value)
        checks += [compared] * bool(request.strata or request.by_client or request.entry)
        return self._settle(index, tables, checks)

    def _settle(
        self,
        index: np.ndarray,
        tables_of: TablesOf,
        checks: Sequence[Check] = (),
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

    def _with_parts(self, numbers: Sequence[_Number], index: np.ndarray) -> list[_Number]:
        numbers = [number for number in numbers if columns_in([number.value])]
        return [*numbers, *self._parts(numbers, index)]

    def _weights(self, divisions: Sequence[np.ndarray], index: np.ndarray) -> list[_Number]:
        """The weights and their parts, within the groups of each division."""
        if not self._is_weighted:
            return []
        return self._with_parts([_Number(self._request.weights, each) for each in divisions], index)

    def _parts_of_time(self, index: np.ndarray) -> list[_Number]:
        follow_up = self._request.outcome, self._request.event, self._request.entry or 0
        return self._parts([_Number(value, self._everyone) for value in follow_up], index)

    def _parts(self, numbers: Sequence[_Number], index: np.ndarray) -> list[_Number]:
        """A sum that hides one small part beside a large one would pass as a whole.

        A prediction's parts are a model's terms, and are checked as that model's were: undivided.
        """
        found = {}
        for value, groups, *_ in numbers:
            is_prediction = _is_prediction(value)
            groups = self._everyone if is_prediction else groups
            for part in parts_of(value):
                key = json.dumps(part), id(groups), is_prediction
                found[key] = _Number(part, groups, in_prediction=is_prediction)
        if len({key[0] for key in found}) > MOST_PARTS or len(found) > 10 * MOST_PARTS:
            raise refusal("min_people", f"a question's arithmetic may have {MOST_PARTS:,} parts")
        # A rare level in a prediction, or a rare gap, is nobody's design. Its people are withheld.
        conditions = [
            part
            for part, *_, in_prediction in found.values()
            if not in_prediction and part[0] in CONDITIONS and operators_in(part) & _COMPARING
        ]
        for condition in conditions if self._withholding.count(index) >= self._least else ():
            people = self._withholding.people_in(index, self._values(condition, index).astype(int))
            if ((people > 0) & (people < self._least)).any():
                raise refusal(
                    "min_people",
                    f"in {self._request.statistic}, a condition on "
                    f"{' and '.join(columns_in([condition]))} inside some arithmetic singles out "
                    f"fewer than {self._least} people at this site. Widen it, or make it a term of "
                    "its own",
                )
        return list(found.values())

    def _tables(self, numbers: Sequence[_Number], index: np.ndarray) -> Iterator[Cells]:
        """Where most people have one value, a sum is about the others."""
        # Two predictions can single somebody out only by their difference on the same rows.
        same_rows, plain = self._withholding.secret.number(["predictions", len(index)]), set()
        for value, groups, is_outcome, in_prediction in numbers:
            own, key = groups[self._chosen(index)], (id(groups), is_outcome, in_prediction)
            levels = outliers.unusual(values := self._values(value, index), own)
            if levels.any() or key not in plain:  # Most numbers only repeat their groups.
                yield Cells(own, levels, [0, 1] * is_outcome, kind=same_rows * in_prediction)
            if not levels.any():
                plain.add(key)
            # Weights that all but leave many out are a condition like any other.
            is_weight = value is self._request.weights
            if is_weight and (slight := outliers.slight(values, own)).sum() * 4 > len(index):
                yield Cells(own, -1 * slight)

    def _checks(self, numbers: Sequence[_Number], weighed: Sequence[np.ndarray]) -> list[Check]:
        """That nobody stands out by a number, or by weight within the groups of `weighed`."""

        def by_weight(index: np.ndarray) -> tuple[str, np.ndarray]:
            weights, people = self._rows.weight[index], self._rows.people[index]
            found = [
                outliers.by_weight(weights, each[index], people, self._few) for each in weighed
            ]
            return "outweighs", np.any(found, axis=0)

        def by_rare_weight(index: np.ndarray) -> tuple[str, np.ndarray]:
            """Where most of a group have one weight, its weighted sums tell of the others."""
            weights, found = self._request.weights, np.zeros(len(index), bool)
            for part in [weights, *([] if _is_prediction(weights) else parts_of(weights))]:
                values = self._values(part, index)
                for groups in (each[index] for each in weighed):
                    rare = outliers.unusual(values, groups)
                    found |= (rare > 0) & self._withholding.are_few(index, 2 * groups + rare)
            return "small_group", found

        def by_value(index: np.ndarray) -> tuple[str, np.ndarray]:
            found, people = np.zeros(len(index), bool), self._rows.people[index]
            for value, groups, is_outcome, in_prediction in numbers:
                values = self._values(value, index)
                if in_prediction and self._is_weighted and "exp" in operators_in(value):
                    # Long odds show nothing where the weights cap them, as those for overlap do.
                    values = np.minimum(values, self._rows.weight[index].max())
                weights = self._rows.weight[index] if is_outcome and self._is_weighted else None
                found |= outliers.by_value(values, groups[index], people, self._few, weights)
            return "stands_out", found

        return [by_weight, by_rare_weight, by_value] if self._is_weighted else [by_value]

    def _values(self, expression: Expression, index: np.ndarray) -> np.ndarray:
        return value_of(expression, self._rows.columns, len(self._rows))[self._chosen(index)]

    def _bound(self, before: np.ndarray, after: np.ndarray) -> int:
        """More than the people who were withheld. Their very number would undo that."""
        count = self._withholding.count(np.setdiff1d(before, after, assume_unique=True))
        return count and (count // (2 * self._least) + 1) * 2 * self._least


def _divides(cells: Cells) -> bool:
    """Whether a table says more than that everybody is in it."""
    return bool(cells.kind or cells.hide or cells.groups.any() or cells.levels.any())


def _is_prediction(expression: Expression) -> bool:
    """Whether it rests on a fitted model, as a score and a propensity weight do."""
    return "linear" in operators_in(expression)


def parts_of(expression: Expression) -> Iterator[Expression]:
    """Those that vary. Of a condition only the result matters, so it has none."""
    if isinstance(expression, list) and expression[0] == "if":
        _, test, *branches = expression
        if columns_in([test]):
            yield test
        for taken, branch in zip((test, ["not", test]), branches):
            for part in filter(lambda part: columns_in([part]), (branch, *parts_of(branch))):
                # In the other branch's rows it may have no value.
                yield ["and", taken, part] if part[0] in CONDITIONS else ["if", taken, part, 0]
    elif isinstance(expression, list) and expression[0] not in ("column", *CONDITIONS):
        for part in expression[1:]:
            if columns_in([part]):
                yield part
                yield from parts_of(part)
        if expression[0] in ("/", "//") and columns_in([expression[2]]):
            yield ["/", 1, expression[2]]  # What the other part is multiplied by.


def term_cells(rows: Rows, request: Request, term: Sequence[int]) -> np.ndarray:
    """A number for each row, which stands for its levels of the term's categories."""
    numbers = np.zeros(len(rows), int)
    for index in term:
        if request.factors[index].category:
            levels, names = pd.factorize(rows.factors[index])
            numbers = pd.factorize(numbers * len(names) + levels)[0]
    return numbers


def _product_at(rows: Rows, request: Request, term: Sequence[int], row: int) -> Product:
    return [(i, rows.factors[i][row] if request.factors[i].category else None) for i in term]
