"""The coordinator's side of TFF's own protocol, with one request for each operation."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import grpc

from fedexec._tff import executor_pb2
from fedexec.concurrency import cancellation
from fedexec.display import printable
from fedexec.errors import ComputationError, FedexecError, PolicyError, WorkerUnavailableError
from fedexec.transport import wire_errors
from fedexec.transport.connection import Connection
from fedexec.transport.streaming import conversation
from fedexec.transport.streaming.protocol_pb2 import Error
from fedexec.transport.stub import ComputeRequest, Stub, ValueRequest
from fedexec.transport.tff_protocol import tff_values

SERVICE = "tensorflow_federated.v0.ExecutorGroup"
_GOODBYE_SECONDS = 1.0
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


class _Line:
    """A channel while its worker answers. A worker cannot tell that it has ended, unless told."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel, self.lost = channel, cancellation.Cancellation()
        self.stubs: set[TffStub] = set()
        self._told: set[Any] = set()  # gRPC cancels a request that nothing refers to.

    def tell(self, method: str, request: Any, timeout: float) -> None:
        """Sends a request without waiting, since the worker may be frozen."""
        with contextlib.suppress(ValueError):  # The channel is closed.
            self._told.add(future := _start(self.channel, method, request, timeout))
            future.add_done_callback(self._told.discard)

    def end(self, politely: bool) -> None:
        for stub in list(self.stubs):
            stub.dispose_executor(None)
        self.lost.cancel()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for future in list(self._told) if politely else ():
            with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
                future.exception(max(0.0, deadline - time.monotonic()))


class TffConnection(Connection):
    """The protocol has no heartbeat, so now and then it disposes of nothing, which cannot fail."""

    rpc_mode = "REQUEST_REPLY"
    _line: _Line | None = None

    def new_stub(self, traffic: conversation.Traffic) -> Stub:
        if (line := self._line) is None:
            raise self.unavailable()
        return TffStub(self, line, traffic)

    def _attend(self, channel: grpc.Channel) -> None:
        line = _Line(channel)
        try:
            while self._probe(line) and not self._closed.wait(min(self._heartbeat_seconds, 0.5)):
                pass
        finally:
            self._line = None
            line.end(politely=self._closed.is_set())

    def _probe(self, line: _Line) -> bool:
        asked = time.monotonic()
        nothing = executor_pb2.DisposeRequest(executor={"id": "none"})
        probe = _start(line.channel, "Dispose", nothing, self.timeout)
        while not self._closed.is_set():
            try:
                probe.result(0.1)
            except grpc.FutureTimeoutError:
                continue
            except grpc.RpcError as error:
                reason = wire_errors.why_unreachable(error.details())
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    reason = f"it has been silent for {self.timeout:g} s"
                self._report_down(reason, asked)
                return False
            self._line = line
            self._report_up()
            return True
        probe.cancel()
        return False


class TffStub(Stub):
    def __init__(
        self,
        connection: Connection,
        line: _Line,
        traffic: conversation.Traffic,
    ) -> None:
        super().__init__()
        self._connection, self._line, self._traffic = connection, line, traffic
        self._values: set[str] = set()
        self._executor = executor_pb2.ExecutorId()

    def get_executor(self, request: Any) -> executor_pb2.GetExecutorResponse:
        reply = self._request("GetExecutor", request)
        self._executor = reply.executor
        self._line.stubs.add(self)
        return reply

    def create_value(self, request: ValueRequest) -> executor_pb2.CreateValueResponse:
        value = tff_values.to_proto(request.value, request.type)
        message = executor_pb2.CreateValueRequest(executor=self._executor, value=value)
        return self._create("CreateValue", message)

    def create_call(self, request: Any) -> executor_pb2.CreateCallResponse:
        return self._create("CreateCall", request)

    def create_struct(self, request: Any) -> executor_pb2.CreateStructResponse:
        return self._create("CreateStruct", request)

    def create_selection(self, request: Any) -> executor_pb2.CreateSelectionResponse:
        return self._create("CreateSelection", request)

    def compute(self, request: ComputeRequest) -> Any:
        if disposed := self._take_disposed():
            self._request("Dispose", self._disposal(disposed))
        message = executor_pb2.ComputeRequest(
            executor=self._executor, value_ref={"id": request.name}
        )
        return tff_values.from_proto(self._request("Compute", message).value, request.type)

    def dispose_executor(self, request: Any) -> executor_pb2.DisposeExecutorResponse:
        """Acts once, whether the call or the closing connection comes first."""
        with contextlib.suppress(KeyError):
            self._line.stubs.remove(self)
            timeout = self._connection.timeout
            # TFF's worker shares an executor between coordinators, so values are disposed of too.
            self._line.tell("Dispose", self._disposal(list(self._values)), timeout)
            request = executor_pb2.DisposeExecutorRequest(executor=self._executor)
            self._line.tell("DisposeExecutor", request, timeout)
        return executor_pb2.DisposeExecutorResponse()

    def _create(self, method: str, request: Any) -> Any:
        reply = self._request(method, request)
        self._values.add(reply.value_ref.id)
        return reply

    def _disposal(self, names: list[str]) -> executor_pb2.DisposeRequest:
        self._values.difference_update(names)
        references = [{"id": name} for name in names]
        return executor_pb2.DisposeRequest(executor=self._executor, value_ref=references)

    def _request(self, method: str, request: Any) -> Any:
        call, traffic, started = cancellation.current(), self._traffic, time.monotonic()
        traffic.round_trips, traffic.unanswered = traffic.round_trips + 1, True
        traffic.bytes_sent += request.ByteSize()
        try:
            self._line.lost.check()
            future = _start(self._line.channel, method, request)
            with call.calling(future.cancel), self._line.lost.calling(future.cancel):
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
        name, details = self._connection.name, printable(error.details() or "")
        for key, value in error.trailing_metadata() or ():
            if key == wire_errors.METADATA_KEY:
                return wire_errors.from_proto(Error.FromString(value), name)
        if error.code() in _LOST:
            self._connection._report_down(details, time.monotonic())
            return WorkerUnavailableError(f"Worker {name} is unavailable: {details}", worker=name)
        too_large = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        kind = PolicyError if too_large else ComputationError
        return kind(f"The request failed with status {error.code().name}: {details}", worker=name)
