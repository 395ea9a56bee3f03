"""Turns batches of rows into the columns of a data frame, for the site's own statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedexec.concurrency import cancellation
from fedexec.data import holdout
from fedexec.data.batches import Batch, is_text, name_key
from fedexec.data.convert import cells, dates, levels
from fedexec.data.convert.spelling import GARBLED, garbled
from fedexec.data.request import Field
from fedexec.data.sources.source import Table

KINDS = ("number", "date", "boolean", "category")
_INFINITE = "the value is infinite. Correct it, or mark it as missing."

# A column's name, and the kind that it is read as.
Wanted = tuple[str, str]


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


def read_columns(table: Table, wanted: Sequence[Wanted], client_id: str) -> Columns:
    """Raises a `Fault` at a bad cell."""
    people, rows_before = [np.empty(0, np.uint64)], 0
    parts: dict[Wanted, list] = {column: [] for column in wanted}
    for batch in table.read([Field.any(name) for name, _ in wanted] or None):
        for name, kind in wanted:
            cancellation.current().check()
            alone = batch.single_values(name)
            with batch.about(name):
                if kind != "category":
                    parts[name, kind].append(_floats(alone, name, kind))
                else:
                    parts[name, kind].append(_words(alone, name, name_key(name) in table.levels))
        people.append(holdout.people_of(batch, client_id, rows_before))
        rows_before += len(batch.rows)
    arrays = {
        (name, kind): _categorical(found, table.levels.get(name_key(name)))
        if kind == "category"
        else _joined([np.empty(0), *found])
        for (name, kind), found in parts.items()
    }
    return Columns(_joined(people), arrays)


def _floats(batch: Batch, name: str, kind: str) -> np.ndarray:
    column = levels.for_booleans(batch, name) if kind == "boolean" else batch.column(name)
    if kind == "date":
        return np.floor(batch.accepted(dates.to_days(column), name).values)
    dtype = "bool" if kind == "boolean" else "float64"
    field = Field(name=name, dtype=dtype, shape=(), columns=(name,))
    found = batch.accepted(cells.convert(column, field, batch.decimal_mark, batch.alone), name)
    values = np.where(found.missing, np.nan, found.values)
    batch.refuse(np.isinf(values), _INFINITE, name)
    return values


def _words(batch: Batch, name: str, declared: bool) -> tuple[list[str | None], np.ndarray]:
    """A batch's distinct levels, with `None` for a gap, and each row's position among those."""
    column = batch.column(name)
    if declared:
        encoded = column.dictionary_encode(null_encoding="encode")
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if batch.garbled and is_text(column):
        batch.refuse(garbled(batch, column), GARBLED, name)
    keys, rows = levels.distinct(levels.labelled(batch, name))
    return [None if levels.is_marker(key) else key for key in keys], rows


def _categorical(
    parts: Sequence[tuple[list[str | None], np.ndarray]], declared: Sequence[str] | None
) -> pd.Categorical:
    names = declared or sorted({word for words, _ in parts for word in words if word is not None})
    numbers = {name: number for number, name in enumerate([None, *names], -1)}
    codes = [np.array([numbers[word] for word in words], np.int32)[rows] for words, rows in parts]
    return pd.Categorical.from_codes(np.concatenate([np.empty(0, np.int32), *codes]), names)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    whole = np.concatenate(parts)
    whole.flags.writeable = False
    return whole
