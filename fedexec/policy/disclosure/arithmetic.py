"""The numbers that a question sums up, and their parts: none may rest on a few people."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedexec.policy.disclosure import outliers
from fedexec.policy.disclosure.withholding import Cells, Check, Withholding
from fedexec.policy.rules import refusal
from fedexec.site_stats.expressions import (
    CONDITIONS,
    Expression,
    columns_in,
    operators_in,
    value_of,
)
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows

MOST_PARTS = 1000
_COMPARING = set(CONDITIONS) - {"and", "or", "not", "missing"}


class Number(NamedTuple):
    """An expression that is summed within `groups`, unless it is only part of a prediction."""

    value: Expression
    groups: np.ndarray
    is_outcome: bool = False
    in_prediction: bool = False


class Arithmetic:
    """Of one question. Raises `PolicyError` for an expression that is built to single people out.

    Attributes:
        everyone: Each row's group, where there is only one.
    """

    def __init__(self, request: Request, rows: Rows, withholding: Withholding) -> None:
        self._request, self._rows, self._withholding = request, rows, withholding
        self._is_weighted = request.weights is not None
        self.everyone = np.zeros(len(rows), int)

    def with_parts(self, numbers: Sequence[Number], index: np.ndarray) -> list[Number]:
        numbers = [number for number in numbers if columns_in([number.value])]
        return [*numbers, *self._parts(numbers, index)]

    def weights(self, divisions: Sequence[np.ndarray], index: np.ndarray) -> list[Number]:
        """The weights and their parts, within the groups of each division."""
        if not self._is_weighted:
            return []
        return self.with_parts([Number(self._request.weights, each) for each in divisions], index)

    def parts_of_time(self, index: np.ndarray) -> list[Number]:
        follow_up = self._request.outcome, self._request.event, self._request.entry or 0
        return self._parts([Number(value, self.everyone) for value in follow_up], index)

    def _parts(self, numbers: Sequence[Number], index: np.ndarray) -> list[Number]:
        """A sum that hides one small part beside a large one would pass as a whole.

        A prediction's parts are a model's terms, and are checked as that model's were: undivided.
        """
        found = {}
        for value, groups, *_ in numbers:
            is_prediction = _is_prediction(value)
            groups = self.everyone if is_prediction else groups
            for part in parts_of(value):
                key = json.dumps(part), id(groups), is_prediction
                found[key] = Number(part, groups, in_prediction=is_prediction)
        if len({key[0] for key in found}) > MOST_PARTS or len(found) > 10 * MOST_PARTS:
            raise refusal("min_people", f"a question's arithmetic may have {MOST_PARTS:,} parts")
        self._refuse_rare_conditions(found.values(), index)
        return list(found.values())

    def _refuse_rare_conditions(self, parts: Iterable[Number], index: np.ndarray) -> None:
        least = self._withholding.least
        # A rare level in a prediction, or a rare gap, is nobody's design. Its people are withheld.
        conditions = [
            part
            for part, *_, in_prediction in parts
            if not in_prediction and part[0] in CONDITIONS and operators_in(part) & _COMPARING
        ]
        for condition in conditions if self._withholding.count(index) >= least else ():
            people = self._withholding.people_in(index, self.values(condition, index).astype(int))
            if ((people > 0) & (people < least)).any():
                raise refusal(
                    "min_people",
                    f"in {self._request.statistic}, a condition on "
                    f"{' and '.join(columns_in([condition]))} inside some arithmetic singles out "
                    f"fewer than {least} people at this site. Widen it, or make it a term of "
                    "its own",
                )

    def tables(self, numbers: Sequence[Number], index: np.ndarray) -> Iterator[Cells]:
        """Where most people have one value, a sum is about the others."""
        # Two predictions can single somebody out only by their difference on the same rows.
        same_rows, plain = self._withholding.secret.number(["predictions", len(index)]), set()
        for value, groups, is_outcome, in_prediction in numbers:
            own, key = groups[self.chosen(index)], (id(groups), is_outcome, in_prediction)
            levels = outliers.unusual(values := self.values(value, index), own)
            if levels.any() or key not in plain:  # Most numbers only repeat their groups.
                yield Cells(own, levels, [0, 1] * is_outcome, kind=same_rows * in_prediction)
            if not levels.any():
                plain.add(key)
            # Weights that all but leave many out are a condition like any other.
            is_weight = value is self._request.weights
            if is_weight and (slight := outliers.slight(values, own)).sum() * 4 > len(index):
                yield Cells(own, -1 * slight)

    def checks(self, numbers: Sequence[Number], weighed: Sequence[np.ndarray]) -> list[Check]:
        """That nobody stands out by a number, or by weight within the groups of `weighed`."""

        def by_weight(index: np.ndarray) -> tuple[str, np.ndarray]:
            weights, people = self._rows.weight[index], self._rows.people[index]
            found = [
                outliers.by_weight(weights, each[index], people, self._withholding.few)
                for each in weighed
            ]
            return "outweighs", np.any(found, axis=0)

        def by_rare_weight(index: np.ndarray) -> tuple[str, np.ndarray]:
            """Where most of a group have one weight, its weighted sums tell of the others."""
            weights, found = self._request.weights, np.zeros(len(index), bool)
            for part in [weights, *([] if _is_prediction(weights) else parts_of(weights))]:
                values = self.values(part, index)
                for groups in (each[index] for each in weighed):
                    rare = outliers.unusual(values, groups)
                    found |= (rare > 0) & self._withholding.are_few(index, 2 * groups + rare)
            return "small_group", found

        def by_value(index: np.ndarray) -> tuple[str, np.ndarray]:
            found, people = np.zeros(len(index), bool), self._rows.people[index]
            for value, groups, is_outcome, in_prediction in numbers:
                values = self.values(value, index)
                if in_prediction and self._is_weighted and "exp" in operators_in(value):
                    # Long odds show nothing where the weights cap them, as those for overlap do.
                    values = np.minimum(values, self._rows.weight[index].max())
                weights = self._rows.weight[index] if is_outcome and self._is_weighted else None
                found |= outliers.by_value(
                    values, groups[index], people, self._withholding.few, weights
                )
            return "stands_out", found

        return [by_weight, by_rare_weight, by_value] if self._is_weighted else [by_value]

    def values(self, expression: Expression, index: np.ndarray) -> np.ndarray:
        return value_of(expression, self._rows.columns, len(self._rows))[self.chosen(index)]

    def chosen(self, index: np.ndarray) -> np.ndarray | slice:
        """Mostly it is everybody, and then nothing need be copied."""
        return index if len(index) < len(self._rows) else slice(None)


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
