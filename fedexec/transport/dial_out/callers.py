"""Connections that come in, and the limits on those that have not yet proved themselves."""

from __future__ import annotations

import asyncio
import socket
import ssl
import weakref
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.protocol import State

from fedexec.errors import ArgumentError
from fedexec.pki.certificates import Certificate
from fedexec.transport.channels import addresses
from fedexec.transport.dial_out.messages import MESSAGE_BYTES, OPENING_SECONDS, Reply

STRANGERS = 256
STRANGER_BYTES = 2**16
# So that a crowd of members gets in one by one, and does not push each other out.
_SPARED_SECONDS = 2.0
_UNSENT_BYTES = 4 * MESSAGE_BYTES
_TLS_HANDSHAKE = 0x16
# The name in a caller's certificate, or "" without one; and the worker that it is or calls.
Key = tuple[str, str]


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # For [::].
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError, TypeError) as error:
        raise ArgumentError(
            f"Cannot listen on port {port} of {host}: the port is taken, or the host is not this "
            f"machine's ({getattr(error, 'strerror', error)}). If an earlier federation or hub has "
            "the port, close it."
        ) from None


class Caller(ServerConnection):
    """One connection.

    Attributes:
        wire: What lies under any outer TLS.
        rings: For a worker that waits, the lines that it owes. Each is None if it leaves first.
    """

    wire: asyncio.Transport
    peer = ""
    key: Key = ("", "")
    certificate: Certificate | None = None
    allowance: float = STRANGER_BYTES

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rings: dict[str, asyncio.Future[Caller | None]] = {}

    @property
    def is_open(self) -> bool:
        return self.state is State.OPEN and not self.wire.is_closing()

    async def reply(self, reply: Reply) -> None:
        await self.send(reply.model_dump_json())

    def hang_up(self) -> None:
        self.wire.abort()

    def data_received(self, data: bytes) -> None:
        self.allowance -= len(data)
        # The library answers pings without waiting for the answers to be read.
        if self.allowance < 0 or self.transport.get_write_buffer_size() > _UNSENT_BYTES:
            self.hang_up()
        else:
            super().data_received(data)


class Door:
    """Counts a stranger from its first packet, since the outer TLS already takes memory."""

    def __init__(
        self, outer_tls: Callable[[], ssl.SSLContext | None], turn_away: Callable[[str, str], None]
    ) -> None:
        self._outer_tls, self._turn_away = outer_tls, turn_away
        self._strangers: dict[Caller, asyncio.TimerHandle] = {}
        self._all: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._closed = False

    def open(self, *arguments: Any, **options: Any) -> asyncio.Protocol:
        return _Arrival(self, Caller(*arguments, **options))

    def count_strangers(self) -> int:
        return sum(not each.wire.is_closing() for each in list(self._strangers))

    def admit(self, caller: Caller) -> None:
        caller.allowance = float("inf")
        self._forget(caller)

    def close(self) -> None:
        self._closed = True
        for caller in list(self._all):
            self._drop(caller)

    def arrive(self, caller: Caller) -> None:
        if len(self._strangers) >= STRANGERS:
            for gone in [each for each in self._strangers if each.wire.is_closing()]:
                self._forget(gone)
        if len(self._strangers) >= STRANGERS:
            oldest, timer = next(iter(self._strangers.items()))
            if timer.when() - caller.loop.time() < OPENING_SECONDS - _SPARED_SECONDS:
                self._drop(oldest)
        if len(self._strangers) >= STRANGERS or self._closed:
            self._turn_away(caller.peer, f"{STRANGERS} others have yet to prove themselves")
            caller.hang_up()
            return
        self._all.add(caller)
        self._strangers[caller] = caller.loop.call_later(OPENING_SECONDS, self._drop, caller)

    def hand_over(self, caller: Caller, first: bytes) -> None:
        """A hub's callers speak TLS. Those on its machine, such as a reverse proxy, need not."""
        context = self._outer_tls()
        if context and first[0] == _TLS_HANDSHAKE:
            # What `start_tls` does, which cannot be given bytes that have been read.
            secured = SSLProtocol(caller.loop, caller, context, None, server_side=True)  # type: ignore[arg-type]
            caller.wire.set_protocol(secured)
            secured.connection_made(caller.wire)
            secured.get_buffer(len(first))[: len(first)] = first
            secured.buffer_updated(len(first))
        elif context is None or addresses.is_local_host(caller.peer):
            caller.wire.set_protocol(caller)
            caller.connection_made(caller.wire)
            caller.data_received(first)
        else:
            self._turn_away(caller.peer, "it is on another machine, and does not speak TLS")
            caller.hang_up()

    def _drop(self, caller: Caller) -> None:
        self._forget(caller)
        caller.hang_up()

    def _forget(self, caller: Caller) -> None:
        if timer := self._strangers.pop(caller, None):
            timer.cancel()


class _Arrival(asyncio.Protocol):
    """Stands in for a caller until its first bytes."""

    def __init__(self, door: Door, caller: Caller) -> None:
        self._door, self._caller = door, caller

    def connection_made(self, transport: Any) -> None:
        host, *_ = transport.get_extra_info("peername") or [""]
        self._caller.wire, self._caller.peer = transport, host.removeprefix("::ffff:")
        self._door.arrive(self._caller)

    def data_received(self, data: bytes) -> None:
        self._door.hand_over(self._caller, data)
