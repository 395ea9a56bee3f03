"""The coordinator's side of fedexec's own protocol."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import grpc

from fedexec._tff import executor_pb2
from fedexec._version import __version__
from fedexec.concurrency.threads import Job, start_thread
from fedexec.display import printable
from fedexec.errors import FedexecError
from fedexec.graphs.speed import speedups
from fedexec.transport import wire_errors
from fedexec.transport.channels import addresses
from fedexec.transport.connection import ComputeRequest, Connection, Stub, ValueRequest
from fedexec.transport.streaming import encoding, framing
from fedexec.transport.streaming.conversation import Conversation, Traffic
from fedexec.transport.streaming.protocol_pb2 import Hello, Message, Operation


class StreamingConnection(Connection):
    rpc_mode = "STREAMING"
    _conversation: Conversation | None = None

    def conversation(self) -> Conversation:
        if (conversation := self._conversation) is None:
            raise self.unavailable()
        return conversation

    def new_stub(self, traffic: Traffic) -> Stub:
        return StreamingStub(self, traffic)

    def _attend(self, channel: grpc.Channel) -> None:
        stream = framing.Link(self.limits, self.address if speedups.wanted() else "")
        stream.heartbeat_seconds = self._heartbeat_seconds
        if addresses.is_unix(self.address):
            stream.chunk_bytes = framing.LOCAL_CHUNK_BYTES
        hello = Hello(
            protocol=framing.PROTOCOL_VERSION,
            version=__version__,
            heartbeat_seconds=stream.heartbeat_seconds,
            chunk_bytes=stream.chunk_bytes,
        )
        stream.send(Message(hello=hello))
        frames = channel.stream_stream(f"/{framing.SERVICE}/{framing.METHOD}")(stream.outgoing())
        try:
            reader = start_thread(self._read, stream, frames, name="reader")
            self._watch(stream, reader)
        finally:
            frames.cancel()
            stream.close()
        reader.join()

    def _watch(self, stream: framing.Link, reader: Job) -> None:
        silence, tick, heard = 0.0, 0.1, stream.last_heard
        while not reader.done() and not self._closed.wait(tick):
            # Counted in ticks, so that a pause of this process is not blamed on the worker.
            silence, heard = silence + tick if heard == stream.last_heard else 0, stream.last_heard
            if silence >= self.timeout:
                self._lose(f"it has been silent for {self.timeout:g} s", heard)
                break

    def _read(self, stream: framing.Link, frames: Iterator[bytes]) -> None:
        try:
            messages = stream.incoming(frames)
            if (first := next(messages, None)) is not None:
                if (refusal := _refusal(first.message)) is not None:
                    refused = first.message.error.kind == "PolicyError"
                    self._report_down(refusal, stream.last_heard, permanent=True, refused=refused)
                    return
                self.hello = first.message.hello
                self.hello.name = printable(self.hello.name, keep="")
                self._conversation = conversation = Conversation(
                    stream, self.hello, lambda: self.name
                )
                self._report_up()
                for received in messages:
                    if received.message.error.kind == "WorkerUnavailableError":
                        # Its running calls go on. New ones wait for its successor.
                        self._report_down("it is shutting down", time.monotonic())
                    conversation.deliver(received)
                    del received  # It may hold a model, and the next one may be long in coming.
            self._lose("it closed the connection", time.monotonic())
        except framing.ProtocolError as error:
            self._lose(f"it sent {error}", time.monotonic())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._lose(_NOT_STREAMING, stream.last_heard, permanent=True)
            elif error.code() != grpc.StatusCode.CANCELLED or self._conversation is not None:
                self._lose(wire_errors.why_unreachable(error.details()), time.monotonic())
        except BaseException as error:  # No fault of the worker's, so its calls are not run again.
            reason = f"reading its replies failed here ({error!r})"
            if (current := self._conversation) is not None:
                current.end(FedexecError(f"The call to {self.name} was given up: {reason}."))
            self._lose(reason, time.monotonic())

    def _lose(self, reason: str, last_heard: float, permanent: bool = False) -> None:
        conversation, self._conversation = self._conversation, None
        self._report_down(reason, last_heard, permanent)
        if conversation is not None:
            conversation.end(self.unavailable())


_NOT_STREAMING = (
    "it does not speak fedexec's streaming protocol. If it is TFF's worker_binary, connect with "
    'rpc_mode="REQUEST_REPLY"'
)


def _refusal(first: Message) -> str | None:
    if first.HasField("error"):
        return printable(first.error.message, keep="")
    return framing.mismatch(first.hello)


class QueueingStub(Stub):
    """Names values itself, so that it can queue operations until the next compute."""

    def __init__(self) -> None:
        super().__init__()
        self._names = map(str, itertools.count())
        self._queued: list[tuple[Operation, ValueRequest | None]] = []

    def create_value(self, request: ValueRequest) -> executor_pb2.CreateValueResponse:
        name = self._queue(request, value={"type": encoding.encode_type(request.type)})
        return executor_pb2.CreateValueResponse(value_ref=name)

    def create_call(self, request: Any) -> executor_pb2.CreateCallResponse:
        names = [reference.id for reference in (request.function_ref, request.argument_ref)]
        name = self._queue(call={"values": filter(None, names)})
        return executor_pb2.CreateCallResponse(value_ref=name)

    def create_struct(self, request: Any) -> executor_pb2.CreateStructResponse:
        names = [element.name for element in request.element]
        values = [element.value_ref.id for element in request.element]
        name = self._queue(struct={"values": values, "names": names})
        return executor_pb2.CreateStructResponse(value_ref=name)

    def create_selection(self, request: Any) -> executor_pb2.CreateSelectionResponse:
        name = self._queue(selection={"values": [request.source_ref.id], "index": request.index})
        return executor_pb2.CreateSelectionResponse(value_ref=name)

    def _queue(self, request: ValueRequest | None = None, **fields: Any) -> dict[str, str]:
        operation = Operation(name=next(self._names), **fields)
        self._queued.append((operation, request))
        return {"id": operation.name}


class StreamingStub(QueueingStub):
    """Sends the queued operations to a worker, as one batch."""

    def __init__(self, connection: StreamingConnection, traffic: Traffic) -> None:
        super().__init__()
        self._conversation, self._limits = connection.conversation(), connection.limits
        self._traffic = traffic
        self._executor = self._clients = 0

    def get_executor(self, request: Any) -> executor_pb2.GetExecutorResponse:
        self._executor = self._conversation.new_id()
        self._clients = request.cardinalities[0].cardinality
        return executor_pb2.GetExecutorResponse(executor={"id": str(self._executor)})

    def compute(self, request: ComputeRequest) -> Any:
        operations, self._queued = self._queued, []
        fields = {"dispose": self._take_disposed(), "compute": request.name}
        cached = self._conversation.sent_arguments
        encoder = encoding.Encoder(self._conversation.sent_computations, cached)
        reply = self._send(operations, fields, encoder)
        if reply.message.missing:  # The worker has evicted something, and has done nothing.
            cached.expect_less(encoder.left_out)
            encoder = encoding.Encoder((), cached, in_full=True)
            reply = self._send(operations, fields, encoder)
        return encoding.Decoder(reply.blobs, self._limits).read(reply.message.result, request.type)

    def dispose_executor(self, request: Any) -> executor_pb2.DisposeExecutorResponse:
        self._queued = []
        self._conversation.link.send(Message(release=self._executor))
        return executor_pb2.DisposeExecutorResponse()

    def _send(
        self,
        operations: list[tuple[Operation, ValueRequest | None]],
        fields: dict[str, Any],
        encoder: encoding.Encoder,
    ) -> framing.Received:
        message = Message(batch={"executor": self._executor, "clients": self._clients, **fields})
        message.batch.one_call = self._traffic.place is not None  # A user's own stack lives on.
        for operation, request in operations:
            message.batch.operations.append(operation)
            if request is not None:
                encoder.write(request.value, request.type, message.batch.operations[-1].value)
        reply = self._conversation.request(message, encoder.blobs, self._traffic)
        self._conversation.note_sent(encoder.digests)
        self._conversation.sent_arguments.note(encoder.keyed)
        return reply
