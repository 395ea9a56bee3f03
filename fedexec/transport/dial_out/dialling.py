"""A member's end: dials, proves who it is, and says which step fails."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import AsyncIterator
from typing import Any

from websockets import exceptions
from websockets.asyncio.client import ClientConnection, connect

from fedexec.display import printable
from fedexec.pki.certificates import COORDINATOR, HUB, Certificate
from fedexec.pki.folders import Membership
from fedexec.transport.channels import proxies
from fedexec.transport.channels.endpoints import NoChannel
from fedexec.transport.dial_out import messages
from fedexec.transport.dial_out.messages import Challenge, Reply, Request
from fedexec.transport.dial_out.route import Route

NAME, CONNECTION, PROXY, OUTER_TLS = "name", "port", "proxy", "outer TLS"
WEBSOCKET, CERTIFICATE = "WebSocket", "certificate"
# Often enough that no proxy takes the connection for idle.
_PING_SECONDS = 5
_PONG_SECONDS = 30
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)  # OpenSSL's codes.
_FAILURES = (OSError, ValueError, ImportError, exceptions.WebSocketException)


class DialError(NoChannel):
    def __init__(self, step: str, reason: str, *, permanent: bool = False) -> None:
        super().__init__(printable(reason[:1000], keep=""), permanent=permanent)
        self.step = step


def steps(route: Route) -> dict[str, str]:
    """In order, with what each shows when it passes. A proxy looks the name up itself."""
    if proxies.https_proxy(route.address):
        passed = {PROXY: f"the proxy in $https_proxy connects us to {route.address}"}
    else:
        passed = {NAME: f"{route.host} is found", CONNECTION: f"{route.address} is open, directly"}
    if route.has_outer_tls:
        passed[OUTER_TLS] = f"the outer certificate of {route.host} is trusted"
    return {**passed, WEBSOCKET: f"{route} answers", CERTIFICATE: "we are admitted"}


async def try_out(route: Route, member: Membership | None) -> DialError | None:
    own = member.own.certificate if member else None
    wants: Any = "list" if own and own.role == COORDINATOR else "try"
    try:
        async with dial(route, member, Request(wants=wants, worker=own.name if own else "")):
            return None
    except DialError as error:
        return error


@contextlib.asynccontextmanager
async def dial(
    route: Route, member: Membership | None, request: Request
) -> AsyncIterator[tuple[ClientConnection, Reply]]:
    """A connection on which the request has been granted. Raises `DialError`."""
    connection = await _open(route, member, waits=request.wants == "wait")
    try:
        try:
            async with asyncio.timeout(3 * messages.OPENING_SECONDS):  # A worker may be rung.
                reply = await _ask(connection, route, member, request)
        except (exceptions.ConnectionClosed, TimeoutError):
            raise DialError(WEBSOCKET, f"{route} has hung up, or fallen silent") from None
        except ValueError:
            raise DialError(WEBSOCKET, f"{route} answers as no fedexec of our version") from None
        yield connection, reply
    finally:
        connection.transport.abort()


async def _ask(
    connection: ClientConnection, route: Route, member: Membership | None, request: Request
) -> Reply:
    challenge = Challenge.model_validate_json(await connection.recv())
    hub = _checked_hub(route, member, challenge)
    if member is not None:
        request = request.replace(certificate=member.own.certificate.pem.decode())
        signature = member.own.sign(request.terms(challenge, "member"))
        request = request.replace(signature=signature.hex())
    await connection.send(request.model_dump_json())
    reply = Reply.model_validate_json(await connection.recv())
    if reply.refusal:
        raise DialError(
            CERTIFICATE, f"{route} says that {reply.refusal}", permanent=reply.permanent
        )
    if hub and not hub.has_signed(request.terms(challenge, "hub"), bytes.fromhex(reply.signature)):
        raise DialError(CERTIFICATE, f"{route} lacks the key of its certificate", permanent=True)
    return reply


def _checked_hub(
    route: Route, member: Membership | None, challenge: Challenge
) -> Certificate | None:
    """Comes before we sign: whoever was dialled must not pass on another hub's challenge."""
    if route.is_hub != bool(challenge.certificate):
        url = f"a hub. Join its URL, such as wss://{route.address}"
        other = "a coordinator. Join its HOST:PORT" if route.is_hub else url
        raise DialError(WEBSOCKET, f"{route.text} is {other}", permanent=True)
    if member is None or not route.is_hub:
        return None
    hub = Certificate(challenge.certificate.encode())
    fault = hub.fault(member.own.authority, HUB) or member.revoked(hub)
    if not fault and route.has_outer_tls and not hub.names_host(route.host):
        fault = f"is wrongly named: it is for {hub.hosts}. Issue it again with --host {route.host}"
    if fault:
        raise DialError(CERTIFICATE, f"the certificate of {route} {fault}", permanent=True)
    return hub


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # A site dials only where its operator has said.


