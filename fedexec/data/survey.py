"""Reads all of a site's data as a worker would, to tell its operator what is there."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import (
    Batch,
    is_bytes,
    is_list,
    is_text,
    matches,
    name_key,
    plain,
    quote_cell,
    to_mask,
)
from fedexec.data.consistent_read import read_steadily
from fedexec.data.convert import cells, dates, levels, shapes
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, Unread, located
from fedexec.data.images.folder import holds_columns
from fedexec.data.readers.formats import IMAGE_NAME, is_table
from fedexec.data.sources.source import Source, Table
from fedexec.errors import DataError

# For one reason, in one column of one file. The others are counted.
_MOST_CELLS_LISTED = 10
Shape = tuple[int | None, ...]
_MOST_LEVELS = 30


@dataclass
class Column:
    """A column of one split. `suspects` holds, for each reason, the first rows, cells and parts."""

    name: str
    profile: Profile = field(default_factory=lambda: Profile(collections.Counter(), {}))
    suspects: dict[str, list[tuple[int, str, str | None]]] = field(default_factory=dict)
    rows: int = 0
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass
class Split:
    client_id: str
    name: str
    file: str | None
    is_current: Callable[[], bool] | None
    rows: int = 0
    columns: dict[str, Column] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)
    broken: list[Fault] = field(default_factory=list)
    # Those of each batch, where the site says who a person is.
    people: list[np.ndarray] = field(default_factory=list)
    # How it is read: its sheet, its header and so on.
    settled: dict[str, None] = field(default_factory=dict)


class Survey:
    """Reads all of a source.

    Attributes:
        columns: Each column over the whole site, by the key of its name.
        metadata: The keys of each client's metadata.
        problems: What a computation would fail on. They quote cells.
        failures: What ended the reading of a file.
        notes: What is allowed, but may not be meant.
        unread: How many files were not read, or not whole.
    """

    def __init__(self, source: Source, options: DataOptions) -> None:
        self._source, self._version = source, source.catalogue().version
        self._is_described = bool(options.dictionary)
        self._id_key = name_key(options.client_column or "")
        self.client_ids = source.catalogue().ids
        self.splits: list[Split] = []
        self.columns: dict[str, Column] = {}
        self.metadata: dict[str, list[str]] = {}
        self.problems: list[str] = []
        self.failures: list[DataError] = []
        self.notes: list[str] = []
        self.unread = 0
        if options.data and options.client_column is None and is_table(options.data):
            self.notes.append(
                "The folder looks like one table in parts, and each part is taken for a client. "
                "Pass --client-column, or the folder above."
            )
        if options.data and not self._is_described and holds_columns(options.data, options):
            self.problems.append(
                "The folder holds one client's images and masks, and each is taken for a client. "
                "Move them into a folder for that client, and pass --image-folders columns."
            )
        if not self.client_ids:
            where = options.loader or Path(options.data or "").name
            where = repr(where) if where else "The table"
            self.problems.append(f"{where} has no clients. Check the path, or add data.")
        for client_id in self.client_ids:
            self._visit(source, client_id)
        for split in self.splits:
            for key, column in split.columns.items():
                self.columns.setdefault(key, Column(column.name)).profile.add(column.profile)
        for split in self.splits:
            for fault in self._faults(split):
                self._report(fault.to_error(split.client_id, split.file))

    def is_current(self) -> bool:
        """Whether the same data would be found again. Where that cannot be known, it is not."""
        unchanged = all(split.is_current and split.is_current() for split in self.splits)
        return unchanged and not self.failures and self._source.catalogue().version == self._version

    def people(self) -> np.ndarray:
        parts = (part for split in self.splits for part in split.people)
        return np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))

    def _visit(self, source: Source, client_id: str) -> None:
        try:
            with located(client_id):
                names = source.splits(client_id)
                if not names:
                    raise Fault("its folder has no data. Add train.csv, or the like.")
        except DataError as error:
            self._report(error)
            return
        if "train" not in names:
            self.notes.append(f"Client {client_id!r} has no split 'train', only {list(names)}.")
        for name in names:
            find = functools.partial(source.table, client_id, name)
            try:
                load = functools.partial(_read_split, client_id, name)
                self.splits.append(read_steadily(client_id, find, load))
            except DataError as error:
                # Another split may be a folder of images that is called after a patient.
                reason = "it has no split 'train', and another cannot be read."
                other = Fault(reason, detail=str(error)).to_error(client_id, None)
                self.failures.append(error if name in ("train", "test") else other)
                self._report(error)
        try:
            with located(client_id):
                table = source.metadata(client_id)
            if table is not None:
                with located(client_id, table.file):
                    self.metadata[client_id] = next(table.read(None)).table.column_names
        except DataError as error:
            self._report(error)

    def _report(self, error: DataError) -> None:
        # Such a file may be there for a user's own TensorFlow ops.
        unknown = isinstance(error.__context__, Unread)
        self.unread += unknown
        (self.notes if unknown else self.problems).append(str(error))

    def _faults(self, split: Split) -> Iterator[Fault]:
        yield from split.broken
        for name in sorted(split.repeated):
            yield Fault("several columns have this name. Rename one.", column=name)
        for key, column in split.columns.items():
            for reason, suspects in column.suspects.items():
                complaint = _complaint(reason, self.columns[key].profile)
                # A dictionary has said what the cells are, and has checked them.
                typed = self._is_described and reason != cells.INFINITE
                if complaint is None or key == self._id_key or typed:
                    continue
                for row, cell, part in suspects:
                    yield Fault(complaint, row, column.name, f"The cell holds {cell}.", part)
                if more := column.counts[reason] - len(suspects):
                    yield Fault(f"{more} more rows have the same problem.", column=column.name)


def _complaint(reason: str, whole: Profile) -> str | None:
    """What is wrong with a cell that may not fit, given what the site's column mostly holds."""
    if reason == dates.NOT_A_DATE:
        return reason if whole.is_date else None
    if reason == shapes.UNEVEN or whole.is_numeric:
        return reason
    return cells.NOT_A_BOOLEAN if whole.is_boolean else None


