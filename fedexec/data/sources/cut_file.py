"""One file that holds many clients, told apart by a column."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Batch, is_list, merged, to_mask
from fedexec.data.cells import to_text
from fedexec.data.faults import Fault, located
from fedexec.data.options import DataOptions
from fedexec.data.readers import formats
from fedexec.data.request import Field
from fedexec.data.snapshots import Snapshot
from fedexec.data.sources.entries import as_text
from fedexec.data.sources.source import Catalogue, Table, require_train, unknown_client
from fedexec.data.steady import read_steadily
from fedexec.errors import DataError


def client_ids(batch: Batch, column: str) -> pa.Array:
    """Each row's ID, as it is written but for the spaces around it."""
    cells = batch.column(column)
    if is_list(cells):
        raise Fault("it does not hold one ID in each row. Choose another.", column=column)
    ids = pc.utf8_trim_whitespace(to_text(cells)).fill_null("")
    if (blank := to_mask(pc.equal(ids, "")) | to_mask(cells.is_null(nan_is_null=True))).any():
        raise Fault(
            "the client's ID is missing. Fill it in, or remove the row.",
            row=int(batch.rows[blank.argmax()]),
            column=column,
        )
    return ids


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
    """What one version of the file holds. `parts` is `None` if it is too large to keep."""

    snapshot: Snapshot
    numbers: dict[str, int]
    parts: list[_Part] | None = None
    error: DataError | None = None


class CutFile:
    """Parses the file once for each change, unless it takes more than `cache_bytes`."""

    def __init__(self, path: Path, options: DataOptions, column: str, cache_bytes: int) -> None:
        self._path, self._column, self._cache_bytes = path, column, cache_bytes
        self._name = as_text(path.name)
        reader = formats.reader_for(path, default=formats.DELIMITED)
        self._read = functools.partial(formats.read, path, reader, options)
        self._lock = threading.Lock()
        self._contents = self._parse_steadily()
        self._catalogue = Catalogue.of(self._contents.numbers)

    def catalogue(self) -> Catalogue:
        self._current()
        return self._catalogue

    def splits(self, client_id: str) -> Sequence[str]:
        return ["train"]

    def table(self, client_id: str, split: str) -> Table:
        contents = self._current()
        if (error := contents.error) is not None:
            raise DataError(error._message, client_id=client_id, _detail=error._detail)
        if client_id not in contents.numbers:
            raise unknown_client(client_id)
        with located(client_id, self._name):
            require_train(split)

        def read(fields: Sequence[Field] | None) -> Iterator[Batch]:
            if contents.parts is None:
                return merged(self._scan(client_id, fields))
            return merged(part.rows_of(contents.numbers[client_id]) for part in contents.parts)

        return Table(self._name, read, contents.snapshot.is_current)

    def metadata(self, client_id: str) -> Table | None:
        return None

    def _scan(self, client_id: str, fields: Sequence[Field] | None) -> Iterator[Batch]:
        id_field = Field(self._column, "string", (), (self._column,))
        for batch in self._read(fields and [*fields, id_field]):
            own = to_mask(pc.equal(client_ids(batch, self._column), client_id))
            yield batch.take(np.flatnonzero(own))

    def _current(self) -> _Contents:
        with self._lock:
            if not self._contents.snapshot.is_current():
                # The old rows go first, so that two versions are never in memory together.
                self._contents = dataclasses.replace(self._contents, parts=None)
                snapshot = Snapshot([self._path])
                try:
                    self._contents = self._parse_steadily()
                    self._catalogue = Catalogue.of(self._contents.numbers)
                except DataError as error:
                    # The catalogue stays: a broken file must not look like a site without clients.
                    bare = DataError(error._message, _detail=error._detail)
                    self._contents = _Contents(snapshot, {}, error=bare)
            return self._contents

    def _parse_steadily(self) -> _Contents:
        snapshots = []

        def find() -> Table:
            snapshots.append(Snapshot([self._path]))
            return Table(self._name, self._read, snapshots[-1].is_current)

        return read_steadily(None, find, lambda table: self._parse(table, snapshots[-1]))

    def _parse(self, table: Table, snapshot: Snapshot) -> _Contents:
        numbers: dict[str, int] = {}
        names: dict[str, None] = {}
        parts: list[_Part] = []
        nbytes = 0
        for batch in table.read(None):
            names.update(dict.fromkeys(batch.table.column_names))
            ids = client_ids(batch, self._column).dictionary_encode()
            distinct = [numbers.setdefault(id_, len(numbers)) for id_ in ids.dictionary.to_pylist()]
            owners = np.array(distinct, np.int32)[ids.indices.to_numpy()]
            nbytes += batch.table.nbytes + batch.rows.nbytes + owners.nbytes
            if nbytes > self._cache_bytes:
                parts.clear()
                continue
            order = owners.argsort(kind="stable")
            parts.append(_Part(batch.take(order), owners[order]))
        parts = [_Part(part.batch.with_columns(names), part.owners) for part in parts]
        return _Contents(snapshot, numbers, parts if nbytes <= self._cache_bytes else None)
