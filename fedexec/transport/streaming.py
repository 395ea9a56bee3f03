"""The coordinator's side of fedexec's own protocol."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from fedexec._tff import executor_pb2
from fedexec._version import __version__
from fedexec.transport import addresses, encoding, link, wire_errors
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Conversation, Traffic
from fedexec.transport.protocol_pb2 import Hello, Message, Operation
from fedexec.transport.stub import ComputeRequest, Stub, ValueRequest


class StreamingConnection(Connection):
    _conversation: Conversation | None = None

    def conversation(self) -> Conversation:
        if (conversation := self._conversation) is None:
            raise self.unavailable()
        return conversation

    def new_stub(self, traffic: Traffic) -> Stub:
        return StreamingStub(self, traffic)

    def _attend(self, channel: grpc.Channel) -> None:
        stream = link.Link(self.limits)
        stream.heartbeat_seconds = self._heartbeat_seconds
        if addresses.is_unix(self.address):
            stream.chunk_bytes = link.LOCAL_CHUNK_BYTES
        hello = Hello(
            protocol=link.PROTOCOL_VERSION,
            version=__version__,
            heartbeat_seconds=stream.heartbeat_seconds,
            chunk_bytes=stream.chunk_bytes,
        )
        stream.send(Message(hello=hello))
        frames = channel.stream_stream(f"/{link.SERVICE}/{link.METHOD}")(stream.outgoing())
        reader = threading.Thread(
            target=self._read, args=(stream, frames), name="fedexec-reader", daemon=True
        )
        reader.start()
        silence, tick, heard = 0.0, 0.1, stream.last_heard
        while reader.is_alive() and not self._closed.wait(tick):
            # Counted in ticks, so that a pause of this process is not blamed on the worker.
            silence, heard = silence + tick if heard == stream.last_heard else 0, stream.last_heard
            if silence >= self.timeout:
                self._lose(f"it has been silent for {self.timeout:g} s", heard)
                break
        frames.cancel()
        stream.close()
        reader.join()

    def _read(self, stream: link.Link, frames: Iterator[bytes]) -> None:
        try:
            messages = stream.incoming(frames)
            if (first := next(messages, None)) is not None:
                if (refusal := _refusal(first.message)) is not None:
                    refused = first.message.error.kind == "PolicyError"
                    self._report_down(refusal, stream.last_heard, hopeless=True, refused=refused)
                    return
                self.hello = first.message.hello
                self.hello.name = wire_errors.printable(self.hello.name, keep="")
                self._conversation = conversation = Conversation(stream, self.hello, self.name)
                self._report_up()
                for received in messages:
                    if received.message.error.kind == "WorkerUnavailableError":
                        # Its running calls go on. New ones wait for its successor.
                        self._report_down("it is shutting down", time.monotonic())
                    conversation.deliver(received)
                    del received  # It may hold a model, and the next one may be long in coming.
            self._lose("it closed the connection", time.monotonic())
        except link.ProtocolError as error:
            self._lose(f"it sent {error}", time.monotonic())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._lose(_NOT_STREAMING, stream.last_heard, hopeless=True)
            elif error.code() != grpc.StatusCode.CANCELLED or self._conversation is not None:
                self._lose(wire_errors.why_unreachable(error.details()), time.monotonic())

    def _lose(self, reason: str, last_heard: float, hopeless: bool = False) -> None:
        conversation, self._conversation = self._conversation, None
        self._report_down(reason, last_heard, hopeless)
        if conversation is not None:
            conversation.end(self.unavailable())


_NOT_STREAMING = (
    "it does not speak fedexec's streaming protocol. If it is TFF's worker_binary, connect with "
    'rpc_mode="REQUEST_REPLY"'
)


def _refusal(first: Message) -> str | None:
    if first.HasField("error"):
        return wire_errors.printable(first.error.message, keep="")
    if first.hello.protocol != link.PROTOCOL_VERSION:
        return (
            f"it runs fedexec {first.hello.version!r} with protocol {first.hello.protocol}, and "
            f"this is fedexec {__version__!r} with protocol {link.PROTOCOL_VERSION}. Upgrade the "
            "older one"
        )
    return None


class StreamingStub(Stub):
    """Names values itself, so that it can queue operations and send them with the next compute."""

    def __init__(self, connection: StreamingConnection, traffic: Traffic) -> None:
        super().__init__()
        self._conversation, self._limits = connection.conversation(), connection.limits
        self._traffic = traffic
        self._executor = self._clients = 0
        self._names = map(str, itertools.count())
        self._queued: list[tuple[Operation, ValueRequest | None]] = []

    def get_executor(self, request: Any) -> executor_pb2.GetExecutorResponse:
        self._executor = self._conversation.new_id()
        self._clients = request.cardinalities[0].cardinality
        return executor_pb2.GetExecutorResponse(executor={"id": str(self._executor)})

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

    def compute(self, request: ComputeRequest) -> Any:
        operations, self._queued = self._queued, []
        fields = {"dispose": self._take_disposed(), "compute": request.name}
        conversation = self._conversation
        encoder = encoding.Encoder(conversation.sent_computations, conversation.sent_datasets)
        reply = self._send(operations, fields, encoder)
        if reply.message.missing:  # The worker has evicted something, and has done nothing.
            if encoder.left_out_a_dataset:
                conversation.sent_datasets.expect_less()
            reply = self._send(operations, fields, encoding.Encoder())
        return encoding.Decoder(reply.blobs, self._limits).read(reply.message.result, request.type)

    def dispose_executor(self, request: Any) -> executor_pb2.DisposeExecutorResponse:
        self._queued = []
        self._conversation.link.send(Message(release=self._executor))
        return executor_pb2.DisposeExecutorResponse()

    def _queue(self, request: ValueRequest | None = None, **fields: Any) -> dict[str, str]:
        operation = Operation(name=next(self._names), **fields)
        self._queued.append((operation, request))
        return {"id": operation.name}

    def _send(
        self,
        operations: list[tuple[Operation, ValueRequest | None]],
        fields: dict[str, Any],
        encoder: encoding.Encoder,
    ) -> link.Received:
        message = Message(batch={"executor": self._executor, "clients": self._clients, **fields})
        for operation, request in operations:
            message.batch.operations.append(operation)
            if request is not None:
                encoder.write(request.value, request.type, message.batch.operations[-1].value)
        reply = self._conversation.request(message, encoder.blobs, self._traffic)
        self._conversation.sent_computations |= encoder.digests
        self._conversation.sent_datasets.note(encoder.numbered, hold=False)
        return reply
