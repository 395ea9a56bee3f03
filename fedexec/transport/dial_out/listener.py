"""The coordinator's own switchboard, for workers that dial it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from fedexec.concurrency.threads import BackgroundLoop
from fedexec.pki.certificates import COORDINATOR
from fedexec.pki.folders import MemberFolder, Membership
from fedexec.transport.channels import addresses
from fedexec.transport.channels.endpoints import NoChannel
from fedexec.transport.dial_out.callers import Caller, Key, bind
from fedexec.transport.dial_out.lines import Line, OverLine
from fedexec.transport.dial_out.switchboard import Refusal, Switchboard


class Listener(Switchboard):
    """Has a fixed number of slots. Each belongs for good to the first worker that answers on it."""

    role = COORDINATOR

    def __init__(self, address: str, workers: int, folder: MemberFolder | None) -> None:
        super().__init__(folder)
        self.address, self._port = address, bind(*addresses.split(address))
        self.loop = BackgroundLoop("listener")
        self.slots = [Slot(self, number) for number in range(1, workers + 1)]
        self.loop.submit(self.serve(self._port))

    def close(self) -> None:
        self.loop.close()
        self._port.close()

    def _check_worker(self, key: Key) -> None:
        self._slot_for(key)

    def _seat(self, worker: Caller) -> None:
        slot = self._slot_for(worker.key)
        self.workers.pop(slot.key or worker.key, None)
        slot.key = worker.key
        super()._seat(worker)

    def _slot_for(self, key: Key) -> Slot:
        own = [slot for slot in self.slots if slot.key == key]
        free = [slot for slot in self.slots if not (slot.has_met or self.is_here(slot.key))]
        if not (own or free):
            raise Refusal(
                f"all {len(self.slots)} places are taken, and none is for {key[1]!r}. Listen "
                "again for more workers"
            )
        return (own or free)[0]


class Slot(OverLine):
    """For one worker that dials in."""

    silence = "it has not dialled in"

    def __init__(self, listener: Listener, number: int) -> None:
        super().__init__(listener.folder, listener.loop)
        self.address = f"{number} of those expected at {listener.address}"
        self.key: Key | None = None
        self._listener = listener

    def advice(self) -> str:
        advice = "Check its --join, and that it is running, with our version of fedexec."
        return f"{advice} {self._listener.complaint}".strip()

    @contextlib.asynccontextmanager
    async def _line(self, member: Membership | None) -> AsyncIterator[Line]:
        try:
            key = await self._listener.wait_for(lambda: self.key)
            async with self._listener.ring(key) as line:
                self.address = f"{key[1]}@{line.peer}"
                yield line, line.certificate
        except Refusal as refusal:
            raise NoChannel(str(refusal), permanent=refusal.permanent) from None
