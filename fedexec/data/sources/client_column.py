"""One file that holds many clients, told apart by a column."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import BadCells, Batch, Header, NoSuchColumn, merged, to_mask
from fedexec.data.consistent_read import Snapshot, read_steadily
from fedexec.data.convert.spelling import client_ids
from fedexec.data.faults import Fault, afresh, located
from fedexec.data.request import Field, columns_of
from fedexec.data.sources.source import (
    Catalogue,
    Fields,
    Source,
    Table,
    has_changed,
    in_turn,
    require_train,
    unknown_client,
)
from fedexec.errors import DataError

# What Arrow keeps for each column of a batch, beside its values.
_COLUMN_BYTES = 512


def _without_others_keys(batch: Batch, width: int) -> Batch:
    """Where keys vary along a file, most of a batch's columns may be other clients' alone."""
    if batch.table.num_columns == width:
        return batch
    used = [n for n, cells in enumerate(batch.table.columns) if cells.null_count < len(cells)]
    return dataclasses.replace(batch, table=batch.table.select(used))


def _with_ids(batch: Batch, column: str) -> tuple[Batch, pa.Array]:
    """Leaves out the rows that are no client's, and keeps a doubt about the first."""
    batch = batch.with_columns([column])  # A record may lack the key.
    while True:
        try:
            return batch, client_ids(batch, column)
        except BadCells as fault:
            doubt = batch.doubt or Fault(fault.reason, fault.row, column, fault.detail, fault.file)
            batch = dataclasses.replace(batch.take(np.flatnonzero(~fault.mask)), doubt=doubt)


@dataclasses.dataclass(frozen=True)
class _Part:
    """A batch whose rows are sorted by `owners`, the numbers of their clients."""

    batch: Batch
    owners: np.ndarray

    def rows_of(self, client: int) -> Batch:
        start, end = self.owners.searchsorted(np.array([client, client + 1], self.owners.dtype))
        table, rows = self.batch.table.slice(start, end - start), self.batch.rows[start:end]
        return dataclasses.replace(self.batch, table=table, rows=rows)


@dataclasses.dataclass(frozen=True)
class _Contents:
    """What one version of the file holds.

    Attributes:
        parts: Those with rows of each client, by its number. `None` if it is too large to keep.
        doubt: About a row that could be any client's, or nobody's.
    """

    table: Table
    numbers: dict[str, int]
    parts: Mapping[int, list[_Part]] | None = None
    names: Sequence[str] = ()
    error: DataError | None = None
    doubt: Fault | None = None
    rows: Mapping[str, int] = dataclasses.field(default_factory=dict)


class CutFile(Source):
    """Parses the file once for each change, unless it takes more than `cache_bytes`.

    Args:
        find: Gives the whole table as it is now.
        paths: Gives those to watch while it cannot be read.
    """

    def __init__(
        self,
        name: str | None,
        find: Callable[[], Table],
        paths: Callable[[], list[Path]],
        column: str,
        cache_bytes: int,
    ) -> None:
        self._name, self._find, self._paths = name, find, paths
        self._column, self._cache_bytes = column, cache_bytes
        self._lock = threading.Lock()
        self._contents = read_steadily(None, self._find, self._parse)
        self._catalogue = self._list_clients()

    def checked(self) -> CutFile:
        """For a worker's start. Later such a row fails a call, but may not fail a private sum."""
        if self._contents.doubt:
            raise self._contents.doubt.to_error(None, self._name)
        return self

    def catalogue(self) -> Catalogue:
        self._current()
        return self._catalogue

    def table(self, client_id: str, split: str) -> Table:
        contents = self._current()
        if contents.error is not None:
            raise afresh(contents.error, client_id)
        if client_id not in contents.numbers:
            raise unknown_client(client_id)
        with located(client_id, self._name):
            require_train(split)

        def read(fields: Fields) -> Iterator[Batch]:
            if contents.parts is None:
                return merged(self._scan(contents.table, client_id, fields))
            # Where rows name their own columns, this client's may lack one that others have.
            Header(contents.names).select(fields)
            number = contents.numbers[client_id]
            own = merged(part.rows_of(number) for part in contents.parts[number])
            if fields is None:
                return (_without_others_keys(batch, len(contents.names)) for batch in own)
            return (batch.with_columns(columns_of(fields)) for batch in own)

        def with_doubt(fields: Fields) -> Iterator[Batch]:
            return (dataclasses.replace(batch, doubt=contents.doubt) for batch in read(fields))

        return dataclasses.replace(contents.table, stored=with_doubt)

    def _scan(self, table: Table, client_id: str, fields: Fields) -> Iterator[Batch]:
        for stored in table.stored(fields and [*fields, Field.any(self._column)]):
            batch, ids = _with_ids(stored, self._column)
            yield batch.take(np.flatnonzero(to_mask(pc.equal(ids, client_id))))

    def _current(self) -> _Contents:
        with in_turn(self._lock):
            if has_changed(self._contents.table):
                # The old rows go first, so that two versions are never in memory together.
                self._contents = dataclasses.replace(self._contents, parts=None)
                watch = Snapshot(self._paths()).is_current
                broken = Table(self._name, self._contents.table.stored, watch)
                try:
                    self._contents = read_steadily(None, self._find, self._parse)
                    if not self._contents.doubt:
                        self._catalogue = self._list_clients()
                except DataError as error:
                    # The catalogue stays: a broken file must not look like a site without clients.
                    self._contents = _Contents(broken, {}, error=afresh(error))
            return self._contents

    def _list_clients(self) -> Catalogue:
        return Catalogue.of(self._contents.numbers, self._contents.rows.__getitem__)

    def _parse(self, table: Table) -> _Contents:
        numbers: dict[str, int] = {}
        names: dict[str, None] = {}
        parts: dict[int, list[_Part]] = collections.defaultdict(list)
        nbytes, rows, doubt = 0, collections.Counter[str](), None
        for stored in table.stored(None):
            names.update(dict.fromkeys(stored.table.column_names))
            batch, ids = _with_ids(stored, self._column)
            doubt, ids = doubt or batch.doubt, ids.dictionary_encode()
            present = ids.dictionary.to_pylist()
            rows.update(dict(zip(present, np.bincount(ids.indices.to_numpy()).tolist())))
            distinct = [numbers.setdefault(id_, len(numbers)) for id_ in present]
            owners = np.array(distinct, np.int32)[ids.indices.to_numpy()]
            nbytes += batch.table.nbytes + batch.rows.nbytes + owners.nbytes
            nbytes += _COLUMN_BYTES * batch.table.num_columns + 8 * len(distinct)
            if nbytes > self._cache_bytes:
                parts.clear()
                continue
            order = owners.argsort(kind="stable")
            part = _Part(batch.take(order), owners[order])
            for number in distinct:
                parts[number].append(part)
        if names:
            try:
                Header(list(names), stored.style.advice).find(self._column)
            except NoSuchColumn as fault:
                fix = f"Correct the site's client column. {stored.style.advice}"
                fault.reason = f"there is no such column. {fix}".strip()
                raise
        kept = parts if nbytes <= self._cache_bytes else None
        return _Contents(table, numbers, kept, list(names), rows=rows, doubt=doubt)
