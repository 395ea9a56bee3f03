"""Runs clients side by side, and folds their results in order."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable
from typing import Any, Callable

from fedexec import cancellation
from fedexec.executors.threads import finish, in_thread


class OrderedFold:
    """The order makes results bit-identical however threads are scheduled.

    No thread starts an item far beyond the next one to be folded, so the results that are waiting
    for their turn stay few, however many items there are.
    """

    def __init__(
        self,
        count: int,
        produce: Callable[[int], Awaitable[Any]],
        consume: Callable[[int, Any], Awaitable[None]],
    ) -> None:
        self._count, self._produce, self._consume = count, produce, consume
        self._changed = threading.Condition()
        self._results: dict[int, Any] = {}
        self._started = self._folded = 0

    async def run(self, threads: int, prepare_thread: Callable[[], None]) -> None:
        """Raises the first failure, once every thread has stopped."""
        stop = cancellation.Cancellation()
        failures: list[Exception] = []

        def work() -> None:
            try:
                prepare_thread()
                with cancellation.current().calling(self._wake):
                    finish(self._work(window=2 * threads))
            except Exception as error:
                failures.append(error)
                stop.cancel()

        with stop.applied():
            await asyncio.gather(*[in_thread(work) for _ in range(threads)], return_exceptions=True)
        if failures:
            raise failures[0]
        stop.check()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    async def _work(self, window: int) -> None:
        call = cancellation.current()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: call.cancelled or self._started < self._folded + window
                )
                call.check()
                index = self._started
                if index == self._count:
                    return
                self._started += 1
            result = await self._produce(index)
            with self._changed:
                if index != self._folded:
                    self._results[index] = result
                    del result
                    continue
            # It is this item's turn, and this thread's to fold those that were waiting behind it.
            while result is not None:
                await self._consume(index, result)
                with self._changed:
                    index = self._folded = index + 1
                    result = self._results.pop(index, None)
                    self._changed.notify_all()
