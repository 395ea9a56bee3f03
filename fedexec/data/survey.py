"""Reads all of a site's data as a worker would, to tell its operator what is there."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedexec.data import cells
from fedexec.data.batches import Batch, name_key, plain
from fedexec.data.faults import Fault, located, quote
from fedexec.data.options import DataOptions
from fedexec.data.profiles import Profile, profile
from fedexec.data.readers.formats import UnknownFormat
from fedexec.data.sources.choose import choose_source
from fedexec.data.sources.source import Source, Table
from fedexec.data.steady import read_steadily
from fedexec.errors import DataError
from fedexec.limits import Limits

# For one reason, in one column of one file. The others are counted.
_MOST_CELLS_LISTED = 10


@dataclass
class Column:
    """A column of one split. `suspects` holds, for each reason, the first rows and their cells."""

    name: str
    profile: Profile = field(default_factory=lambda: Profile(collections.Counter(), {}))
    suspects: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass
class Split:
    client_id: str
    name: str
    file: str | None
    rows: int = 0
    columns: dict[str, Column] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)


class Survey:
    """Raises `ArgumentError` or `DataError` where a worker would not even start.

    Attributes:
        columns: Each column over the whole site, by the key of its name.
        metadata: The keys of each client's metadata.
        problems: What a computation would fail on. They quote cells.
        notes: What is allowed, but may not be meant.
    """

    def __init__(self, options: DataOptions, name: str | None = None) -> None:
        source = choose_source(options, name=name, cache_bytes=Limits.data_cache_bytes)
        self._id_key = name_key(options.client_column or "")
        self.client_ids = source.catalogue().ids
        self.splits: list[Split] = []
        self.columns: dict[str, Column] = {}
        self.metadata: dict[str, list[str]] = {}
        self.problems: list[str] = []
        self.notes: list[str] = []
        if not self.client_ids:
            where = options.loader or Path(options.data or "").name
            self.problems.append(f"{where!r} has no clients. Check the path, or add data.")
        for client_id in self.client_ids:
            self._visit(source, client_id)
        for split in self.splits:
            for key, column in split.columns.items():
                self.columns.setdefault(key, Column(column.name)).profile.add(column.profile)
        for split in self.splits:
            for fault in self._faults(split):
                self._report(fault.to_error(split.client_id, split.file))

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
        unknown = isinstance(error.__context__, UnknownFormat)
        (self.notes if unknown else self.problems).append(str(error))

    def _faults(self, split: Split) -> Iterator[Fault]:
        for name in sorted(split.repeated):
            yield Fault("several columns have this name. Rename one.", column=name)
        for key, column in split.columns.items():
            for reason, suspects in column.suspects.items():
                complaint = _complaint(reason, self.columns[key].profile)
                if complaint is None or key == self._id_key:
                    continue
                for row, cell in suspects:
                    yield Fault(complaint, row, column.name, f"The cell holds {cell}.")
                if more := column.counts[reason] - len(suspects):
                    yield Fault(f"{more} more rows have the same problem.", column=column.name)


def _complaint(reason: str, whole: Profile) -> str | None:
    """What is wrong with a cell that is no number, given what the site's column mostly holds."""
    if reason not in (cells.AMBIGUOUS, cells.NOT_A_NUMBER) or whole.is_numeric:
        return reason
    return cells.NOT_A_BOOLEAN if whole.is_boolean else None


def _read_split(client_id: str, name: str, table: Table) -> Split:
    split = Split(client_id, name, table.file)
    for batch in table.read(None):
        names = [name for name in batch.table.column_names if name]
        split.repeated |= {name for name, uses in collections.Counter(names).items() if uses > 1}
        for position, name in enumerate(batch.table.column_names):
            if name and name not in split.repeated:
                _note(split, name, batch, position)
        split.rows += len(batch.rows)
    return split


def _note(split: Split, name: str, batch: Batch, position: int) -> None:
    values = plain(batch.table.column(position))
    found, refused = profile(values, batch.decimal_mark)
    if name_key(name) not in split.columns:
        # Where rows name their own keys, one may first appear late.
        found.counts["missing"] += split.rows
    column = split.columns.setdefault(name_key(name), Column(name))
    column.profile.add(found)
    for reason, mask in refused.items():
        if mask.any():
            listed = column.suspects.setdefault(reason, [])
            for index in np.flatnonzero(mask)[: _MOST_CELLS_LISTED - len(listed)]:
                listed.append((int(batch.rows[index]), quote(values[index].as_py())))
            column.counts[reason] += int(mask.sum())
