"""The one way in which fedexec starts a thread. It waits a moment for more work before it ends.

A new thread is cheap, but not its event loop, nor what TensorFlow and oneDNN build for each thread.
Unlike the standard pool, these have no bound, end by themselves, and never hold up Python's exit.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from absl import logging

from fedexec.concurrency.cancellation import Cancellation

T = TypeVar("T")


IDLE_SECONDS = 2.0

_lock = threading.Lock()
_idle: list[_PooledThread] = []


os.register_at_fork(after_in_child=_idle.clear)


class Job(concurrent.futures.Future):
    """Work that has a thread."""

    thread: threading.Thread

    def join(self, timeout: float | None = None) -> bool:
        """Waits for its end. Returns False at once on its own thread, where a finalizer may be."""
        if not self.done() and self.thread is threading.current_thread():
            return False
        concurrent.futures.wait([self], timeout)
        return True


def start_thread(work: Callable[..., object], *arguments: Any, name: str | None = None) -> Job:
    """Starts the work at once, on a thread that does nothing else meanwhile.

    `name` is for background work, whose result nobody asks for: its failure is logged.
    """
    job = Job()
    job.set_running_or_notify_cancel()
    with _lock:
        thread = _idle.pop() if _idle else None
    if thread is None:
        (thread := _PooledThread()).start()
    job.thread, thread.name = thread, f"fedexec-{name or 'call'}"
    thread.jobs.put((functools.partial(work, *arguments), job, name))
    return job


def run_all(work: Callable[[Any], T], items: Iterable[Any], at_once: int) -> list[T]:
    """Applies blocking work to some items at a time. A failure or Ctrl-C cancels the rest."""
    room, jobs = threading.Semaphore(at_once), []
    with Cancellation().applied() as stop:
        try:
            for item in items:
                room.acquire()
                jobs.append(start_thread(contextvars.copy_context().run, work, item))
                jobs[-1].add_done_callback(lambda _: room.release())
            return [job.result() for job in jobs]
        finally:
            stop.cancel()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on this thread, which must have no event loop running."""
    thread = threading.current_thread()
    loops = thread.loops if isinstance(thread, _PooledThread) else None
    loop = loops.pop() if loops else asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        if loops is None or asyncio.all_tasks(loop):  # Those would wake in the next call.
            loop.close()
        else:
            loops.append(loop)


class BackgroundLoop:
    """An event loop with a thread of its own, until it is closed."""

    def __init__(self, name: str) -> None:
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._job = start_thread(self._run, name=name)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancels what is running."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._job.join(5)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def finish_without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that blocks instead of suspending. It may itself call `finish`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    coroutine.close()
    raise RuntimeError("A coroutine was suspended without an event loop.")


class _PooledThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs: queue.SimpleQueue = queue.SimpleQueue()
        self.loops: list[asyncio.AbstractEventLoop] = []

    def run(self) -> None:
        while job := self._next_job():
            self._do(*job)
            del job  # It may hold a model.
        self._close_loops()

    def _close_loops(self) -> None:
        while self.loops:
            self.loops.pop().close()

    def _next_job(self) -> Any:
        try:
            return self.jobs.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with _lock:
                if self in _idle:
                    _idle.remove(self)
                    return None
            return self.jobs.get()  # Somebody has just taken this thread.

    def _do(self, work: Callable[[], Any], future: Job, name: str | None) -> None:
        settle: Callable[[Any], None]
        if name is not None:  # It may run for days, and each loop holds three descriptors.
            self._close_loops()
        try:
            outcome, settle = contextvars.Context().run(work), future.set_result
        except BaseException as error:
            outcome, settle = error, future.set_exception
            if name is not None:
                logging.exception("The thread %s has failed.", self.name)
        self.name = "fedexec-idle"
        with _lock:  # First, so that the caller's next work finds this thread.
            _idle.append(self)
        settle(outcome)
        del outcome, settle, work, future  # An error's traceback holds this frame.


def _start(work: Callable[[], T]) -> tuple[concurrent.futures.Future, Cancellation]:
    stop, context = Cancellation(), contextvars.copy_context()

    def run() -> T:
        with stop.applied():
            return work()

    return start_thread(context.run, run), stop


async def in_thread(work: Callable[[], T]) -> T:
    """Awaits blocking work. Cancelling the task cancels the work."""
    future, stop = _start(work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        stop.cancel()
        raise


def has_event_loop() -> bool:
    """Whether blocking would hold up other tasks on this thread."""
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def interruptibly(work: Callable[[], T]) -> T:
    """Waits for blocking work. Ctrl-C returns at once, and cancels the work."""
    future, stop = _start(work)
    try:
        return future.result()
    except BaseException:
        stop.cancel()
        raise
