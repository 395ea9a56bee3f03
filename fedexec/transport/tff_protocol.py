"""TFF's own protocol, with a request for each operation: its values, and the coordinator's side.

TFF's functions for this are not used: they run a dataset's graph before anything can check it, and
fail on non-ASCII text, on empty lists of clients and on datasets over 100 MiB.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import grpc
import numpy as np

from fedexec._tff import ValueProto as Value
from fedexec._tff import array, executor_pb2, tff
from fedexec.concurrency import cancellation
from fedexec.display import printable
from fedexec.errors import ComputationError, FedexecError, PolicyError, WorkerUnavailableError
from fedexec.language import datasets, syntax
from fedexec.language.arguments import conform
from fedexec.transport import wire_errors
from fedexec.transport.connection import ComputeRequest, Connection, Stub, ValueRequest
from fedexec.transport.streaming import conversation
from fedexec.transport.streaming.framing import ProtocolError
from fedexec.transport.streaming.protocol_pb2 import Error

SERVICE = "tensorflow_federated.v0.ExecutorGroup"
_GOODBYE_SECONDS = 1.0
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.CANCELLED,
)


def to_proto(value: Any, type_: tff.Type) -> Value:
    if isinstance(type_, tff.TensorType):
        return Value(array=_array_proto(value, type_))
    if isinstance(type_, tff.StructType):
        fields = zip(tff.structure.iter_elements(type_), value)
        elements = [
            {"name": name, "value": to_proto(part, field)} for (name, field), part in fields
        ]
        return Value(struct={"element": elements})
    if isinstance(type_, tff.SequenceType):
        graph, element = datasets.serialize(value).graph, tff.types.serialize_type(type_.element)
        return Value(sequence={"serialized_graph_def": graph, "element_type": element})
    if isinstance(type_, tff.FunctionType):
        return Value(computation=value.proto)
    members = [to_proto(part, type_.member) for part in ([value] if type_.all_equal else value)]
    return Value(federated={"type": tff.types.serialize_type(type_).federated, "value": members})


def _array_proto(value: Any, type_: tff.TensorType) -> Any:
    if type_.dtype.kind in "SU":
        strings = np.asarray(value, object)
        proto = array.to_proto(b"")
        proto.shape.dim[:] = strings.shape
        proto.string_list.value[:] = list(strings.flat)
        return proto
    numbers = np.asarray(value, type_.dtype)
    # TFF's reader decides by the type where to look.
    return array.to_proto(numbers[()]) if type_.shape == () else array.to_proto_content(numbers)


def type_in(proto: Value) -> tff.Type:
    """The type of a value that a coordinator sent. A reply does not say enough to tell."""
    kind = proto.WhichOneof("value")
    if kind == "array":
        dtype = tff.types.dtype_utils.from_proto(proto.array.dtype)
        return tff.TensorType(dtype, tuple(proto.array.shape.dim))
    if kind == "struct":
        return tff.StructType([(e.name or None, type_in(e.value)) for e in proto.struct.element])
    if kind == "sequence":
        return tff.SequenceType(tff.types.deserialize_type(proto.sequence.element_type))
    if kind == "computation":
        return tff.types.deserialize_type(proto.computation.type)
    if kind == "federated":
        return tff.types.deserialize_type(
            syntax.Proto(type={"federated": proto.federated.type}).type
        )
    raise ProtocolError("an empty value")


def from_proto(proto: Value, type_: tff.Type) -> Any:
    kind = proto.WhichOneof("value")
    if kind == "array" and isinstance(type_, tff.TensorType):
        return conform(_array(proto.array), type_, "a received tensor")
    if kind == "computation" and isinstance(type_, tff.TensorType):
        return conform(_array(proto.computation.literal.value), type_, "a received literal")
    if kind == "computation":
        return conform(proto.computation, type_, "a received computation")
    if kind == "sequence" and isinstance(type_, tff.SequenceType):
        return datasets.SerializedDataset(proto.sequence.serialized_graph_def)
    elements, members = proto.struct.element, proto.federated.value
    if kind == "struct" and isinstance(type_, tff.StructType) and len(elements) == len(type_):
        return tuple([from_proto(part.value, field) for part, field in zip(elements, type_)])
    if kind == "federated" and isinstance(type_, tff.FederatedType):
        if not type_.all_equal:
            return [from_proto(member, type_.member) for member in members]
        if members:
            return from_proto(members[0], type_.member)
    raise ProtocolError("a value that does not match its type")


def _array(proto: Any) -> Any:
    try:
        if proto.HasField("string_list"):
            return np.array(list(proto.string_list.value), object).reshape(tuple(proto.shape.dim))
        if proto.WhichOneof("kind") is None:
            return array.from_proto_content(proto)
        return array.from_proto(proto)
    except (ValueError, NotImplementedError):
        raise ProtocolError("a tensor whose size does not match its shape") from None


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
        # Held while a stub takes its leave, or the channel could close before it has said so.
        self.leaving = threading.RLock()
        self._told: set[Any] = set()  # gRPC cancels a request that nothing refers to.

    def tell(self, method: str, request: Any, timeout: float) -> None:
        """Sends a request without waiting, since the worker may be frozen."""
        with contextlib.suppress(ValueError):  # The channel is closed.
            self._told.add(future := _start(self.channel, method, request, timeout))
            future.add_done_callback(self._told.discard)

    def end(self, politely: bool) -> None:
        with self.leaving:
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
        value = to_proto(request.value, request.type)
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
        return from_proto(self._request("Compute", message).value, request.type)

    def dispose_executor(self, request: Any) -> executor_pb2.DisposeExecutorResponse:
        """Acts once, whether the call or the closing connection comes first."""
        with self._line.leaving, contextlib.suppress(KeyError):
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