def _read_split(client_id: str, name: str, table: Table) -> Split:
    split = Split(client_id, name, table.file, table.is_current)
    for batch in table.read(None, split.broken):
        names = [name for name in batch.table.column_names if name]
        split.repeated |= {name for name, uses in collections.Counter(names).items() if uses > 1}
        split.settled[batch.style.words] = None
        for position, name in enumerate(batch.table.column_names):
            if name and name not in split.repeated:
                _note(split, name, batch, position)
        split.rows += len(batch.rows)
        if batch.people is not None:
            split.people.append(np.unique(batch.people))
    for column in split.columns.values():
        # Where rows name their own keys, some batches may lack one.
        column.profile.counts["missing"] += max(0, split.rows - column.rows)
    return split


def _marks(values: pa.Array, batch: Batch) -> Iterator[str]:
    for mark in ".,":
        if matches(values, rf"\{mark}\d+\s*$").any():
            if batch.style.stated_mark or mark == batch.style.usual_mark:
                yield f"decimal mark {batch.style.stated_mark or mark!r}"
            else:
                yield f"decimal mark {mark!r} (private sums need it as --csv-decimal)"


def _note(split: Split, name: str, batch: Batch, position: int) -> None:
    values = plain(batch.table.column(position))
    if batch.labels(name) and levels.is_among(values, {"", *batch.labels(name)}).all():
        values = levels.labelled(batch, name)
    found, refused = _profile(values, batch, name)
    if found.counts["number"] and is_text(values) and not batch.style.declares_types:
        split.settled.update(dict.fromkeys(_marks(values, batch)))
    column = split.columns.setdefault(name_key(name), Column(name))
    column.profile.add(found)
    column.rows += len(values)
    for reason, mask in refused.items():
        if mask.any():
            listed = column.suspects.setdefault(reason, [])
            for index in np.flatnonzero(mask)[: _MOST_CELLS_LISTED - len(listed)]:
                listed.append((int(batch.rows[index]), quote_cell(values, index), batch.part))
            column.counts[reason] += int(mask.sum())


