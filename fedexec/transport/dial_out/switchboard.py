"""The end that is dialled: admits members, and rings the workers that wait.

A hub and a coordinator that listens are both one. They differ in who may call a worker.
"""

from __future__ import annotations

import abc
import asyncio
import collections
import contextlib
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

from absl import logging
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from fedexec.display import printable
from fedexec.pki.certificates import COORDINATOR, HUB, WORKER, Certificate
from fedexec.pki.folders import MemberFolder, Membership
from fedexec.transport.dial_out import messages
from fedexec.transport.dial_out.callers import Caller, Door, Key
from fedexec.transport.dial_out.messages import Challenge, Reply, Request

MEMBER_CONNECTIONS = 1024
_SWEEP_SECONDS = 1.0
_TWIN_SECONDS = 3.0


class Refusal(Exception):
    """Its text is a clause, for both ends."""

    def __init__(self, reason: str, *, permanent: bool = True) -> None:
        super().__init__(reason)
        self.permanent = permanent


class Switchboard(abc.ABC):
    """Is used only on the loop that runs `serve`.

    Attributes:
        workers: Each worker's latest connection for being rung, which may have ended.
        complaint: Why the latest caller was turned away.
    """

    role: str

    def __init__(self, folder: MemberFolder | None) -> None:
        self.folder, self.complaint = folder, ""
        # The connections that have been admitted, by their certificate's name.
        self._members: dict[str, set[Caller]] = collections.defaultdict(set)
        self.workers: dict[Key, Caller] = {}
        self.door = Door(self._outer_tls, self.turn_away)
        self._logged: collections.deque[str] = collections.deque(maxlen=64)

    @abc.abstractmethod
    def _check_worker(self, key: Key) -> None:
        """Raises `Refusal` unless this worker may wait here."""

    async def _serve_coordinator(self, caller: Caller, request: Request, reply: Reply) -> None:
        raise Refusal("only workers may dial a coordinator")

    def _seat(self, worker: Caller) -> None:
        self.workers[worker.key] = worker

    def _outer_tls(self) -> ssl.SSLContext | None:
        return None

    async def serve(self, port: socket.socket) -> None:
        """Until it is cancelled."""
        receive: Any = self._receive  # The door makes each connection a `Caller`.
        options: dict[str, Any] = {"create_connection": self.door.open, **messages.SETTINGS}
        # Or a page in a browser could join a coordinator that has no certificates.
        options["origins"] = [None]
        async with serve(receive, sock=port, backlog=1024, server_header=None, **options):
            try:
                while True:
                    await asyncio.sleep(_SWEEP_SECONDS)
                    self._sweep()
            finally:
                self.door.close()

    def is_here(self, key: Key | None) -> bool:
        return key in self.workers and self.workers[key].is_open

    @contextlib.asynccontextmanager
    async def ring(self, key: Key) -> AsyncIterator[Caller]:
        """A new line to a worker that has been seated. Raises `Refusal`."""
        worker, token = self.workers[key], secrets.token_hex(16)
        answer = worker.rings[token] = asyncio.get_running_loop().create_future()
        try:
            with contextlib.suppress(TimeoutError, ConnectionClosed):
                async with asyncio.timeout(messages.OPENING_SECONDS):
                    await worker.send(token)
                    await asyncio.shield(answer)
            if not (answer.done() and answer.result()):
                raise Refusal("the worker has not answered its call", permanent=False)
            yield answer.result()
        finally:
            del worker.rings[token]
            if answer.done() and answer.result():
                answer.result().hang_up()

    async def wait_for(self, key: Callable[[], Key | None]) -> Key:
        """Until that worker is here. Raises `Refusal` if it was, and has been revoked."""
        while True:
            if worker := self.workers.get(key() or ("", "")):
                member = self._member()
                if member and worker.certificate and (fault := member.revoked(worker.certificate)):
                    raise Refusal(f"its certificate {fault}")
                if worker.is_open:
                    return worker.key
            await asyncio.sleep(0.05)

    def turn_away(self, peer: str, reason: str) -> None:
        self.complaint = printable(f"A caller from {peer} was turned away: {reason}.", keep="")
        if self.complaint not in self._logged:
            self._logged.append(self.complaint)
            logging.warning("%s", self.complaint)

    def _member(self) -> Membership | None:
        return self.folder.current() if self.folder else None

    async def _receive(self, caller: Caller) -> None:
        try:
            try:
                request, reply = await self._admit(caller)
                await self._grant(caller, request, reply)
            except Refusal as refusal:
                await caller.reply(Reply(refusal=str(refusal), permanent=refusal.permanent))
            await caller.close()
        except ConnectionClosed:
            pass
        except Exception:
            logging.exception("Serving a caller from %s has failed.", caller.peer)
        finally:
            self._members.get(caller.key[0], set()).discard(caller)
            caller.hang_up()

    async def _admit(self, caller: Caller) -> tuple[Request, Reply]:
        member = self._member()
        shown = member.own.certificate.pem.decode() if member and self.role == HUB else ""
        challenge = Challenge(certificate=shown)
        await caller.send(challenge.model_dump_json())
        try:
            request = self._identify(caller, member, challenge, await caller.recv())
            if len(self._members[caller.key[0]]) >= MEMBER_CONNECTIONS and member:
                reason = f"a member may have {MEMBER_CONNECTIONS} connections at once. Close some"
                raise Refusal(reason, permanent=False)
            self._members[caller.key[0]].add(caller)
            self.door.admit(caller)
            if request.wants == "wait":
                await self._check_twin(caller.key)
                self._check_worker(caller.key)
            else:  # As at the member's end. This is before the first ping, whose limit would stay.
                caller.ping_timeout = None
        except Refusal as refusal:
            self.turn_away(caller.peer, str(refusal))
            raise
        if not (member and challenge.certificate):
            return request, Reply()
        return request, Reply(signature=member.own.sign(request.terms(challenge, "hub")).hex())

    def _identify(
        self, caller: Caller, member: Membership | None, challenge: Challenge, text: str | bytes
    ) -> Request:
        try:
            request = Request.model_validate_json(text)
            certificate = Certificate(request.certificate.encode()) if request.certificate else None
            signature = bytes.fromhex(request.signature)
        except ValueError:
            raise Refusal("the request is not one of this version of fedexec") from None
        name = (certificate.name if certificate else request.worker)[: messages.LONGEST_NAME]
        if member is None and certificate:
            raise Refusal(f"{name!r} has a certificate, and the {self.role} has none. Pass certs=")
        if member is not None:
            if trouble := member.why_unusable():
                raise Refusal(f"the {self.role}'s {trouble}", permanent=False)
            if certificate is None:
                raise Refusal(f"the certificate of {name!r} is missing. Start it with --certs")
            role = COORDINATOR if request.wants in ("call", "list") else WORKER
            fault = certificate.fault(member.own.authority, role)
            if fault := fault or member.revoked(certificate):
                raise Refusal(f"the certificate of {name!r} {fault}")
            if not certificate.has_signed(request.terms(challenge, "member"), signature):
                raise Refusal(f"whoever shows the certificate of {name!r} lacks its key")
        caller.certificate, caller.key = certificate, (name if certificate else "", request.worker)
        return request

    async def _check_twin(self, key: Key) -> None:
        """A worker that has restarted replaces its old connection. A second one may not."""
        while self.is_here(key):
            earlier = self.workers[key]
            try:
                async with asyncio.timeout(_TWIN_SECONDS):
                    await (await earlier.ping())
            except (TimeoutError, ConnectionClosed):
                earlier.hang_up()
            else:
                raise Refusal(f"another worker is here as {key[1]!r}. Stop it, or rename one")

    async def _grant(self, caller: Caller, request: Request, reply: Reply) -> None:
        match request.wants:
            case "call" | "list":
                await self._serve_coordinator(caller, request, reply)
            case "try":
                await caller.reply(reply)
            case "answer":
                await self._take_answer(caller, request.token, reply)
            case "wait":
                self._seat(caller)
                try:
                    await caller.reply(reply)
                    await caller.wait_closed()
                finally:
                    for answer in caller.rings.values():
                        if not answer.done():
                            answer.set_result(None)

    async def _take_answer(self, line: Caller, token: str, reply: Reply) -> None:
        worker = self.workers.get(line.key)  # So no other worker can answer in its place.
        answer = worker.rings.get(token) if worker else None
        if answer is None or answer.done():
            raise Refusal("the coordinator has given up its call", permanent=False)
        answer.set_result(line)
        await line.reply(reply)
        await line.wait_closed()

    def _sweep(self) -> None:
        """Connections outlive certificates."""
        if (member := self._member()) is None:
            return
        trouble = member.why_unusable()
        for caller in set().union(*self._members.values()):
            shown = caller.certificate
            if fault := shown and (trouble or member.revoked(shown) or shown.date_fault()):
                self.turn_away(caller.peer, f"{caller.key[0]!r} may not stay ({fault})")
                caller.hang_up()
