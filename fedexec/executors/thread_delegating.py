"""The layer that keeps an executor's waiting off the caller's thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from typing import Any

from fedexec._tff import Executor, ExecutorValue
from fedexec.concurrency import cancellation
from fedexec.concurrency.threads import finish, finish_without_loop, in_thread
from fedexec.executors.base import LayerValue, Traits, named_elements, traits_of
from fedexec.language.values import struct_of


class ThreadDelegatingExecutor(Executor):
    """Runs a target's operations one at a time on another thread, so that they may block.

    A `RemoteExecutor` blocks while its worker computes; with this layer over each, workers run side
    by side. Changing thread costs more than an operation that the target only queues, so such an
    operation stays on the caller's thread. Operations raise what the target's do.
    """

    def __init__(self, target_executor: Executor) -> None:
        self._target = target_executor
        self._traits = Traits(runs_lambdas=traits_of(target_executor).runs_lambdas)
        self._busy = threading.Lock()

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        return await self._create(self._target.create_value, value, type_spec)

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        argument = None if arg is None else arg.content
        return await self._create(self._target.create_call, comp.content, argument)

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, values = named_elements(elements)
        contents = struct_of(names, [value.content for value in values])
        return await self._create(self._target.create_struct, contents)

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        return await self._create(self._target.create_selection, source.content, index)

    def close(self) -> None:
        """Waits for the operation that is running."""
        with self._busy:
            self._target.close()

    async def _compute(self, value: LayerValue) -> Any:
        return await self._delegate(value.content.compute)

    async def _create(self, operation: Callable[..., Coroutine], *operands: Any) -> ExecutorValue:
        if traits_of(self._target).only_queues and self._busy.acquire(blocking=False):
            try:
                created = await operation(*operands)
            finally:
                self._busy.release()
        else:
            created = await self._delegate(operation, *operands)
        return LayerValue(self, created, lambda: created.type_signature)

    async def _delegate(self, operation: Callable[..., Coroutine], *operands: Any) -> Any:
        # An event loop has its price too, and a target that queues has no use for one.
        complete = finish_without_loop if traits_of(self._target).only_queues else finish

        def run() -> Any:
            with self._busy:
                cancellation.current().check()  # It may have waited behind another.
                return complete(operation(*operands))

        return await in_thread(run)
