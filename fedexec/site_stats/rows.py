"""The rows of a client that a request is about."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.data.convert.levels import level_key
from fedexec.data.holdout import is_held_out
from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import Expression, evaluate
from fedexec.site_stats.request import Request

_CHUNK_VALUES = 2**18


@dataclasses.dataclass(frozen=True)
class Rows:
    """Columns of floats, and whose row each is."""

    columns: dict[str, np.ndarray]
    people: np.ndarray

    def __len__(self) -> int:
        return len(self.people)

    def __getitem__(self, chosen: Any) -> Rows:
        return Rows({name: v[chosen] for name, v in self.columns.items()}, self.people[chosen])

    def keep(self, kept: np.ndarray) -> Rows:
        return self if kept.all() else self[kept]

    def value(self, expression: Expression) -> np.ndarray:
        cancellation.current().check()
        return np.broadcast_to(evaluate(expression, self.columns), len(self))

    def matrix(self, expressions: Sequence[Expression]) -> np.ndarray:
        """A row for each expression."""
        return np.array([self.value(e) for e in expressions]).reshape(len(expressions), len(self))

    def chunks(self, width: int) -> Iterator[Rows]:
        """Parts of which a matrix of that many expressions is small."""
        size = max(1024, _CHUNK_VALUES // max(1, width))
        return (self[start : start + size] for start in range(0, len(self), size))

    def group_numbers(self, request: Request) -> np.ndarray:
        return self.value(0 if request.group is None else ["column", request.group]).astype(int)

    def by_group(self, request: Request) -> Iterator[Rows]:
        numbers = self.group_numbers(request)
        return (self.keep(numbers == number) for number in range(request.groups))

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        columns = {n: np.concatenate([p.columns[n] for p in parts]) for n in parts[0].columns}
        return cls(columns, np.concatenate([part.people for part in parts]))


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a request takes from a table.

    Attributes:
        rows: Those of the cohort that have every value that is needed.
        cohort: The person of each row that `where` and the holdout let in.
        shut_out: Those of the rows that `where` did not, and those that the holdout did not.
    """

    rows: Rows
    cohort: np.ndarray
    shut_out: tuple[np.ndarray, np.ndarray]


def select(table: pd.DataFrame, request: Request) -> Selection:
    columns = {name: _floats(table[name], kind) for name, kind in request.columns.items()}
    everyone = Rows(columns, table.index.to_numpy(np.uint64))
    wanted = everyone.value(1 if request.where is None else request.where) == 1
    on_side = np.ones_like(wanted)
    if request.holdout is not None:
        on_side = is_held_out(everyone.people, request.holdout, request.seed) == request.held_out
    cohort = everyone.keep(wanted & on_side)
    complete = np.ones(len(cohort), bool)
    for name in request.needs:
        complete &= ~np.isnan(cohort.columns[name])
    shut_out = everyone.people[~wanted], everyone.people[wanted & ~on_side]
    return Selection(cohort.keep(complete), cohort.people, shut_out)


def _floats(column: pd.Series, kind: Any) -> np.ndarray:
    if not isinstance(kind, list):
        values = column.to_numpy(np.float64)
        if np.isinf(values).any():
            raise DataError(f"The column {column.name!r} holds an infinite value.")
        return values
    # A dictionary's levels come as they are written, and any others as their keys.
    positions = {
        spell(level): float(i) for spell in (level_key, str) for i, level in enumerate(kind)
    }
    found = [positions.get(level, -1.0) for level in column.cat.categories]
    values = np.array([*found, np.nan])[column.cat.codes.to_numpy()]
    if (strangers := values == -1).any():
        raise DataError(
            f"The column {column.name!r} holds a value that is not among the cohort's levels for "
            "it. Add it to them in Cohort's columns.",
            _detail=f"The value is {column.iloc[strangers.argmax()]!r}.",
        )
    return values


def check_rising(edges: np.ndarray) -> None:
    if not np.all(edges[1:] > edges[:-1]):
        raise ArgumentError("Edges and times must rise.")
