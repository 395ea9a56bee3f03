"""The executor factory that owns a federation's connections."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.cancellation import Cancellation, Cancelled
from fedexec.coordinator.call import Call
from fedexec.coordinator.options import Options
from fedexec.coordinator.recording import Recording, RecordingExecutor
from fedexec.coordinator.reports import CallReport
from fedexec.coordinator.roster import Roster
from fedexec.coordinator.team import Team, as_targets
from fedexec.errors import FedexecError, WorkerUnavailableError
from fedexec.executors.eager import EagerTFExecutor
from fedexec.graphs.loader import GraphLoader
from fedexec.transport.addresses import ClusterAddress


def remote_executor_factory(workers: Any, **options: Any) -> tff.framework.ExecutorFactory:
    """Connects to workers, and returns the factory that `connect` would use.

    It takes the arguments and raises the errors of `connect`. Its connections end when nothing
    refers to it any more.
    """
    return RemoteExecutorFactory.dial(workers, Options.of(options))


class RemoteExecutorFactory(tff.framework.ExecutorFactory):
    def __init__(self, team: Team, clusters: Iterable[Any] = ()) -> None:
        self._options, self._limits = team.options, team.limits
        self._clusters = set(clusters)
        self._closing = Cancellation()
        self._finalizer = weakref.finalize(self, _close, self._closing, team)
        self._server = EagerTFExecutor._with_loader(GraphLoader(self._limits))
        self.last_call: CallReport | None = None
        self.roster = Roster(team.workers)
        try:
            self.roster.refresh()
        except BaseException:
            self.close()
            raise

    @classmethod
    def dial(cls, workers: Any, options: Options) -> RemoteExecutorFactory:
        targets = as_targets(workers)
        clusters = [target.cluster for target in targets if isinstance(target, ClusterAddress)]
        return cls(Team.dial(targets, options), clusters)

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


def _close(closing: Cancellation, team: Team) -> None:
    closing.cancel()
    team.close()
