"""`connect`, and the federation that it returns."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import grpc

from fedexec._tff import tff
from fedexec.coordinator.contexts import AsyncExecutionContext, ExecutionContext
from fedexec.coordinator.options import Options
from fedexec.coordinator.remote_factory import RemoteExecutorFactory
from fedexec.coordinator.reports import CallReport, WorkerReport
from fedexec.coordinator.team import Team
from fedexec.display import html_table, release_outputs
from fedexec.errors import FedexecError


def connect(
    workers: Iterable[str | grpc.Channel],
    *,
    certs: str | os.PathLike | None = None,
    insecure: bool = False,
    timeout: float = 30.0,
    deadline: float | None = None,
    min_clients: int | None = None,
    default_num_clients: int | None = None,
    rpc_mode: str = "STREAMING",
    limits: Mapping[str, int] | None = None,
) -> Federation:
    """Connects to workers, and makes them TFF's default context on this thread.

    Args:
        workers: Addresses such as "clinic-a:8470", or `grpc.Channel`s.
        certs: A coordinator's folder from `fedexec certs issue`, for mutual TLS.
        insecure: Allows addresses beyond this machine, without encryption or authentication.
        timeout: Seconds for which a worker may be unreachable or silent.
        deadline: Seconds that one call may take. A rerun without late workers gets as many again.
        min_clients: Finishes a call without lost or late workers, with a warning, while this many
            distinct clients remain. By default every client must report.
        default_num_clients: The number of clients when no argument gives it. By default there is
            one on each worker that has data.
        rpc_mode: "REQUEST_REPLY" speaks only TFF's plain protocol, as its `worker_binary` needs.
        limits: Overrides limits by name.

    Raises:
        ArgumentError: If an option or an address is wrong.
        WorkerUnavailableError: If a worker has not answered within `timeout`, or its certificate
            will not do.
        PolicyError: If a site does not admit this coordinator.
    """
    options = Options(
        certs=certs,
        insecure=insecure,
        timeout=timeout,
        deadline=deadline,
        min_clients=min_clients,
        default_num_clients=default_num_clients,
        rpc_mode=rpc_mode,
        limits=limits,
    )
    return Federation(RemoteExecutorFactory.dial(workers, options))


def set_remote_execution_context(
    channels: Iterable[str | grpc.Channel], **options: Any
) -> Federation:
    """`connect`, with its options and errors, under the name that TFF once had for it."""
    return Federation(RemoteExecutorFactory.dial(channels, Options.of(options)))


def listen(address: str, *, workers: int, **options: Any) -> Federation:
    """`connect` for workers that dial in, having been started with `--join`.

    It waits up to `timeout` for them. The first to prove themselves are the federation's workers
    for good, also after a restart, and any others are turned away.

    Args:
        address: Where to listen, such as "0.0.0.0:8470".
        workers: How many workers to wait for.
        **options: Those of `connect`, whose errors it raises too.
    """
    return Federation(RemoteExecutorFactory(Team.gather(address, workers, Options.of(options))))


class Federation:
    """Connections to workers, as `connect` returns them.

    It ends on `close`, or when nothing refers to it or its contexts any more. As a context manager
    it closes, and puts the previous TFF context back.

    Attributes:
        context: For blocking calls. Other threads pass it to `set_default_context`.
        async_context: For calls that return coroutines, and for `tff.program`.

    Raises:
        FedexecError: From calls, `client_ids` and `workers`, once it is closed.
    """

    def __init__(self, factory: RemoteExecutorFactory) -> None:
        release_outputs(Federation)
        self._factory = factory
        self.context = ExecutionContext(factory)
        self.async_context = AsyncExecutionContext(factory)
        self._previous = _PreviousContext()
        tff.framework.set_default_context(self.context)

    @property
    def client_ids(self) -> list[str]:
        """The sorted IDs, current when read. An unreachable worker's last known ones stay."""
        self._refresh()
        return self._factory.roster.client_ids()

    @property
    def workers(self) -> dict[str, WorkerReport]:
        """From each worker's name to its `address`, `client_ids` and `alive`."""
        self._refresh()
        return self._known_workers()

    @property
    def last_call(self) -> CallReport | None:
        """What the latest call took, or None before the first."""
        return self._factory.last_call

    def close(self) -> None:
        """Cancels running calls and disconnects. Later calls raise `FedexecError`."""
        self._previous.stop_waiting()
        self._factory.close()

    def __enter__(self) -> Federation:
        self._previous.hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
        self._previous.restore()

    def __repr__(self) -> str:
        workers = self._factory.roster.workers
        alive = sum(worker.alive for worker in workers)
        state = "closed" if self._factory.closed else f"{alive} of {len(workers)} workers alive"
        return f"<Federation: {state}, {len(self._factory.roster.client_ids())} clients>"

    def _repr_html_(self) -> str:
        rows = [
            (name, worker.address, len(worker.client_ids), "yes" if worker.alive else "no")
            for name, worker in self._known_workers().items()
        ]
        return html_table(("worker", "address", "clients", "alive"), rows)

    def _refresh(self) -> None:
        if self._factory.closed:
            raise FedexecError("This federation is closed. Call fedexec.connect again.")
        self._factory.roster.refresh()

    def _known_workers(self) -> dict[str, WorkerReport]:
        roster = self._factory.roster
        return {
            worker.name: WorkerReport(
                worker.address, sorted(roster.clients_of(worker)), worker.alive
            )
            for worker in roster.workers
        }


class _PreviousContext:
    """The default context that a federation displaced.

    A `with` block must put it back, but `connect` cannot know whether one follows. Holding it for
    good would keep the workers of every earlier run of a notebook's cell alive. So another
    federation's context is held only for a moment, unless a `with` block claims it.
    """

    def __init__(self) -> None:
        self._held = tff.framework.get_context_stack()._stack[0]
        self._weak = weakref.ref(self._held)
        self._claimed = False
        self._timer: threading.Timer | None = None
        if isinstance(self._held, ExecutionContext):
            self._timer = threading.Timer(0.5, self._let_go)
            self._timer.daemon = True
            self._timer.start()

    def _let_go(self) -> None:
        self._held = None
        gc.collect()  # A failed or interrupted call leaves its federation in a reference cycle.

    def stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            if not self._claimed:
                self._held = None

    def hold(self) -> None:
        self._claimed = True
        self.stop_waiting()
        self._held = self._weak()

    def restore(self) -> None:
        if self._held is not None:
            tff.framework.set_default_context(self._held)
        self._held = None
