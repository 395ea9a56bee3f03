"""Turns batches of rows into the columns of a data frame, for the site's own statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.data import holdout
from fedexec.data.batches import Batch, matches, to_mask
from fedexec.data.convert import cells, dates, levels
from fedexec.data.request import Field

KINDS = ("number", "date", "boolean")
_A_DATE = (
    "the value is a date and not a number, and another site may count its days otherwise. Declare "
    "the column as datetime.date."
)
_NOT_A_LEVEL = (
    "it holds a value that is not among the cohort's levels for it. Add it to them in Cohort's "
    "columns."
)

# A column's name, and the kind that it is read as: one of `KINDS`, or a category's levels.
Wanted = tuple[str, str | tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Columns:
    """Some columns of one client. Calls share the arrays, so they are read-only."""

    people: np.ndarray
    arrays: Mapping[Wanted, np.ndarray | pd.Categorical]

    @property
    def nbytes(self) -> int:
        sizes = (
            array.memory_usage(deep=True) if isinstance(array, pd.Categorical) else array.nbytes
            for array in self.arrays.values()
        )
        return self.people.nbytes + sum(sizes)

    def frame(self, wanted: Sequence[Wanted]) -> pd.DataFrame:
        arrays = {name: self.arrays[name, kind] for name, kind in wanted}
        arrays = {n: a.copy() if isinstance(a, pd.Categorical) else a for n, a in arrays.items()}
        return pd.DataFrame(arrays, pd.Index(self.people, copy=False), copy=False)


def read_columns(batches: Iterable[Batch], wanted: Sequence[Wanted], client_id: str) -> Columns:
    """Raises a `Fault` at a bad cell."""
    people = [np.empty(0, np.uint64)]
    parts: dict[Wanted, list[np.ndarray]] = {column: [np.empty(0, np.int8)] for column in wanted}
    for batch, places in holdout.with_places(batches):
        for name, kind in wanted:
            cancellation.current().check()
            with batch.about(name):
                parts[name, kind].append(_values(batch.single_values(name), name, kind))
        people.append(holdout.people_of(batch, client_id, places))
    arrays = {
        (name, kind): _joined([np.empty(0), *found])
        if isinstance(kind, str)
        else pd.Categorical.from_codes(_joined(found), list(kind))
        for (name, kind), found in parts.items()
    }
    return Columns(_joined(people), arrays)


def stored_fields(wanted: Sequence[Wanted]) -> list[Field]:
    return [Field.any(name) for name, _ in wanted]


def _values(batch: Batch, name: str, kind: str | tuple[str, ...]) -> np.ndarray:
    column = batch.column(name)
    if not isinstance(kind, str):
        positions = levels.positions(levels.labelled(batch, name, kind), kind)
        batch.refuse(positions == levels.UNKNOWN, _NOT_A_LEVEL, name)
        return positions
    if kind == "date":
        found = dates.to_days(column)
    elif kind == "boolean":
        found = cells.to_booleans(cells.for_booleans(batch, name), batch, name)
    else:
        batch.refuse(to_mask(column.is_valid()) & dates.is_typed(column), _A_DATE, name)
        found = cells.to_numbers(column, batch, name)
        if found.refused:
            batch.refuse(matches(column, dates.ANY_ORDER), _A_DATE, name)
    values = np.where(batch.accepted(found, name).missing, np.nan, found.values)
    batch.refuse(np.isinf(values), cells.INFINITE, name)
    return values


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    whole = np.concatenate(parts)
    whole.flags.writeable = False
    return whole
