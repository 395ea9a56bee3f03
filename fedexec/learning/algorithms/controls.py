"""SCAFFOLD's control variates: each client's latest mean gradient, and the mean of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf
from fedexec.language.client_state import ClientState, first_version
from fedexec.learning.algorithms.clients import Client


class ServerControl(NamedTuple):
    """`total` is the sum of the control variates of the `clients` that have one."""

    total: Any
    clients: Any
    version: Any


class Controls:
    """The paper's option II sets a client's variate to `c_i - c + (x - y) / (K * rate)`.

    Under SGD that is the mean of its gradients, which needs no rate and loses no precision.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec], num_clients: int | None) -> None:
        self._specs, self._num_clients = tuple(specs), num_clients
        self._kept = ClientState("scaffold", (self._specs, tf.int64))

    def initial(self) -> ServerControl:
        zeros = tuple(tf.zeros(spec.shape, spec.dtype) for spec in self._specs)
        return ServerControl(zeros, tf.constant(0, tf.int64), first_version())

    def at_client(
        self,
        server: ServerControl,
        client: Client,
        train: Callable[[list[tf.Tensor]], tuple[Sequence[tf.Tensor], tf.Tensor, Any]],
    ) -> tuple[Any, Any]:
        """Returns the change in the client's variate, and the report.

        `train(corrections)` returns the mean gradients, whether they count, and the report.
        """
        clients = self._num_clients or tf.maximum(server.clients, 1)

        def step(kept: Any) -> Any:
            own, known = kept
            means = [total / tf.cast(clients, total.dtype) for total in server.total]
            gradients, counts, report = train([mean - old for mean, old in zip(means, own)])
            new = tuple(tf.where(counts, fresh, old) for fresh, old in zip(gradients, own))
            now_known = tf.maximum(known, tf.cast(counts, tf.int64))
            change = tuple(after - before for after, before in zip(new, own))
            return (new, now_known), ((change, now_known - known), report)

        return self._kept.update(client.id_text, server.version, step)

    def at_server(self, server: ServerControl, changes: Any) -> ServerControl:
        change, newcomers = changes
        clients, checks = server.clients + newcomers, []
        if self._num_clients is not None:
            message = f"num_clients is {self._num_clients}, but more clients have taken part:"
            checks.append(tf.debugging.Assert(clients <= self._num_clients, [message, clients]))
        total = tuple(old + more for old, more in zip(server.total, change))
        with tf.control_dependencies(checks):
            return ServerControl(total, tf.identity(clients), server.version)
