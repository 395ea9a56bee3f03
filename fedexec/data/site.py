"""A site's data, as a worker serves it to computations."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import cachetools

from fedexec._tff import tf
from fedexec.data.datasets import DatasetMaker
from fedexec.data.examples import Values, to_examples
from fedexec.data.faults import Fault, located
from fedexec.data.options import DataOptions
from fedexec.data.request import DATASET_SERVICE, METADATA_SERVICE, Request
from fedexec.data.sources.choose import choose_source, data_path
from fedexec.data.sources.source import Catalogue, Table
from fedexec.data.steady import read_steadily, while_unchanged
from fedexec.errors import ArgumentError
from fedexec.graphs.failures import carried
from fedexec.graphs.site_calls import SiteServices

# What an entry of the cache costs beside its examples, and each path that it watches.
_ENTRY_BYTES = 4096
_PATH_BYTES = 512


@dataclass(frozen=True)
class _Answer:
    tensors: list[tf.Tensor]
    is_current: Callable[[], bool] | None
    nbytes: int
    # A streamed dataset works only while its maker lives.
    maker: DatasetMaker | None = None


class Site:
    """Answers `client_dataset` and `client_metadata`, on any number of threads.

    Args:
        name: The ID of the only client, if the data is a single file.
        cache_bytes: The most memory that parsed data may keep between calls.

    Attributes:
        root: Where users' own relative paths open: the folder, or the single file itself.
        services: What the worker binds a graph's requests to.
    """

    def __init__(self, options: DataOptions, *, name: str | None, cache_bytes: int) -> None:
        path = data_path(options)
        self.root: Path | None = path.resolve() if path else None
        self._source = choose_source(options, name=name, cache_bytes=cache_bytes)
        if options.client_column is not None:
            cache_bytes -= cache_bytes // 2  # The source keeps the parsed file in the other half.
        # Loading holds up to three copies of a client, which should fit the bound as well.
        self._largest_client = cache_bytes // 3
        self._answers: cachetools.LRUCache[tuple[str, bytes, bytes], _Answer] = cachetools.LRUCache(
            cache_bytes, getsizeof=lambda answer: answer.nbytes
        )
        self._lock = threading.Lock()
        self._plan = functools.lru_cache(maxsize=1024)(self._make_plan)
        self.services: SiteServices = {
            DATASET_SERVICE: functools.partial(self._serve, DATASET_SERVICE, self._load_dataset),
            METADATA_SERVICE: functools.partial(self._serve, METADATA_SERVICE, self._load_metadata),
        }

    def catalogue(self) -> Catalogue:
        """The clients as they are now. It costs one `stat` unless they have changed."""
        return self._source.catalogue()

    def _serve(
        self, service: str, load: Callable[[bytes, str], _Answer], *arguments: tf.Tensor
    ) -> list[tf.Tensor]:
        values = [argument.numpy() for argument in arguments]
        if len(values) != 2 or not all(isinstance(value, bytes) for value in values):
            raise ArgumentError(f"{service} takes two strings: a request and a client's ID.")
        request, client_id = values
        key = (service, request, client_id)
        with self._lock:
            answer = self._answers.get(key)
        if answer and answer.is_current and answer.is_current():
            return answer.tensors
        with self._lock:
            self._answers.pop(key, None)
        answer = load(request, client_id.decode(errors="replace"))
        if answer.is_current and answer.nbytes <= self._answers.maxsize:
            with self._lock:
                self._answers[key] = answer
        return answer.tensors

    def _make_plan(self, request_json: bytes) -> tuple[Request, DatasetMaker]:
        request = Request.from_json(request_json)
        return request, DatasetMaker(request.fields, functools.partial(self._stream, request))

    def _load_dataset(self, request_json: bytes, client_id: str) -> _Answer:
        request, maker = self._plan(request_json)

        def load(table: Table) -> _Answer:
            overhead = _ENTRY_BYTES + len(request_json) + _PATH_BYTES * table.watched
            parts, nbytes = [], 0
            for part in to_examples(table.read(request.fields), request, client_id):
                parts.append(part)
                nbytes += sum(values.nbytes for values in part)
                if nbytes > self._largest_client:
                    return _Answer([maker.streamed(client_id)], table.is_current, overhead, maker)
            examples = [
                Values.join(field, [part[index] for part in parts])
                for index, field in enumerate(request.fields)
            ]
            parts.clear()  # Before TensorFlow makes its own copy.
            return _Answer([maker.in_memory(examples)], table.is_current, overhead + nbytes)

        find = functools.partial(self._source.table, client_id, request.stored_split)
        return read_steadily(client_id, find, load)

    def _stream(self, request: Request, client_id: str) -> Iterator[list[Values]]:
        with carried():
            with located(client_id):
                table = self._source.table(client_id, request.stored_split)
            with located(client_id, table.file):
                examples = to_examples(table.read(request.fields), request, client_id)
                yield from while_unchanged(table, examples)

    def _load_metadata(self, request_json: bytes, client_id: str) -> _Answer:
        request, _ = self._plan(request_json)

        def find() -> Table:
            table = self._source.metadata(client_id)
            if table is None:
                raise Fault(
                    "it has no metadata. That is a JSON file with the name of the client's own "
                    "file, or metadata.json in its folder. --client-column and --loader have none."
                )
            return table

        def load(table: Table) -> _Answer:
            (record,) = to_examples(table.read(request.fields), request, client_id)
            tensors = [
                tf.constant(v.data[0] if v.shapes is None else v.data.reshape(v.shapes[0]), f.dtype)
                for f, v in zip(request.fields, record)
            ]
            nbytes = _ENTRY_BYTES + len(request_json) + sum(values.nbytes for values in record)
            return _Answer(tensors, table.is_current, nbytes)

        return read_steadily(client_id, find, load)
