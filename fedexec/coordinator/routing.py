"""Finds the IDs among a call's arguments, and the workers that can run each client."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.coordinator.catalogue import Catalogue, are_one_site
from fedexec.coordinator.recording import ClientList, Recording
from fedexec.errors import UnknownClientError, facts
from fedexec.transport.connection import Connection

_ID_NAMES = ("client_id", "client_ids")
_MOST_COMPARED = 20_000


@dataclasses.dataclass(frozen=True)
class Field:
    """A scalar that every client has, and that may be its ID."""

    source: ClientList
    path: tuple[int, ...]
    name: str | None
    is_text: bool

    def __str__(self) -> str:
        if self.name is not None:
            return repr(self.name)
        return self.source.path + "".join(f"[{index}]" for index in self.path)


class Lookup:
    """A field's values, taken as IDs.

    Attributes:
        holders: For each client, the workers that hold it.
        bare: For each client whose ID was qualified by a worker's name, the ID that it knows.
        doubt: What to tell the user if a worker does not have the clients that it is sent.
    """

    def __init__(self, field: Field, catalogue: Catalogue) -> None:
        scalars = field.source.members
        for index in field.path:
            scalars = [scalar[index] for scalar in scalars]
        items = [scalar.item() for scalar in scalars]
        self.field, self.doubt = field, ""
        self.ids = [item.decode(errors="replace") if field.is_text else str(item) for item in items]
        found = [_locate(client_id, catalogue) for client_id in self.ids]
        self.holders = [workers for workers, _ in found]
        self.bare = {i: local for i, (_, local) in enumerate(found) if local != self.ids[i]}
        self.unknown = [client for client, held in zip(self.ids, self.holders) if not held]

    @property
    def is_distinct(self) -> bool:
        return len(set(self.ids)) == len(self.ids)


def possible_ids(recording: Recording) -> list[Field]:
    """Those that are named as IDs; or else the strings, and then the integers."""
    fields = [field for found in recording.lists for field in _fields(found, found.member_type)]
    named = [field for field in fields if field.name in _ID_NAMES]
    return named or sorted(fields, key=lambda field: not field.is_text)


def _fields(
    source: ClientList, type_: tff.Type, path: tuple[int, ...] = (), name: str | None = None
) -> Iterator[Field]:
    if isinstance(type_, tff.StructType):
        for index, (key, field) in enumerate(tff.structure.iter_elements(type_)):
            yield from _fields(source, field, (*path, index), key)
    elif isinstance(type_, tff.TensorType) and type_.shape == () and type_.dtype.kind in "SUiu":
        yield Field(source, path, name if path else source.name, type_.dtype.kind in "SU")


def find_ids(fields: Sequence[Field], catalogue: Catalogue, *, checked: bool) -> Lookup:
    """Raises `UnknownClientError` unless each client is at one site, and it is clear which.

    With `checked`, the computation names its client to the worker, which refuses a wrong guess.
    """
    catalogue.refresh(only_if_changed=True)
    lookups = [Lookup(field, catalogue) for field in fields]
    if lookups[0].unknown:
        catalogue.refresh()  # The client may have arrived since we last asked.
        lookups = [Lookup(field, catalogue) for field in fields]
    held = [lookup for lookup in lookups if not lookup.unknown]
    if not held:
        raise _unknown(min((lookup.unknown for lookup in lookups), key=len), catalogue)
    first = held[0]
    for client_id, workers in zip(first.ids, first.holders):
        if len(workers) > 1 and not are_one_site(workers):
            raise _on_several(client_id, workers, first.field.is_text)
    if len(catalogue.workers) == 1:
        return first
    # Also a field of which only some values are held: it may be the ID, with a mistake in it.
    rivals = [other for other in lookups if any(other.holders) and _disagree(first, other)]
    if not rivals:
        return first
    first.doubt = (
        f"The clients' IDs could be in {' or in '.join(str(x.field) for x in [first, *rivals])}, "
        "which lead to different workers. Say which, by naming it client_id."
    )
    # A worker cannot notice that it was meant to be another that has a client of the same name.
    if checked and all(are_one_site(w) for other in rivals for w in other.holders if w):
        return first
    raise UnknownClientError(first.doubt)


def _disagree(one: Lookup, other: Lookup) -> bool:
    if other.unknown and not one.is_distinct:  # A client that is unknown could be anywhere.
        return True
    pairs = zip(one.holders, other.holders)
    return any(theirs and not set(ours) <= set(theirs) for ours, theirs in pairs)


def _locate(client_id: str, catalogue: Catalogue) -> tuple[list[Connection], str]:
    """The workers that hold a client, and the ID that they know it by."""
    holders = catalogue.holders(client_id)
    for worker in catalogue.workers if "/" in client_id else ():
        bare = client_id.removeprefix(f"{worker.name}/")
        if bare == client_id or bare not in catalogue.clients_of(worker):
            continue
        if not holders:
            return [worker], bare
        if not are_one_site(catalogue.holders(bare)):  # Then `client_ids` lists both like this.
            raise UnknownClientError(
                f"{client_id!r} is both a client of {holders[0].name} and {worker.name}'s client "
                f"{bare!r}. Start {worker.name} with another --name.",
                client_id=client_id,
            )
    return holders, client_id


def _on_several(client_id: str, workers: Sequence[Connection], is_text: bool) -> UnknownClientError:
    choices = " or ".join(repr(f"{worker.name}/{client_id}") for worker in workers)
    return UnknownClientError(
        f"Several workers have a client {client_id!r}. Write {choices}"
        f"{'' if is_text else ', which needs string IDs'}; or, if they serve the same data, start "
        "them all with --shared.",
        client_id=client_id,
    )


def _unknown(missing: Sequence[str], catalogue: Catalogue) -> UnknownClientError:
    known = catalogue.client_ids()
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
    if down := [worker.name for worker in catalogue.workers if not worker.alive]:
        message += f" It may be on a worker that is unavailable: {', '.join(down)}."
    return UnknownClientError(message, client_id=client_id)


@dataclasses.dataclass(frozen=True)
class Route:
    """For each client, the workers that may run it.

    Attributes:
        lookup: The clients' IDs, if they were routed by ID. Otherwise each client goes to the first
            of its workers that is not lost.
        anywhere: Whether any worker may run any client.
        sizes: Each client's amount of data, or zero where that is not known.
        together: Whether a site's clients all go to one of its replicas.
    """

    candidates: Sequence[Sequence[Connection]]
    lookup: Lookup | None = None
    anywhere: bool = False
    sizes: Sequence[int] = ()
    together: bool = False

    @property
    def ids(self) -> Sequence[str] | None:
        """As the caller wrote them."""
        return None if self.lookup is None else self.lookup.ids

    def assign(self, lost: Container[Connection]) -> list[Connection | None]:
        """Each client's worker, or None if all that could run it are lost."""
        count = len(self.candidates)
        if self.anywhere and count:
            left = [worker for worker in self.candidates[0] if worker not in lost]
            return _in_blocks(left or [None], count)
        sizes = self.sizes or [0] * count
        # A client also costs something whatever its size.
        fixed = 1 + sum(sizes) // (8 * count or 1)
        load: dict[Connection | None, int] = collections.defaultdict(int)
        chosen: list[Connection | None] = [None] * count
        # The largest first, each to the replica that has least so far. Ties keep their order.
        for index in sorted(range(count), key=sizes.__getitem__, reverse=True):
            left = [worker for worker in self.candidates[index] if worker not in lost]
            chosen[index] = min(left, key=load.__getitem__, default=None)
            if self.lookup is not None and not self.together:
                load[chosen[index]] += fixed + sizes[index]
        return chosen

    def for_workers(self, members: list[Any]) -> list[Any]:
        """An argument's list as workers should see it: with bare IDs."""
        lookup = self.lookup
        if lookup is None or not lookup.bare or members is not lookup.field.source.members:
            return members
        members = list(members)
        for index, client_id in lookup.bare.items():
            scalar = np.array(client_id.encode(), dtype=object)
            members[index] = _replaced(members[index], lookup.field.path, scalar)
        return members


