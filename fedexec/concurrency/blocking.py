"""Moves blocking work off the caller's thread, and takes its cancellation along."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable
from typing import TypeVar

from fedexec.concurrency.cancellation import Cancellation
from fedexec.concurrency.threads import start_thread

T = TypeVar("T")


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
