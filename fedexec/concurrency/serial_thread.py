"""A thread that runs its jobs one after another."""

from __future__ import annotations

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from fedexec.concurrency.threads import start_thread


class SerialThread:
    """Takes a thread out of the spare ones, until `end` or until nothing refers to it."""

    def __init__(self) -> None:
        jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._jobs, self._ending = jobs, threading.Event()
        self._served = start_thread(_serve, jobs, self._ending)
        self._release = weakref.finalize(self, jobs.put, None)

    def submit(self, work: Callable[[], Any]) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()
        self._jobs.put((work, future))
        return future

    def end(self) -> None:
        """Waits for the running operation, and cancels those behind it."""
        self._ending.set()
        self._release()
        self._served.result()


def _serve(jobs: queue.SimpleQueue, ending: threading.Event) -> None:
    for work, future in iter(jobs.get, None):
        if ending.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        del work, future
