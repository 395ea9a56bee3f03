"""The layer that gives an executor a thread of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable
from typing import Any, Callable

from fedexec._tff import Executor, ExecutorValue
from fedexec.executors.base import LayerValue, named_elements, struct_of
from fedexec.executors.threads import in_thread


class ThreadDelegatingExecutor(Executor):
    """Runs a target's operations on one private thread, so that they may block.

    The coroutines of a `RemoteExecutor` do block; with this layer over each, workers run side by
    side. The thread starts with the first operation and ends with `close`.
    """

    def __init__(self, target_executor: Executor) -> None:
        self._target = target_executor
        self._runs_lambdas = getattr(target_executor, "_runs_lambdas", False)
        # Such a target blocks in `compute` alone, so the rest is not worth a change of thread.
        self._only_queues = getattr(target_executor, "_only_queues", False)
        self._lock = threading.Lock()
        self._thread: _LoopThread | None = None

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        return await self._create(lambda: self._target.create_value(value, type_spec))

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        argument = None if arg is None else arg.content
        return await self._create(lambda: self._target.create_call(comp.content, argument))

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, values = named_elements(elements)
        contents = struct_of(names, [value.content for value in values])
        return await self._create(lambda: self._target.create_struct(contents))

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        return await self._create(lambda: self._target.create_selection(source.content, index))

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            thread.end()
        self._target.close()

    async def _compute(self, value: LayerValue) -> Any:
        return await self._delegate(value.content.compute)

    async def _create(self, operation: Callable[[], Awaitable[ExecutorValue]]) -> ExecutorValue:
        created = await (operation() if self._only_queues else self._delegate(operation))
        return LayerValue(self, created, lambda: created.type_signature)

    async def _delegate(self, operation: Callable[[], Awaitable[Any]]) -> Any:
        with self._lock:
            thread = self._thread = self._thread or _LoopThread()
        return await in_thread(lambda: thread.loop.run_until_complete(operation()), thread.submit)


class _LoopThread(concurrent.futures.ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, thread_name_prefix="fedexec-delegate")
        self.loop = asyncio.new_event_loop()

    def end(self) -> None:
        self.shutdown(cancel_futures=True)
        self.loop.close()
