"""What `min_people` means for a statistic. It looks at all of the site's clients in the call.

No refusal says how many people there are, or in which cell.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedexec.policy.counting import people_in, people_in_cells
from fedexec.policy.rules import refusal
from fedexec.site_stats import columns, distinct, survival
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows
from fedexec.site_stats.service import HEADER, Answer

PEOPLE_PER_TERM = 3
# A few people who account for this share of a value's spread are as good as singled out.
_NEARLY_ALL = 0.999

# These steps are worked out again for the whole site, so that they show no smaller group.
_COARSENED = {"ranks": columns.ranks, "intervals": survival.intervals}

_FEWER_CELLS = "Leave it out, or merge its levels"
_ADVICE = {
    "describe": "Leave it out of the cohort's columns, or use another by=",
    "histogram": "Use coarser bins, and let the outer ones reach to infinity",
    "kaplan_meier": "Pass times=, or fewer of them, to group the events into longer intervals",
    "log_rank": 'Round the duration, as in "ceil(days / 365)", or use cox with strata="client"',
    "cox": 'Pass strata="client", which shares no times',
}


def release(
    request: Request, answers: Sequence[Answer], total: np.ndarray, least: int
) -> np.ndarray:
    """Returns what may leave of the answers' `total`, or raises `PolicyError`."""
    parameters, rules = answers[0].parameters, _Rules(request, least)
    if len({answer.client_id for answer in answers}) < len(answers) or any(
        not np.array_equal(answer.parameters, parameters) for answer in answers
    ):
        raise refusal("min_people", "a statistic must ask each client once, and all the same")
    selections = [answer.selection for answer in answers]
    rows = Rows.join([selection.rows for selection in selections])
    for people in (np.concatenate([selection.cohort for selection in selections]), rows.people):
        rules.require(people, "the cohort has", "Use a wider cohort, or leave this site out")
    for index, cause in enumerate(("where=", "the holdout")):
        people = np.concatenate([selection.shut_out[index] for selection in selections])
        rules.require(people, f"{cause} leaves out", "Leave out more people, or none")
    if len(rows):
        rules.check(rows, parameters)
    if request.step in _COARSENED:
        coarse = _COARSENED[request.step](rows, request, parameters, least)
        return np.concatenate([total[:HEADER], coarse.ravel()])
    return total


class _Rules:
    def __init__(self, request: Request, least: int) -> None:
        self._request, self._least = request, least
        self._advice = _ADVICE.get(request.statistic, _FEWER_CELLS)

    def require(self, people: np.ndarray, what: str, advice: str) -> None:
        """Nobody at all is not too few."""
        if 0 < people_in(people) < self._least:
            raise self._too_few(what, advice)

    def check(self, rows: Rows, parameters: np.ndarray) -> None:
        request, step = self._request, self._request.step
        numbers = rows.group_numbers(request)
        self._cells(numbers, rows.people, f"a level of {request.group} has", _FEWER_CELLS)
        if step in ("sums", "ranks"):
            expressions = request.values * request.groups
            advice = self._advice if request.statistic == "describe" else _FEWER_CELLS
            for expression, found in zip(expressions, columns.present_values(rows, request)):
                self._spread(expression, *found, advice)
        elif step == "bins":
            numbers = columns.bin_numbers(rows.value(request.values[0]), parameters)
            self._cells(numbers, rows.people, "a bin, or what lies outside them, has", self._advice)
        elif step == "distinct":
            for expression, found in zip(request.values, distinct.listed_values(rows, request)):
                if request.event is None:
                    self._cells(*found, f"a level of {_named(expression)} has", _FEWER_CELLS)
                else:
                    self._cells(*found, "the events at one time are of", self._advice)
        elif step in ("at_times", "intervals", "risk_sets"):
            numbers = survival.cell_numbers(rows, request, parameters[-request.length :])
            what = "the events or the censorings at one time are of"
            self._cells(numbers, rows.people, what, self._advice)
        if step in ("glm", "risk_sets", "own_cox"):
            self._model(rows)

    def _cells(self, cells: np.ndarray, people: np.ndarray, what: str, advice: str) -> None:
        if (people_in_cells(cells, people) < self._least).any():
            raise self._too_few(what, advice)

    def _spread(
        self, expression: Expression, values: np.ndarray, people: np.ndarray, advice: str
    ) -> None:
        """Refuses values that are the same, or nearly, for all but a few people."""
        name = _named(expression)
        self.require(people, f"{name} is known for", advice)
        if not len(values) or (low := values.min()) == (high := values.max()):
            return
        if np.all((values == low) | (values == high)):
            self._cells(values, people, f"a level or a term of {name} singles out", advice)
            return
        squares = ((values - np.median(values)) / (high - low)) ** 2
        by_person = np.sort(np.bincount(pd.factorize(people)[0], squares))[::-1]
        if by_person[: self._least - 1].sum() >= _NEARLY_ALL * by_person.sum():
            raise self._too_few(f"a value or a term of {name} singles out", advice)

    def _model(self, rows: Rows) -> None:
        request = self._request
        if people_in(rows.people) < PEOPLE_PER_TERM * len(request.values):
            raise refusal(
                "min_people",
                f"the model's {len(request.values)} terms are too many for this site, which needs "
                f"{PEOPLE_PER_TERM} people for each. Use fewer terms",
            )
        outcome = request.outcome if request.step == "glm" else request.event
        for expression in (*request.values, request.offset, outcome):
            self._spread(expression, rows.value(expression), rows.people, _FEWER_CELLS)
        if self._least > 1 and _most_leverage(rows.matrix(request.values)) > _NEARLY_ALL:
            raise self._too_few("the terms together single out", "Use fewer terms")

    def _too_few(self, what: str, advice: str) -> Exception:
        reason = f"{what} fewer than {self._least} people at this site. {advice}"
        return refusal("min_people", f"in {self._request.statistic}, {reason}")


def _most_leverage(x: np.ndarray) -> float:
    """It is 1 if some combination of the terms is the same for all rows but one."""
    x = x - x.mean(1, keepdims=True)
    x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
    strengths, directions = np.linalg.eigh(x @ x.T)
    kept = strengths > 1e-13
    scores = (directions[:, kept] / np.sqrt(strengths[kept])).T @ x
    return 1 / x.shape[1] + (scores**2).sum(0).max()


def _named(expression: Expression) -> str:
    return " and ".join(columns_in([expression])) or "a constant"
