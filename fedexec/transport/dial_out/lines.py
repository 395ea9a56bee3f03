"""A coordinator's end: gRPC channels over lines, and the workers that it reaches through a hub."""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Iterator

import grpc

from fedexec.concurrency.threads import BackgroundLoop
from fedexec.errors import ArgumentError
from fedexec.pki.certificates import Certificate
from fedexec.pki.folders import MemberFolder, Membership
from fedexec.transport.channels import addresses
from fedexec.transport.channels.endpoints import Certified, NoChannel
from fedexec.transport.dial_out.dialling import dial
from fedexec.transport.dial_out.messages import LONGEST_NAME, Request
from fedexec.transport.dial_out.route import Route
from fedexec.transport.dial_out.splice import End, OwnSocket, splice

Line = tuple[End, Certificate | None]


class OverLine(Certified):
    """A worker that has dialled out. Only the certificate that it proved to the line will do."""

    def __init__(self, folder: MemberFolder | None, loop: BackgroundLoop) -> None:
        super().__init__(folder)
        self._loop = loop

    @abc.abstractmethod
    def _line(self, member: Membership | None) -> contextlib.AbstractAsyncContextManager[Line]:
        """Raises `NoChannel`."""

    @contextlib.contextmanager
    def channel(self, closed: threading.Event, timeout: float) -> Iterator[grpc.Channel | None]:
        opened: concurrent.futures.Future = concurrent.futures.Future()
        with contextlib.closing(addresses.PrivateSocket()) as private:
            carrying = self._loop.submit(self._carry(self._begin(), private.path, opened))
            try:
                while not (opened.done() or carrying.done() or closed.is_set()):
                    concurrent.futures.wait([opened, carrying], 0.1, "FIRST_COMPLETED")
                if not opened.done():
                    yield carrying.result() if carrying.done() else None
                    return
                worker, host, secured = opened.result(), "", None
                if member := self._begin():
                    host = worker.name if worker.names_host(worker.name) else worker.hosts[0]
                    secured = self._pin(member, worker, host)
                channel = addresses.open_channel(private.address, secured, host)
                with addresses.closing(channel):
                    yield channel
            finally:
                carrying.cancel()

    async def _carry(
        self, member: Membership | None, path: str, opened: concurrent.futures.Future
    ) -> None:
        async with self._line(member) as (line, certificate):
            with socket.socket(socket.AF_UNIX) as server:
                server.setblocking(False)
                server.bind(path)
                server.listen()
                opened.set_result(certificate)
                while True:
                    inner, _ = await asyncio.get_running_loop().sock_accept(server)
                    if addresses.is_from_us(inner):
                        break
                    inner.close()
            with inner:
                await splice(line, OwnSocket(inner))


class Via:
    """A coordinator's use of one hub."""

    def __init__(self, route: Route, folder: MemberFolder) -> None:
        self.route, self.folder, self.loop = route, folder, BackgroundLoop("hub")

    def names(self, timeout: float) -> tuple[str, ...]:
        """The workers that have joined. Raises `NoChannel`."""

        async def ask() -> tuple[str, ...]:
            async with dial(self.route, self.folder.current(), Request(wants="list")) as (_, reply):
                return reply.workers

        try:
            return self.loop.submit(ask()).result(timeout)
        except TimeoutError:
            reason = f"{self.route} has not answered within {timeout:g} s"
            raise NoChannel(reason, permanent=False) from None

    def close(self) -> None:
        self.loop.close()


class AtHub(OverLine):
    def __init__(self, via: Via, name: str) -> None:
        is_name = isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()
        if not is_name or addresses.is_host_and_port(name):
            raise ArgumentError(
                "Through a hub, a worker goes by the name in its certificate, as in clinic-a, not "
                f"by {name!r}."
            )
        super().__init__(via.folder, via.loop)
        self._route, self.required_name = via.route, name
        self.address = f"{name}@{via.route.host}"
        self.silence = f"it has not answered through {via.route}"

    def advice(self) -> str:
        return f"To see who has joined: fedexec status --via {self._route.text} --certs DIR"

    @contextlib.asynccontextmanager
    async def _line(self, member: Membership | None) -> AsyncIterator[Line]:
        request = Request(wants="call", worker=self.required_name)
        async with dial(self._route, member, request) as (line, reply):
            try:
                certificate = Certificate(reply.certificate.encode())
            except ValueError:
                certificate = None
            if certificate is None or certificate.name != self.required_name:
                reason = f"{self._route} offers somebody else in its place"
                raise NoChannel(reason, permanent=True)
            yield line, certificate
