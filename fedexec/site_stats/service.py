"""Answers the site calls of `fedexec.stats`, each of which is one step of a statistic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec._tff import tf
from fedexec.data.site import Site
from fedexec.errors import ArgumentError, FedexecError
from fedexec.graphs.safety import reads
from fedexec.graphs.site_calls import SiteServices
from fedexec.site_stats import columns, distinct, glm, survival
from fedexec.site_stats.request import FEATURES_SERVICE, STATISTIC_SERVICE, Request
from fedexec.site_stats.rows import Rows, Selection, select

MAX_RESULT = 2**25
REASONS = ("small_group", "few_outcomes", "stands_out", "near_answer", "many_terms")


class Header(NamedTuple):
    """How every answer begins. Each field is summed over the clients and the sites.

    Attributes:
        rows: How many the cohort has.
        used: How many of those the answer rests on.
        repeats: Whether anybody has several of them.
        guarded: Whether the site has `min_people`. The rest is 0 unless it does.
        least: Its `min_people`.
        left_out: The site withheld fewer people than this, for the `REASONS` that follow.
        uncounted: Whether `rows` is withheld, and only repeats `used`.
        grouped: Whether times or quartiles come from groups of people.
        concentrated: Whether this Newton step is withheld, since a few people carry its weight.
    """

    rows: int = 0
    used: int = 0
    repeats: int = 0
    guarded: int = 0
    least: int = 0
    left_out: int = 0
    small_group: int = 0
    few_outcomes: int = 0
    stands_out: int = 0
    near_answer: int = 0
    many_terms: int = 0
    uncounted: int = 0
    grouped: int = 0
    concentrated: int = 0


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
        return Header(*map(int, header)), result.reshape(self.shape), Marks(*marks)


def step_of(request: Request) -> Step:
    """Raises `ArgumentError` if its result would be too large."""
    groups, layers, length = request.groups, request.layers, request.length
    terms = len(request.values)
    moments = 2 + terms + terms * (terms + 1) // 2
    targets, table = (groups, terms, columns.TARGETS), (distinct.HASHES, length, distinct.FIELDS)
    step = {
        "rules": Step(lambda *_: np.empty(0), 0, (0,)),
        "sums": Step(columns.sums, groups * terms, (groups, terms, 3), (groups, terms)),
        "ranks": Step(columns.ranks, 2 * math.prod(targets), (*targets, columns.PARTS + 1)),
        "bins": Step(columns.bins, length + 1, (length,), (1, length)),
        "distinct": Step(distinct.levels, 0, (sum(f.category for f in request.factors), *table)),
        "event_times": Step(distinct.event_times, 0, (1, *table)),
        "glm": Step(glm.newton_sums, 1 + 2 * terms, (1 + terms + terms**2,)),
        "at_times": Step(survival.counts, length, (layers, groups, length, 2), (groups, 1)),
        "risk_sets": Step(survival.risk_sets, 2 * terms + length, (layers, length, 2, moments)),
        "own_cox": Step(survival.own_cox, 2 * terms, (1 + terms + 2 * terms**2,)),
        "own_log_rank": Step(survival.own_log_rank, 0, (1 + groups, groups)),
    }[request.step]
    if (size := math.prod(step.shape)) > MAX_RESULT:
        advice = ', or strata="client"' * (request.statistic == "cox")
        raise ArgumentError(
            f"This {request.statistic} needs {size:,} numbers from each client, and the limit is "
            f"{MAX_RESULT:,}. Use fewer columns, groups, bins or distinct times{advice}."
        )
    return step


def _summary(selection: Selection, request: Request, parameters: np.ndarray) -> np.ndarray:
    step, rows = step_of(request), selection.rows
    if parameters.shape != (step.parameters,) or np.isnan(parameters).any():
        raise ArgumentError(f"This step of {request.statistic} takes {step.parameters} numbers.")
    if reads.current_observer().answers is not None:
        return np.zeros(step.size)  # The guard answers for all the clients, from whom it lets in.
    header = Header(selection.in_cohort.sum(), len(rows), len(pd.unique(rows.people)) < len(rows))
    return step.pack(header, step.run(rows, request, parameters))


class Answer(list):
    """A site call's tensors, and what they were made from, for the site's rules to look at."""

    def __init__(
        self,
        arrays: Iterable[np.ndarray],
        client_id: str,
        request: Request,
        selection: Selection,
        parameters: np.ndarray,
    ) -> None:
        super().__init__(map(tf.constant, arrays))
        self.client_id, self.request = client_id, request
        self.selection, self.parameters = selection, parameters


def services(site: Site) -> SiteServices:
    def serve(service: str, *arguments: tf.Tensor) -> Answer:
        kinds = [(argument.dtype, argument.shape.rank) for argument in arguments]
        if kinds != [(tf.string, 0), (tf.float64, 1), (tf.string, 0)]:
            raise ArgumentError(f"{service} takes a request, its parameters and a client's ID.")
        text, parameters, name = (argument.numpy() for argument in arguments)
        request, client_id = Request.from_json(text), name.decode(errors="replace")
        try:
            place, parameters = _place_in(parameters, request)
            selection = select(site.table(client_id, request.columns), request, place)
            if service == FEATURES_SERVICE:
                arrays = _examples(selection, request, parameters)
            else:
                arrays = [_summary(selection, request, parameters)]
        except FedexecError as error:
            error.client_id = client_id
            raise
        return Answer(arrays, client_id, request, selection, parameters)

    return {
        STATISTIC_SERVICE: lambda *arguments: serve(STATISTIC_SERVICE, *arguments),
        FEATURES_SERVICE: lambda *arguments: serve(FEATURES_SERVICE, *arguments),
    }


def _place_in(parameters: np.ndarray, request: Request) -> tuple[int, np.ndarray]:
    """The client's place among the request's, and the step's own parameters."""
    if request.clients == 1:
        return 0, parameters
    if not len(parameters) or not 0 <= parameters[0] < request.clients:
        raise ArgumentError("A client's parameters must begin with its place among the clients.")
    return int(parameters[0]), parameters[1:]


def standardised(values: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From a row of `values` for each feature, one for each example. What is missing becomes 0."""
    scaled = (values.T - centres) / scales
    return np.ascontiguousarray(np.where(np.isnan(scaled), 0, scaled), np.float32)


def _examples(selection: Selection, request: Request, parameters: np.ndarray) -> list[np.ndarray]:
    if len(parameters) != 2 * len(request.values) or request.outcome is None:
        raise ArgumentError("Features need a label, and a centre and a scale each.")
    if np.isnan(parameters).any():
        raise ArgumentError(
            "These features were made before the sites had approved their cohort, so they lack "
            "their means and scales. Call Cohort.features again, and build the program from that."
        )
    rows = selection.rows
    x = standardised(rows.matrix(request.values), *np.split(parameters, 2))
    return [x, np.array(rows.outcome, np.float32)]
