"""Moves blocking work off the caller's thread, and takes its cancellation along."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any, Callable, TypeVar

from fedexec.cancellation import Cancellation

T = TypeVar("T")
Submit = Callable[[Callable[[], Any]], concurrent.futures.Future]


def start_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fedexec-call", daemon=True).start()
    return future


def _start(work: Callable[[], T], submit: Submit) -> tuple[concurrent.futures.Future, Cancellation]:
    stop, context = Cancellation(), contextvars.copy_context()

    def run() -> T:
        with stop.applied():
            return work()

    return submit(lambda: context.run(run)), stop


async def in_thread(work: Callable[[], T], submit: Submit = start_thread) -> T:
    """Awaits blocking work. Cancelling the task cancels the work."""
    future, stop = _start(work, submit)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        stop.cancel()
        raise


def interruptibly(work: Callable[[], T]) -> T:
    """Waits for blocking work. Ctrl-C returns at once, and cancels the work."""
    future, stop = _start(work, start_thread)
    try:
        return future.result()
    except BaseException:
        stop.cancel()
        raise


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on this thread, which must have no event loop running."""
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()
