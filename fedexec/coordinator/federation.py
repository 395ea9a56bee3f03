"""`connect`, and the federation that it returns."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grpc
import pandas as pd

from fedexec._tff import tff
from fedexec.concurrency.threads import start_thread
from fedexec.coordinator.connect_options import Options
from fedexec.coordinator.contexts import AsyncExecutionContext, ExecutionContext
from fedexec.coordinator.factories import RemoteExecutorFactory
from fedexec.coordinator.proposal import Proposal
from fedexec.coordinator.reports import CallReport, WorkerReport
from fedexec.coordinator.site_questions import ask_budgets, ask_schema
from fedexec.display import html_table, release_outputs
from fedexec.errors import FedexecError


def connect(
    workers: Iterable[str | grpc.Channel],
    *,
    via: str | None = None,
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
        workers: Addresses such as "clinic-a:8470", or `grpc.Channel`s. With `via`, their names.
        via: The URL of a hub that the workers have joined, such as "wss://hub.example/fedexec".
        certs: A coordinator's folder of certificates, for mutual TLS.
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
    options = {
        "via": via,
        "certs": certs,
        "insecure": insecure,
        "timeout": timeout,
        "deadline": deadline,
        "min_clients": min_clients,
        "default_num_clients": default_num_clients,
        "rpc_mode": rpc_mode,
        "limits": limits,
    }
    return Federation(RemoteExecutorFactory.dial(workers, Options.of(options)))


def set_remote_execution_context(
    channels: Iterable[str | grpc.Channel], **options: Any
) -> Federation:
    """`connect`, with its options and errors, under the name that TFF once had for it."""
    return Federation(RemoteExecutorFactory.dial(channels, Options.of(options)))


def listen(
    address: str, *, workers: int, dial: Iterable[str | grpc.Channel] = (), **options: Any
) -> Federation:
    """`connect` for workers that dial in, having been started with `--join`.

    It waits up to `timeout` for them. The first to prove themselves are the federation's workers
    for good, also after a restart, and any others are turned away.

    Args:
        address: Where to listen, such as "0.0.0.0:8470".
        workers: How many workers to wait for, besides those in `dial`.
        dial: Further workers to connect to, as `connect` takes them.
        **options: Those of `connect`, whose errors it raises too.
    """
    return Federation(RemoteExecutorFactory.listen(address, workers, dial, Options.of(options)))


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
        return self._factory.catalogue.client_ids()

    @property
    def workers(self) -> dict[str, WorkerReport]:
        """From each worker's name to its `address`, `client_ids` and `alive`."""
        self._refresh()
        return self._known_workers()

    @property
    def last_call(self) -> CallReport | None:
        """What the latest call took, or None before the first."""
        return self._factory.last_call

    def schema(self) -> pd.DataFrame:
        """For each column that a site shows: `worker`, `table`, `column`, `type`, `unit`, `levels`.

        A site that shows nothing, or cannot be reached, is named in a `RuntimeWarning`.

        Raises:
            PolicyError: If a site's dictionary or policy has a mistake.
            DataError: If a site has no dictionary, and none of its files can be read.
        """
        self._refresh()
        return ask_schema(self._factory.catalogue)

    def propose(
        self,
        programs: Any,
        *,
        title: str,
        purpose: str = "",
        statistics: Sequence[str] | None = None,
    ) -> Proposal:
        """Asks every site to approve a study. Nothing runs, and no data is read.

        Proposing the same study again gives the same `id`, and the decisions so far.

        Args:
            programs: A `Cohort`, a TFF computation or a process, or a list or dict of them. A
                cohort asks for its columns and its `where`, and so for any subset.
            title: A line for the sites' operators.
            purpose: What else they should know.
            statistics: The cohorts' methods, such as "describe" and "glm". By default, all.

        Raises:
            ArgumentError: If a program takes datasets or functions, or none has work for a site;
                or if `statistics` names no method, or there is no cohort for it.
            PolicyError: If no site keeps proposals, or the study is past a site's limits.
        """
        return Proposal(self._factory, programs, title, purpose, statistics)

    def budgets(self) -> pd.DataFrame:
        """A row for each `worker`: its privacy budget's `epsilon` and `delta`, and what is `spent`.

        They are NaN without a budget. A worker that cannot be asked is named in a `RuntimeWarning`.
        """
        self._refresh()
        return ask_budgets(self._factory.catalogue)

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
        workers = self._factory.catalogue.workers
        alive = sum(worker.alive for worker in workers)
        state = "closed" if self._factory.closed else f"{alive} of {len(workers)} workers alive"
        return f"<Federation: {state}, {len(self._factory.catalogue.client_ids())} clients>"

    def _repr_html_(self) -> str:
        rows = [
            (name, worker.address, len(worker.client_ids), "yes" if worker.alive else "no")
            for name, worker in self._known_workers().items()
        ]
        return html_table(("worker", "address", "clients", "alive"), rows)

    def _refresh(self) -> None:
        if self._factory.closed:
            raise FedexecError("This federation is closed. Call fedexec.connect again.")
        self._factory.catalogue.refresh()

    def _known_workers(self) -> dict[str, WorkerReport]:
        catalogue = self._factory.catalogue
        return {
            w.name: WorkerReport(w.address, sorted(catalogue.clients_of(w)), w.alive)
            for w in catalogue.workers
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
        self._stop, self._timer = threading.Event(), None
        if isinstance(self._held, ExecutionContext):
            self._timer = start_thread(self._let_go, name="release")

    def _let_go(self) -> None:
        if self._stop.wait(0.5):
            return
        self._held = None
        gc.collect()  # A failed or interrupted call leaves its federation in a reference cycle.

    def stop_waiting(self) -> None:
        if self._timer is not None:
            self._stop.set()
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