async def _open(route: Route, member: Membership | None, *, waits: bool) -> ClientConnection:
    reached: list[ClientConnection] = []

    def create(*arguments: Any, **options: Any) -> ClientConnection:
        reached.append(ClientConnection(*arguments, **options))
        return reached[0]

    options: dict[str, Any] = {**messages.SETTINGS, "create_connection": create}
    # On a line over a slow link, the answer to a ping queues behind a model.
    options.update(ping_interval=_PING_SECONDS, ping_timeout=_PONG_SECONDS if waits else None)
    if member is not None and route.has_outer_tls:
        options["ssl"] = _outer_tls(member.own.authority.pem, ssl.get_default_verify_paths())
    proxy = proxies.https_proxy(route.address)
    try:
        return await _Connect(
            route.url, proxy=proxy, open_timeout=messages.OPENING_SECONDS, **options
        )
    except _FAILURES as error:
        if not reached:
            raise (_proxy_failure if proxy else _network_failure)(route, error) from None
        secured = hasattr(reached[0], "transport")
        raise (_server_failure if secured else _tls_failure)(route, error) from None


@functools.lru_cache(maxsize=4)  # Reading the machine's authorities takes as long as dialling.
def _outer_tls(authority: bytes, _paths: object) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(cadata=authority.decode())
    # The same under every Python. Private authorities often fail the strict checks of 3.13.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _network_failure(route: Route, error: Exception) -> DialError:
    fix = "If this network has a proxy, set $https_proxy"
    if isinstance(error, (socket.gaierror, UnicodeError)):
        return DialError(NAME, f"the name {route.host} is not found. Check its spelling. {fix}")
    return DialError(
        CONNECTION,
        f"{route} cannot be reached ({_cause(error)}). Check that it is running, and the firewall. "
        f"{fix}",
    )


def _proxy_failure(route: Route, error: Exception) -> DialError:
    permanent = False
    if isinstance(error, exceptions.InvalidProxyStatus):
        status = error.response.status_code
        fix = f"Check the name, that {route} is running, and that the proxy allows its port"
        if permanent := status in (401, 407):
            fix = "Give it the right login, as in http://USER:PASSWORD@HOST:PORT"
        text = f"answers {status} when asked for {route.address}. {fix}"
    elif isinstance(error, (OSError, exceptions.ProxyError)):
        text = f"does not connect us ({_cause(error)}). Check its address, or set $no_proxy"
    else:  # The library's own words would quote the password.
        text, permanent = "cannot be used. Write http://[USER:PASSWORD@]HOST:PORT", True
    return DialError(PROXY, f"the proxy in $https_proxy {text}", permanent=permanent)


def _tls_failure(route: Route, error: Exception) -> DialError:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return DialError(OUTER_TLS, f"no TLS comes from {route} ({_cause(error)}). Check its port")
    fix = "Check the URL's host against it, or ask the hub's keeper"
    if error.verify_code in _UNKNOWN_ISSUER:
        fix = "If a proxy here has replaced it, name that proxy's authority in $SSL_CERT_FILE"
    cause = error.verify_message.rstrip(".")
    reason = f"the outer certificate of {route} is not trusted ({cause}). {fix}"
    return DialError(OUTER_TLS, reason, permanent=True)


def _server_failure(route: Route, error: Exception) -> DialError:
    if isinstance(error, exceptions.InvalidStatus):
        answer = f"answers {error.response.status_code}"
    else:
        answer = f"does not answer ({_cause(error)})"
    fix = "Check that it is running, with our version of fedexec"
    if route.is_hub:
        fix += "; the URL's path; and that any proxy in front of it passes WebSocket on"
    return DialError(WEBSOCKET, f"{route} {answer}. {fix}")


def _cause(error: Exception) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or "it hung up"
