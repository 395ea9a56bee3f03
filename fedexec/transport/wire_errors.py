"""fedexec's errors on the wire."""

from __future__ import annotations

from fedexec import errors
from fedexec.display import printable
from fedexec.errors import facts
from fedexec.transport.streaming.protocol_pb2 import Error

# Where the plain protocol carries an `Error`, beside gRPC's status.
METADATA_KEY = "fedexec-error-bin"

_KINDS = {kind.__name__: kind for kind in errors.FedexecError.__subclasses__()}
_COMMON_FAULTS = {
    "Connection refused": "the connection was refused",
    "Connection reset": "the connection was reset",
    "Socket closed": "the connection was closed from its end",
}


def to_proto(error: errors.FedexecError, message: str) -> Error:
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
    client_id = None if error.client_id is None else printable(error.client_id)
    return Error(
        kind=kind,
        message=printable(message),
        client_id=client_id,
        position=facts(error).position,
        rule=facts(error).rule,
    )


def from_proto(proto: Error, worker: str) -> errors.FedexecError:
    client_id = printable(proto.client_id) if proto.HasField("client_id") else None
    kind = _KINDS.get(proto.kind, errors.FedexecError)
    error = kind(printable(proto.message), worker=worker, client_id=client_id)
    facts(error).position = proto.position if proto.HasField("position") else None
    facts(error).rule = proto.rule or None
    return error


def why_unreachable(details: str | None) -> str:
    """gRPC's account of a lost connection, in plain words where it is a common one."""
    for sign, plain in _COMMON_FAULTS.items():
        if sign in (details or ""):
            return plain
    return printable(details or "", keep="")
