"""A federation's workers, and the clients that each of them holds."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Sequence

from fedexec.errors import WorkerUnavailableError
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Traffic
from fedexec.transport.protocol_pb2 import Message
from fedexec.transport.streaming import StreamingConnection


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
        asked = [
            worker
            for worker in self.workers
            if isinstance(worker, StreamingConnection) and worker.alive
            if (self._has_changed(worker) if only_if_changed else True)
        ]
        if asked:
            with concurrent.futures.ThreadPoolExecutor(min(len(asked), 32)) as pool:
                for done in [
                    pool.submit(contextvars.copy_context().run, self._ask, w) for w in asked
                ]:
                    done.result()

    def _has_changed(self, worker: StreamingConnection) -> bool:
        known = self._catalogues[worker]
        with contextlib.suppress(WorkerUnavailableError):
            hinted = worker.conversation().catalogue_version or known.version
            return (worker.hello.instance, hinted) != (known.instance, known.version)
        return False

    def _ask(self, worker: StreamingConnection) -> None:
        with contextlib.suppress(WorkerUnavailableError):
            conversation, known = worker.conversation(), self._catalogues[worker]
            instance = conversation.hello.instance
            if not conversation.hello.has_data:
                self._catalogues[worker] = _Catalogue(instance)
                return
            version = known.version if instance == known.instance else ""
            reply = conversation.request(
                Message(catalogue={"version": version}), (), Traffic()
            ).message
            if reply.catalogue_version != version:
                ids = frozenset(reply.catalogue.client_ids)
                self._catalogues[worker] = _Catalogue(instance, reply.catalogue_version, ids)


def are_one_site(holders: Iterable[Connection]) -> bool:
    """Whether workers that hold the same ID hold the same client."""
    workers = list(holders)
    return len(workers) == 1 or all(worker.hello.shared for worker in workers)
