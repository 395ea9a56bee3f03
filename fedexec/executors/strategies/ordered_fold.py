"""Runs clients side by side, and folds their results in order."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from fedexec.concurrency import cancellation
from fedexec.concurrency.threads import finish, in_thread
from fedexec.graphs.speed.calling_thread import op_threads

_WAITING_BYTES = 2**28
_MOST_AHEAD = 256


class OrderedFold:
    """The order makes results bit-identical however threads are scheduled.

    No thread starts an item far beyond the next one to be folded, so the results that are waiting
    for their turn stay few, however many items there are. The smaller they are, the further a
    thread may go, so that it does not stand idle behind one long item.

    Args:
        result_bytes: The size of what an item produces, if that is known.
    """

    def __init__(
        self,
        count: int,
        produce: Callable[[int], Awaitable[Any]],
        consume: Callable[[int, Any], Awaitable[None]],
        result_bytes: int | None = None,
    ) -> None:
        self._may_wait = 0 if result_bytes is None else _WAITING_BYTES // max(1, result_bytes)
        self._count, self._produce, self._consume = count, produce, consume
        self._changed = threading.Condition()
        self._results: dict[int, Any] = {}
        self._started = self._folded = 0

    async def run(self, threads: int, cores_each: int, *, may_block: bool) -> None:
        """Raises the first failure, once every thread has stopped.

        With `may_block` nothing else needs the caller's thread, so it is one of the `threads`.
        """
        stop = cancellation.Cancellation()
        failures: list[BaseException] = []
        window = max(2 * threads, min(self._may_wait, _MOST_AHEAD * threads))

        async def work() -> None:
            try:
                with op_threads(cores_each), cancellation.current().calling(self._wake):
                    await self._work(window)
            except BaseException as error:
                failures.append(error)
                stop.cancel()

        with stop.applied():
            here = [work()] if may_block and threads else []
            away = [in_thread(lambda: finish(work())) for _ in range(threads - len(here))]
            outcomes = await asyncio.gather(*away, *here, return_exceptions=True)
        if failures:
            raise failures[0]
        stop.check()
        if self._folded < self._count:  # No thread could start.
            raise next(filter(None, outcomes))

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
