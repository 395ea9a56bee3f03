"""The steps of the statistics: what each takes, and how its answer is laid out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedexec.errors import ArgumentError
from fedexec.site_stats import columns, concordance, cox, distinct, glm, mixed, residuals, survival
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows

MAX_RESULT = 2**25
REASONS = ("small_group", "few_outcomes", "stands_out", "outweighs", "near_answer", "many_terms")


class Header(NamedTuple):
    """How every answer begins. Each field is summed over the sites.

    Attributes:
        rows: How many the cohort has.
        used: How many of those the answer rests on.
        version: A keyed digest of those.
        repeats: Whether anybody has several of them, in a way that the statistic must allow for.
        censored: Whether any had no event.
        ended: Whether any had it.
        lost_censored: Whether any without a known event lack that, or a duration.
        lost_ended: Whether any with an event lack a duration.
        lopsided: Whether this site alone loses all of either side, or most lack only the event.
        guarded: Whether the site has `min_people`. The rest is 0 unless it does.
        least: Its `min_people`.
        left_out: The site withheld fewer people than this, for the `REASONS` that follow.
        uncounted: Whether `rows` is withheld, and only repeats `used`.
        grouped: Whether times or quartiles come from groups of people.
        concentrated: Whether this Newton step is withheld, since a few people carry its weight.
        weight: That of the rows that are used.
        weight_squares: The sum of their weights' squares.
    """

    rows: int = 0
    used: int = 0
    version: int = 0
    repeats: int = 0
    censored: int = 0
    ended: int = 0
    lost_censored: int = 0
    lost_ended: int = 0
    lopsided: int = 0
    guarded: int = 0
    least: int = 0
    left_out: int = 0
    small_group: int = 0
    few_outcomes: int = 0
    stands_out: int = 0
    outweighs: int = 0
    near_answer: int = 0
    many_terms: int = 0
    uncounted: int = 0
    grouped: int = 0
    concentrated: int = 0
    weight: float = 0.0
    weight_squares: float = 0.0


class Marks(NamedTuple):
    """How an answer ends. Each has a number for each group, and each of its values or bins.

    Attributes:
        hidden: Whether a site withheld that figure.
        alone: A bound on the people who were withheld from that value alone.
        left_out: The same for those who were withheld from all of them.
        run: Over how many people's values a site's grouping may have moved one, or 0.
    """

    hidden: np.ndarray
    alone: np.ndarray
    left_out: np.ndarray
    run: np.ndarray

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Marks:
        return cls(*np.zeros((len(cls._fields), *shape)))


class Step(NamedTuple):
    """An answer has a `Header`, a result of this `shape`, and `Marks` of the shape `marks`."""

    function: Callable[[Rows, Request, np.ndarray], np.ndarray]
    parameters: int
    shape: tuple[int, ...]
    marks: tuple[int, int] = (0, 0)

    @property
    def size(self) -> int:
        marks = len(Marks._fields) * math.prod(self.marks)
        return len(Header._fields) + math.prod(self.shape) + marks

    def run(self, rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # A Newton step may overshoot, and is then taken back.
            return self.function(rows, request, parameters).reshape(self.shape)

    def pack(self, header: Header, result: np.ndarray, marks: Marks | None = None) -> np.ndarray:
        ending = np.ravel(marks or Marks.blank(self.marks))
        return np.concatenate([header, result.ravel(), ending], dtype=float)

    def unpack(self, total: np.ndarray) -> tuple[Header, np.ndarray, Marks]:
        ends = np.cumsum([len(Header._fields), math.prod(self.shape)])
        header, result, marks = np.split(total, ends)
        marks = marks.reshape(len(Marks._fields), *self.marks)
        return (
            Header._make([*map(int, header[:-2]), *header[-2:]]),
            result.reshape(self.shape),
            Marks(*marks),
        )


def step_of(request: Request) -> Step:
    """Raises `ArgumentError` if its result would be too large."""
    groups, length = request.groups, request.length
    terms = len(request.values)
    targets, table = (groups, terms, columns.TARGETS), (distinct.HASHES, length, distinct.FIELDS)
    sums, amounts = (groups, terms, len(columns.Sums._fields)), 1 if request.weights is None else 3
    # A model's steps take its centres and coefficients, and some a grid or a table after them.
    model, grid, moments = 2 * terms, 2 * length, 3 + 2 * terms + terms * (terms + 1) // 2
    own = model + grid * (request.trend == "shared")
    powers, scores = (3, 2 * terms) if request.trend else (1, terms)
    by_time = 2 * (2 + 2 * terms) * (2 if request.trend else 1)
    step = {
        "sums": Step(columns.sums, groups * terms, sums, (groups, terms)),
        "ranks": Step(columns.ranks, 2 * math.prod(targets), (*targets, length + 1)),
        "bins": Step(columns.bins, length + 1, (length,), (1, length)),
        "distinct": Step(distinct.levels, 0, table),
        "event_times": Step(concordance.event_times, 0, table),
        "at_times": Step(survival.counts, grid, (length, 2, amounts), (groups, 1)),
        "carried": Step(survival.carried, 3 * length, (length, 2)),
        "own_log_rank": Step(survival.own_log_rank, 0, (1 + groups, groups)),
        "glm": Step(glm.newton_sums, model + 1, (len(glm.Totals._fields) + terms + terms**2,)),
        "responses": Step(glm.responses, model, (3, terms)),
        "laplace": Step(mixed.laplace, model + 1, (3 + terms + (1 + terms) ** 2,)),
        "risk_sets": Step(cox.risk_sets, model + grid, (length, 2, moments)),
        "own_cox": Step(cox.own_sums, own, (powers, 1 + terms + 2 * terms**2)),
        "scores": Step(residuals.products, own, (1 + scores**2,)),
        "shared_scores": Step(
            residuals.products, model + grid + length * by_time, (1 + scores**2,)
        ),
        "own_pairs": Step(concordance.own_pairs, 0, (2,)),
        "event_scores": Step(concordance.event_scores, 2 * request.times, table),
        "shared_pairs": Step(concordance.shared_pairs, 3 * length, (length, 3)),
        # It is about whole clients and not the rows, so the site fills it in.
        "versions": Step(lambda *_: np.zeros(request.clients), 0, (request.clients,)),
    }[request.step]
    # An empty result may still take work for each of `length`.
    if (size := max(math.prod(step.shape), step.parameters, length)) > MAX_RESULT:
        advice = ', or strata="client"' * (request.statistic == "cox")
        raise ArgumentError(
            f"This {request.statistic} needs {size:,} numbers from each site, and the limit is "
            f"{MAX_RESULT:,}. Use fewer columns, groups, bins or distinct times{advice}."
        )
    return step
