"""The coordinator's port for workers that dial in."""

from __future__ import annotations

import collections
import contextlib
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator

import grpc
from absl import logging

from fedexec.errors import ArgumentError
from fedexec.security.certificates import Certificate, Credentials
from fedexec.transport import addresses, tls, tunnel, wire_errors
from fedexec.transport.endpoints import Endpoint

_GREETING_SECONDS = 5.0
_MOST_GREETING = 1024
_MOST_WAITING = 4


class Listener:
    """Has a fixed number of places. Each belongs for good to the first worker that proves itself.

    Attributes:
        complaint: Why the latest caller was turned away.
    """

    def __init__(self, address: str, workers: int, credentials: Credentials | None) -> None:
        self.address, self.credentials, self.complaint = address, credentials, ""
        self.changed = threading.Condition()
        self.places = [Place(self, number) for number in range(1, workers + 1)]
        self._greeting: set[socket.socket] = set()
        self._closed = False
        self._logged: collections.deque[str] = collections.deque(maxlen=64)
        host, port = addresses.split(address)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ArgumentError(
                f"Cannot listen on {address}: the port is taken, or the host is not this "
                f"machine's ({error.strerror}). If an earlier federation has the port, close it."
            ) from None
        self._thread = threading.Thread(target=self._accept, name="fedexec-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        tunnel.hang_up(self._socket)
        # A finalizer can call this on any thread, ours included.
        if threading.current_thread() is not self._thread:
            self._thread.join(5)
        self._socket.close()
        with self.changed:
            for connection in list(self._greeting):
                tunnel.hang_up(connection)
            for place in self.places:
                while place.waiting:
                    place.waiting.pop().close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, peer = self._socket.accept()
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0.01)
                continue
            if len(self._greeting) >= _MOST_GREETING:
                connection.close()
                continue
            self._greeting.add(connection)
            threading.Thread(
                target=self._greet, args=(connection, peer[0]), name="fedexec-greeter", daemon=True
            ).start()

    def _greet(self, connection: socket.socket, peer: str) -> None:
        try:
            connection.settimeout(_GREETING_SECONDS)
            tunnel.keep_watch(connection)
            self._seat(tunnel.Greeting.read(connection), connection, peer)
        except (ValueError, OSError) as error:
            connection.close()
            self._complain(f"A caller from {peer} was turned away: {error}.")
        finally:
            self._greeting.discard(connection)

    def _complain(self, complaint: str) -> None:
        self.complaint = wire_errors.printable(complaint, keep="")
        if self.complaint not in self._logged and not self._closed:
            self._logged.append(self.complaint)
            logging.warning("%s", self.complaint)

    def _seat(self, greeting: tunnel.Greeting, connection: socket.socket, peer: str) -> None:
        certificate = Certificate(greeting.certificate.encode()) if greeting.certificate else None
        host = ""
        if certificate is not None:
            named = certificate.names_host(certificate.name)
            host = certificate.name if named else certificate.hosts[0]
        if fault := tls.mismatch(self.credentials, certificate, host):
            raise ValueError(f"it is worker {greeting.name}, but {fault}")
        with self.changed:
            claim = (host, greeting.name)
            places = [p for wanted in (claim, None) for p in self.places if p.claim == wanted]
            if not places or self._closed:
                raise ValueError(
                    f"it is worker {greeting.name}, but all {len(self.places)} places are taken. "
                    "Listen again for more workers"
                )
            place = places[0]
            place.claim = claim
            # It displaces nobody: it may be a restarted worker, or only pretend to be.
            place.waiting.append(connection)
            if len(place.waiting) > _MOST_WAITING:
                place.waiting.popleft().close()
            self.changed.notify_all()


class Place(Endpoint):
    """For one worker that dials in.

    Attributes:
        claim: The host in its certificate, and its name.
    """

    def __init__(self, listener: Listener, number: int) -> None:
        self.address = f"{number} of those expected at {listener.address}"
        self.claim: tuple[str, str] | None = None
        self.waiting: collections.deque[socket.socket] = collections.deque()
        self.silence = "it has not dialled in"
        self._listener = listener

    def mend(self) -> str:
        twins = [place.claim[1] for place in self._listener.places if place.claim and place.waiting]
        hint = f" Two workers may be called {twins[0]!r}: give each a --name." if twins else ""
        return f"Check that it is running, and its --join.{hint} {self._listener.complaint}".strip()

    @contextlib.contextmanager
    def channel(self, closed: threading.Event, timeout: float) -> Iterator[grpc.Channel | None]:
        changed = self._listener.changed
        with changed:
            while not self.waiting and not closed.is_set():
                changed.wait(0.1)
            outer, claim = self.waiting.pop() if self.waiting else None, self.claim
        if outer is None or claim is None:
            yield None
            return
        try:
            with contextlib.suppress(OSError):
                self.address = f"{claim[1]}@{outer.getpeername()[0]}"
            with outer, _channel_over(outer, self._listener.credentials, claim[0]) as channel:
                yield channel
        finally:
            with changed:
                if not self._met and not self.waiting:
                    self.claim = None


@contextlib.contextmanager
def _channel_over(
    outer: socket.socket, credentials: Credentials | None, host: str
) -> Iterator[grpc.Channel]:
    """gRPC cannot take over a socket, so it dials one of ours that leaves no file behind."""
    name = f"fedexec-{secrets.token_hex(16)}"
    secured = credentials and tls.for_channel(credentials)
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(f"\0{name}")
        door.listen()
        relay = threading.Thread(
            target=_relay, args=(door, outer), name="fedexec-tunnel", daemon=True
        )
        relay.start()
        try:
            channel = addresses.open_channel(f"unix-abstract:{name}", secured, host)
            with addresses.closing(channel):
                yield channel
        finally:
            tunnel.hang_up(door)
            tunnel.hang_up(outer)
            relay.join()


def _relay(door: socket.socket, outer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            with door.accept()[0] as inner:
                caller = inner.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("3i", caller)[0] == os.getpid():
                    tunnel.hang_up(door)
                    tunnel.splice(inner, outer)
                    return
