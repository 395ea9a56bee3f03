"""Reads a table for a private sum, in which a bad cell costs its own row and nothing more.

An error would tell the coordinator of that row, and leaving out the whole client would let one
person move the sum by everyone's share.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
from absl import logging

from fedexec.concurrency import cancellation
from fedexec.data import holdout
from fedexec.data.batches import Batch, NoSuchColumn
from fedexec.data.convert.examples import Values, with_people
from fedexec.data.convert.frames import Columns, Wanted, read_columns
from fedexec.data.faults import Fault, describe
from fedexec.data.request import Field, Request
from fedexec.data.sources.source import Table
from fedexec.display import printable
from fedexec.errors import DataError

T = TypeVar("T")
U = TypeVar("U")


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


def readable_parts(
    count: int, attempt: Callable[[int, int], T], failures: list[str]
) -> Iterator[T]:
    """Halves a range of rows until each part can be read, or is one row that cannot."""
    waiting = [(0, count)] if count else []
    while waiting:
        cancellation.current().check()
        start, end = waiting.pop()
        try:
            yield attempt(start, end)
        except NoSuchColumn:  # That is about the file, and about nobody in it.
            raise
        except (Fault, DataError, ArithmeticError, ValueError, pa.ArrowException) as failure:
            if end - start > 1:
                waiting += [((start + end) // 2, end), (start, (start + end) // 2)]
            elif isinstance(failure, Fault):
                failures.append(failure.to_note(None, None))
            else:
                failures.append(describe(failure))


def log_left_out(failures: Sequence[str], client_id: str) -> None:
    if failures:
        message = "Private sums leave out %d rows of client %r. The first: %s"
        logging.warning(message, len(failures), client_id, printable(failures[0]))


def readable_examples(table: Table, request: Request, client_id: str) -> PeopleRows:
    whole = request.replace(holdout=None, holdout_by=None)

    def convert(batch: Batch, rows_before: int) -> PeopleRows:
        numbered = dataclasses.replace(batch, people=np.arange(len(batch.rows)))
        ((fields, kept),) = with_people([numbered], whole, client_id)
        people = holdout.people_of(batch, client_id, rows_before)
        on_side = holdout.Holdout(request, client_id).keeps(batch, rows_before)
        return PeopleRows(fields, people[kept]).keep(on_side[kept])

    parts = _converted(table, request.stored_fields, convert, client_id)
    return PeopleRows.join(request.fields, parts)


def readable_columns(table: Table, wanted: Sequence[Wanted], client_id: str) -> Columns:
    def check(batch: Batch, rows_before: int) -> Batch:
        batch = dataclasses.replace(batch, people=holdout.people_of(batch, client_id, rows_before))
        read_columns(dataclasses.replace(table, read=lambda _: iter([batch])), wanted, client_id)
        return batch

    batches = _converted(table, [Field.any(name) for name, _ in wanted] or None, check, client_id)
    return read_columns(dataclasses.replace(table, read=lambda _: iter(batches)), wanted, client_id)


def _converted(
    table: Table,
    fields: Sequence[Field] | None,
    convert: Callable[[Batch, int], T],
    client_id: str,
) -> list[T]:
    failures: list[str] = []

    def in_parts(batch: Batch, step: Callable[[Batch, int], U]) -> Iterator[U]:
        def attempt(start: int, end: int) -> U:
            return step(_rows_of(batch, start, end), start)

        return readable_parts(len(batch.rows), attempt, failures)

    def translated(batch: Batch, translate: Callable[[Batch], Batch]) -> Iterator[Batch]:
        return in_parts(batch, lambda part, _: translate(part))

    def shifted(rows_before: int) -> Callable[[Batch, int], T]:
        return lambda part, start: convert(part, rows_before + start)

    parts: list[T] = []
    rows_before = 0
    for batch in table.read_with(fields, translated) if table.read_with else table.read(fields):
        parts += in_parts(batch, shifted(rows_before))
        rows_before += len(batch.rows)
    log_left_out(failures, client_id)
    return parts


def _rows_of(batch: Batch, start: int, end: int) -> Batch:
    return dataclasses.replace(
        batch,
        table=batch.table.slice(start, end - start),
        rows=batch.rows[start:end],
        files=batch.files and batch.files[start:end],
        notes=() if start else batch.notes,
        people=None if batch.people is None else batch.people[start:end],
    )
