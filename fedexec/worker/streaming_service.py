"""The worker's side of fedexec's own protocol."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from absl import logging

from fedexec._tff import tf
from fedexec._version import __version__
from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.concurrency.threads import finish, start_thread
from fedexec.errors import FedexecError
from fedexec.policy.audit import Entry
from fedexec.policy.guard import Caller
from fedexec.policy.rules import Policy
from fedexec.transport.streaming import encoding, framing
from fedexec.transport.streaming.encoding import Missing
from fedexec.transport.streaming.protocol_pb2 import Batch, Budget, Hello, Message
from fedexec.worker.runtime import Runtime
from fedexec.worker.session import Session

# The requests other than calls. Each is an event of the audit log.
_QUESTIONS = ("catalogue", "schema", "proposal", "decision", "budget")


class StreamingService:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._lock = threading.Lock()
        self._coordinators: set[_Coordinator] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {framing.METHOD: grpc.stream_stream_rpc_method_handler(self._converse)}
        return grpc.method_handlers_generic_handler(framing.SERVICE, methods)

    def drop_silent_coordinators(self) -> None:
        patience = self._runtime.limits.idle_seconds or framing.IDLE_SECONDS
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
        caller = self._runtime.guard.identify(context)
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
        start_thread(coordinator.serve, frames, count, name="stream")
        return coordinator.link.outgoing()


class _Coordinator:
    """One stream. Its sessions are its own, and end with it."""

    def __init__(
        self, runtime: Runtime, name: str, caller: Caller, hang_up: Callable[[], None]
    ) -> None:
        self.link, self.hang_up = framing.Link(runtime.limits, runtime.options.host), hang_up
        self.sessions: dict[int, Session] = {}
        self._runtime, self._name, self._caller = runtime, name, caller
        self._running: dict[int, Cancellation] = {}
        self._mark = object()  # So that no other coordinator can name this one's arguments.

    def serve(self, frames: Iterator[bytes], coordinators: int) -> None:
        try:
            messages = self.link.incoming(frames)
            if (first := next(messages, None)) and self._greet(first.message.hello, coordinators):
                for received in messages:
                    self._dispatch(received)
                    del received  # It may hold a model, and the next one may be long in coming.
        except grpc.RpcError:
            pass  # The coordinator has gone.
        except Exception as error:
            self._refuse(Message(), self._entry("connect"), error)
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
        self._runtime.arguments.forget(self._mark)

    def _entry(self, event: str) -> Entry:
        return Entry(self._caller.name, self._caller.address, event)

    def _greet(self, hello: Hello, coordinators: int) -> bool:
        runtime = self._runtime
        runtime.guard.admit(self._caller)
        runtime.limits.check("coordinators", coordinators, "The number of coordinators")
        running, waiting = runtime.calls.load
        answer = Hello(
            protocol=framing.PROTOCOL_VERSION,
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
            shares_schema=runtime.options.shares_schema,
            keeps_proposals=runtime.options.state_dir is not None,
            array_bytes=runtime.limits.array_cache_bytes,
        )
        self.link.heartbeat_seconds = min(2.0, max(0.05, hello.heartbeat_seconds))
        self.link.chunk_bytes = min(framing.LOCAL_CHUNK_BYTES, max(2**12, hello.chunk_bytes))
        self.link.send(Message(hello=answer))
        if mismatch := framing.mismatch(hello):  # The coordinator tells its user the same.
            logging.warning("A coordinator was turned away: %s.", mismatch)
        return mismatch is None

    def _dispatch(self, received: framing.Received) -> None:
        message, limits = received.message, self._runtime.limits
        kind = message.WhichOneof("kind")
        if kind == "cancel":
            self.link.withdraw(message.id)
            self._running.get(message.id, Cancellation()).cancel()
            return
        if kind == "release":
            self.sessions.pop(message.release, None)
            return
        entry = self._entry(kind if kind in _QUESTIONS else "call")
        try:
            if received.refusal is not None:
                raise received.refusal
            if kind not in ("batch", *_QUESTIONS) or message.id in self._running:
                raise framing.ProtocolError("a request of a kind that it does not know")
            # Each request has a thread, also before it is admitted.
            waiting = len(self._running) + 1 - limits.running_calls
            limits.check("waiting_calls", waiting, "The number of waiting calls")
            # Made here, so that a release which follows finds it.
            session = self._session(message.batch) if kind == "batch" else None
        except (FedexecError, framing.ProtocolError) as error:
            self._refuse(message, entry, error)
            return
        self._running[message.id] = Cancellation()
        start_thread(self._answer, received, session, entry)

    def _refuse(self, message: Message, entry: Entry, error: BaseException) -> None:
        try:
            self.link.send(Message(id=message.id, error=self._runtime.report(entry, error)))
        except BaseException:
            self.hang_up()  # Or the coordinator would wait for an answer for ever.
            raise

    def _warn(self, request_id: int, trouble: str) -> None:
        self.link.send(Message(id=request_id, distress=trouble), urgent=True)

    def _session(self, batch: Batch) -> Session:
        if batch.executor not in self.sessions:
            self._runtime.calls.check_open()
            self.sessions[batch.executor] = self._runtime.new_session(batch.clients)
        return self.sessions[batch.executor]

    def _answer(self, received: framing.Received, session: Session | None, entry: Entry) -> None:
        request, guard = received.message, self._runtime.guard
        reply, proposals = Message(id=request.id), self._runtime.proposals
        warn = functools.partial(self._warn, request.id)
        turn = self._runtime.calls.admitted(self._mark, self._running[request.id], warn)
        try:
            if request.HasField("schema"):
                guard.check_schema(guard.admit(self._caller))
                # Without a dictionary all of the data is read, so it counts as a call.
                with turn:
                    self._describe(reply)
                    self._send(reply, entry)
            elif request.HasField("proposal"):
                policy = guard.admit(self._caller)
                with turn:
                    reply.decision.CopyFrom(proposals.receive(received, policy, entry))
                    self._send(reply, entry)
            elif request.HasField("decision"):  # Not logged: one who waits asks again and again.
                asked = request.decision.id, self._caller.name, guard.admit(self._caller)
                self.link.send(Message(id=request.id, decision=proposals.decision(*asked)))
            elif request.HasField("budget"):
                guard.admit(self._caller)
                self._send(Message(id=request.id, budget=Budget(**guard.balance())), entry)
            elif session is None:
                guard.admit(self._caller)
                site = self._runtime.site
                for query in site.tables.queries.values() if site else ():
                    query.look_for_clients()
                self._send(reply, entry, known_catalogue=request.catalogue.version)
            else:
                # The reply is queued before the call counts as ended, so a shutdown waits for it.
                with session.lock, turn:
                    work = self._run(received, session, reply, guard.admit(self._caller), entry)
                    self._send(reply, entry, finish(work))
        except Missing:
            self.link.send(Message(id=request.id, missing=True))
        except Cancelled as cancelled:
            if self._running[request.id].cancelled:
                self._runtime.report(entry, cancelled)
            else:  # The coordinator did not ask for that, and is still waiting.
                self._refuse(request, entry, cancelled)
        except BaseException as error:  # Also a loader's sys.exit.
            self._refuse(request, entry, error)
        finally:
            del self._running[request.id]

    def _describe(self, reply: Message) -> None:
        site = self._runtime.site
        reply.schema.SetInParent()
        for table, schema in site.schemas.items() if site else ():
            for c in schema.columns():
                reply.schema.columns.add(
                    table=table, name=c.name, type=c.type, unit=c.unit, levels=c.levels
                )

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
                if self._runtime.shares_sizes and catalogue.size_of is not None:
                    reply.catalogue.sizes.extend(map(catalogue.size_of, catalogue.ids))
                entry.clients = len(catalogue.ids)
        if reply.WhichOneof("kind") is not None:
            entry.bytes_sent = reply.ByteSize() + sum(len(blob) for blob in blobs)
            self._runtime.records.write(entry)
        self.link.send(reply, blobs)

    async def _run(
        self,
        received: framing.Received,
        session: Session,
        reply: Message,
        policy: Policy,
        entry: Entry,
    ) -> list[Any]:
        batch = received.message.batch
        # All are read before any is used, so that a batch that must be resent has done nothing.
        given = self._read_values(received)
        await session.replay(batch, lambda operation: given.pop(operation.name))
        value, type_ = await session.compute(
            batch.compute, policy, entry, batch.dispose, batch.one_call
        )
        encoder = encoding.Encoder()
        reply.dated.update(session.dated)
        reply.result.SetInParent()
        encoder.write(value, type_, reply.result)
        return encoder.blobs

    def _read_values(self, received: framing.Received) -> dict[str, tuple[Any, Any]]:
        runtime, mark = self._runtime, self._mark
        decoder = encoding.Decoder(
            received.blobs,
            runtime.limits,
            runtime.computation,
            lambda key: runtime.arguments.get(key, mark),
        )
        given = {}
        for operation in received.message.batch.operations:
            if operation.HasField("value"):
                type_ = encoding.decode_type(operation.value.type)
                given[operation.name] = (decoder.read(operation.value, type_), type_)
        runtime.arguments.note(decoder.keyed, mark)
        return given
