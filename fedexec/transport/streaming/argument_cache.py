"""What a worker keeps from earlier batches, so that it need not travel again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fedexec.cache import Cache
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
        self._kinds: dict[type, Cache] = {int: Cache(dataset_bytes), bytes: Cache(array_bytes)}

    def has_room_for_array(self, size: int) -> bool:
        return size + _BYTES_PER_ENTRY <= self._kinds[bytes].capacity

    def get(self, key: Key, owner: object = None) -> Any:
        return self._kinds[type(key)].get((owner, key))

    def note(self, used: Mapping[Key, Any], owner: object = None) -> None:
        """Comes after a whole batch, so that its new values do not displace those it names."""
        for key, value in used.items():
            size = len(value.graph) if isinstance(value, SerializedDataset) else value.nbytes
            kept = True if owner is None else value
            self._kinds[type(key)].put((owner, key), kept, size + _BYTES_PER_ENTRY)

    def forget(self, owner: object) -> None:
        for cache in self._kinds.values():
            cache.drop(lambda key: key[0] is owner)

    def expect_less(self, doubted: Iterable[Key]) -> None:
        """For a worker that has lost some: other coordinators have a share of its room."""
        for kind in set(map(type, doubted)):
            self._kinds[kind] = Cache(self._kinds[kind].capacity // 2)
