"""The coordinator's side of TFF's own protocol, with one request for each operation."""

from __future__ import annotations

import time
from typing import Any

import grpc

from fedexec import cancellation
from fedexec._tff import executor_pb2
from fedexec.errors import ComputationError, FedexecError, PolicyError, WorkerUnavailableError
from fedexec.transport import conversation, tff_values, wire_errors
from fedexec.transport.connection import Connection
from fedexec.transport.protocol_pb2 import Error
from fedexec.transport.stub import ComputeRequest, Stub, ValueRequest

SERVICE = "tensorflow_federated.v0.ExecutorGroup"
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.CANCELLED,
)


def _start(channel: grpc.Channel, method: str, request: Any, timeout: float | None = None) -> Any:
    reply = getattr(executor_pb2, f"{method}Response")
    rpc = channel.unary_unary(
        f"/{SERVICE}/{method}", type(request).SerializeToString, reply.FromString
    )
    return rpc.future(request, timeout=timeout)


class PlainConnection(Connection):
    """The protocol has no heartbeat, so it disposes of nothing now and then, which always succeeds."""

    _channel: grpc.Channel | None = None
    _lost: cancellation.Cancellation

    def new_stub(self, traffic: conversation.Traffic) -> Stub:
        if (channel := self._channel) is None:
            raise self.unavailable()
        return PlainStub(self, channel, self._lost, traffic)

    def _attend(self, channel: grpc.Channel) -> None:
        self._lost = cancellation.Cancellation()
        try:
            while self._probe(channel) and not self._closed.wait(min(self._heartbeat_seconds, 0.5)):
                pass
        finally:
            self._channel = None
            self._lost.cancel()

    def _probe(self, channel: grpc.Channel) -> bool:
        asked = time.monotonic()
        nothing = executor_pb2.DisposeRequest(executor={"id": "none"})
        probe = _start(channel, "Dispose", nothing, self.timeout)
        while not self._closed.is_set():
            try:
                probe.result(0.1)
            except grpc.FutureTimeoutError:
                continue
            except grpc.RpcError as error:
                silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                reason = f"it has been silent for {self.timeout:g} s" if silent else error.details()
                self._report_down(wire_errors.printable(reason or "", keep=""), asked)
                return False
            self._channel = channel
            self._report_up()
            return True
        probe.cancel()
        return False


class PlainStub(Stub):
    def __init__(
        self,
        connection: Connection,
        channel: grpc.Channel,
        lost: cancellation.Cancellation,
        traffic: conversation.Traffic,
    ) -> None:
        super().__init__()
        self._connection, self._channel, self._lost, self._traffic = (
            connection,
            channel,
            lost,
            traffic,
        )
        self._executor = executor_pb2.ExecutorId()

    def get_executor(self, request: Any) -> executor_pb2.GetExecutorResponse:
        reply = self._request("GetExecutor", request)
        self._executor = reply.executor
        return reply

    def create_value(self, request: ValueRequest) -> executor_pb2.CreateValueResponse:
        value = tff_values.to_proto(request.value, request.type)
        message = executor_pb2.CreateValueRequest(executor=self._executor, value=value)
        return self._request("CreateValue", message)

    def create_call(self, request: Any) -> executor_pb2.CreateCallResponse:
        return self._request("CreateCall", request)

    def create_struct(self, request: Any) -> executor_pb2.CreateStructResponse:
        return self._request("CreateStruct", request)

    def create_selection(self, request: Any) -> executor_pb2.CreateSelectionResponse:
        return self._request("CreateSelection", request)

    def compute(self, request: ComputeRequest) -> Any:
        if self._disposed:
            self._request("Dispose", self._disposal())
        message = executor_pb2.ComputeRequest(
            executor=self._executor, value_ref={"id": request.name}
        )
        return tff_values.from_proto(self._request("Compute", message).value, request.type)

    def dispose_executor(self, request: Any) -> executor_pb2.DisposeExecutorResponse:
        # TFF's worker shares an executor between coordinators, so values are disposed of too.
        for method, message in (("Dispose", self._disposal()), ("DisposeExecutor", request)):
            if not self._lost.cancelled:
                _start(self._channel, method, message, self._connection.timeout).exception()
        return executor_pb2.DisposeExecutorResponse()

    def _disposal(self) -> executor_pb2.DisposeRequest:
        references = [{"id": name} for name in self._take_disposed()]
        return executor_pb2.DisposeRequest(executor=self._executor, value_ref=references)

    def _request(self, method: str, request: Any) -> Any:
        call, traffic, started = cancellation.current(), self._traffic, time.monotonic()
        traffic.round_trips, traffic.unanswered = traffic.round_trips + 1, True
        traffic.bytes_sent += request.ByteSize()
        try:
            self._lost.check()
            future = _start(self._channel, method, request)
            with call.calling(future.cancel), self._lost.calling(future.cancel):
                reply = self._wait(future, started)
        except (grpc.FutureCancelledError, cancellation.Cancelled):
            call.check()
            raise self._connection.unavailable() from None
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            traffic.seconds += time.monotonic() - started
        traffic.bytes_received += reply.ByteSize()
        traffic.unanswered = False
        return reply

    def _wait(self, future: Any, started: float) -> Any:
        while True:
            try:
                return future.result(conversation.REMINDER_SECONDS)
            except grpc.FutureTimeoutError:
                conversation.remind(self._connection.name, started)

    def _translate(self, error: Any) -> FedexecError:
        name, details = self._connection.name, wire_errors.printable(error.details() or "")
        for key, value in error.trailing_metadata() or ():
            if key == wire_errors.METADATA_KEY:
                return wire_errors.from_proto(Error.FromString(value), name)
        if error.code() in _LOST:
            self._connection._report_down(details, time.monotonic())
            return WorkerUnavailableError(f"Worker {name} is unavailable: {details}", worker=name)
        too_large = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        kind = PolicyError if too_large else ComputationError
        return kind(f"The request failed with status {error.code().name}: {details}", worker=name)