def _replaced(member: Any, path: tuple[int, ...], scalar: Any) -> Any:
    if not path:
        return scalar
    return tuple(
        _replaced(p, path[1:], scalar) if i == path[0] else p for i, p in enumerate(member)
    )


def _in_blocks(places: Sequence[Any], count: int) -> list[Any]:
    """In blocks, so that merging workers in order folds the clients in order."""
    return [places[index * len(places) // count] for index in range(count)]


def find_route(recording: Recording, catalogue: Catalogue, default_clients: int | None) -> Route:
    """Work that reads a site's data may move only to a replica of that site.

    Raises:
        UnknownClientError: For an ID that no worker holds, or that is ambiguous.
        WorkerUnavailableError: If the clients' places depend on a worker that has never answered.
    """
    with_data = [worker for worker in catalogue.workers if worker.hello.has_data]
    count = default_clients if recording.clients is None else recording.clients
    reads_site = any(function.reads_site for function in recording.functions)
    if not reads_site and not recording.has_site_datasets:
        if count is None:
            return Route([[worker] for worker in with_data])
        return Route([catalogue.workers] * count, anywhere=True)
    if reads_site and with_data and (fields := possible_ids(recording)):
        checked = all(f.names_its_client for f in recording.functions if f.reads_site)
        lookup = find_ids(fields, catalogue, checked=checked)
        sizes = [
            catalogue.sizes_at(holders[0]).get(lookup.bare.get(index, client_id), 0)
            for index, (client_id, holders) in enumerate(zip(lookup.ids, lookup.holders))
        ]
        together = any(function.asks_statistic for function in recording.functions)
        return Route(lookup.holders, lookup, sizes=sizes, together=together)
    # These may have data too.
    strangers = catalogue.never_answered()
    if count is None:
        return Route([[w] for w in catalogue.workers if w in with_data or w in strangers])
    if strangers and reads_site:
        error = strangers[0].unavailable()
        facts(error).message += " Clients without IDs are placed by which workers have data."
        raise error
    homes = with_data if reads_site and with_data else catalogue.workers
    return Route(_in_blocks([[home, *catalogue.replicas_of(home)] for home in homes], count))
