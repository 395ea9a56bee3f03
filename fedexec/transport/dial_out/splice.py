"""Copies bytes between two connections, as fast as the slower takes them."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, Protocol

from websockets.exceptions import ConnectionClosed

from fedexec.transport.dial_out.messages import MESSAGE_BYTES

STALL_SECONDS = 120.0


class End(Protocol):
    async def recv(self) -> Any: ...
    async def send(self, message: Any, /) -> None: ...
    async def close(self) -> None: ...


class OwnSocket:
    """A connection to this process's gRPC."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._loop = connection, asyncio.get_running_loop()

    async def recv(self) -> bytes:
        return await self._loop.sock_recv(self._socket, MESSAGE_BYTES)

    async def send(self, message: bytes) -> None:
        await self._loop.sock_sendall(self._socket, message)

    async def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)


async def splice(one: End, other: End, count: Callable[[int], object] = int) -> None:
    """Returns once either has ended and its last bytes are passed on, or takes nothing for long."""
    try:
        async with asyncio.TaskGroup() as both:
            both.create_task(_copy(one, other, count))
            both.create_task(_copy(other, one, count))
    except* TimeoutError:
        pass


async def _copy(source: End, sink: End, count: Callable[[int], object]) -> None:
    with contextlib.suppress(ConnectionClosed, ConnectionError):
        while (message := await source.recv()) and not isinstance(message, str):
            async with asyncio.timeout(STALL_SECONDS):
                await sink.send(message)
            count(len(message))
    async with asyncio.timeout(STALL_SECONDS):
        with contextlib.suppress(OSError):
            await sink.close()
