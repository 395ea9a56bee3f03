"""The worker's side of TFF's own protocol."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from fedexec._tff import executor_pb2, tff
from fedexec.concurrency.cancellation import Cancellation
from fedexec.concurrency.threads import finish
from fedexec.language import values
from fedexec.policy.audit import Entry
from fedexec.policy.rules import Policy
from fedexec.transport import tff_protocol, wire_errors
from fedexec.worker.runtime import Runtime
from fedexec.worker.session import Session

_IDLE_SECONDS = 3600
# gRPC replaces a status that is much longer by one of its own.
_MESSAGE_BYTES = 1500
# TFF's stub retries the other likely codes for ever.
_STATUS = {
    "ArgumentError": grpc.StatusCode.INVALID_ARGUMENT,
    "DeadlineExceededError": grpc.StatusCode.DEADLINE_EXCEEDED,
    "PolicyError": grpc.StatusCode.PERMISSION_DENIED,
    "UnknownClientError": grpc.StatusCode.NOT_FOUND,
    "WorkerUnavailableError": grpc.StatusCode.UNAVAILABLE,
}


@dataclasses.dataclass
class _Visit:
    """One request, as it is being served."""

    entry: Entry
    stop: Cancellation
    policy: Policy = Policy()


class TffService:
    """Each `GetExecutor` makes a session of its own, under an ID that nobody else can guess."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sessions: dict[str, Session] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Callable[..., Any]] = {
            "GetExecutor": self._get_executor,
            "CreateValue": self._create_value,
            "CreateCall": self._create_call,
            "CreateStruct": self._create_struct,
            "CreateSelection": self._create_selection,
            "Compute": self._compute,
            "Dispose": self._dispose,
            "DisposeExecutor": self._dispose_executor,
        }
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(
                functools.partial(self._serve, name, method),
                getattr(executor_pb2, f"{name}Request").FromString,
                getattr(executor_pb2, f"{name}Response").SerializeToString,
            )
            for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler(tff_protocol.SERVICE, handlers)

    def drop_idle_sessions(self) -> None:
        patience = self._runtime.limits.idle_seconds or _IDLE_SECONDS
        for key, session in list(self._sessions.items()):
            if not session.lock.locked() and time.monotonic() - session.last_used > patience:
                self._sessions.pop(key, None)

    def _serve(self, name: str, method: Callable[..., Any], request: Any, context: Any) -> Any:
        if name.startswith(("Create", "Compute")) and request.executor.id not in self._sessions:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "No such executor: get a new one.")
        runtime, caller = self._runtime, self._runtime.guard.identify(context)
        event = "connect" if name == "GetExecutor" else "call"
        visit = _Visit(Entry(caller.name, caller.address, event), Cancellation())
        context.add_callback(visit.stop.cancel)
        try:
            if not name.startswith("Dispose"):  # Those also serve as heartbeats.
                visit.policy = runtime.guard.admit(caller)
            runtime.limits.check("value_bytes", request.ByteSize(), "A request's size in bytes")
            reply = getattr(executor_pb2, f"{name}Response")(**method(request, visit))
            if name == "Compute":
                visit.entry.bytes_sent = reply.ByteSize()
                runtime.records.write(visit.entry)
            return reply
        except BaseException as failure:
            error = runtime.report(visit.entry, failure)
            error.message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
            context.set_trailing_metadata([(wire_errors.METADATA_KEY, error.SerializeToString())])
            context.abort(_STATUS.get(error.kind, grpc.StatusCode.INTERNAL), error.message)

    def _run(self, request: Any, visit: _Visit, work: Callable[[Session], Coroutine]) -> Any:
        session = self._sessions[request.executor.id]
        with session.lock, self._runtime.calls.admitted(visit.entry.address, visit.stop):
            try:
                return finish(work(session))
            finally:
                session.last_used = time.monotonic()

    def _create(self, request: Any, visit: _Visit, operation: Any, *operands: Any) -> dict:
        name = secrets.token_hex(8)
        self._run(request, visit, lambda session: operation(session, name, *operands))
        return {"value_ref": {"id": name}}

    def _get_executor(self, request: Any, visit: _Visit) -> dict:
        counts = {each.placement.uri: each.cardinality for each in request.cardinalities}
        key = secrets.token_hex(16)
        self._sessions[key] = self._runtime.new_session(counts.get(tff.CLIENTS.uri, 0))
        return {"executor": {"id": key}}

    def _create_value(self, request: Any, visit: _Visit) -> dict:
        type_ = tff_protocol.type_in(request.value)
        value = tff_protocol.from_proto(request.value, type_)
        value = values.map_parts(value, type_, tff.FunctionType, self._known_computation)
        return self._create(request, visit, Session.create_value, value, type_)

    def _known_computation(self, function: Any, _: tff.Type) -> Any:
        serialized = function.proto.SerializeToString(deterministic=True)
        return self._runtime.computation(hashlib.sha256(serialized).digest(), serialized)

    def _create_call(self, request: Any, visit: _Visit) -> dict:
        operands = list(filter(None, [request.function_ref.id, request.argument_ref.id]))
        return self._create(request, visit, Session.create_call, operands)

    def _create_struct(self, request: Any, visit: _Visit) -> dict:
        names = [element.name for element in request.element]
        parts = [element.value_ref.id for element in request.element]
        return self._create(request, visit, Session.create_struct, names, parts)

    def _create_selection(self, request: Any, visit: _Visit) -> dict:
        source = request.source_ref.id
        return self._create(request, visit, Session.create_selection, source, request.index)

    def _compute(self, request: Any, visit: _Visit) -> dict:
        arguments = (request.value_ref.id, visit.policy, visit.entry)
        result = self._run(request, visit, lambda session: session.compute(*arguments))
        return {"value": tff_protocol.to_proto(*result)}

    def _dispose(self, request: Any, visit: _Visit) -> dict:
        if (session := self._sessions.get(request.executor.id)) is not None:
            session.dispose(reference.id for reference in request.value_ref)
        return {}

    def _dispose_executor(self, request: Any, visit: _Visit) -> dict:
        self._sessions.pop(request.executor.id, None)
        return {}
