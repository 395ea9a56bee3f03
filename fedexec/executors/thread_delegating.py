"""The layer that gives an executor a thread of its own."""

from __future__ import annotations

import concurrent.futures
import functools
import queue
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, Callable

from fedexec._tff import Executor, ExecutorValue
from fedexec.executors.base import LayerValue, named_elements, struct_of
from fedexec.executors.spare_threads import finish, start_thread
from fedexec.executors.threads import in_thread


class ThreadDelegatingExecutor(Executor):
    """Runs a target's operations on one private thread, so that they may block.

    The coroutines of a `RemoteExecutor` do block; with this layer over each, workers run side by
    side. The thread is taken by the first operation and is let go by `close`. Operations
    raise what the target's do.
    """

    def __init__(self, target_executor: Executor) -> None:
        self._target = target_executor
        self._runs_lambdas = getattr(target_executor, "_runs_lambdas", False)
        # Such a target blocks in `compute` alone, so the rest is not worth a change of thread.
        self._only_queues = getattr(target_executor, "_only_queues", False)
        self._lock = threading.Lock()
        self._thread: _PrivateThread | None = None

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
        created = await (operation() if self._only_queues else self._delegate(operation))
        return LayerValue(self, created, lambda: created.type_signature)

    async def _delegate(self, operation: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with self._lock:
            thread = self._thread = self._thread or _PrivateThread()
        return await in_thread(lambda: finish(operation()), thread.submit)


class _PrivateThread:
    """Takes a thread out of the spare ones, until `end` or until nothing refers to it."""

    def __init__(self) -> None:
        jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._jobs, self._ending = jobs, threading.Event()
        self._served = start_thread(functools.partial(_serve, jobs, self._ending))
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
