"""`fedexec status`: greets workers as a coordinator would, and reports their answers."""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import json
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedexec._version import __version__
from fedexec.errors import ArgumentError, WorkerUnavailableError
from fedexec.security.certificates import COORDINATOR, Credentials
from fedexec.transport import addresses

if TYPE_CHECKING:
    from fedexec.transport.endpoints import Endpoint
    from fedexec.transport.protocol_pb2 import Message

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
    parser.add_argument("addresses", metavar="ADDRESS", nargs="+", help="a worker, as HOST:PORT")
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
    from fedexec.transport.endpoints import Dialled

    if not 0 < arguments.timeout < 1e6:
        raise ArgumentError(f"--timeout must be seconds above 0, not {arguments.timeout:g}.")
    try:
        for address in arguments.addresses:
            addresses.check(address, arguments.insecure or arguments.certs is not None)
    except ArgumentError as error:
        raise ArgumentError(_with_flags(str(error))) from None
    own = None if arguments.certs is None else Credentials.load(arguments.certs, COORDINATOR)
    if own is not None and (warning := own.expiry_warning()):
        print(warning, file=sys.stderr)

    def ask(address: str) -> _Status:
        return _ask(Dialled(address, own), arguments.timeout)

    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        statuses = list(pool.map(ask, arguments.addresses))
    if arguments.json:
        workers = [dataclasses.asdict(status) for status in statuses]
        print(json.dumps({"version": _JSON_VERSION, "workers": workers}, indent=2))
    else:
        print(_table(statuses))
    return int(any(status.state != "up" for status in statuses))


def _ask(endpoint: Endpoint, timeout: float) -> _Status:
    from fedexec.transport.link import PROTOCOL_VERSION
    from fedexec.transport.wire_errors import printable

    def text(theirs: str) -> str | None:
        return printable(theirs, keep="") or None

    try:
        answer = _greet(endpoint, timeout)
    except WorkerUnavailableError as error:
        return _Status(endpoint.address, "down", problem=text(_with_flags(str(error))))
    if answer.HasField("error"):
        return _Status(endpoint.address, "refused", problem=text(answer.error.message))
    hello = answer.hello
    status = _Status(
        endpoint.address,
        "up",
        text(hello.name),
        text(hello.version),
        text(hello.tensorflow_version),
        hello.clients,
        hello.running_calls,
        hello.waiting_calls,
    )
    if hello.protocol != PROTOCOL_VERSION:
        problem = (
            f"It has protocol {hello.protocol}, not {PROTOCOL_VERSION}. Upgrade the older end."
        )
        return dataclasses.replace(status, state="incompatible", problem=problem)
    return status


def _greet(endpoint: Endpoint, timeout: float) -> Message:
    import grpc

    from fedexec.limits import Limits
    from fedexec.transport import link
    from fedexec.transport.protocol_pb2 import Hello, Message
    from fedexec.transport.wire_errors import why_unreachable

    stream = link.Link(Limits(value_bytes=2**20))
    hello = Hello(protocol=link.PROTOCOL_VERSION, version=__version__, heartbeat_seconds=2)
    stream.send(Message(hello=hello))
    with endpoint.channel(threading.Event(), timeout) as channel:
        assert channel is not None
        converse = channel.stream_stream(f"/{link.SERVICE}/{link.METHOD}")
        try:
            return next(stream.incoming(converse(stream.outgoing(), timeout=timeout))).message
        except StopIteration:
            reason = "It hung up without an answer. Check the address."
        except link.ProtocolError as error:
            reason = f"It sent {error}. Check the address."
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                reason = "It is a gRPC server, but not a fedexec worker. Check the address."
            elif error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                reason = f"It has not answered within {timeout:g} s. {endpoint.mend()}"
            elif fault := endpoint.diagnose():
                reason = f"{fault[0].upper()}{fault[1:]}."
            else:
                reason = (
                    f"It cannot be reached. {endpoint.mend()} ({why_unreachable(error.details())})"
                )
        finally:
            stream.close()
    raise WorkerUnavailableError(reason)


def _with_flags(message: str) -> str:
    """The messages that `connect` shares with us name its keywords."""
    return message.replace("certs=", "--certs").replace("insecure=True", "--insecure")


def _table(statuses: Sequence[_Status]) -> str:
    cells = [[getattr(status, field) for field in _COLUMNS] for status in statuses]
    rows = [list(_COLUMNS.values())]
    rows += [["-" if cell is None else str(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    problems = [f"{status.address}: {status.problem}" for status in statuses if status.problem]
    return "\n".join([*lines, "", *problems] if problems else lines)
