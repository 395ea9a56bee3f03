"""The option `keep_optimizer_state`: the optimizer's state as client state."""

from __future__ import annotations

import collections
from typing import Any

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.language import client_state
from fedexec.learning.algorithms.client_optimizers import ClientOptimizer
from fedexec.learning.algorithms.clients import Client, ClientFormat
from fedexec.learning.algorithms.hook import FedAvgState, Hook, Loaded, Outcome

# It has room for personal layers and for SCAFFOLD.
_FIELDS = ["control", "kept", "run_register", "control_register", "kept_register"]
KeptState = collections.namedtuple("KeptState", [*FedAvgState._fields, *_FIELDS])  # type: ignore[misc]


class KeptOptimizer(Hook):
    """Keeps what follows the model's `count` weights in a client's flat list of them."""

    field = "kept"
    state_class = KeptState
    keeps = "optimizer states"
    kept_name = "optimizer_state"
    once_a_round = "keep_optimizer_state, since it would end the round with two states"

    def __init__(self, optimizer: ClientOptimizer, count: int, clients: ClientFormat) -> None:
        clients.require_ids("keep_optimizer_state keeps it under each client's ID")
        if not optimizer.variables:
            raise ArgumentError(
                "keep_optimizer_state has nothing to keep, since client_optimizer has no state, as "
                "plain SGD has none. Leave it out, or pass one such as keras.optimizers.Adam()."
            )
        self._count, self._entries = count, range(len(optimizer.variables))
        self.kept_weights = [count + entry for entry in self._entries]

    def initial(self) -> tf.Tensor:
        return client_state.first_version()

    def begin(self, server: tf.Tensor, finished_rounds: tf.Tensor) -> tf.Tensor:
        return client_state.next_version(server)

    def load(self, server: tf.Tensor, client: Client, weights: list[tf.Tensor]) -> Loaded:
        version, fresh = client_state.previous_version(server), weights[self._count :]
        own = client_state.load(self.kept_name, client.id_text, version, self._entries, fresh)
        return Loaded([*weights[: self._count], *own])

    def save(
        self, server: tf.Tensor, client: Client, loaded: Loaded, outcome: Outcome
    ) -> tuple[Any, list[tf.Tensor]]:
        new, old = outcome.weights[self._count :], loaded.weights[self._count :]
        own = tf.cond(outcome.finite, lambda: new, lambda: old)
        return (), [client_state.save(self.kept_name, client.id_text, server, self._entries, own)]
