"""Which clients take part in each round."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.learning import options


def sampler(clients: Any, count: int | None) -> Callable[[int, int], list[Any]]:
    """Returns a function from the seed and the round to that round's clients."""
    if callable(clients):
        options.optional_function(clients, "clients", ("round_number",), "federation.client_ids")
    elif not clients:
        raise ArgumentError("clients is empty. Check that the workers have found their data.")

    def draw(seed: int, number: int) -> list[Any]:
        candidates = as_list(clients(number), count) if callable(clients) else clients
        if count is None:
            return candidates
        # A generator for each round leaves nothing to save. Python hashes the text with SHA-512.
        positions = random.Random(f"{seed}/{number}").sample(range(len(candidates)), count)
        return [candidates[position] for position in sorted(positions)]

    return draw


def as_list(clients: Any, count: int | None) -> list[Any]:
    single = (str, bytes, Mapping, tf.data.Dataset)
    if isinstance(clients, single) or not isinstance(clients, Iterable):
        raise ArgumentError(
            "clients must be a list with an entry for each client, or a function from the round "
            f"to such a list, but gives a {type(clients).__name__}. For one client, pass [client]."
        )
    # A set's order changes from process to process, and a resumed run would draw other clients.
    listed = sorted(clients, key=str) if isinstance(clients, (set, frozenset)) else list(clients)
    if count is not None and count > len(listed):
        raise ArgumentError(
            f"clients_per_round is {count}, but there are only {len(listed)} clients."
        )
    return listed
