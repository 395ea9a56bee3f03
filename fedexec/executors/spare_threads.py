"""Threads that wait a moment for more work before they end.

A new thread is cheap, but not its event loop, nor what TensorFlow and oneDNN build for each thread.
Unlike the standard pool, these have no bound, end by themselves, and never hold up Python's exit.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import os
import queue
import threading
from collections.abc import Coroutine
from typing import Any, Callable, TypeVar

T = TypeVar("T")
IDLE_SECONDS = 2.0

_lock = threading.Lock()
_idle: list[_Spare] = []
os.register_at_fork(after_in_child=_idle.clear)


def start_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Starts the work at once, on a thread that does nothing else meanwhile."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    with _lock:
        thread = _idle.pop() if _idle else None
    if thread is None:
        (thread := _Spare()).start()
    thread.jobs.put((work, future))
    return future


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on this thread, which must have no event loop running."""
    thread = threading.current_thread()
    loops = thread.loops if isinstance(thread, _Spare) else None
    loop = loops.pop() if loops else asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        if loops is None or asyncio.all_tasks(loop):  # Those would wake in the next call.
            loop.close()
        else:
            loops.append(loop)


class _Spare(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="fedexec-call", daemon=True)
        self.jobs: queue.SimpleQueue = queue.SimpleQueue()
        self.loops: list[asyncio.AbstractEventLoop] = []

    def run(self) -> None:
        while job := self._next_job():
            self._do(*job)
            del job  # It may hold a model.
        for loop in self.loops:
            loop.close()

    def _next_job(self) -> Any:
        try:
            return self.jobs.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with _lock:
                if self in _idle:
                    _idle.remove(self)
                    return None
            return self.jobs.get()  # Somebody has just taken this thread.

    def _do(self, work: Callable[[], Any], future: concurrent.futures.Future) -> None:
        settle: Callable[[Any], None]
        try:
            outcome, settle = contextvars.Context().run(work), future.set_result
        except BaseException as error:
            outcome, settle = error, future.set_exception
        with _lock:  # First, so that the caller's next work finds this thread.
            _idle.append(self)
        settle(outcome)
        del outcome, settle, work, future  # An error's traceback holds this frame.
