"""The layer that gives an executor a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from typing import Any

from fedexec._tff import Executor, ExecutorValue
from fedexec.concurrency.blocking import in_thread
from fedexec.concurrency.serial_thread import SerialThread
from fedexec.concurrency.threads import finish
from fedexec.executors.base import LayerValue, named_elements
from fedexec.executors.traits import Traits, traits_of
from fedexec.language.values import struct_of


class ThreadDelegatingExecutor(Executor):
    """Runs a target's operations on one private thread, so that they may block.

    The coroutines of a `RemoteExecutor` do block; with this layer over each, workers run side by
    side. The thread is taken by the first operation and is let go by `close`. Operations
    raise what the target's do.
    """

    def __init__(self, target_executor: Executor) -> None:
        self._target = target_executor
        self._traits = Traits(runs_lambdas=traits_of(target_executor).runs_lambdas)
        self._lock = threading.Lock()
        self._thread: SerialThread | None = None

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

    async def _create(self, operation: Callable[[], Coroutine[Any, Any, Any]]) -> ExecutorValue:
        created = await self._delegate(operation)
        return LayerValue(self, created, lambda: created.type_signature)

    async def _delegate(self, operation: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with self._lock:
            thread = self._thread = self._thread or SerialThread()
        return await in_thread(lambda: finish(operation()), thread.submit)
