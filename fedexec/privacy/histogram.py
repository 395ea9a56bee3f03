"""A private histogram, in which a person's result is how many of their rows fall in each bin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec.data.convert.examples import Values
from fedexec.data.sound_rows import PeopleRows, log_left_out, sound_parts
from fedexec.privacy.fixed_point import FixedPoint
from fedexec.privacy.person_graph import PersonGraph, not_private
from fedexec.site_stats import columns
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import select


def checked_edges(graph: PersonGraph, request: Request, given: Sequence[Any]) -> np.ndarray:
    is_histogram = request.step == "bins" and request.holdout is None
    shapes = [np.shape(each) for each in given]
    if not is_histogram or (shapes, graph.shapes) != ([(request.length + 1,)], [(request.length,)]):
        raise not_private("of the statistics, only Cohort.histogram can")
    edges = np.asarray(given[0], np.float64)
    columns.check_rising(edges)
    return edges


def binned(table: pd.DataFrame, request: Request, edges: np.ndarray, client_id: str) -> PeopleRows:
    """The bin of each row that has one."""

    def attempt(start: int, end: int) -> PeopleRows:
        rows = select(table.iloc[start:end], request).rows
        with np.errstate(all="ignore"):
            numbers = columns.bin_numbers(rows.value(request.values[0]), edges)
        return PeopleRows([Values(numbers)], rows.people).keep(numbers >= 0)

    failures: list[str] = []
    parts = list(sound_parts(len(table), attempt, failures))
    log_left_out(failures, client_id)
    return joined(parts)


def joined(parts: Sequence[PeopleRows]) -> PeopleRows:
    numbers = np.concatenate([np.empty(0, np.int64), *(part.fields[0].data for part in parts)])
    return PeopleRows([Values(numbers)], PeopleRows.everyone(parts))


def total(rows: PeopleRows, length: int, fixed: FixedPoint) -> np.ndarray:
    people = np.unique(rows.people, return_inverse=True)[1]
    pairs, counts = np.unique(people * length + rows.fields[0].data, return_counts=True)
    owners, bins = np.divmod(pairs, length)
    norms = np.sqrt(np.bincount(owners, counts.astype(np.float64) ** 2))
    steps = np.zeros(length, np.int64)
    np.add.at(steps, bins, fixed.scaled(counts, norms[owners]))
    return steps
