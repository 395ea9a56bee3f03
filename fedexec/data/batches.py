"""Rows as every reader hands them over: Arrow columns, and where each row came from."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import numpy as np
import pyarrow as pa

from fedexec.data.faults import Fault, quote
from fedexec.data.request import Field

# About how much a reader takes from its file at a time.
BATCH_BYTES = 2**21


def rows_per_batch(row_bytes: int) -> int:
    return max(1, BATCH_BYTES // max(row_bytes, 64))


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some consecutive rows of a table.

    Attributes:
        rows: Each row's number, from 1, as an editor or a spreadsheet shows it.
        decimal_mark: What the rest of the file says about `1.234` and `1,234`: `"."`, `","`, or
            `""` where it leaves both open.
        files: Each row's own file, where rows are files.
    """

    table: pa.Table
    rows: np.ndarray
    decimal_mark: str = "."
    files: Sequence[str] | None = None

    @classmethod
    def following(cls, rows_before: int, table: pa.Table) -> Batch:
        return cls(table, np.arange(rows_before + 1, rows_before + 1 + table.num_rows))

    def column(self, name: str) -> pa.Array:
        """The column that `name` means, in its plainest encoding."""
        return plain(self.table.column(self._header.find(name)))

    def with_columns(self, names: Iterable[str]) -> Batch:
        """Adds a column of missing values for each name that it lacks."""
        table, present = self.table, set(map(name_key, self.table.column_names))
        for name in names:
            if name_key(name) not in present:
                table = table.append_column(name, pa.nulls(len(self.rows)))
        return dataclasses.replace(self, table=table)

    def take(self, positions: np.ndarray) -> Batch:
        return Batch(self.table.take(positions), self.rows[positions], self.decimal_mark)

    @functools.cached_property
    def _header(self) -> Header:
        return Header(self.table.column_names)


def merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Joins small batches, since each costs the same to convert however few its rows."""
    waiting: list[Batch] = []
    nbytes = 0

    def joined() -> Batch:
        table = pa.concat_tables(batch.table for batch in waiting)
        return Batch(table, np.concatenate([b.rows for b in waiting]), waiting[0].decimal_mark)

    for batch in batches:
        if not len(batch.rows):
            continue
        if waiting and (nbytes >= BATCH_BYTES or batch.table.schema != waiting[0].table.schema):
            yield joined()
            waiting, nbytes = [], 0
        waiting.append(batch)
        nbytes += batch.table.nbytes
    if waiting:
        yield joined()


def with_late_columns(
    read: Callable[[], Iterator[Batch]], fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """Where rows name their own keys, one that a whole batch lacks is missing, not unknown."""
    wanted = {name_key(column) for field in fields or () for column in field.columns}
    names: dict[str, None] = {}
    for number, batch in enumerate(read()):
        names.update(dict.fromkeys(batch.table.column_names))
        if not number and not wanted <= set(map(name_key, names)):
            names.update({name: None for later in read() for name in later.table.column_names})
        yield batch.with_columns(names)


class Header:
    """Finds columns by name, forgiving spaces and letter case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._positions = collections.defaultdict(list)
        for position, name in enumerate(names):
            self._positions[name_key(name)].append(position)

    def find(self, name: str) -> int:
        matches = self._positions.get(name_key(name), [])
        if len(matches) > 1:
            matches = [position for position in matches if self._names[position] == name] or matches
        if len(matches) == 1:
            return matches[0]
        # A file that lacks its header has cells in that place, so the names stay at the site.
        detail = f"Its columns are {', '.join(map(quote, self._names[:50]))}."
        if matches:
            raise Fault("several columns have this name. Rename one.", column=name, detail=detail)
        raise Fault(
            "there is no such column. Map the field to another with `columns`; "
            "`fedexec data check` at the site lists them.",
            column=name,
            detail=detail,
        )

    def select(self, fields: Sequence[Field] | None) -> list[str]:
        """The names of the columns that `fields` need, or all of them."""
        if fields is None:
            return list(self._names)
        positions = {self.find(column) for field in fields for column in field.columns}
        return [self._names[position] for position in sorted(positions)]


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold().strip())


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if column.type in (pa.string_view(), pa.binary_view()):
        return column.cast(pa.large_binary() if column.type == pa.binary_view() else "large_string")
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def flattened(table: pa.Table) -> pa.Table:
    """Gives each member of a nested record a column of its own, named `outer.inner`."""
    while any(pa.types.is_struct(column_type) for column_type in table.schema.types):
        table = table.flatten()
    return table


def from_numpy(values: np.ndarray) -> pa.Array:
    """One row for each index of the first axis."""
    flat = values.reshape(-1).astype(values.dtype.newbyteorder("="), copy=False)
    # Arrow would end fixed-width text at its first zero byte.
    flat = flat.astype(object) if flat.dtype.kind in "SU" else flat
    column = from_objects(flat) if flat.dtype == object else pa.array(flat)
    if 0 in values.shape[1:]:
        return from_ragged(column, np.tile(values.shape[1:], (len(values), 1)))
    for size in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def from_ragged(values: pa.Array, shapes: np.ndarray) -> pa.Array:
    """One row for each of `shapes`, filled from `values` in turn."""
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
    return values


def from_objects(cells: Sequence[Any] | np.ndarray) -> pa.Array:
    """A column of Python values. Where their types differ they become text, as in a CSV file."""
    for spell in (None, _as_lists, _as_text):
        with contextlib.suppress(pa.ArrowException, TypeError, OverflowError):
            return plain(pa.array(list(map(spell, cells)) if spell else cells, from_pandas=True))
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _as_lists(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _as_text(cell: Any) -> Any:
    if isinstance(cell, (list, tuple, np.ndarray)):
        return list(map(_as_text, cell))
    return None if cell is None or cell != cell else str(cell)


def to_mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's, with null as false."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def is_bytes(column: pa.Array) -> bool:
    kind = column.type
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))
