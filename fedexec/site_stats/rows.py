"""The rows of a client that a request is about."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.data.holdout import rows_held_out
from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import (
    CLIENT,
    Expression,
    columns_in,
    evaluate,
    meeting,
    value_of,
)
from fedexec.site_stats.request import Product, Request

_CHUNK_VALUES = 2**18
_MOST_WEIGHT = 1e50


@dataclasses.dataclass(frozen=True)
class Rows:
    """For each row: its person, its columns as floats, and the request's expressions of them.

    Attributes:
        factor_weights: Empty, unless a site has stand-ins for the weights of each factor's values.
        square: That of the weight, or a stand-in for it.
        group: Its position among the request's `groups`.
        layer: Likewise, among its strata.
        client: A number that differs between clients, where several are joined.
    """

    columns: dict[str, np.ndarray]
    factors: list[np.ndarray]
    factor_weights: list[np.ndarray]
    people: np.ndarray
    outcome: np.ndarray
    event: np.ndarray
    entry: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    square: np.ndarray
    group: np.ndarray
    layer: np.ndarray
    client: np.ndarray

    @classmethod
    def of(
        cls,
        columns: dict[str, np.ndarray],
        people: np.ndarray,
        request: Request,
        place: int,
        known: Mapping[int, np.ndarray],
    ) -> Rows:
        """`known` has the values of some of the request's expressions, by their `id`."""

        def value(expression: Expression, default: int = 0) -> np.ndarray:
            if id(expression) in known and np.isfinite(known[id(expression)]).all():
                return known[id(expression)]
            return value_of(default if expression is None else expression, columns, len(people))

        layer = value(0)
        for stratum in request.strata:
            layer = layer * request.levels(stratum) + value(stratum)
        weight = value(request.weights, 1)
        return cls(
            columns=columns,
            factors=[value(factor.value) for factor in request.factors],
            factor_weights=[],
            people=people,
            outcome=value(request.outcome),
            event=value(request.event),
            entry=value(request.entry),
            offset=value(request.offset),
            weight=weight,
            square=weight if request.weights is None else np.minimum(weight, _MOST_WEIGHT) ** 2,
            group=value(request.group, place * request.each_client).astype(int),
            layer=layer.astype(int),
            client=value(0),
        )

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        return parts[0] if len(parts) == 1 else _combined(np.concatenate, parts)

    def __len__(self) -> int:
        return len(self.people)

    def __getitem__(self, chosen: Any) -> Rows:
        return _combined(lambda arrays: arrays[0][chosen], [self])

    def keep(self, kept: np.ndarray) -> Rows:
        return self if kept.all() else self[kept]

    def curves(self, request: Request) -> np.ndarray:
        """Each row's number among all pairs of a group and a stratum."""
        return self.group * request.layers + self.layer

    def matrix(self, products: Sequence[Product], centres: Any = 0) -> np.ndarray:
        """A row for each product, less its centre."""
        found = np.ones((len(products), len(self)))
        for row, product in zip(found, products):
            cancellation.current().check()
            for index, level in product:
                factor = self.factors[index]
                row *= factor if level is None else (factor == level) + 0 * factor  # Keeps NaN.
        found -= np.reshape(centres, (-1, 1))
        return found

    def chunks(self, width: int) -> Iterator[Rows]:
        """Parts of which a matrix of that many products is small."""
        size = max(1024, _CHUNK_VALUES // max(1, width))
        return (self[start : start + size] for start in range(0, len(self), size))


def _combined(combine: Callable[[Sequence[np.ndarray]], np.ndarray], parts: Sequence[Rows]) -> Rows:
    columns, factors, weights, *others = zip(*(vars(part).values() for part in parts))
    return Rows(
        {name: combine([each[name] for each in columns]) for name in columns[0]},
        list(map(combine, zip(*factors))),
        list(map(combine, zip(*weights))),
        *map(combine, others),
    )


def count_people(people: np.ndarray) -> int:
    """From each row's. Sorting is faster than a hash table."""
    return int(np.count_nonzero(np.diff(np.sort(people)))) + bool(len(people))


def positions_by(numbers: np.ndarray) -> list[np.ndarray]:
    """For each distinct number, in rising order: where it stands."""
    if len(numbers) and numbers.min() == numbers.max():
        return [np.arange(len(numbers))]
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


def positions_of(numbers: np.ndarray) -> dict[int, np.ndarray]:
    """The same for whole numbers, by number."""
    return {int(np.nan_to_num(numbers[own[0]])): own for own in positions_by(numbers)}


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a request takes from a table.

    Attributes:
        rows: Those of the cohort that have every value that is needed.
        table: All the rows of the request's columns.
        everyone: The person of each of those.
        in_cohort: Which of those `where` and the holdout let in.
        used: Which of them are in `rows`.
        gaps: With an event, three masks of the cohort's rows that lack it or a duration: those
            that are not known to have had it, those that had it, and those that lack only it.
    """

    rows: Rows
    table: pd.DataFrame
    everyone: np.ndarray
    in_cohort: np.ndarray
    used: np.ndarray
    gaps: list[np.ndarray]


def select(table: pd.DataFrame, request: Request, client_id: str = "", place: int = 0) -> Selection:
    """`place` is the client's among the request's `clients`."""
    columns = {name: floats(table[name]) for name in request.columns}
    if CLIENT in columns_in(request.trees):
        columns[CLIENT] = np.full(len(table), float(place))
    everyone = table.index.to_numpy(np.uint64)
    in_cohort = meeting(request.where, columns, len(table))
    if request.holdout is not None:
        held_out = rows_held_out(everyone, client_id, request.holdout, request.seed)
        in_cohort &= held_out == request.held_out
    values = {id(tree): evaluate(tree, columns) for tree in request.needed}
    used, gaps = in_cohort.copy(), []
    for key, value in values.items():
        used &= np.abs(value) > 0 if key == id(request.weights) else ~np.isnan(value)
    chosen = slice(None) if used.all() else used
    kept = {name: value[chosen] for name, value in columns.items()}
    # A weight can be a whole model, and so is not worked out again. A column need not be copied.
    plain = set(map(id, columns.values()))
    known = {key: v[chosen] for key, v in values.items() if np.ndim(v) and id(v) not in plain}
    rows = Rows.of(kept, everyone[chosen], request, place, known)
    _check(rows, request)
    if request.event is not None:
        event, duration = values[id(request.event)], values[id(request.outcome)]
        lost = in_cohort & (np.isnan(event) | np.isnan(duration))
        gaps = [lost & (event != 1), lost & (event == 1), lost & ~np.isnan(duration)]
    return Selection(rows, table, everyone, in_cohort, used, gaps)


def _check(rows: Rows, request: Request) -> None:
    if request.weights is not None and np.any(rows.weight < 0):
        raise DataError("A weight is negative. Leave such rows out with where=.")
    if request.weights is not None and np.any(rows.weight > _MOST_WEIGHT):
        raise DataError(
            f"A weight is over {_MOST_WEIGHT:g}. Rescale the weights, or for propensities use "
            'estimand="overlap".'
        )
    if request.random and request.family != "gaussian" and np.any(rows.weight % 1):
        raise DataError(
            "With random=, a weight is a number of trials or of like rows, and so must be whole. "
            'For other weights, add "+ client" to the formula instead.'
        )
    if request.event is None:
        return
    if not np.all((rows.event == 0) | (rows.event == 1)):
        raise DataError('event must be 0 or 1 in every row. Write a condition, as "status == 2".')
    if np.any(rows.outcome < 0):
        raise DataError("A duration is negative. Leave such rows out with where=.")
    if request.entry is not None and np.any((rows.entry < 0) | (rows.entry >= rows.outcome)):
        raise DataError(
            "An entry is negative, or not before the end of its row. entry and duration must both "
            "count from the same start. Leave other rows out with where=."
        )


def floats(column: pd.Series) -> np.ndarray:
    """A category gives the position of its level."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.to_numpy(np.float64)
    codes = column.cat.codes.to_numpy()
    return np.where(codes < 0, np.nan, codes)


def check_rising(edges: np.ndarray) -> None:
    if not np.all(edges[1:] > edges[:-1]):
        raise ArgumentError("Edges and times must rise.")
