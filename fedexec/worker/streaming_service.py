"""The worker's side of fedexec's own protocol."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import grpc

from fedexec._tff import tf
from fedexec._version import __version__
from fedexec.cancellation import Cancellation, Cancelled
from fedexec.errors import FedexecError
from fedexec.executors.spare_threads import finish, start_thread
from fedexec.security.audit import Entry
from fedexec.security.policy import Policy
from fedexec.transport import encoding, link
from fedexec.transport.kept import Missing
from fedexec.transport.protocol_pb2 import Batch, Hello, Message
from fedexec.worker.gate import Caller
from fedexec.worker.runtime import Runtime
from fedexec.worker.session import Session


class StreamingService:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._lock = threading.Lock()
        self._coordinators: set[_Coordinator] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {link.METHOD: grpc.stream_stream_rpc_method_handler(self._converse)}
        return grpc.method_handlers_generic_handler(link.SERVICE, methods)

    def drop_silent_coordinators(self) -> None:
        patience = self._runtime.limits.idle_seconds or link.IDLE_SECONDS
        for coordinator in self._connected():
            silence = time.monotonic() - coordinator.link.last_heard
            if silence > max(patience, 3 * coordinator.link.heartbeat_seconds):
                coordinator.hang_up()
                coordinator.end()  # gRPC would not say so until a stuck write has ended.

    def count_coordinators(self) -> int:
        return len(self._coordinators)

    def has_open_calls(self) -> bool:
        return any(coordinator.sessions for coordinator in self._connected())

    def say_goodbye(self) -> None:
        for coordinator in self._connected():
            coordinator.link.close(flush=True)

    def _connected(self) -> list[_Coordinator]:
        with self._lock:
            return list(self._coordinators)

    def _converse(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = self._runtime.gate.identify(context)
        coordinator = _Coordinator(self._runtime, self._name, caller, context.cancel)
        with self._lock:
            self._coordinators.add(coordinator)
            count = len(self._coordinators)

        def forget() -> None:
            coordinator.end()
            with self._lock:
                self._coordinators.discard(coordinator)

        if not context.add_callback(forget):
            forget()
        threading.Thread(target=coordinator.serve, args=(frames, count), daemon=True).start()
        return coordinator.link.outgoing()


class _Coordinator:
    """One stream. Its sessions are its own, and end with it."""

    def __init__(
        self, runtime: Runtime, name: str, caller: Caller, hang_up: Callable[[], None]
    ) -> None:
        self.link, self.hang_up = link.Link(runtime.limits), hang_up
        self.sessions: dict[int, Session] = {}
        self._runtime, self._name, self._caller = runtime, name, caller
        self._running: dict[int, Cancellation] = {}
        self._mark = object()  # So that no other coordinator can name this one's datasets.

    def serve(self, frames: Iterator[bytes], coordinators: int) -> None:
        try:
            messages = self.link.incoming(frames)
            if (first := next(messages, None)) and self._greet(first.message.hello, coordinators):
                for received in messages:
                    self._dispatch(received)
                    del received  # It may hold a model, and the next one may be long in coming.
        except (link.ProtocolError, FedexecError) as error:
            self._refuse(Message(), self._entry("connect"), error)
        except grpc.RpcError:
            pass  # The coordinator has gone.
        finally:
            self.link.close(flush=True)
            self._drop_work()

    def end(self) -> None:
        self.link.close()
        self._drop_work()

    def _drop_work(self) -> None:
        for stop in list(self._running.values()):
            stop.cancel()
        self.sessions.clear()

    def _entry(self, event: str) -> Entry:
        return Entry(self._caller.name, self._caller.address, event)

    def _greet(self, hello: Hello, coordinators: int) -> bool:
        runtime = self._runtime
        runtime.gate.admit(self._caller)
        runtime.limits.check("coordinators", coordinators, "The number of coordinators")
        running, waiting = runtime.calls.load
        answer = Hello(
            protocol=link.PROTOCOL_VERSION,
            version=__version__,
            name=self._name,
            instance=runtime.instance,
            has_data=runtime.site is not None,
            shared=runtime.options.shared,
            tensorflow_version=tf.__version__,
            clients=runtime.count_clients(),
            running_calls=running,
            waiting_calls=waiting,
            dataset_bytes=runtime.limits.dataset_cache_bytes,
        )
        self.link.heartbeat_seconds = min(2.0, max(0.05, hello.heartbeat_seconds))
        self.link.chunk_bytes = min(link.LOCAL_CHUNK_BYTES, max(2**12, hello.chunk_bytes))
        self.link.send(Message(hello=answer))
        return hello.protocol == link.PROTOCOL_VERSION

    def _dispatch(self, received: link.Received) -> None:
        message, limits = received.message, self._runtime.limits
        kind = message.WhichOneof("kind")
        if kind == "cancel":
            self.link.withdraw(message.id)
            self._running.get(message.id, Cancellation()).cancel()
            return
        if kind == "release":
            self.sessions.pop(message.release, None)
            return
        entry = self._entry("catalogue" if kind == "catalogue" else "call")
        try:
            if received.refusal is not None:
                raise received.refusal
            if kind not in ("batch", "catalogue") or message.id in self._running:
                raise link.ProtocolError("a request of a kind that it does not know")
            # Each request has a thread, also before it is admitted.
            waiting = len(self._running) + 1 - limits.running_calls
            limits.check("waiting_calls", waiting, "The number of waiting calls")
            # Made here, so that a release which follows finds it.
            session = self._session(message.batch) if kind == "batch" else None
        except (FedexecError, link.ProtocolError) as error:
            self._refuse(message, entry, error)
            return
        self._running[message.id] = Cancellation()
        start_thread(functools.partial(self._answer, received, session, entry))

    def _refuse(self, message: Message, entry: Entry, error: Exception) -> None:
        self.link.send(Message(id=message.id, error=self._runtime.report(entry, error)))

    def _session(self, batch: Batch) -> Session:
        if batch.executor not in self.sessions:
            self._runtime.calls.check_open()
            self.sessions[batch.executor] = self._runtime.new_session(batch.clients)
        return self.sessions[batch.executor]

    def _answer(self, received: link.Received, session: Session | None, entry: Entry) -> None:
        request, gate = received.message, self._runtime.gate
        reply = Message(id=request.id)
        try:
            if session is None:
                gate.admit(self._caller)
                self._send(reply, entry, known_catalogue=request.catalogue.version)
            else:
                # The reply is queued before the call counts as ended, so a shutdown waits for it.
                with session.lock, self._runtime.calls.admitted(self._running[request.id]):
                    work = self._run(received, session, reply, gate.admit(self._caller), entry)
                    self._send(reply, entry, finish(work))
        except Missing:
            self.link.send(Message(id=request.id, missing=True))
        except Cancelled as cancelled:
            self._runtime.report(entry, cancelled)
        except Exception as error:
            self._refuse(request, entry, error)
        finally:
            del self._running[request.id]

    def _send(
        self,
        reply: Message,
        entry: Entry,
        blobs: Sequence[Any] = (),
        known_catalogue: str | None = None,
    ) -> None:
        if self._runtime.site is not None:
            catalogue = self._runtime.site.catalogue()
            reply.catalogue_version = catalogue.version
            if known_catalogue not in (None, catalogue.version):
                reply.catalogue.client_ids.extend(catalogue.ids)
                entry.clients = len(catalogue.ids)
        if reply.WhichOneof("kind") is not None:
            entry.bytes_sent = reply.ByteSize() + sum(len(blob) for blob in blobs)
            self._runtime.records.write(entry)
        self.link.send(reply, blobs)

    async def _run(
        self,
        received: link.Received,
        session: Session,
        reply: Message,
        policy: Policy,
        entry: Entry,
    ) -> list[Any]:
        batch = received.message.batch
        # All are read before any is used, so that a batch that must be resent has done nothing.
        given = self._read_values(received)
        for operation in batch.operations:
            name, kind = operation.name, operation.WhichOneof("kind")
            if kind == "value":
                await session.create_value(name, *given.pop(name))
            elif kind == "call":
                await session.create_call(name, operation.call.values)
            elif kind == "struct":
                await session.create_struct(name, operation.struct.names, operation.struct.values)
            else:
                (source,) = operation.selection.values
                await session.create_selection(name, source, operation.selection.index)
        value, type_ = await session.compute(batch.compute, policy, entry, batch.dispose)
        encoder = encoding.Encoder()
        reply.result.SetInParent()
        encoder.write(value, type_, reply.result)
        return encoder.blobs

    def _read_values(self, received: link.Received) -> dict[str, tuple[Any, Any]]:
        runtime, mark = self._runtime, self._mark
        decoder = encoding.Decoder(
            received.blobs,
            runtime.limits,
            runtime.computation,
            lambda number: runtime.datasets.get((mark, number)),
        )
        given = {}
        for operation in received.message.batch.operations:
            if operation.HasField("value"):
                type_ = encoding.decode_type(operation.value.type)
                given[operation.name] = (decoder.read(operation.value, type_), type_)
        runtime.datasets.note({(mark, n): d for n, d in decoder.numbered.items()}, hold=True)
        return given
