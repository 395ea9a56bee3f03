"""`fedexec status`: greets workers as a coordinator would, and reports their answers."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedexec._version import __version__
from fedexec.cli import format_table
from fedexec.concurrency import alarms
from fedexec.concurrency.threads import run_all
from fedexec.display import printable
from fedexec.errors import ArgumentError, WorkerUnavailableError
from fedexec.pki.certificates import COORDINATOR
from fedexec.transport.channels import addresses
from fedexec.transport.dial_out.route import Route

if TYPE_CHECKING:
    from fedexec.pki.folders import MemberFolder
    from fedexec.transport.channels.endpoints import Endpoint
    from fedexec.transport.streaming.protocol_pb2 import Message

_JSON_VERSION = 1
_AT_ONCE = 256
_COLUMNS = {
    "address": "ADDRESS",
    "state": "STATE",
    "name": "NAME",
    "version": "FEDEXEC",
    "tensorflow_version": "TENSORFLOW",
    "clients": "CLIENTS",
    "running_calls": "RUNNING",
    "waiting_calls": "WAITING",
}


@dataclasses.dataclass(frozen=True)
class _Status:
    address: str
    state: str
    name: str | None = None
    version: str | None = None
    tensorflow_version: str | None = None
    clients: int | None = None
    running_calls: int | None = None
    waiting_calls: int | None = None
    problem: str | None = None


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show which workers are up",
        description="Shows each worker's versions, clients and load. The exit status is 1 unless "
        "all are up.",
    )
    parser.add_argument(
        "addresses",
        metavar="ADDRESS",
        nargs="*",
        help="a worker's HOST:PORT, or with --via its name",
    )
    parser.add_argument("--via", metavar="URL", help="a hub: shows the workers that have joined it")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    security = parser.add_mutually_exclusive_group()
    security.add_argument("--certs", metavar="DIR", help="a coordinator's certificates")
    security.add_argument(
        "--insecure", action="store_true", help="reach other machines without TLS"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=10.0,
        help="how long to wait for an answer (default: 10)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from fedexec.pki.folders import MemberFolder
    from fedexec.transport.channels.endpoints import Dialled

    if not 0 < arguments.timeout < 1e6:
        raise ArgumentError(f"--timeout must be seconds above 0, not {arguments.timeout:g}.")
    if arguments.via is None:
        _check_addresses(arguments.addresses, arguments.insecure or arguments.certs is not None)
    own = None if arguments.certs is None else MemberFolder(arguments.certs, COORDINATOR)
    if own is not None and (warning := own.current().own.expiry_warning()):
        print(warning, file=sys.stderr)
    if arguments.via is None:
        endpoints = [Dialled(address, own) for address in arguments.addresses]
        statuses = _ask_all(endpoints, arguments.timeout)
    else:
        statuses = _ask_through_hub(arguments, own)
    if arguments.json:
        workers = [dataclasses.asdict(status) for status in statuses]
        print(json.dumps({"version": _JSON_VERSION, "workers": workers}, indent=2))
    else:
        print(_table(statuses))
    if not statuses:
        print("No worker has joined the hub.", file=sys.stderr)
    return int({status.state for status in statuses} != {"up"})


def _check_addresses(given: Sequence[str], may_be_far: bool) -> None:
    if not given:
        raise ArgumentError("Give the workers' addresses, or a hub's URL as --via.")
    try:
        for address in given:
            addresses.check(address, may_be_far)
    except ArgumentError as error:
        raise ArgumentError(_with_flags(str(error))) from None


def _ask_through_hub(arguments: argparse.Namespace, own: MemberFolder | None) -> list[_Status]:
    from fedexec.transport.channels.endpoints import NoChannel
    from fedexec.transport.dial_out.lines import AtHub, Via

    route = Route.to_hub(arguments.via, "--via")
    if own is None:
        raise ArgumentError("A hub admits only members. Add a coordinator's --certs.")
    with contextlib.closing(Via(route, own)) as via:
        try:
            names = arguments.addresses or via.names(arguments.timeout)
        except NoChannel as error:
            raise WorkerUnavailableError(f"Cannot ask who has joined: {error}.") from None
        return _ask_all([AtHub(via, name) for name in names], arguments.timeout)


def _ask_all(endpoints: Sequence[Endpoint], timeout: float) -> list[_Status]:
    return run_all(lambda endpoint: _ask(endpoint, timeout), endpoints, _AT_ONCE)


def _ask(endpoint: Endpoint, timeout: float) -> _Status:
    from fedexec.transport.channels.endpoints import NoChannel
    from fedexec.transport.streaming.framing import mismatch

    def text(theirs: str) -> str | None:
        return printable(theirs, keep="") or None

    try:
        answer = _greet(endpoint, timeout)
    except NoChannel as error:
        reason = f"{error}." if error.permanent else f"{error}. {endpoint.advice()}"
        return _Status(endpoint.address, "down", problem=text(reason[0].upper() + reason[1:]))
    except WorkerUnavailableError as error:
        return _Status(endpoint.address, "down", problem=text(_with_flags(str(error))))
    if answer.HasField("error"):
        return _Status(endpoint.address, "refused", problem=text(answer.error.message))
    hello = answer.hello
    status = _Status(
        endpoint.address,
        "up",
        text(endpoint.required_name or hello.name or endpoint.certified_name),
        text(hello.version),
        text(hello.tensorflow_version),
        hello.clients,
        hello.running_calls,
        hello.waiting_calls,
    )
    if problem := mismatch(hello):
        return dataclasses.replace(status, state="incompatible", problem=f"I{problem[1:]}.")
    return status


def _greet(endpoint: Endpoint, timeout: float) -> Message:
    import grpc

    from fedexec.limits import Limits
    from fedexec.transport.streaming import framing
    from fedexec.transport.streaming.protocol_pb2 import Hello, Message
    from fedexec.transport.wire_errors import why_unreachable

    stream = framing.Link(Limits(value_bytes=2**20))
    hello = Hello(protocol=framing.PROTOCOL_VERSION, version=__version__, heartbeat_seconds=2)
    stream.send(Message(hello=hello))
    silence = f"It has not answered within {timeout:g} s. {endpoint.advice()}"
    late = threading.Event()
    with alarms.after(timeout, late.set), endpoint.channel(late, timeout) as channel:
        if channel is None:
            raise WorkerUnavailableError(silence)
        converse = channel.stream_stream(f"/{framing.SERVICE}/{framing.METHOD}")
        try:
            return next(stream.incoming(converse(stream.outgoing(), timeout=timeout))).message
        except StopIteration:
            reason = "It hung up without an answer. Check the address."
        except framing.ProtocolError as error:
            reason = f"It sent {error}. Check the address."
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                reason = "It is a gRPC server, but not a fedexec worker. Check the address."
            elif error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                reason = silence
            elif fault := endpoint.diagnose():
                reason = f"{fault[0].upper()}{fault[1:]}."
            else:
                cause = why_unreachable(error.details())
                reason = f"It cannot be reached. {endpoint.advice()} ({cause})"
        finally:
            stream.close()
    raise WorkerUnavailableError(reason)


def _with_flags(message: str) -> str:
    """The messages that `connect` shares with us name its keywords."""
    return re.sub(r"\b(certs|insecure|via)=(True)?", r"--\1", message)


def _table(statuses: Sequence[_Status]) -> str:
    cells = [[getattr(status, field) for field in _COLUMNS] for status in statuses]
    rows = [["-" if cell is None else cell for cell in row] for row in cells]
    lines = [format_table(list(_COLUMNS.values()), rows)]
    problems = [f"{status.address}: {status.problem}" for status in statuses if status.problem]
    return "\n".join([*lines, "", *problems] if problems else lines)
