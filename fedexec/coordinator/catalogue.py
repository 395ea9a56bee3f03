"""A federation's workers, and the clients that each of them holds."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from fedexec.concurrency.threads import run_all
from fedexec.errors import PolicyError, WorkerUnavailableError
from fedexec.transport.connection import Connection
from fedexec.transport.streaming.client import StreamingConnection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Message

T = TypeVar("T")
MOST_RERUNS = 3
_MOST_ASKED_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class _SiteClients:
    instance: str = ""
    version: str = ""
    ids: frozenset[str] = frozenset()
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)


class Catalogue:
    """A worker that cannot be reached keeps its last known clients."""

    def __init__(self, workers: Sequence[Connection]) -> None:
        self.workers = workers
        self._clients = dict.fromkeys(workers, _SiteClients())
        # TFF's protocol carries calls, and no questions.
        self._askable = [worker for worker in workers if isinstance(worker, StreamingConnection)]

    def ask(
        self, question: Callable[[StreamingConnection], T], among: Iterable[Connection]
    ) -> dict[Connection, T]:
        """Asks some workers side by side. Those that speak only TFF's protocol are left out."""
        wanted = set(among)
        asked = [worker for worker in self._askable if worker in wanted]
        return dict(zip(asked, run_all(question, asked, _MOST_ASKED_AT_ONCE)))

    def check_process(self) -> None:
        self.workers[0].check_process()

    def clients_of(self, worker: Connection) -> frozenset[str]:
        return self._clients[worker].ids

    def sizes_at(self, worker: Connection) -> Mapping[str, int]:
        """Its clients' amounts of data when it last listed them. Empty unless it is a cluster's."""
        return self._clients[worker].sizes

    def holders(self, client_id: str) -> list[Connection]:
        return [worker for worker, known in self._clients.items() if client_id in known.ids]

    def replicas_of(self, worker: Connection) -> list[Connection]:
        """The other workers that serve all the same clients."""
        return [
            other
            for other in self.workers
            if other is not worker
            and are_one_site([worker, other])
            and self.clients_of(other) == self.clients_of(worker)
        ]

    def never_answered(self) -> list[Connection]:
        return [worker for worker in self._askable if not worker.hello.protocol]

    def client_ids(self) -> list[str]:
        """Sorted. An ID that several sites have is qualified by the name of each."""
        holders: dict[str, list[Connection]] = {}
        for worker, known in self._clients.items():
            for client_id in known.ids:
                holders.setdefault(client_id, []).append(worker)
        names = []
        for client_id, workers in holders.items():
            qualified = [f"{worker.name}/{client_id}" for worker in workers]
            names += [client_id] if are_one_site(workers) else qualified
        return sorted(names)

    def refresh(self, *, only_if_changed: bool = False) -> None:
        """Asks the live workers for their clients, or only those that have hinted at a change."""
        self.check_process()
        self.recheck()
        asked = []
        for worker in [worker for worker in self._askable if worker.alive]:
            if not worker.hello.has_data:
                self._clients[worker] = _SiteClients()
            elif not only_if_changed or self._has_changed(worker):
                asked.append(worker)
        self.ask(lambda worker: self._list_clients(worker, Traffic()), asked)

    def recheck(self) -> None:
        """Returns once the connections agree with our certificates as they are now."""
        started = time.monotonic()
        for worker in [worker for worker in self.workers if worker.recheck()]:
            with contextlib.suppress(WorkerUnavailableError, PolicyError):
                worker.wait_until_alive(started)

    def check_alive(self, traffic: Mapping[Connection, Traffic]) -> None:
        """Returns once each of these workers has either answered or been found lost."""
        alive = [worker for worker in traffic if worker.alive]
        self.ask(lambda worker: self._list_clients(worker, traffic[worker]), alive)

    def _has_changed(self, worker: StreamingConnection) -> bool:
        known = self._clients[worker]
        with contextlib.suppress(WorkerUnavailableError):
            hinted = worker.conversation().catalogue_version or known.version
            return (worker.hello.instance, hinted) != (known.instance, known.version)
        return False

    def _list_clients(self, worker: StreamingConnection, traffic: Traffic) -> None:
        with contextlib.suppress(WorkerUnavailableError):
            conversation, known = worker.conversation(), self._clients[worker]
            instance = conversation.hello.instance
            version = known.version if instance == known.instance else ""
            question = Message(catalogue={"version": version})
            reply = conversation.request(question, (), traffic).message
            if reply.catalogue_version != version:
                ids = frozenset(reply.catalogue.client_ids)
                sizes = dict(zip(reply.catalogue.client_ids, reply.catalogue.sizes))
                self._clients[worker] = _SiteClients(instance, reply.catalogue_version, ids, sizes)


def patiently(worker: Connection, request: Callable[[], T], since: float = 0) -> T:
    """Gives a worker that is away its `timeout`, as a call does: from its loss, or from `since`."""
    for _ in range(MOST_RERUNS):
        worker.wait_until_alive(since)
        with contextlib.suppress(WorkerUnavailableError):
            return request()
    return request()


def are_one_site(holders: Iterable[Connection]) -> bool:
    """Whether workers that hold the same ID hold the same client."""
    workers = list(holders)
    return len(workers) == 1 or all(worker.hello.shared for worker in workers)