@dataclass
class Profile:
    """Counts of a column's values. Profiles of several batches, files or clients add up.

    Attributes:
        counts: How many values are of each kind. Those that are stored as text are counted as
            `integer`, `number`, `ambiguous`, `boolean`, `date`, `text`, `marker` (such as NA)
            or `missing`, and the others by their stored type. Some numbers count as codes too.
        shapes: One for each rank that occurs, with `None` for a size that varies.
        paths: How many are called like an image's file.
        words: How often each level occurs, or `None` if there are too many to be a category's.
        formats: Those that fit all the dates that end in their year, if there are any such dates.
    """

    counts: collections.Counter[str]
    shapes: dict[int, Shape]
    words: collections.Counter[str] | None = field(default_factory=collections.Counter)
    formats: frozenset[str] | None = None
    paths: int = 0

    def add(self, other: Profile) -> None:
        self.counts += other.counts
        self.paths += other.paths
        words = None if self.words is None or other.words is None else self.words + other.words
        self.words = words if len(words or ()) <= _MOST_LEVELS else None
        if other.formats is not None:
            self.formats = other.formats if self.formats is None else self.formats & other.formats
        for rank, shape in other.shapes.items():
            known = self.shapes.get(rank, shape)
            self.shapes[rank] = tuple(a if a == b else None for a, b in zip(known, shape))

    @property
    def is_numeric(self) -> bool:
        """Whether at least half of it is numbers, so that the rest are likely to be mistakes."""
        if self.counts["text code"] or (self.counts["code"] and self.counts["text"]):
            return False
        words = self.counts["text"] + self.counts["boolean"] + self.counts["date"]
        others = ("text", "boolean", "date", "marker", "missing", "bytes", "code")
        numbers = sum(count for kind, count in self.counts.items() if kind not in others)
        return numbers >= max(1, words)

    @property
    def is_date(self) -> bool:
        return not self.is_numeric and self.counts["date"] > self.counts["text"]

    @property
    def is_boolean(self) -> bool:
        return self.counts["boolean"] > self.counts["text"]

    @property
    def missing(self) -> int:
        is_words = self.counts["text"] and not (self.is_numeric or self.is_boolean or self.is_date)
        return self.counts["missing"] + (0 if is_words else self.counts["marker"])

    @property
    def type(self) -> str:
        kinds = set(+self.counts) - {"marker", "missing", "code"}
        if self.is_date:
            kinds = {"date"}
        elif self.is_numeric or self.is_boolean:
            kinds -= {"text", "date"}
        elif kinds & {"text", "text code"}:
            kinds = {"text"}
        if kinds & {"number", "ambiguous"}:
            kinds = kinds - {"integer", "ambiguous"} | {"number"}
        sizes = " or ".join(str(list(shape)) for shape in self.shapes.values() if shape)
        return f"{' or '.join(sorted(kinds)) or 'empty'} {sizes}".strip()


