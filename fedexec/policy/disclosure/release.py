"""Answers a step of a statistic for a whole site, from the rows that it does not withhold."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedexec.limits import Limits
from fedexec.policy.counting import people_in, people_in_cells
from fedexec.policy.disclosure import grouping, outliers
from fedexec.policy.disclosure.arithmetic import parts_of
from fedexec.policy.disclosure.memory import Memory, Secret, Sketches, numbered
from fedexec.policy.disclosure.models import term_cells
from fedexec.policy.disclosure.questions import Question, Verdict
from fedexec.policy.disclosure.withholding import Withholding
from fedexec.policy.rules import refusal
from fedexec.site_stats import pooling
from fedexec.site_stats.columns import Sums
from fedexec.site_stats.expressions import Expression, columns_in, value_of
from fedexec.site_stats.request import MODELS, Request
from fedexec.site_stats.rows import Rows, Selection
from fedexec.site_stats.service import Answer
from fedexec.site_stats.steps import REASONS, Header, Marks, step_of


class Disclosure:
    """One worker's. Its methods raise `PolicyError`.

    Args:
        names_people: Whether a person is more than a row's place in a table.
    """

    def __init__(
        self, state_dir: str | None, limits: Limits, names_people: Callable[[], bool] = lambda: True
    ) -> None:
        self._names_people = names_people
        self._memory: Memory[Verdict] = Memory(state_dir, limits)
        self._versions_key = secrets.token_bytes(32)

    def release(
        self, answers: Sequence[Answer], researcher: str | None, least: int | None
    ) -> tuple[np.ndarray, list[str]]:
        """Returns what takes the place of the answers' sum, and what it withholds, for the log."""
        # So that no digit depends on which client was ready first.
        asked, by_id = len(answers), {answer.client_id: answer for answer in answers}
        answers = [by_id[client_id] for client_id in sorted(by_id)]
        request, parameters = answers[0].request, pooling.parameters_of(answers)
        step = step_of(request)
        if least is None:
            rows = pooling.rows_of(answers)
            header = Header(sum(each.selection.in_cohort.sum() for each in answers), len(rows))
            header = pooling.with_rows(header, rows, answers, self._versions_key)
            header = pooling.with_sides(header, answers, 1)
            return step.pack(header, self._run(rows, answers, parameters, 1)), []
        if len(answers) < asked:
            raise refusal("min_people", "a statistic must ask each client once")
        if request.step == "carried" or (request.statistic in MODELS and request.is_by_time):
            reason = f"{request.statistic} may not have sums for each time of an event, or score"
            raise refusal("min_people", reason)
        if request.statistic == "features":
            self.check_features(answers, least)
        verdict = self._verdict(answers, researcher, least)
        rows = verdict.rows
        header = pooling.with_sides(verdict.header, answers, least)
        if request.step in ("ranks", "event_times", "at_times"):
            rows = verdict.grouped
        elif request.step in ("glm", "laplace", "responses", "own_cox", "scores"):
            cells = filter(np.any, (term_cells(rows, request, term) for term in request.terms))
            if outliers.weight_on_few(rows, request, parameters, cells, verdict.few):
                rows, header = rows[:0], header._replace(concentrated=1)
            if request.step == "responses":
                rows, is_pooled = grouping.with_responses(rows, request, parameters, least)
                header = header._replace(grouped=is_pooled)
        result = self._run(rows, answers, parameters, least)
        marks = _marks(verdict, request, step.marks)
        if request.step == "bins":
            result[marks.hidden[0] > 0] = 0
        elif request.step == "sums":
            result[marks.hidden > 0, Sums._fields.index("unweighted") :] = 0
        told = [name for name in (*REASONS, "grouped", "concentrated") if getattr(header, name)]
        told += ["everyone"] * bool(told and not len(verdict.rows))
        hides = any(map(np.any, verdict.hidden.values()))
        return step.pack(header, result, marks), ["small_cell"] * hides + told

    def _run(
        self, rows: Rows, answers: Sequence[Answer], parameters: np.ndarray, least: int
    ) -> np.ndarray:
        if (request := answers[0].request).step == "versions":
            return pooling.client_versions(answers, least, self._memory.secret().number)
        return step_of(request).run(rows, request, parameters)

    def check_features(self, answers: Sequence[Answer], least: int) -> None:
        """Refuses training on a feature that only a few people have: its update would be theirs."""
        asked: dict[str, list[Answer]] = {}
        for answer in answers:
            if not answer.request.held_out:
                asked.setdefault(answer.request.question, []).append(answer)
        for alike in asked.values():
            rows = Rows.join([answer.selection.rows for answer in alike])
            for part in _rare_parts(rows, alike[0].request, least):
                raise refusal(
                    "min_people",
                    f"among the features, {' and '.join(columns_in([part]))} has a level or a "
                    f"value of fewer than {least} people at this site. Leave it out, or leave "
                    "those people out with where=",
                )

    def _verdict(self, answers: Sequence[Answer], researcher: str | None, least: int) -> Verdict:
        request, clients = answers[0].request, [answer.client_id for answer in answers]
        edges = pooling.parameters_of(answers) if request.step == "bins" else np.empty(0)
        selections = [answer.selection for answer in answers]
        places = [each.rows.group[:1].tolist() for each in selections if request.each_client]
        # With repeats, a model is judged as clustered from its first step, and so only once.
        people = [each.rows.people for each in selections]
        is_stricter = request.robust and people_in(*people) == sum(map(len, people))
        asked = [
            request.question,
            request.step == "own_log_rank" or is_stricter,
            edges.tolist(),
            least,
            clients,
            *places,
            *map(pooling.contents, selections),
        ]

        def decide(secret: Secret, known: Sketches) -> Verdict:
            rows = pooling.rows_of(answers)
            people = _of_cohort(selections, [each.everyone for each in selections])
            ids = _of_cohort(selections, [numbered(each.everyone) for each in selections])
            if request.table is not None and not self._names_people():
                own = np.uint64(secret.number(["rows", request.table]))
                people, ids = people ^ own, ids ^ own
            withholding = Withholding(people, ids, least, secret, known, request.table)
            found = Question(request, rows, withholding, clients).decide(len(people), edges)
            found.header = pooling.with_rows(found.header, found.rows, answers, self._versions_key)
            return found

        return self._memory.answer(
            researcher, hashlib.sha256(repr(asked).encode()).digest(), decide
        )


