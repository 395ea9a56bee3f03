"""The executor factory that owns a federation's connections."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grpc

from fedexec._tff import Executor, tff
from fedexec.cancellation import Cancellation, Cancelled
from fedexec.coordinator.call import Call
from fedexec.coordinator.options import Options
from fedexec.coordinator.recording import Recording, RecordingExecutor
from fedexec.coordinator.reports import CallReport
from fedexec.coordinator.roster import Roster
from fedexec.errors import ArgumentError, FedexecError, WorkerUnavailableError
from fedexec.executors.eager import EagerTFExecutor
from fedexec.graphs.loader import GraphLoader
from fedexec.limits import Limits
from fedexec.transport import addresses
from fedexec.transport.connection import Connection
from fedexec.transport.remote_executor import connection_class


def remote_executor_factory(workers: Any, **options: Any) -> tff.framework.ExecutorFactory:
    """Connects to workers, and returns the factory that `connect` would use.

    It takes the arguments and raises the errors of `connect`. Its connections end when nothing
    refers to it any more.
    """
    return RemoteExecutorFactory(workers, Options.of(options))


class RemoteExecutorFactory(tff.framework.ExecutorFactory):
    def __init__(self, workers: Any, options: Options) -> None:
        self._options, self._limits = options, Limits.for_coordinator(options.limits)
        targets = _targets(workers, options, self._limits)
        self._clusters = {t.cluster for t in targets if isinstance(t, addresses.ClusterAddress)}
        self._server = EagerTFExecutor._with_loader(GraphLoader(self._limits))
        self._closing = Cancellation()
        self.last_call: CallReport | None = None
        kind = connection_class(options.rpc_mode)
        self.roster = Roster([kind(target, options.timeout, self._limits) for target in targets])
        self._finalizer = weakref.finalize(self, _close, self._closing, self.roster.workers)
        try:
            self._wait_for_workers()
            self._check_distinct()
            self.roster.refresh()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._closing.cancelled

    def create_executor(self, cardinalities: Mapping[Any, int]) -> Executor:
        return RecordingExecutor(self._run, cardinalities.get(tff.CLIENTS))

    def clean_up_executor(self, cardinalities: Mapping[Any, int]) -> None:
        """Does nothing: a call frees its stack when it ends."""

    def close(self) -> None:
        self._finalizer()
        self._clusters = set()

    def _wait_for_workers(self) -> None:
        started, failures = time.monotonic(), []
        for worker in self.roster.workers:
            try:
                worker.wait_until_alive(started)
            except WorkerUnavailableError as error:
                if self._options.min_clients is None:
                    raise
                failures.append(error)
        if len(failures) == len(self.roster.workers):
            raise failures[0]
        for failure in failures:
            warnings.warn(f"{failure} It joins when it answers.", RuntimeWarning, stacklevel=5)

    def _check_distinct(self) -> None:
        instances: dict[str, Connection] = {}
        names: dict[str, Connection] = {}
        for worker in self.roster.workers:
            if (
                twin := instances.setdefault(worker.hello.instance or worker.address, worker)
            ) is not worker:
                raise ArgumentError(
                    f"{twin.address} and {worker.address} are the same worker. List it once."
                )
            if (twin := names.setdefault(worker.name, worker)) is not worker:
                raise ArgumentError(
                    f"The workers at {twin.address} and {worker.address} are both called "
                    f"{worker.name!r}. Start one with another --name."
                )

    def _run(self, recording: Recording) -> Any:
        for function in recording.functions:
            self._limits.check(
                "computation_bytes", function.size, "The size of a computation in bytes"
            )
        call = Call(recording, self.roster, self._server, self._options, self._limits)
        try:
            with Cancellation().applied() as stop, self._closing.calling(stop.cancel):
                return call.run()
        except (Cancelled, WorkerUnavailableError):
            if self.closed:
                raise FedexecError(
                    "This federation is closed. Call fedexec.connect again."
                ) from None
            raise
        finally:
            self.last_call = call.report()
            for cluster in self._clusters:
                cluster._relay_output()


def _targets(workers: Any, options: Options, limits: Limits) -> list[str | grpc.Channel]:
    if isinstance(workers, (str, grpc.Channel)):
        workers = [workers]
    targets = list(workers) if isinstance(workers, Iterable) else []
    if not targets or not all(isinstance(target, (str, grpc.Channel)) for target in targets):
        raise ArgumentError(
            "workers must be a list of addresses or grpc.Channels, such as cluster.addresses or "
            f'["clinic-a:8470"], but is {workers!r}.'
        )
    limits.check("workers", len(targets), "The number of workers")
    for index, target in enumerate(targets):
        if isinstance(target, str):
            addresses.check(target, options.insecure)
        if target in targets[:index]:
            raise ArgumentError(f"The worker {target} is listed twice. List it once.")
    return targets


def _close(closing: Cancellation, workers: Sequence[Connection]) -> None:
    closing.cancel()
    for worker in workers:
        worker.close()
