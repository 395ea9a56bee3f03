"""A federation's workers, and the clients that each of them holds."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from fedexec.cancellation import Cancellation
from fedexec.errors import WorkerUnavailableError
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Traffic
from fedexec.transport.protocol_pb2 import Message
from fedexec.transport.streaming import StreamingConnection

_MOST_ASKED_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class _Catalogue:
    instance: str = ""
    version: str = ""
    ids: frozenset[str] = frozenset()


class Roster:
    """A worker that cannot be reached keeps its last known clients."""

    def __init__(self, workers: Sequence[Connection]) -> None:
        self.workers = workers
        self._catalogues = dict.fromkeys(workers, _Catalogue())

    def clients_of(self, worker: Connection) -> frozenset[str]:
        return self._catalogues[worker].ids

    def holders(self, client_id: str) -> list[Connection]:
        return [worker for worker, known in self._catalogues.items() if client_id in known.ids]

    def client_ids(self) -> list[str]:
        """Sorted. An ID that several sites have is qualified by the name of each."""
        holders: dict[str, list[Connection]] = {}
        for worker, known in self._catalogues.items():
            for client_id in known.ids:
                holders.setdefault(client_id, []).append(worker)
        names = []
        for client_id, workers in holders.items():
            qualified = [f"{worker.name}/{client_id}" for worker in workers]
            names += [client_id] if are_one_site(workers) else qualified
        return sorted(names)

    def refresh(self, *, only_if_changed: bool = False) -> None:
        """Asks the live workers for their clients, or only those that have hinted at a change."""
        asked = {}
        for worker in _reachable(self.workers):
            if not worker.hello.has_data:
                self._catalogues[worker] = _Catalogue()
            elif not only_if_changed or self._has_changed(worker):
                asked[worker] = Traffic()
        self._ask_all(asked)

    def call_the_roll(self, traffic: Mapping[Connection, Traffic]) -> None:
        """Returns once each of these workers has either answered or been found lost."""
        self._ask_all({worker: traffic[worker] for worker in _reachable(traffic)})

    def _ask_all(self, asked: Mapping[StreamingConnection, Traffic]) -> None:
        if not asked:
            return
        threads = min(len(asked), _MOST_ASKED_AT_ONCE)
        # Each question is cancelled with the caller, also by Ctrl-C, so the pool never holds it up.
        stop = Cancellation()
        with stop.applied(), concurrent.futures.ThreadPoolExecutor(threads, "fedexec-ask") as pool:
            try:
                answers = [
                    pool.submit(contextvars.copy_context().run, self._ask, worker, traffic)
                    for worker, traffic in asked.items()
                ]
                for answer in answers:
                    answer.result()
            finally:
                stop.cancel()

    def _has_changed(self, worker: StreamingConnection) -> bool:
        known = self._catalogues[worker]
        with contextlib.suppress(WorkerUnavailableError):
            hinted = worker.conversation().catalogue_version or known.version
            return (worker.hello.instance, hinted) != (known.instance, known.version)
        return False

    def _ask(self, worker: StreamingConnection, traffic: Traffic) -> None:
        with contextlib.suppress(WorkerUnavailableError):
            conversation, known = worker.conversation(), self._catalogues[worker]
            instance = conversation.hello.instance
            version = known.version if instance == known.instance else ""
            question = Message(catalogue={"version": version})
            reply = conversation.request(question, (), traffic).message
            if reply.catalogue_version != version:
                ids = frozenset(reply.catalogue.client_ids)
                self._catalogues[worker] = _Catalogue(instance, reply.catalogue_version, ids)


def _reachable(workers: Iterable[Connection]) -> list[StreamingConnection]:
    return [w for w in workers if isinstance(w, StreamingConnection) and w.alive]


def are_one_site(holders: Iterable[Connection]) -> bool:
    """Whether workers that hold the same ID hold the same client."""
    workers = list(holders)
    return len(workers) == 1 or all(worker.hello.shared for worker in workers)
