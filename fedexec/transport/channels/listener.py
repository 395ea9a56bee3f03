"""The coordinator's port for workers that dial in."""

from __future__ import annotations

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Iterator

import grpc
from absl import logging

from fedexec.concurrency.threads import start_thread
from fedexec.display import printable
from fedexec.errors import ArgumentError
from fedexec.pki.certificates import Certificate
from fedexec.pki.folders import MemberFolder
from fedexec.transport.channels import addresses, tls, tunnel
from fedexec.transport.channels.addresses import PrivateSocket, is_from_us
from fedexec.transport.channels.endpoints import Certified, NoChannel

_GREETING_SECONDS = 5.0
_MOST_GREETING = 1024
_MOST_WAITING = 4


class Listener:
    """Has a fixed number of slots. Each belongs for good to the first worker that proves itself.

    Attributes:
        complaint: Why the latest caller was turned away.
    """

    def __init__(self, address: str, workers: int, folder: MemberFolder | None) -> None:
        self.address, self.folder, self.complaint = address, folder, ""
        self.changed = threading.Condition()
        self.slots = [Slot(self, number) for number in range(1, workers + 1)]
        self._greeting: set[socket.socket] = set()
        self._closed = False
        self._logged: collections.deque[str] = collections.deque(maxlen=64)
        host, port = addresses.split(address)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # For [::].
            self._socket = socket.create_server((host, port), family=family, dualstack_ipv6=both)
        except OSError as error:
            raise ArgumentError(
                f"Cannot listen on {address}: the port is taken, or the host is not this "
                f"machine's ({error.strerror}). If an earlier federation has the port, close it."
            ) from None
        self._thread = start_thread(self._accept, name="listener")

    def close(self) -> None:
        self._closed = True
        tunnel.hang_up(self._socket)
        self._thread.join(5)
        self._socket.close()
        with self.changed:
            for connection in list(self._greeting):
                tunnel.hang_up(connection)
            for slot in self.slots:
                while slot.waiting:
                    slot.waiting.pop()[0].close()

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
            start_thread(self._greet, connection, peer[0], name="greeter")

    def _greet(self, connection: socket.socket, peer: str) -> None:
        try:
            connection.settimeout(_GREETING_SECONDS)
            tunnel.keep_watch(connection)
            self._assign(tunnel.Greeting.read(connection), connection, peer)
        except (ValueError, OSError) as error:
            connection.close()
            self._complain(f"A caller from {peer} was turned away: {error}.")
        finally:
            self._greeting.discard(connection)

    def _complain(self, complaint: str) -> None:
        self.complaint = printable(complaint, keep="")
        if self.complaint not in self._logged and not self._closed:
            self._logged.append(self.complaint)
            logging.warning("%s", self.complaint)

    def _assign(self, greeting: tunnel.Greeting, connection: socket.socket, peer: str) -> None:
        certificate = Certificate(greeting.certificate.encode()) if greeting.certificate else None
        host = ""
        if certificate is not None:
            named = certificate.names_host(certificate.name)
            host = certificate.name if named else certificate.hosts[0]
        member, claim = self.folder.current() if self.folder else None, (host, greeting.name)
        if fault := tls.mismatch(member, certificate, host):
            if member and certificate and member.revoked(certificate):
                self._tell_slot(claim, fault)
            raise ValueError(f"it is worker {greeting.name}, but {fault}")
        with self.changed:
            slots = [p for wanted in (claim, None) for p in self.slots if p.claim == wanted]
            if not slots or self._closed:
                raise ValueError(
                    f"it is worker {greeting.name}, but all {len(self.slots)} places are taken. "
                    "Listen again for more workers"
                )
            slot = slots[0]
            slot.claim = claim
            # It displaces nobody: it may be a restarted worker, or only pretend to be.
            slot.waiting.append((connection, certificate))
            if len(slot.waiting) > _MOST_WAITING:
                slot.waiting.popleft()[0].close()
            self.changed.notify_all()

    def _tell_slot(self, claim: tuple[str, str], fault: str) -> None:
        """So that calls need not wait for a worker that has been revoked."""
        with self.changed:
            for slot in self.slots:
                if slot.claim == claim:
                    slot.fault = fault
            self.changed.notify_all()


class Slot(Certified):
    """For one worker that dials in.

    Attributes:
        claim: The host in its certificate, and its name.
        fault: Why its worker has just been turned away.
    """

    def __init__(self, listener: Listener, number: int) -> None:
        super().__init__(listener.folder)
        self.address = f"{number} of those expected at {listener.address}"
        self.claim: tuple[str, str] | None = None
        self.waiting: collections.deque[tuple[socket.socket, Certificate | None]] = (
            collections.deque()
        )
        self.fault = ""
        self.silence = "it has not dialled in"
        self._listener = listener

    def advice(self) -> str:
        twins = [slot.claim[1] for slot in self._listener.slots if slot.claim and slot.waiting]
        hint = f" Two workers may be called {twins[0]!r}: give each a --name." if twins else ""
        return f"Check that it is running, and its --join.{hint} {self._listener.complaint}".strip()

    @contextlib.contextmanager
    def channel(self, closed: threading.Event, timeout: float) -> Iterator[grpc.Channel | None]:
        changed = self._listener.changed
        self._begin()
        with changed:
            self.fault = ""
            while not self.waiting and not self.fault and not closed.is_set():
                changed.wait(0.1)
            if self.fault and not self.waiting:
                raise NoChannel(self.fault, permanent=True)
            caller, claim = self.waiting.pop() if self.waiting else None, self.claim
        if caller is None or claim is None:
            yield None
            return
        outer, certificate = caller
        try:
            with contextlib.suppress(OSError):
                self.address = f"{claim[1]}@{outer.getpeername()[0].removeprefix('::ffff:')}"
            with outer:
                secured = self._secure(self._begin(), certificate, claim[0])
                with _channel_over(outer, secured, claim[0]) as channel:
                    yield channel
        finally:
            with changed:
                if not self._met and not self.waiting:
                    self.claim = None


@contextlib.contextmanager
def _channel_over(
    outer: socket.socket, secured: grpc.ChannelCredentials | None, host: str
) -> Iterator[grpc.Channel]:
    with contextlib.closing(PrivateSocket()) as name, socket.socket(socket.AF_UNIX) as server:
        server.bind(name.path)
        server.listen()
        relay = start_thread(_relay, server, outer, name="tunnel")
        try:
            channel = addresses.open_channel(name.address, secured, host)
            with addresses.closing(channel):
                yield channel
        finally:
            tunnel.hang_up(server)
            server.close()  # On macOS only this ends an `accept`.
            tunnel.hang_up(outer)
            relay.join()


def _relay(server: socket.socket, outer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            with server.accept()[0] as inner:
                if is_from_us(inner):
                    tunnel.hang_up(server)
                    tunnel.splice(inner, outer)
                    return
