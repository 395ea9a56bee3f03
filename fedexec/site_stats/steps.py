"""Every step's function, and the sizes of what it takes and gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.site_stats import columns, distinct, glm, survival
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, Selection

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