def _marks(verdict: Verdict, request: Request, shape: tuple[int, int]) -> Marks:
    marks = Marks.blank(shape)
    marks.left_out[:], marks.run[:] = verdict.header.left_out, verdict.run
    if request.step == "bins":
        marks.hidden[:] = verdict.hidden[0]
    elif request.step == "sums" and verdict.left_out:
        for place, product in enumerate(request.values):
            for factor, level in product:
                hidden = factor in verdict.hidden and verdict.hidden[factor][int(level or 0)]
                marks.hidden[:, place], marks.alone[:, place] = hidden, verdict.left_out[factor]
    if request.each_client:  # The others are other sites'.
        for each in marks:
            each[~np.isin(np.arange(len(each)), verdict.groups)] = 0
    return marks


def _of_cohort(selections: Sequence[Selection], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """From an array for each whole table: the rows that are used, and then the cohort's others."""
    pairs = list(zip(selections, arrays))
    unused = [array[each.in_cohort & ~each.used] for each, array in pairs]
    return np.concatenate([*(array[each.used] for each, array in pairs), *unused])


def _rare_parts(rows: Rows, request: Request, least: int) -> Iterator[Expression]:
    for factor in request.factors:
        for part in (factor.value, *parts_of(factor.value)):
            values = value_of(part, rows.columns, len(rows))
            values, people = values[known := ~np.isnan(values)], rows.people[known]
            cells = values if factor.category else outliers.unusual(values, 0 * values)
            if (people_in_cells(cells, people) < least).any():
                yield part
