"""Sends a study to the sites, and asks what they have decided."""

from __future__ import annotations

import functools
import math
import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fedexec.concurrency.threads import finish, interruptibly
from fedexec.coordinator.catalogue import patiently
from fedexec.coordinator.factories import RemoteExecutorFactory
from fedexec.coordinator.proposed_stages import add_programs
from fedexec.display import html_table, printable
from fedexec.errors import (
    ArgumentError,
    DeadlineExceededError,
    FedexecError,
    PolicyError,
    WorkerUnavailableError,
)
from fedexec.policy.consent.study import APPROVED, PENDING, REJECTED, check_claims
from fedexec.transport.streaming.client import StreamingConnection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Decision, Message

_LONGEST_PAUSE = 5.0
_UNREACHABLE = "The site cannot be reached, so its decision is not known."


class Proposal:
    """A study that the sites have been asked to approve, as `Federation.propose` returns it.

    A site that cannot keep proposals is left out, and named in a `RuntimeWarning`. Another says
    at once what a site could not run even if it approved.

    Attributes:
        id: What `fedexec review` calls it at every site.
        fingerprints: Of each stage of its programs, as the sites worked them out.
    """

    def __init__(
        self,
        factory: RemoteExecutorFactory,
        programs: Any,
        title: str,
        purpose: str,
        statistics: Any,
    ) -> None:
        check_claims(title, purpose)
        self.id = ""
        self.fingerprints: list[str] = []
        self._factory = factory
        self._message = Message(proposal={"title": title, "purpose": purpose})
        with factory.serving():
            proposal = self._message.proposal
            self._blobs = interruptibly(
                lambda: finish(add_programs(proposal, programs, statistics))
            )
        self._latest: dict[str, Decision] = {}
        self._started = time.monotonic()
        self._refresh(stacklevel=4)
        for name, decision in self._latest.items():
            if decision.id and decision.status == PENDING and decision.note:
                warnings.warn(f"At {name}: {_note(decision)}", RuntimeWarning, stacklevel=3)

    def status(self) -> dict[str, str]:
        """From each worker's name to "pending", "approved" or "rejected".

        A revoked approval is "rejected", and so is one that a later no has overruled. An expired
        one, or an unreachable site, is "pending". A site whose policy asks for no approval is
        "approved", unless it decides otherwise.
        """
        self._refresh()
        return self._column(_status)

    def notes(self) -> dict[str, str]:
        """From each worker's name to what the site has to say with its decision, if anything."""
        self._refresh()
        return self._column(_note)

    def wait(self, timeout: float | None = None) -> dict[str, str]:
        """Returns `status()` once every site has decided. A no is also a `RuntimeWarning`.

        Raises:
            DeadlineExceededError: If one is still pending after `timeout` seconds.
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ArgumentError(f"timeout must be a number of seconds or None, not {timeout!r}.")
        end, pause = time.monotonic() + (math.inf if timeout is None else timeout), 0.05
        self._refresh()
        while pending := [name for name, s in self._column(_status).items() if s == PENDING]:
            if (left := end - time.monotonic()) <= 0:
                notes = self._column(_note)
                raise DeadlineExceededError(
                    f"After {timeout:g} s, the study {self.id} is still pending at "
                    f"{', '.join(pending)}. It stays there for review."
                    + "".join(f" {name}: {notes[name]}" for name in pending if notes[name]),
                    worker=pending[0],
                )
            time.sleep(min(left, pause := min(1.5 * pause, _LONGEST_PAUSE)))
            self._refresh(stacklevel=None)
        for name, decision in self._latest.items():
            if decision.status == REJECTED:
                message = f"The study {self.id} will not run at {name}. {_note(decision)}"
                warnings.warn(message.strip(), RuntimeWarning, stacklevel=2)
        return self._column(_status)

    def __repr__(self) -> str:
        sites = ", ".join(f"{name} {status}" for name, status in self._column(_status).items())
        return f"<Proposal {self.id}: {sites}>"

    def _repr_html_(self) -> str:
        rows = [(self.id, name, _status(d), _note(d)) for name, d in self._latest.items()]
        return html_table(("study", "worker", "status", "note"), rows)

    def _column(self, part: Callable[[Decision], str]) -> dict[str, str]:
        return {name: part(decision) for name, decision in self._latest.items()}

    def _refresh(self, stacklevel: int | None = 3) -> None:
        if self._factory.closed:
            raise FedexecError("This federation is closed. Connect, and propose the study again.")
        catalogue = self._factory.catalogue
        catalogue.check_process()
        catalogue.recheck()
        answers = catalogue.ask(self._ask, catalogue.workers) or dict.fromkeys(
            catalogue.workers, 'rpc_mode="REQUEST_REPLY" cannot carry them'
        )
        kept = {w.name: answer for w, answer in answers.items() if isinstance(answer, Decision)}
        reasons = " ".join(
            f"{worker.name} keeps no proposals: {answer}."
            for worker, answer in answers.items()
            if isinstance(answer, str)
        )
        if not kept:
            raise PolicyError(f"No site has taken the study. {reasons}")
        if reasons and stacklevel:
            message = f"The study's status leaves out some sites. {reasons}"
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        self._agree([decision for decision in kept.values() if decision.id])
        self._latest = kept

    def _agree(self, decisions: Sequence[Decision]) -> None:
        if not self.id:
            if not decisions:
                raise WorkerUnavailableError("No site that keeps proposals can be reached.")
            self.id = printable(decisions[0].id, keep="")
            self.fingerprints = [printable(each, keep="") for each in decisions[0].fingerprints]
        if any(decision.id != self.id for decision in decisions):
            raise FedexecError(
                "The sites work out different IDs for this study. Check with `fedexec status` "
                "that they run one version of fedexec."
            )

    def _ask(self, worker: StreamingConnection) -> Decision | str:
        """A site's decision, or why it can make none. One that lacks the study is sent it."""
        request = functools.partial(self._request, worker)
        try:
            return request() if self.id else patiently(worker, request, self._started)
        except WorkerUnavailableError:
            return Decision(note=_UNREACHABLE)

    def _request(self, worker: StreamingConnection) -> Decision | str:
        conversation = worker.conversation()
        if not conversation.hello.keeps_proposals:
            return "its worker needs --state-dir"
        if self.id:
            question = Message(decision={"id": self.id})
            if (known := conversation.request(question, (), Traffic()).message.decision).id:
                return known
        own = Message(proposal=self._message.proposal)  # Each request writes its ID into it.
        return conversation.request(own, self._blobs, Traffic()).message.decision


def _status(decision: Decision) -> str:
    return decision.status if decision.status in (APPROVED, REJECTED) else PENDING


def _note(decision: Decision) -> str:
    return printable(decision.note, keep="")
