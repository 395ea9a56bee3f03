"""The executor factories: one for a federation's connections, one for stacks built by hand."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.concurrency.threads import finish
from fedexec.coordinator.call import Call
from fedexec.coordinator.catalogue import Catalogue
from fedexec.coordinator.connect_options import Options
from fedexec.coordinator.connections import Connections, as_targets
from fedexec.coordinator.recording import Recording, RecordingExecutor
from fedexec.coordinator.reports import CallReport, hand_back
from fedexec.errors import ArgumentError, FedexecError, WorkerUnavailableError
from fedexec.executors.eager import EagerTFExecutor
from fedexec.language.caches import Caches
from fedexec.transport.channels.addresses import ClusterAddress
from fedexec.transport.connection import FORKED

StackFunction = Callable[[dict[Any, int]], Executor]
_IDLE_STACKS = 2


def remote_executor_factory(workers: Any, **options: Any) -> tff.framework.ExecutorFactory:
    """Connects to workers, and returns the factory that `connect` would use.

    It takes the arguments and raises the errors of `connect`. Its connections end when nothing
    refers to it any more.
    """
    return RemoteExecutorFactory.dial(workers, Options.of(options))


class RemoteExecutorFactory(tff.framework.ExecutorFactory):
    def __init__(self, connections: Connections, clusters: Iterable[Any] = ()) -> None:
        self._options, self._limits = connections.options, connections.options.limits
        self._clusters = set(clusters)
        self._closing = Cancellation()
        self._finalizer = weakref.finalize(self, _close, self._closing, connections, os.getpid())
        self._caches = Caches(self._limits)
        self._server = EagerTFExecutor._with_loader(self._caches.loader)
        self.last_call: CallReport | None = None
        self.catalogue = Catalogue(connections.workers)
        try:
            self.catalogue.refresh()
        except BaseException:
            self.close()
            raise

    @classmethod
    def dial(cls, workers: Any, options: Options) -> RemoteExecutorFactory:
        targets = as_targets(workers)
        return cls(Connections.dial(targets, options), _clusters_of(targets))

    @classmethod
    def listen(
        cls, address: str, workers: int, dial: Any, options: Options
    ) -> RemoteExecutorFactory:
        targets = as_targets(dial, "dial", least=0)
        return cls(Connections.listen(address, workers, options, targets), _clusters_of(targets))

    @property
    def closed(self) -> bool:
        return self._closing.cancelled

    def create_executor(self, cardinalities: Mapping[Any, int]) -> Executor:
        self.catalogue.check_process()
        return RecordingExecutor(self._run, cardinalities.get(tff.CLIENTS))

    def clean_up_executor(self, cardinalities: Mapping[Any, int]) -> None:
        """Does nothing: a call frees its stack when it ends."""

    def serving(self) -> AbstractContextManager[None]:
        """Surrounds all that is done for a call, from the checking of its arguments on."""
        self.catalogue.check_process()
        return self._caches.applied()

    def close(self) -> None:
        self._finalizer()
        self._clusters = set()

    def _run(self, recording: Recording) -> Any:
        for function in recording.functions:
            self._limits.check(
                "computation_bytes", function.size, "The size of a computation in bytes"
            )
        call = Call(recording, self.catalogue, self._server, self._options)
        try:
            stop = Cancellation()
            with self.serving(), stop.applied(), self._closing.calling(stop.cancel):
                result = call.run()
        except (Cancelled, WorkerUnavailableError):
            if self.closed:
                raise FedexecError(
                    "This federation is closed. Call fedexec.connect again."
                ) from None
            raise
        finally:
            self.last_call = report = call.report()
            for cluster in self._clusters:
                cluster._relay_output()
        hand_back(report)
        return result


def _clusters_of(targets: Iterable[Any]) -> list[Any]:
    return [target.cluster for target in targets if isinstance(target, ClusterAddress)]


def _close(closing: Cancellation, connections: Connections, owner: int) -> None:
    if os.getpid() == owner:  # A forked child would hang up on its parent's workers.
        closing.cancel()
        connections.close()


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
        _close_stacks(displaced)
        return result


def _close_in(owner: int, stacks: list[tuple[int, Executor]]) -> None:
    if os.getpid() == owner:
        _close_stacks(stacks)


def _close_stacks(stacks: list[tuple[int, Executor]]) -> None:
    for _, stack in stacks:
        stack.close()
