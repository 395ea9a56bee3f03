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
from fedexec.graphs.site_calls import SiteServices
from fedexec.site_stats import columns, distinct, glm, survival
from fedexec.site_stats.request import FEATURES_SERVICE, STATISTIC_SERVICE, Request
from fedexec.site_stats.rows import Rows, Selection, select

MAX_RESULT = 2**25
# Every answer begins with how many rows the cohort has, how many of them are complete, and
# whether anybody has several of those.
HEADER = 3


class Step(NamedTuple):
    function: Callable[[Rows, Request, np.ndarray], np.ndarray]
    parameters: int
    shape: tuple[int, ...]


def step_of(request: Request) -> Step:
    """Raises `ArgumentError` if its result would be too large."""
    groups, terms, length = request.groups, len(request.values), request.length
    moments = 2 + terms + terms * (terms + 1) // 2
    targets = (groups, terms, columns.TARGETS)
    step = {
        "sums": Step(columns.sums, groups * terms, (groups, terms, 3)),
        "ranks": Step(columns.ranks, 2 * math.prod(targets), (*targets, columns.PARTS + 1)),
        "bins": Step(columns.bins, length + 1, (length,)),
        "distinct": Step(distinct.tables, 0, (terms, distinct.HASHES, length, distinct.FIELDS)),
        "glm": Step(glm.newton_sums, 1 + 2 * terms, (1 + terms + terms**2,)),
        "at_times": Step(survival.counts, length, (groups, length, 2)),
        "intervals": Step(survival.intervals, length, (groups, length, 3)),
        "risk_sets": Step(survival.risk_sets, 2 * terms + length, (groups, length, 2, moments)),
        "own_cox": Step(survival.own_cox, 2 * terms, (1 + terms + 2 * terms**2,)),
    }[request.step]
    if (size := math.prod(step.shape)) > MAX_RESULT:
        advice = ', or strata="client"' * (request.statistic == "cox")
        raise ArgumentError(
            f"This {request.statistic} needs {size:,} numbers from each client, and the limit is "
            f"{MAX_RESULT:,}. Use fewer columns, groups, bins or distinct times{advice}."
        )
    return step


def summarise(selection: Selection, request: Request, parameters: np.ndarray) -> np.ndarray:
    step = step_of(request)
    if parameters.shape != (step.parameters,) or np.isnan(parameters).any():
        raise ArgumentError(f"This step of {request.statistic} takes {step.parameters} numbers.")
    with np.errstate(all="ignore"):  # A Newton step may overshoot, and is then taken back.
        result = step.function(selection.rows, request, parameters)
    people = selection.rows.people
    header = [len(selection.cohort), len(people), len(pd.unique(people)) < len(people)]
    return np.concatenate([header, result.ravel()], dtype=float)


class Answer(list):
    """A site call's tensors, and what they were made from, for the site's rules to look at."""

    def __init__(
        self, arrays: Iterable[np.ndarray], client_id: str, taken: Selection, given: np.ndarray
    ) -> None:
        super().__init__(map(tf.constant, arrays))
        self.client_id, self.selection, self.parameters = client_id, taken, given


def services(site: Site) -> SiteServices:
    def serve(service: str, *arguments: tf.Tensor) -> Answer:
        kinds = [(argument.dtype, argument.shape.rank) for argument in arguments]
        if kinds != [(tf.string, 0), (tf.float64, 1), (tf.string, 0)]:
            raise ArgumentError(f"{service} takes a request, its parameters and a client's ID.")
        text, parameters, name = (argument.numpy() for argument in arguments)
        request, client_id = Request.from_json(text), name.decode(errors="replace")
        wanted = {c: "category" if isinstance(k, list) else k for c, k in request.columns.items()}
        try:
            selection = select(site.table(client_id, wanted), request)
            if service == FEATURES_SERVICE:
                arrays = _examples(selection, request, parameters)
            else:
                arrays = [summarise(selection, request, parameters)]
        except FedexecError as error:
            error.client_id = client_id
            raise
        return Answer(arrays, client_id, selection, parameters)

    return {
        STATISTIC_SERVICE: lambda *arguments: serve(STATISTIC_SERVICE, *arguments),
        FEATURES_SERVICE: lambda *arguments: serve(FEATURES_SERVICE, *arguments),
    }


def standardised(values: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From a row of `values` for each feature, one for each example. What is missing becomes 0."""
    scaled = (values.T - centres) / scales
    return np.ascontiguousarray(np.where(np.isnan(scaled), 0, scaled), np.float32)


def _examples(selection: Selection, request: Request, parameters: np.ndarray) -> list[np.ndarray]:
    if len(parameters) != 2 * len(request.values) or request.outcome is None:
        raise ArgumentError("Features need a label, and a centre and a scale each.")
    rows = selection.rows
    x = standardised(rows.matrix(request.values), *np.split(parameters, 2))
    return [x, np.array(rows.value(request.outcome), np.float32)]
