"""Keeps large totals at their workers until the coordinator is nearly ready to merge them.

Totals are merged in a fixed order. Otherwise all those behind a slow worker would wait in the
coordinator's memory.
"""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable

# So many workers may always send at once, and more while their totals together fit in the room.
AT_ONCE = 4
ROOM_BYTES = 2**26


class MergeWindow:
    """How far the merging of a call's current stage has come."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._merged = math.inf
        self._waiting: list[tuple[int, int, Callable[[], object]]] = []

    def note_merged(self, workers: int) -> None:
        with self._lock:
            self._merged, waiting, self._waiting = workers, self._waiting, []
        for each in waiting:
            self.when_due(*each)

    def most_bytes(self, place: int) -> int:
        """What the worker at this place in the order may send now. Zero is any amount."""
        ahead = place - self._merged
        return 0 if ahead < AT_ONCE else int(ROOM_BYTES // (ahead + 1))

    def when_due(self, place: int, size: int, callback: Callable[[], object]) -> None:
        with self._lock:
            if 0 < self.most_bytes(place) < size:
                self._waiting.append((place, size, callback))
                return
        callback()


@dataclasses.dataclass(frozen=True)
class PlaceInWindow:
    """One worker's place in one attempt at a call."""

    window: MergeWindow
    index: int
