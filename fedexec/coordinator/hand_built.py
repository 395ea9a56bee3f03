"""Runs calls on stacks that users build themselves."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.concurrency.threads import finish
from fedexec.coordinator.recording import Recording, RecordingExecutor
from fedexec.errors import ArgumentError, FedexecError
from fedexec.transport.connection import FORKED

StackFunction = Callable[[dict[Any, int]], Executor]
_IDLE_STACKS = 2


def create_executor_factory(executor_stack_fn: StackFunction) -> tff.framework.ExecutorFactory:
    """Makes a factory from a function that builds a stack for given cardinalities.

    The function gets `{tff.CLIENTS: n}`, with an `n` of 0 when no argument gives the number. A
    stack serves one call at a time. It is closed when a call on it fails, when other numbers of
    clients have displaced it, or when nothing refers to the factory any more.

    Raises:
        ArgumentError: If it is not given a function; or from a call, if that returns no executor.
    """
    if not callable(executor_stack_fn):
        raise ArgumentError(
            f"Pass a function from cardinalities to an executor, not {executor_stack_fn!r}."
        )
    return _StackFactory(executor_stack_fn)


class _StackFactory(tff.framework.ExecutorFactory):
    def __init__(self, build: StackFunction) -> None:
        self._build = build
        self._lock = threading.Lock()
        self._idle: list[tuple[int, Executor]] = []
        self._user = os.getpid()  # The process that built the idle stacks.
        weakref.finalize(self, _close_in, os.getpid(), self._idle)

    def create_executor(self, cardinalities: Mapping[Any, int]) -> Executor:
        return RecordingExecutor(self._run, cardinalities.get(tff.CLIENTS))

    def clean_up_executor(self, cardinalities: Mapping[Any, int]) -> None:
        """Closes the idle stacks for these cardinalities."""
        while (stack := self._take(cardinalities.get(tff.CLIENTS, 0))) is not None:
            stack.close()

    def _take(self, clients: int) -> Executor | None:
        if self._idle and os.getpid() != self._user:  # Their threads are the parent's.
            raise FedexecError(FORKED)
        with self._lock:
            for index, (count, _) in enumerate(self._idle):
                if count == clients:
                    return self._idle.pop(index)[1]
        return None

    def _run(self, recording: Recording) -> Any:
        clients = recording.clients or 0
        stack = self._take(clients) or self._build({tff.CLIENTS: clients})
        if not isinstance(stack, Executor):
            raise ArgumentError(f"executor_stack_fn must return an executor, not {stack!r}.")
        try:
            result = finish(recording.run(stack))
        except BaseException:
            stack.close()
            raise
        with self._lock:
            self._idle.append((clients, stack))
            self._user = os.getpid()
            displaced = [self._idle.pop(0)] if len(self._idle) > _IDLE_STACKS else []
        _close(displaced)
        return result


def _close_in(owner: int, stacks: list[tuple[int, Executor]]) -> None:
    if os.getpid() == owner:
        _close(stacks)


def _close(stacks: list[tuple[int, Executor]]) -> None:
    for _, stack in stacks:
        stack.close()
