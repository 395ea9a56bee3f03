"""What a worker keeps from earlier batches, so that it need not travel again."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import cachetools

from fedexec.graphs.serialized import SerializedDataset

# A dataset's number, or the digest of a read-only array.
Key = int | bytes

# What an entry takes beyond its content, so that tiny ones are bounded too.
_BYTES_PER_ENTRY = 1024


class Missing(Exception):
    """A batch names a computation, a dataset or an array that is not at the worker."""


class ArgumentCache:
    """The datasets and the read-only arrays that were used last, each kind up to a size.

    The worker has one, in which each stream is the `owner` of its entries and can name no others.
    A coordinator has one for each worker, without owners and holding only sizes, and puts it
    through the same steps to know what that worker still has.
    """

    def __init__(self, dataset_bytes: int, array_bytes: int) -> None:
        self._lock = threading.Lock()
        self._entries = {int: _entries(dataset_bytes), bytes: _entries(array_bytes)}

    def has_room_for_array(self, size: int) -> bool:
        return size + _BYTES_PER_ENTRY <= self._entries[bytes].maxsize

    def get(self, key: Key, owner: object = None) -> Any:
        with self._lock:
            return self._entries[type(key)].get((owner, key), (None,))[0]

    def note(self, used: Mapping[Key, Any], owner: object = None) -> None:
        """Comes after a whole batch, so that its new values do not displace those it names."""
        with self._lock:
            for key, value in used.items():
                entries = self._entries[type(key)]
                size = len(value.graph) if isinstance(value, SerializedDataset) else value.nbytes
                if (size := size + _BYTES_PER_ENTRY) <= entries.maxsize:
                    entries[owner, key] = (True if owner is None else value, size)

    def forget(self, owner: object) -> None:
        with self._lock:
            for entries in self._entries.values():
                for key in [key for key in entries if key[0] is owner]:
                    del entries[key]

    def expect_less(self, doubted: Iterable[Key]) -> None:
        """For a worker that has lost some: other coordinators have a share of its room."""
        with self._lock:
            for kind in set(map(type, doubted)):
                self._entries[kind] = _entries(self._entries[kind].maxsize // 2)


def _entries(capacity: float) -> cachetools.LRUCache:
    return cachetools.LRUCache(capacity, lambda entry: entry[1])
