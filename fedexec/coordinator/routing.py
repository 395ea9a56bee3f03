"""Decides which workers can run each of a call's clients."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.coordinator.recording import ClientList, Recording
from fedexec.coordinator.roster import Roster, are_one_site
from fedexec.errors import UnknownClientError
from fedexec.transport.connection import Connection

_ID_NAMES = ("client_id", "client_ids")
_MOST_COMPARED = 20_000


@dataclasses.dataclass(frozen=True)
class _Column:
    """A scalar that every client has, and that may be its ID."""

    source: ClientList
    path: tuple[int, ...]
    name: str | None
    is_text: bool

    def ids(self) -> list[str]:
        scalars = self.source.members
        for index in self.path:
            scalars = [scalar[index] for scalar in scalars]
        items = [scalar.item() for scalar in scalars]
        return [item.decode(errors="replace") if self.is_text else str(item) for item in items]


@dataclasses.dataclass(frozen=True)
class Route:
    """For each client, the workers that may run it.

    Attributes:
        ids: The clients' IDs as the caller wrote them, if they were routed by ID.
        anywhere: Whether any worker may run any client.
    """

    candidates: Sequence[Sequence[Connection]]
    ids: Sequence[str] | None = None
    anywhere: bool = False
    _column: _Column | None = None
    # For each client whose ID was qualified by a worker's name, the ID that the worker knows.
    _bare: dict[int, str] = dataclasses.field(default_factory=dict)

    def assign(self, lost: Container[Connection]) -> list[Connection | None]:
        """Each client's worker, or None if all that could run it are lost."""
        count = len(self.candidates)
        if self.anywhere and count:
            # In blocks, so that merging workers in order folds the clients in order.
            left = [worker for worker in self.candidates[0] if worker not in lost]
            return [left[index * len(left) // count] if left else None for index in range(count)]
        load: dict[Connection | None, int] = {}
        chosen = []
        for workers in self.candidates:
            left = [worker for worker in workers if worker not in lost]
            chosen.append(min(left, key=lambda worker: load.get(worker, 0), default=None))
            load[chosen[-1]] = load.get(chosen[-1], 0) + 1
        return chosen

    def for_workers(self, members: list[Any]) -> list[Any]:
        """An argument's list as workers should see it: with bare IDs."""
        if not self._bare or self._column is None or members is not self._column.source.members:
            return members
        members = list(members)
        for index, client_id in self._bare.items():
            scalar = np.array(client_id.encode(), dtype=object)
            members[index] = _replaced(members[index], self._column.path, scalar)
        return members


def _replaced(member: Any, path: tuple[int, ...], scalar: Any) -> Any:
    if not path:
        return scalar
    return tuple(
        _replaced(p, path[1:], scalar) if i == path[0] else p for i, p in enumerate(member)
    )


def find_route(recording: Recording, roster: Roster, default_clients: int | None) -> Route:
    """Raises `UnknownClientError` for an ID that no worker holds, or that several sites do."""
    with_data = [worker for worker in roster.workers if worker.hello.has_data]
    count = default_clients if recording.clients is None else recording.clients
    if count is None:
        return Route([[worker] for worker in with_data])
    if not with_data or not any(function.reads_site for function in recording.functions):
        return Route([roster.workers] * count, anywhere=True)
    columns = [column for found in recording.lists for column in _columns(found, found.member_type)]
    if not columns:
        return Route([with_data] * count, anywhere=True)
    named = [column for column in columns if column.name in _ID_NAMES]
    columns = named[:1] or sorted(columns, key=lambda column: not column.is_text)
    roster.refresh(only_if_changed=True)
    try:
        return _by_id(columns[:1], roster)
    except UnknownClientError:
        roster.refresh()  # The client may have arrived since we last asked.
        return _by_id(columns, roster)


def _columns(
    source: ClientList, type_: tff.Type, path: tuple[int, ...] = (), name: str | None = None
) -> Iterator[_Column]:
    if isinstance(type_, tff.StructType):
        for index, (key, field) in enumerate(tff.structure.iter_elements(type_)):
            yield from _columns(source, field, (*path, index), key)
    elif isinstance(type_, tff.TensorType) and type_.shape == () and type_.dtype.kind in "SUiu":
        yield _Column(source, path, name if path else source.name, type_.dtype.kind in "SU")


def _by_id(columns: Sequence[_Column], roster: Roster) -> Route:
    failures = []
    for column in columns:
        ids = column.ids()
        found = [_locate(client_id, roster) for client_id in ids]
        unknown = [client_id for client_id, (workers, _) in zip(ids, found) if not workers]
        if unknown:
            failures.append(unknown)
            continue
        for client_id, (workers, _) in zip(ids, found):
            if len(workers) > 1 and not are_one_site(workers):
                raise _ambiguous(client_id, workers, column.is_text)
        bare = {index: local for index, (_, local) in enumerate(found) if local != ids[index]}
        return Route([workers for workers, _ in found], ids, _column=column, _bare=bare)
    raise _unknown(min(failures, key=len), roster)


def _locate(client_id: str, roster: Roster) -> tuple[list[Connection], str]:
    """The workers that hold a client, and the ID that they know it by."""
    if holders := roster.holders(client_id):
        return holders, client_id
    for worker in roster.workers:
        bare = client_id.removeprefix(f"{worker.name}/")
        if bare in roster.clients_of(worker):
            return [worker], bare
    return [], client_id


def _ambiguous(client_id: str, workers: Sequence[Connection], is_text: bool) -> UnknownClientError:
    choices = " or ".join(repr(f"{worker.name}/{client_id}") for worker in workers)
    return UnknownClientError(
        f"Several workers have a client {client_id!r}. Write {choices}"
        f"{'' if is_text else ', which needs string IDs'}; or, if they serve the same data, start "
        "them all with --shared.",
        client_id=client_id,
    )


def _unknown(missing: Sequence[str], roster: Roster) -> UnknownClientError:
    known = roster.client_ids()
    client_id = missing[0]
    nearest = difflib.get_close_matches(
        client_id, itertools.islice(known, _MOST_COMPARED), cutoff=0.4
    )
    message = f"No worker holds the client {client_id!r}"
    if others := len(set(missing)) - 1:
        message += f", nor {others} more of this call's"
    if nearest or known:
        listed = ", ".join(map(repr, nearest or known[:3]))
        message += f". The {'nearest' if nearest else 'first'} IDs are {listed}"
    message += ". federation.client_ids lists them all."
    if down := [worker.name for worker in roster.workers if not worker.alive]:
        message += f" It may be on a worker that is unavailable: {', '.join(down)}."
    return UnknownClientError(message, client_id=client_id)
