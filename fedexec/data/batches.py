"""Rows as every reader hands them over: Arrow columns, and where each row came from."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.concurrency import cancellation
from fedexec.data.faults import Fault, quote
from fedexec.data.request import Field, columns_of

# About how much a reader takes from its file at a time.
BATCH_BYTES = 2**21
# The metadata of an Arrow field whose codes have labels: JSON, from each code to its label.
LABELS = b"fedexec.labels/1"
_GAPS = re.compile(r"[\s_]+")


def batch_bytes(columns: int) -> int:
    """Each column of a batch costs the same however short it is, so wide tables take more."""
    return BATCH_BYTES * max(1, columns // 1000)


def rows_per_batch(row_bytes: int, columns: int = 1) -> int:
    return max(1, batch_bytes(columns) // max(row_bytes, 64))


class NoSuchColumn(Fault):
    pass


class BadCells(Fault):
    """Is about the first of the rows of a batch that `mask` marks."""

    mask: np.ndarray


@dataclasses.dataclass(frozen=True)
class Cells:
    """Converted values. Those that are missing or refused hold a placeholder."""

    values: np.ndarray
    missing: np.ndarray
    # From a reason to the cells that are refused for it.
    refused: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Style:
    """How a file is written. A reader settles it from the file and the flags, and nothing else.

    Attributes:
        words: For `fedexec data check`.
        advice: Goes with a column that it lacks.
        stated_mark: That of --csv-decimal. The other one then groups thousands.
        usual_mark: The decimal mark of most such files.
        points_are_decimal: Nothing in it can put `1.234` in doubt.
        shares_marks: What one column shows of the decimal mark goes for the others.
        declares_types: What it stores as text is meant as text.
    """

    words: str = ""
    advice: str = ""
    stated_mark: str = ""
    usual_mark: str = "."
    points_are_decimal: bool = False
    shares_marks: bool = False
    declares_types: bool = False


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some consecutive rows of a table.

    Attributes:
        rows: Each row's number, from 1, as an editor or a spreadsheet shows it.
        files: Each row's own file, where rows are files. Their names stay at the site.
        part: The rows' file, where a table has several.
        people: Each row's person, where the site says who that is.
        doubt: About a row that may be nobody's, such as one of totals.
        broken: Why the images of its only row cannot be read.
        signs: What all the table's rows show of a column, or of `None` for any. See `settled.py`.
    """

    table: pa.Table
    rows: np.ndarray
    style: Style = Style(declares_types=True)
    files: Sequence[str] | None = None
    part: str | None = None
    people: np.ndarray | None = None
    doubt: Fault | None = None
    broken: Fault | None = None
    signs: Callable[[str | None], frozenset[str]] = lambda name: frozenset()

    @classmethod
    def following(cls, rows_before: int, table: pa.Table) -> Batch:
        return cls(table, np.arange(rows_before + 1, rows_before + 1 + table.num_rows))

    @property
    def keys(self) -> set[str]:
        return set(map(name_key, self.table.column_names))

    def decimal_mark(self, name: str) -> str:
        """The one that `1.234` or `1,234` may have in a column, or "" if both are in doubt."""
        if own := self.signs(name) & {".", ","}:
            return min(own) if len(own) == 1 else ""
        usual = self.style.usual_mark
        # Other columns can confirm the usual mark or put it in doubt, but not bring in another.
        others = self.signs(None) & {".", ","} if self.style.shares_marks else set()
        return usual if usual in others or (usual == "." and not others) else ""

    def alone(self) -> Batch:
        """For a private sum, in which no row may be refused for what the others hold."""
        usual = frozenset(self.style.usual_mark)
        return dataclasses.replace(self, doubt=None, signs=lambda name: usual)

    def column(self, name: str) -> pa.Array:
        """The column that `name` means, in its plainest encoding."""
        return plain(self.table.column(self._header.find(name)))

    def single_values(self, name: str) -> Batch:
        """A batch of only that column, which must hold one value in each row."""
        field, column = self.table.field(self._header.find(name)), self.column(name)
        # A tf.train.Example keeps each value in a list, and a missing one as an empty list.
        while is_list(column):
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            if (lengths > 1).any():
                break
            column = plain(column.flatten()).take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        if pa.types.is_nested(column.type):
            reason = "it holds arrays, and a dictionary or a statistic needs one value in each row."
            raise Fault(f"{reason} Give each value a column.", column=name, file=self.part)
        column = column.cast(pa.string()) if pa.types.is_null(column.type) else column
        table = pa.Table.from_arrays([column], schema=pa.schema([field.with_type(column.type)]))
        return dataclasses.replace(self, table=table)

    def labels(self, name: str) -> dict[str, str]:
        """What a column's codes stand for, in a file of Stata, SPSS or SAS."""
        metadata = self.table.field(self._header.find(name)).metadata
        return json.loads(metadata[LABELS]) if metadata and LABELS in metadata else {}

    def with_columns(self, names: Iterable[str], cells: pa.Array | None = None) -> Batch:
        """Adds a column of `cells`, or of missing values, for each name that it lacks."""
        present = self.keys
        new = [name for key, name in {name_key(n): n for n in names}.items() if key not in present]
        if not new:
            return self
        added = [pa.nulls(len(self.rows)) if cells is None else cells] * len(new)
        schema = pa.schema([*self.table.schema, *((name, added[0].type) for name in new)])
        table = pa.Table.from_arrays([*self.table.columns, *added], schema=schema)
        return dataclasses.replace(self, table=table)

    def take(self, positions: np.ndarray) -> Batch:
        is_run = len(positions) and (np.diff(positions) == 1).all()
        table = self.table
        return dataclasses.replace(
            self,
            table=table.slice(positions[0], len(positions)) if is_run else table.take(positions),
            rows=self.rows[positions],
            files=self.files and [self.files[position] for position in positions],
            people=None if self.people is None else self.people[positions],
        )

    def refuse(self, rows: np.ndarray, reason: str, name: str) -> None:
        """Raises `BadCells` at the first of the masked rows of a column, if there is one."""
        if rows.any():
            index = int(rows.argmax())
            detail = f"The cell holds {quote_cell(self.column(name), index)}."
            detail += f" See {self.files[index]!r}." if self.files else ""
            fault = BadCells(reason, int(self.rows[index]), name, detail, self.part)
            fault.mask = rows
            raise fault

    def accepted(self, cells: Cells, name: str, reworded: Mapping[str, str] = {}) -> Cells:
        """Raises a `Fault` if any of a column's converted cells is refused."""
        for reason, rows in cells.refused.items():
            self.refuse(rows, reworded.get(reason, reason), name)
        return cells

    @contextlib.contextmanager
    def about(self, name: str) -> Iterator[None]:
        """Says which column a `Fault` is about, for code that sees only its cells."""
        try:
            yield
        except Fault as fault:
            if fault.row is None:
                fault.column, fault.file = name, fault.file or self.part
            raise

    @functools.cached_property
    def _header(self) -> Header:
        return Header(self.table.column_names, self.style.advice)


