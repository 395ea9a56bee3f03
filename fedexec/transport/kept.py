"""What a worker keeps from earlier batches, so that it need not travel again."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import cachetools

from fedexec.graphs.serialized import SerializedDataset

# What an entry takes beyond its graph, so that tiny datasets are bounded too.
_BYTES_PER_ENTRY = 1024


class Missing(Exception):
    """A batch names a computation or a dataset that is not at the worker."""


class KeptDatasets:
    """The datasets that were used last, up to a size.

    The worker has one. A coordinator has one for each worker, holding only sizes, and puts it
    through the same steps to know what that worker still has.
    """

    def __init__(self, capacity: int) -> None:
        self._lock = threading.Lock()
        self._resize(capacity)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key, (None,))[0]

    def note(self, used: Mapping[Any, SerializedDataset], *, hold: bool) -> None:
        """Comes after a whole batch, so that its new datasets do not displace those it names."""
        with self._lock:
            for key, dataset in used.items():
                if (size := len(dataset.graph) + _BYTES_PER_ENTRY) <= self._entries.maxsize:
                    self._entries[key] = (dataset if hold else True, size)

    def expect_less(self) -> None:
        """For a worker that has lost some: other coordinators have a share of its room."""
        with self._lock:
            self._resize(self._entries.maxsize // 2)

    def _resize(self, capacity: float) -> None:
        self._entries: cachetools.LRUCache = cachetools.LRUCache(capacity, lambda entry: entry[1])
