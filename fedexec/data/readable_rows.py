"""Reads a table for a private sum, in which a bad cell costs its own row and nothing more."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fedexec.data import holdout
from fedexec.data.bad_rows import BadRows
from fedexec.data.batches import Batch
from fedexec.data.convert.examples import Values, read_fields
from fedexec.data.convert.frames import Columns, Wanted, read_columns, stored_fields
from fedexec.data.request import Field, Request
from fedexec.data.sources.source import Table

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PeopleRows:
    """Some examples, and the person of each."""

    fields: Sequence[Values]
    people: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.people.nbytes + sum(values.nbytes for values in self.fields)

    def keep(self, rows: np.ndarray) -> PeopleRows:
        if rows.all():
            return self
        return PeopleRows([values.keep(rows) for values in self.fields], self.people[rows])

    @staticmethod
    def everyone(parts: Sequence[PeopleRows]) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *(part.people for part in parts)])

    @classmethod
    def join(cls, fields: Sequence[Field], parts: Sequence[PeopleRows]) -> PeopleRows:
        joined = [Values.join(f, [part.fields[i] for part in parts]) for i, f in enumerate(fields)]
        return cls(joined, cls.everyone(parts))


def readable_examples(table: Table, request: Request, client_id: str) -> PeopleRows:
    def convert(batch: Batch, places: np.ndarray) -> PeopleRows:
        fields, keep = read_fields(batch, request)
        rows = PeopleRows(fields, holdout.people_of(batch, client_id, places))
        return rows.keep(keep & holdout.Holdout(request, client_id).keeps(batch, places))

    parts = _converted(table, request.stored_fields, convert, client_id)
    return PeopleRows.join(request.fields, parts)


def readable_columns(table: Table, wanted: Sequence[Wanted], client_id: str) -> Columns:
    def check(batch: Batch, places: np.ndarray) -> Batch:
        batch = dataclasses.replace(batch, people=holdout.people_of(batch, client_id, places))
        read_columns([batch], wanted, client_id)
        return batch

    batches = _converted(table, stored_fields(wanted), check, client_id)
    return read_columns(batches, wanted, client_id)


def _converted(
    table: Table, fields: Sequence[Field], convert: Callable[[Batch, np.ndarray], T], client_id: str
) -> list[T]:
    """`convert` takes some rows, and their places in the table."""
    bad_rows, parts = BadRows(), list[T]()
    with table.view(fields) as (stored, translate):

        def attempt(batch: Batch, places: np.ndarray, positions: np.ndarray) -> T:
            return convert(translate(batch.take(positions)), places[positions])

        for batch, places in holdout.with_places(table.stored(stored or None)):
            batch = dataclasses.replace(batch.alone(), table=batch.table.combine_chunks())
            if batch.broken:
                bad_rows.add(1, batch.broken)
            else:
                parts += bad_rows.around(len(places), functools.partial(attempt, batch, places))
    bad_rows.log(f"client {client_id!r}")
    return parts
