"""A site's data, as a worker serves it to computations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedexec._tff import tf
from fedexec.cache import Cache
from fedexec.data.batches import NoSuchColumn
from fedexec.data.consistent_read import read_steadily, while_unchanged
from fedexec.data.convert import dates
from fedexec.data.convert.examples import (
    DatasetMaker,
    Values,
    noting_dates,
    read_field,
    to_examples,
)
from fedexec.data.convert.frames import KINDS, Columns, Wanted, read_columns, stored_fields
from fedexec.data.data_options import ROW, DataOptions, person_column
from fedexec.data.faults import Fault, located
from fedexec.data.readable_rows import PeopleRows, readable_columns, readable_examples
from fedexec.data.readers.formats import is_known
from fedexec.data.readers.header import names_above_numbers
from fedexec.data.request import DATASET_SERVICE, METADATA_SERVICE, Request
from fedexec.data.schema import SiteSchema
from fedexec.data.sources.choose import data_path
from fedexec.data.sources.described import DescribedSource
from fedexec.data.sources.source import Catalogue, Table
from fedexec.data.sources.tables import Tables
from fedexec.errors import ArgumentError
from fedexec.graphs.failures import carried
from fedexec.graphs.safety import reads
from fedexec.graphs.site_calls import SiteServices

# What an entry of the cache costs beside its examples, and each path that it watches.
_ENTRY_BYTES = 4096
_PATH_BYTES = 512
# What the traced graphs of one request cost.
_PLAN_BYTES = 2**18

Kinds = Mapping[str, str | Sequence[str]]


@dataclasses.dataclass(frozen=True)
class _Answer:
    value: Any
    is_current: Callable[[], bool] | None
    nbytes: int
    # A streamed dataset works only while its maker lives.
    maker: DatasetMaker | None = None
    # Whether each of its numeric columns holds dates.
    dated: Mapping[str, bool] = dataclasses.field(default_factory=dict)


def _overhead(table: Table) -> int:
    return _ENTRY_BYTES + _PATH_BYTES * table.watched


def _wanted(columns: Kinds) -> list[Wanted]:
    if not all(kind in KINDS for kind in columns.values() if isinstance(kind, str)):
        raise ArgumentError(f"A table's columns must each be one of {', '.join(KINDS)}.")
    return [(name, kind if isinstance(kind, str) else (*kind,)) for name, kind in columns.items()]


class Site:
    """Answers `client_dataset` and `client_metadata`, on any number of threads.

    Args:
        cache_bytes: The most memory that parsed data may keep between calls.
        names: What the worker is called, as `Tables` takes it.

    Attributes:
        root: Where users' own relative paths open: the folder, or the single file itself.
        services: What the worker binds a graph's requests to.
        schemas: For each table, the columns that it can show to coordinators.
    """

    def __init__(self, options: DataOptions, *, cache_bytes: int, **names: str | None) -> None:
        path = data_path(options)
        self.root: Path | None = path.resolve() if path else None
        self.tables = Tables(
            options, cache_bytes=cache_bytes, pins=lambda: reads.current_observer().pins, **names
        )
        self._options = options
        self.schemas = {name: SiteSchema(*table) for name, table in self.tables.each.items()}
        # For what all the tables have in common: who a person is, and whether there is metadata.
        self._first = next(iter(self.tables.each.values())).source
        cache_bytes -= self.tables.own_bytes
        # Loading holds up to three copies of a client, which should fit the bound as well.
        self._largest_client = cache_bytes // 3
        self._answers: Cache[_Answer] = Cache(cache_bytes)
        # A stream needs its plan while it runs, so even the smallest bound leaves room for some.
        room = max(cache_bytes // 16, 64 * _PLAN_BYTES)
        self._plans: Cache[tuple[Request, DatasetMaker]] = Cache(room)
        self._planning = threading.Lock()
        self.services: SiteServices = {
            DATASET_SERVICE: functools.partial(self._serve, DATASET_SERVICE, self._load_dataset),
            METADATA_SERVICE: functools.partial(self._serve, METADATA_SERVICE, self._load_metadata),
        }

    def catalogue(self) -> Catalogue:
        """The clients as they are now. It costs one `stat` unless they have changed."""
        return self.tables.catalogue()

    def table(self, client_id: str, columns: Kinds, name: str | None = None) -> pd.DataFrame:
        """The rows of a client's split `train`, indexed by person. Its values are read-only.

        Args:
            columns: From a name to "number", "date" or "boolean", which give float64 with NaN for
                a missing value, or to the levels of a category.
            name: The table's.

        Raises:
            DataError: If a column is absent, or a cell does not fit.
        """
        wanted = _wanted(columns)
        key = ("table", name, client_id)
        kept = self._recall(key)
        if kept and all(column in kept.value.arrays for column in wanted):
            return kept.value.frame(wanted)

        def load(table: Table) -> _Answer:
            # Looked at after the table was found, so that both are of one version of the file.
            known = kept.value.arrays if kept and kept.is_current and kept.is_current() else {}
            unknown = [column for column in wanted if column not in known]
            new = read_columns(table.read(stored_fields(unknown)), unknown, client_id)
            found = Columns(new.people, {**known, **new.arrays})
            if found.nbytes > self._largest_client:
                found = Columns(new.people, {column: found.arrays[column] for column in wanted})
            return _Answer(found, table.is_current, _overhead(table) + found.nbytes)

        return self._keep(key, self._load(name, client_id, "train", load)).frame(wanted)

    def people(
        self, client_id: str, asked: Request | None, *, each_row: bool = False
    ) -> np.ndarray:
        """The distinct people behind a request's examples, or behind all of the split `train`.

        With `each_row`, a person comes once for each of their rows.
        """

        def read(table: Table) -> np.ndarray:
            if asked is None:
                parts = [read_columns(table.read([]), [], client_id).people]
            else:
                parts = [np.empty(0, np.uint64)]
                for _ in to_examples(table.read(asked.stored_fields), asked, client_id, parts):
                    pass
            people = np.concatenate(parts) if each_row else np.unique(np.concatenate(parts))
            people.flags.writeable = False
            return people

        text, split = (asked.to_json(), asked.stored_split) if asked else ("", "train")
        name = asked.table if asked else None
        return self._read_once(f"people {each_row} {text}", name, client_id, split, read)

    def person_lacking(self) -> str | None:
        """Says so if a first look at the data does not find the column that `--person` names."""
        if (column := person_column(self._options.person)) is None:
            return None
        # A query is left to its first call, since the database may be down.
        for source in self.tables.files:
            # Any other fault can be mended while the worker runs, and a call names it.
            with contextlib.suppress(Exception):
                client_id = source.catalogue().ids[0]
                try:
                    source.table(client_id, "train").require(column)
                except NoSuchColumn as fault:
                    return f"the client {client_id!r} has no column {column!r}. {fault.detail}"
        return None

    def first_columns(self) -> Sequence[str | None]:
        """Those of the first client's file, without a dictionary. None is a name in doubt."""
        source, flags = self._first, self._options
        # The operator's word that there is a header: without that column, the read fails.
        named = person_column(flags.person) or flags.client_column
        is_sure = named or flags.csv_columns or flags.csv_header_row
        with contextlib.suppress(Exception):  # As in `person_lacking`.
            if self.root and not flags.dictionary:
                table = source.table(source.catalogue().ids[0], "train")
                if is_known(table.file or ""):  # Images would take long, and have no columns.
                    rows = next(table.read(None)).table
                    return rows.column_names if is_sure else names_above_numbers(rows)
        return []

    def names_people(self) -> bool:
        """Whether a person is more than a row's position."""
        source = self._first
        if isinstance(source, DescribedSource):
            return source.file.current().person not in (None, ROW)
        return self._options.person not in (None, ROW)

    def readable_examples(self, client_id: str, request: Request) -> PeopleRows:
        """A request's examples and their people, without the rows that cannot be read."""
        read = functools.partial(readable_examples, request=request, client_id=client_id)
        split = request.stored_split
        return self._read_once(request.to_json(), request.table, client_id, split, read)

    def readable_table(
        self, client_id: str, columns: Kinds, name: str | None = None
    ) -> pd.DataFrame:
        """`table`, without the rows that cannot be read."""
        wanted = _wanted(columns)
        read = functools.partial(readable_columns, wanted=wanted, client_id=client_id)
        return self._read_once(repr(wanted), name, client_id, "train", read).frame(wanted)

    def dataset_maker(self, request: Request) -> DatasetMaker:
        return self._plan(request.to_json().encode())[1]

    def _read_once(
        self, what: str, name: str | None, client_id: str, split: str, read: Callable[[Table], Any]
    ) -> Any:
        def load(table: Table) -> _Answer:
            found = read(table)
            return _Answer(found, table.is_current, _overhead(table) + len(what) + found.nbytes)

        if kept := self._recall(key := ("read", what, name, client_id)):
            return kept.value
        return self._keep(key, self._load(name, client_id, split, load))

    def _load(
        self, name: str | None, client_id: str, split: str, load: Callable[[Table], _Answer]
    ) -> _Answer:
        return read_steadily(client_id, lambda: self.tables.find(name, client_id, split), load)

    def _serve(
        self, service: str, load: Callable[[bytes, str], _Answer], *arguments: tf.Tensor
    ) -> list[tf.Tensor]:
        values = [argument.numpy() for argument in arguments]
        if len(values) != 2 or not all(isinstance(value, bytes) for value in values):
            raise ArgumentError(f"{service} takes two strings: a request and a client's ID.")
        request, client_id = values
        key = (service, request, client_id)
        if (answer := self._recall(key)) is None:
            self._keep(key, answer := load(request, client_id.decode(errors="replace")))
        dates.require_alike(reads.current_observer().dated, answer.dated)
        return answer.value

    def _recall(self, key: Hashable) -> _Answer | None:
        answer = self._answers.get(key)
        if answer and answer.is_current and answer.is_current():
            return answer
        self._answers.pop(key)
        return None

    def _keep(self, key: Hashable, answer: _Answer) -> Any:
        if answer.is_current:
            self._answers.put(key, answer, answer.nbytes)
        return answer.value

    def _plan(self, request_json: bytes) -> tuple[Request, DatasetMaker]:
        with self._planning:
            if (plan := self._plans.get(request_json)) is None:
                request = Request.from_json(request_json)
                maker = DatasetMaker(request.fields, functools.partial(self._stream, request))
                nbytes = min(_PLAN_BYTES + 16 * len(request_json), self._plans.capacity)
                plan = self._plans.put(request_json, (request, maker), nbytes)
        return plan

    def _load_dataset(self, request_json: bytes, client_id: str) -> _Answer:
        request, maker = self._plan(request_json)

        def in_table(dated: Mapping[str, bool]) -> dict[str, bool]:
            """Two tables may each have a column of one name."""
            return {".".join(filter(None, (request.table, n))): v for n, v in dated.items()}

        def load(table: Table) -> _Answer:
            overhead = _overhead(table) + len(request_json)
            parts, nbytes, dated = [], 0, dict[str, bool]()
            batches = noting_dates(table.read(request.stored_fields), request, dated)
            for part in to_examples(batches, request, client_id):
                parts.append(part)
                nbytes += sum(values.nbytes for values in part)
                if nbytes > self._largest_client:
                    stream = maker.streamed(client_id)
                    return _Answer([stream], table.is_current, overhead, maker, in_table(dated))
            examples = [
                Values.join(field, [part[index] for part in parts])
                for index, field in enumerate(request.fields)
            ]
            parts.clear()  # Before TensorFlow makes its own copy.
            dataset = maker.in_memory(examples)
            return _Answer([dataset], table.is_current, overhead + nbytes, None, in_table(dated))

        return self._load(request.table, client_id, request.stored_split, load)

    def _stream(self, request: Request, client_id: str) -> Iterator[list[Values]]:
        with carried():
            with located(client_id):
                table = self.tables.find(request.table, client_id, request.stored_split)
            with located(client_id, table.file):
                examples = to_examples(table.read(request.stored_fields), request, client_id)
                yield from while_unchanged(table, examples)

    def _load_metadata(self, request_json: bytes, client_id: str) -> _Answer:
        request, _ = self._plan(request_json)

        def find() -> Table:
            table = self._first.metadata(client_id)
            if table is None:
                raise Fault(
                    "it has no metadata. That is a JSON file with the name of the client's own "
                    "file, or metadata.json in its folder. --client-column and --loader have none."
                )
            return table

        def load(table: Table) -> _Answer:
            (batch,) = table.read(request.fields)
            # Text may be empty here, since there is no row to drop.
            record = [
                read_field(batch, field, "nan" if field.dtype == "string" else "error")[0]
                for field in request.fields
            ]
            tensors = [
                tf.constant(v.data[0] if v.shapes is None else v.data.reshape(v.shapes[0]), f.dtype)
                for f, v in zip(request.fields, record)
            ]
            nbytes = _ENTRY_BYTES + len(request_json) + sum(values.nbytes for values in record)
            return _Answer(tensors, table.is_current, nbytes)

        return read_steadily(client_id, find, load)