def quote_cell(column: pa.Array, index: int) -> str:
    if is_list(column) and column.slice(index, 1).nbytes > 2**12:
        return "a large array"  # As Python's lists, a volume would fill the memory.
    cell = column[index]
    if pa.types.is_temporal(cell.type):  # Python's dates end with the year 9999.
        cell = cell.cast(pa.string())
    return quote(cell.as_py())


def in_pieces(table: pa.Table, rows_before: int = 0) -> Iterator[Batch]:
    """Cuts a table that is in memory. One without rows still shows its columns."""
    step = rows_per_batch(table.nbytes // max(1, table.num_rows), table.num_columns)
    for start in range(0, max(1, table.num_rows), step):
        cancellation.current().check()
        yield Batch.following(rows_before + start, table.slice(start, step))


def merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Joins small batches, since each costs the same to convert however few its rows."""
    waiting: list[Batch] = []
    nbytes = 0

    def joined() -> Batch:
        table = pa.concat_tables(batch.table for batch in waiting)
        rows = np.concatenate([batch.rows for batch in waiting])
        return dataclasses.replace(waiting[-1], table=table, rows=rows)

    for batch in batches:
        if not len(batch.rows):
            continue
        full = nbytes >= batch_bytes(batch.table.num_columns)
        if waiting and (
            full or batch.part != waiting[0].part or batch.table.schema != waiting[0].table.schema
        ):
            yield joined()
            waiting, nbytes = [], 0
        waiting.append(batch)
        nbytes += batch.table.nbytes
    if waiting:
        yield joined()


def wanted_keys(fields: Sequence[Field] | None) -> set[str] | None:
    return None if fields is None else set(map(name_key, columns_of(fields)))


def with_late_columns(
    read: Callable[[Sequence[Field] | None], Iterator[Batch]], fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """Where rows name their own keys, one that a whole batch lacks is missing, not unknown."""
    names = columns_of(fields)
    for number, batch in enumerate(read(fields)):
        if not number and (unseen := set(map(name_key, names)) - batch.keys):
            for later in read(fields):
                if not (unseen := unseen - later.keys):
                    break
            else:
                header = Header(next(read(None)).table.column_names)
                header.find(next(name for name in names if name_key(name) in unseen))
        yield batch.with_columns(names)


class Header:
    """Finds columns by name, forgiving spaces and case. `advice` goes with one that it lacks."""

    def __init__(self, names: Sequence[str], advice: str = "") -> None:
        self._names, self._advice = names, advice
        self._positions = collections.defaultdict(list)
        for position, name in enumerate(names):
            self._positions[name_key(name)].append(position)

    def find(self, name: str) -> int:
        found = self._positions.get(name_key(name), [])
        if len(found) > 1:
            found = [position for position in found if self._names[position] == name] or found
        if len(found) == 1:
            return found[0]
        # A file that lacks its header has cells in that place, so the names stay at the site.
        detail = f"Its columns are {', '.join(map(quote, self._names[:50]))}."
        if found:
            reason = f"several columns have this name. Rename one. {self._advice}".strip()
            raise Fault(reason, column=name, detail=detail)
        raise NoSuchColumn(
            "there is no such column. Map the field to another with `columns`; "
            f"`fedexec data check` at the site lists them. {self._advice}".strip(),
            column=name,
            detail=detail,
        )

    def select(self, fields: Sequence[Field] | None) -> list[str]:
        """The names of the columns that `fields` need, or all of them."""
        if fields is None:
            return list(self._names)
        positions = set(map(self.find, columns_of(fields)))
        return [self._names[position] for position in sorted(positions)]


@functools.lru_cache(2**12)
def name_key(name: str) -> str:
    """What two spellings of one name have in common."""
    return _GAPS.sub(" ", unicodedata.normalize("NFC", name).casefold().strip())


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
    kinds = set(map(type, cells)) - {type(None)}
    if kinds and kinds <= {list, tuple, np.ndarray}:
        absent = [cell is None for cell in cells]
        lists = [() if cell is None else cell for cell in cells]
        values = from_objects(list(itertools.chain.from_iterable(lists)))
        return pa.LargeListArray.from_arrays(
            np.cumsum([0, *map(len, lists)]), values, mask=pa.array(absent)
        )
    if not (bool in kinds and len(kinds) > 1):  # Arrow would take True for 1.0.
        with contextlib.suppress(pa.ArrowException, TypeError, OverflowError):
            column = plain(pa.array(cells, from_pandas=True))
            # Adding turns -0 into 0, as spelling it would.
            return pc.add(column, 0.0) if column.type == pa.float64() else column
    floats = pa.array([c if isinstance(c, float) else None for c in cells], pa.float64())
    others = [None if c is None or isinstance(c, float) else _spelled(c) for c in cells]
    return pc.coalesce(spell_floats(floats), pa.array(others, pa.large_string()))


def _spelled(cell: Any) -> str:
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def spell_floats(column: pa.Array) -> pa.Array:
    """Writes whole numbers out while they are exact, as labels and IDs need. NaN is missing."""
    values = column.to_numpy(zero_copy_only=False)
    exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
    whole = exact & (values == np.floor(values))
    # Arrow would widen a float16 first, and spell all that this adds.
    short = values.astype(str).astype(np.float32) if values.dtype == np.float16 else values
    text = pa.array(short, mask=np.isnan(values)).cast(pa.large_string())
    digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
    return pc.if_else(whole, digits, text)


def to_mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's, with null as false."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def matches(column: pa.Array, pattern: str) -> np.ndarray:
    """Marks the cells that are text, and have the pattern in them."""
    if not is_text(column):
        return np.zeros(len(column), bool)
    return to_mask(pc.match_substring_regex(column, pattern))


def null_mask(column: pa.Array) -> np.ndarray:
    """Most columns have no null, and on a short one a call of Arrow's costs more than its work."""
    return to_mask(column.is_null()) if column.null_count else np.zeros(len(column), bool)


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def is_bytes(column: pa.Array) -> bool:
    kind = column.type
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))
