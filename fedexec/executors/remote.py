"""TFF's `RemoteExecutor`, over fedexec's connections."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

import grpc

from fedexec._tff import RemoteValue, executor_pb2, tff
from fedexec.errors import ArgumentError, ComputationError, PolicyError
from fedexec.executors.base import Traits, type_of
from fedexec.executors.eager import load_dataset
from fedexec.graphs.safety import check
from fedexec.language import datasets, values
from fedexec.language.arguments import conform
from fedexec.limits import Limits
from fedexec.transport.channels import addresses
from fedexec.transport.connection import ComputeRequest, Connection, ValueRequest
from fedexec.transport.streaming.client import StreamingConnection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.framing import ProtocolError
from fedexec.transport.tff_protocol import TffConnection

DEFAULT_TIMEOUT = 30.0
_CONNECTIONS = {kind.rpc_mode: kind for kind in (StreamingConnection, TffConnection)}


def connection_class(rpc_mode: str) -> Any:
    if rpc_mode not in list(_CONNECTIONS):
        raise ArgumentError(f'rpc_mode must be "STREAMING" or "REQUEST_REPLY", not {rpc_mode!r}.')
    return _CONNECTIONS[rpc_mode]


class RemoteExecutor(tff.framework.RemoteExecutor):
    """Runs operations at one worker. Its coroutines block: wrap it in a `ThreadDelegatingExecutor`.

    It connects on first use, with one client unless `set_cardinalities` has said otherwise.
    Executors on one channel share a stream. An operation raises `WorkerUnavailableError` once the
    worker has been unreachable for 30 seconds.

    Args:
        channel: A `grpc.Channel`, or the address of a worker on this machine.
        rpc_mode: "STREAMING", or "REQUEST_REPLY" for TFF's plain protocol.

    Raises:
        ArgumentError: If an argument is wrong, or the address is beyond this machine.
    """

    def __init__(self, channel: grpc.Channel | str, rpc_mode: str = "STREAMING") -> None:
        super().__init__(stub=None)
        if isinstance(channel, str):
            addresses.check(channel, insecure=False)
        elif not isinstance(channel, (grpc.Channel, Connection)):
            raise ArgumentError(f"channel must be a grpc.Channel or an address, not {channel!r}.")
        connection_class(rpc_mode)
        self._channel, self._rpc_mode = channel, rpc_mode
        self._clients = 1
        self._traffic = Traffic()
        self._lease: _Lease | None = None

    @classmethod
    def _on(cls, connection: Connection, clients: int, traffic: Traffic) -> RemoteExecutor:
        executor = cls(connection, connection.rpc_mode)
        executor._clients, executor._traffic = clients, traffic
        return executor

    @property
    def _traits(self) -> Traits:
        connected = isinstance(self._channel, Connection) or self._executor_id is not None
        return Traits(runs_lambdas=True, only_queues=connected and self._rpc_mode == "STREAMING")

    def set_cardinalities(self, cardinalities: Mapping[Any, int]) -> None:
        """Sets the number of clients at the worker, and frees the values that are there."""
        self._clear_executor()
        self._clients = cardinalities.get(tff.CLIENTS, 0)

    async def create_value(self, value: object, type_spec: Any = None) -> RemoteValue:
        self._check_has_executor_id()
        type_ = type_of(value, type_spec)
        reply = self._stub.create_value(ValueRequest(conform(value, type_), type_))
        return RemoteValue(reply.value_ref, type_, self, dispose_at_exit=False)

    def close(self) -> None:
        """Frees the values at the worker. The executor connects again if it is used again."""
        self._clear_executor()
        self._lease = None

    async def _compute(self, value_ref: executor_pb2.ValueRef, type_spec: tff.Type) -> Any:
        self._check_has_executor_id()
        try:
            value = self._stub.compute(ComputeRequest(value_ref.id, type_spec))
        except ProtocolError as error:
            raise ComputationError(f"The worker sent {error}.", worker=self._name) from None
        value = values.map_parts(value, type_spec, tff.SequenceType, self._receive_dataset)
        return values.with_names(value, type_spec)

    def _receive_dataset(self, dataset: datasets.SerializedDataset, type_: tff.SequenceType) -> Any:
        if check.reads_site(check.parse(dataset.graph)):
            raise PolicyError(
                "A worker returned a dataset that reads files, which would be this machine's. "
                "Return its elements instead.",
                worker=self._name,
            )
        return load_dataset(dataset, type_.element)

    def _check_has_executor_id(self) -> None:
        if self._lease is not None:
            self._lease.connection.check_process()
        if self._executor_id is not None:
            return
        connection = self._channel
        if not isinstance(connection, Connection):
            self._lease = self._lease or _Lease.on(self._channel, self._rpc_mode)
            connection = self._lease.connection
            connection.wait_until_alive(time.monotonic())
        self._stub, self._name = connection.new_stub(self._traffic), connection.name
        super().set_cardinalities({tff.CLIENTS: self._clients})

    def _dispose(self, value_ref: executor_pb2.ValueRef, value_executor_id: Any) -> None:
        if value_executor_id is self._executor_id:
            self._stub.dispose(executor_pb2.DisposeRequest(value_ref=[value_ref]))


class _Lease:
    """A connection that hand-built executors share, closed when the last of them lets go."""

    _open: weakref.WeakValueDictionary[tuple[Any, str], _Lease] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, channel: grpc.Channel | str, rpc_mode: str) -> None:
        self.connection: Connection = connection_class(rpc_mode)(channel, DEFAULT_TIMEOUT, Limits())
        weakref.finalize(self, self.connection.close)

    @classmethod
    def on(cls, channel: grpc.Channel | str, rpc_mode: str) -> _Lease:
        with cls._lock:
            lease = cls._open.get((channel, rpc_mode)) or cls(channel, rpc_mode)
            cls._open[channel, rpc_mode] = lease
            return lease
