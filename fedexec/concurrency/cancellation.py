"""Stops a call's work, on whichever thread it is running."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator


class Cancelled(Exception):
    """Unwinds work whose result nobody is waiting for."""


class Cancellation:
    """A flag that is set once, and tells those who are blocked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: dict[object, Callable[[], object]] = {}
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks.values():
            callback()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Calls `callback` if cancelled during the block. Raises `Cancelled` if it is too late."""
        key = object()
        with self._lock:
            self.check()
            self._callbacks[key] = callback
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.pop(key, None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[Cancellation]:
        """Governs the block's work, which the enclosing cancellation can still stop too."""
        with current().calling(self.cancel):
            token = _current.set(self)
            try:
                yield self
            finally:
                _current.reset(token)


_NEVER = Cancellation()
_current = contextvars.ContextVar("fedexec_cancellation", default=_NEVER)


def current() -> Cancellation:
    return _current.get()
