"""The one kind of cache: bounded by size, and shared between threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

V = TypeVar("V")


class Cache(Generic[V]):
    """Keeps the values that were used last, while their sizes add up to `capacity` at most."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._entries: cachetools.LRUCache[Hashable, tuple[V, float]]
        self._entries = cachetools.LRUCache(capacity, lambda entry: entry[1])

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            return self._entries.get(key, (None,))[0]

    def put(self, key: Hashable, value: V, size: float = 1) -> V:
        """Returns the value. One that is larger than the whole cache is not kept."""
        if size <= self.capacity:
            with self._lock:
                self._entries[key] = value, size
        return value

    def pop(self, key: Hashable) -> V | None:
        with self._lock:
            return self._entries.pop(key, (None,))[0]

    def drop(self, unwanted: Callable[..., bool]) -> None:
        """Removes the entries whose keys are `unwanted`."""
        with self._lock:
            for key in list(filter(unwanted, self._entries)):
                del self._entries[key]
