"""A worker's end: waits to be rung, for ever, and answers with lines to its own gRPC."""

from __future__ import annotations

import asyncio
import concurrent.futures
import socket
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from absl import logging
from websockets.exceptions import ConnectionClosed

from fedexec.concurrency.threads import BackgroundLoop
from fedexec.pki.folders import MemberFolder
from fedexec.transport.dial_out.dialling import DialError, dial
from fedexec.transport.dial_out.messages import LONGEST_NAME, Request
from fedexec.transport.dial_out.route import Route
from fedexec.transport.dial_out.splice import OwnSocket, splice

_LONGEST_PAUSE = 2.0


class Joining:
    """Dials each of the routes from now on."""

    def __init__(
        self,
        routes: Sequence[Route],
        name: str,
        folder: MemberFolder | None,
        own_socket: str,
        coordinators: int,
    ) -> None:
        self._name, self._folder, self._own_socket = name[:LONGEST_NAME], folder, own_socket
        # More than the worker serves, so that it can tell the next coordinator of its limit.
        self._most_lines = 2 * coordinators
        self._lines: dict[Route, set[concurrent.futures.Future]] = {each: set() for each in routes}
        self._loop = BackgroundLoop("join")
        self._waits = [self._loop.submit(self._keep_waiting(route)) for route in routes]

    def leave(self) -> None:
        """Frees our name for a successor. The lines that are open go on."""
        for wait in self._waits:
            wait.cancel()

    def flush(self, seconds: float) -> None:
        """Once gRPC has stopped, its last bytes may still be in the lines."""
        concurrent.futures.wait(set().union(*self._lines.values()), seconds)

    async def _keep_waiting(self, route: Route) -> None:
        pause, last_failure = 0.05, ""
        while True:
            started = time.monotonic()
            try:
                async with self._dial(route, wants="wait") as (connection, _):
                    logging.info("Joined %s.", route)
                    last_failure = ""
                    while True:
                        self._take_ring(route, await connection.recv(decode=True))
            except ConnectionClosed:
                failure = f"{route} has hung up"
            except Exception as error:  # Whatever it was, the site must not stop dialling.
                failure = str(error) if isinstance(error, DialError) else repr(error)
            if failure != last_failure:
                logging.info("Waiting to join: %s.", failure)
            lasted = time.monotonic() - started > _LONGEST_PAUSE
            pause, last_failure = 0.05 if lasted else min(2 * pause, _LONGEST_PAUSE), failure
            await asyncio.sleep(pause)

    def _take_ring(self, route: Route, token: str) -> None:
        lines = self._lines[route]
        if len(lines) < self._most_lines:
            lines.add(line := self._loop.submit(self._answer(route, token)))
            line.add_done_callback(lines.discard)

    async def _answer(self, route: Route, token: str) -> None:
        try:
            async with self._dial(route, wants="answer", token=token) as (line, _):
                with socket.socket(socket.AF_UNIX) as inner:
                    inner.connect(self._own_socket)
                    await splice(line, OwnSocket(inner))
        except (DialError, OSError) as error:
            logging.info("A coordinator's call could not be answered: %s.", error)

    def _dial(self, route: Route, **fields: Any) -> AbstractAsyncContextManager:
        member = self._folder.current() if self._folder else None
        return dial(route, member, Request(worker=self._name, **fields))