def _profile(column: pa.Array, batch: Batch, name: str) -> tuple[Profile, dict[str, np.ndarray]]:
    """Also returns the rows that cannot be read as numbers, by the reason."""
    nested = shapes.unnest(column)
    stored = nested.shapes[~nested.absent]
    known: dict[int, Shape] = {}
    if len(stored):
        same = (stored == stored[0]).all(axis=0)
        known[len(same)] = tuple(int(n) if s else None for n, s in zip(stored[0], same))
    counts = collections.Counter(missing=int(nested.absent.sum()))
    refused = {}
    if nested.uneven.any():
        refused[shapes.UNEVEN] = nested.uneven
    elif pa.types.is_null(nested.values.type):
        counts["missing"] += len(nested.values)
    elif is_text(nested.values):
        masks = _kinds_of_text(nested.values, batch, name)
        refused[cells.INFINITE] = nested.rows_with(masks.pop("infinite"))
        counts.update({kind: int(mask.sum()) for kind, mask in masks.items()})
        refused[cells.mark_complaint(batch)] = nested.rows_with(masks["ambiguous"])
        numbers = masks["integer"] | masks["number"]
        refused[dates.NOT_A_DATE] = nested.rows_with(masks["text"] | numbers)
        refused[cells.NOT_A_NUMBER] = nested.rows_with(masks["text"] | masks["date"])
    elif not is_list(nested.values):
        if pa.types.is_floating(nested.values.type):
            infinite = np.isinf(nested.values.to_numpy(zero_copy_only=False))
            refused[cells.INFINITE] = nested.rows_with(infinite)
        gaps = to_mask(nested.values.is_null(nan_is_null=True))
        missing = int(gaps.sum())
        wrong_among = cells.NOT_A_NUMBER if dates.is_typed(nested.values) else dates.NOT_A_DATE
        refused[wrong_among] = nested.rows_with(~gaps)
        counts.update({"missing": missing, _type_name(nested.values): len(nested.values) - missing})
    formats = dates.fitting_formats(nested.values) if counts["date"] else None
    paths = pc.match_substring_regex(column, IMAGE_NAME).true_count if is_text(column) else 0
    return Profile(counts, known, _words(column), formats, paths), refused


def _words(column: pa.Array) -> collections.Counter[str] | None:
    # Some spellings may turn out to be one level, or a gap.
    if not is_text(column) or len(column.unique()) > 4 * _MOST_LEVELS:
        return None
    keys, rows = levels.distinct(column)
    words: collections.Counter[str] = collections.Counter()
    for key, count in zip(keys, np.bincount(rows, minlength=len(keys))):
        if not levels.is_marker(key):
            words[key] += int(count)
    return words


def _kinds_of_text(column: pa.Array, batch: Batch, name: str) -> dict[str, np.ndarray]:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(column)).fill_null("")
    blank = to_mask(pc.equal(words, ""))
    # A single letter is as likely to be a category: F and M, or N, E, S and W.
    spelled_out = [word for word in (*cells.TRUE, *cells.FALSE) if len(word) > 1]
    boolean = to_mask(pc.is_in(words, pa.array(spelled_out)))
    numbers = cells.to_numbers(column, batch, name)
    none = np.zeros(len(column), bool)
    readable = ~np.isnan(numbers.values) & ~boolean
    infinite = np.isinf(numbers.values)
    whole = (numbers.values == np.floor(numbers.values)) & ~infinite
    text = numbers.refused.get(cells.NOT_A_NUMBER, none) & ~boolean
    date = text & matches(column, dates.ANY_ORDER) if text.any() else none
    kinds = {
        "infinite": infinite,
        "missing": blank,
        "marker": numbers.missing & ~blank,
        "boolean": boolean,
        "integer": readable & whole,
        "number": readable & ~whole,
        "ambiguous": numbers.refused.get(cells.mark_complaint(batch), none),
        "date": date,
        "text": text & ~date,
    }
    # Digits are codes where the file declares them as text, or where they keep a leading zero.
    codes = matches(words, r"^0\d") | batch.style.declares_types
    return kinds | {"text code" if batch.style.declares_types else "code": readable & codes}


def _type_name(values: pa.Array) -> str:
    if pa.types.is_floating(values.type):
        return f"float{values.type.bit_width}"
    if pa.types.is_boolean(values.type):
        return "boolean"
    if dates.is_typed(values):
        return "date"
    if pa.types.is_nested(values.type):  # Its members' names may come from the data.
        return "records"
    return "bytes" if is_bytes(values) else str(values.type)
