"""Time limits for any number of calls, on one thread that a call in good time never wakes."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from fedexec.concurrency.threads import start_thread

_LONGEST_SLEEP = 1.0


class _Alarms:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Callable[[], object], float] = {}
        self._seconds: dict[Callable[[], object], float] = {}
        self._next_look: float | None = None

    @contextlib.contextmanager
    def after(self, seconds: float, ring: Callable[[], object]) -> Iterator[None]:
        """Calls `ring`, which must be quick, if the block lasts that long.

        If it returns True, the time starts again.
        """
        with self._changed:
            if self._next_look is None:
                start_thread(self._watch, name="deadline")
                self._next_look = 0
            self._seconds[ring] = float(seconds)
            self._due[ring] = due = time.monotonic() + self._seconds[ring]
            if due < self._next_look:
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._due.pop(ring, None)
                self._seconds.pop(ring, None)

    def _watch(self) -> None:
        with self._changed:
            try:
                while self._look():
                    pass
            finally:
                self._next_look = None

    def _look(self) -> bool:
        now = time.monotonic()
        self._next_look = min([now + _LONGEST_SLEEP, *self._due.values()])
        self._changed.wait(self._next_look - now)
        for ring in [ring for ring, due in self._due.items() if due <= time.monotonic()]:
            del self._due[ring]
            if ring() is True:
                self._due[ring] = time.monotonic() + self._seconds[ring]
        return bool(self._due)


_alarms = _Alarms()
os.register_at_fork(after_in_child=_alarms.__init__)  # type: ignore[misc]
after = _alarms.after
