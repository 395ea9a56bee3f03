"""A switchboard that coordinators dial too. It splices their lines to the workers'."""

from __future__ import annotations

import asyncio
import collections
import functools
import ssl

from absl import logging

from fedexec.monitoring import Monitor
from fedexec.pki.certificates import CERTIFICATE_FILE, HUB, KEY_FILE
from fedexec.pki.folders import Credentials, MemberFolder
from fedexec.transport.dial_out.callers import Caller, Key
from fedexec.transport.dial_out.messages import Reply, Request
from fedexec.transport.dial_out.splice import splice
from fedexec.transport.dial_out.switchboard import Refusal, Switchboard

# So that one researcher cannot take all of a worker's lines.
PAIR_LINES = 32
_ABSENT_SECONDS = 1.0


class Hub(Switchboard):
    role = HUB
    folder: MemberFolder

    def __init__(self, folder: MemberFolder, monitor: Monitor) -> None:
        super().__init__(folder)
        # How many are open or being opened, by coordinator and worker.
        self._lines: collections.Counter[Key] = collections.Counter()
        self._relayed = monitor.counter("hub_relayed_bytes", "Bytes that have been passed on")
        self._refused = monitor.counter("hub_refused", "Callers that were turned away")
        monitor.watch("hub_workers", "Workers that have joined", lambda: len(self.names()))
        monitor.watch("hub_lines", "Coordinators' connections to workers", self._lines.total)
        monitor.watch("hub_strangers", "Callers yet to prove themselves", self.door.count_strangers)
        self._outer_tls()  # A folder that will not do for TLS stops the hub at once.

    def names(self) -> list[str]:
        return sorted(key[1] for key in list(self.workers) if self.is_here(key))

    def turn_away(self, peer: str, reason: str) -> None:
        self._refused.inc()
        super().turn_away(peer, reason)

    def _outer_tls(self) -> ssl.SSLContext:
        return _context(self.folder.current().own)

    def _check_worker(self, key: Key) -> None:
        if key[0] != key[1]:
            raise Refusal(
                f"a worker with the certificate of {key[0]!r} cannot be called {key[1]!r}. "
                "Drop its --name"
            )

    def _seat(self, worker: Caller) -> None:
        logging.info("The worker %r has joined from %s.", worker.key[1], worker.peer)
        super()._seat(worker)

    async def _serve_coordinator(self, caller: Caller, request: Request, reply: Reply) -> None:
        if request.wants == "list":
            await caller.reply(reply.replace(workers=self.names()))
            return
        key = await self._find(request.worker)
        if self._lines[caller.key] >= PAIR_LINES:
            reason = f"a coordinator may have {PAIR_LINES} connections to a worker. Close some"
            raise Refusal(reason, permanent=False)
        self._lines[caller.key] += 1
        try:
            async with self.ring(key) as line:
                assert line.certificate is not None
                logging.info("The coordinator %r is connected to %r.", *caller.key)
                await caller.reply(reply.replace(certificate=line.certificate.pem.decode()))
                await splice(caller, line, self._relayed.inc)
                caller.hang_up()
        finally:
            self._lines[caller.key] -= 1

    async def _find(self, name: str) -> Key:
        try:
            return await asyncio.wait_for(self.wait_for(lambda: (name, name)), _ABSENT_SECONDS)
        except TimeoutError:
            here = ", ".join(self.names()[:20]) or "none"
            reason = f"no worker of that name has joined it (those that have: {here})"
            raise Refusal(reason, permanent=False) from None


@functools.lru_cache(maxsize=1)
def _context(own: Credentials) -> ssl.SSLContext:
    """The files are read only just after they were found to fit together."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own.folder / CERTIFICATE_FILE, own.folder / KEY_FILE)
    return context
