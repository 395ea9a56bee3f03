"""What a site's operator does with its studies. It needs neither TensorFlow nor a live worker."""

from __future__ import annotations

import dataclasses
import datetime
import os
from pathlib import Path

import psutil

from fedexec.consent import study as states
from fedexec.consent.store import Store
from fedexec.consent.study import Decision, Study
from fedexec.errors import ArgumentError, FedexecError
from fedexec.policy.audit import AuditLog, Entry
from fedexec.policy.rules import Policy, PolicyFile

_LONGEST_NOTE = 2000
_LIST = "`fedexec review list` shows the IDs."
REQUIRE = 'Put "approved": [] into the policy, so that nothing runs without approval.'


class Review:
    """A policy or an audit log that is not given is the one that the worker last started with."""

    def __init__(self, state_dir: str, policy: str | None, audit_log: str | None) -> None:
        if not Path(state_dir).is_dir():
            raise ArgumentError(f"{state_dir!r} is no folder. Give the worker's --state-dir.")
        self.store = Store(state_dir)
        self._policy, self._audit_log = policy, audit_log

    @property
    def audit_log(self) -> str | None:
        return self._audit_log or self.store.worker_paths().get("audit_log")

    def study(self, study_id: str) -> Study:
        if (study := self.store.find(study_id)) is not None:
            return study
        # Named and not taken, since a decision must not fall on a study that nobody has read.
        text = study_id.strip().lower()
        near = [
            s.id for s in self.store.studies() if s.id.startswith(text) or text in s.fingerprints
        ]
        hint = f"Do you mean {' or '.join(near)}?" if text and near else _LIST
        raise ArgumentError(f"There is no study {study_id!r} here. {hint}")

    def approve(self, study: Study, note: str, until: datetime.date | None) -> None:
        if until is not None and until < states.now().date():
            raise ArgumentError(f"--until {until} has passed. Give the approval's last day.")
        self.store.descriptions(study)  # What cannot be read cannot be approved.
        decision = _decision(states.APPROVED, note, until)
        self._log("approve", study, decision)  # First, so that no door opens unrecorded.
        self.store.decide(study, decision)

    def reject(self, study: Study, note: str) -> None:
        if study.status == states.APPROVED:
            raise ArgumentError(f"{study.id} is approved. End that with `fedexec review revoke`.")
        self._close("reject", study, _decision(states.REJECTED, note))

    def revoke(self, study: Study, note: str) -> None:
        if study.status in (states.PENDING, states.REJECTED):
            raise ArgumentError(f"{study.id} is {study.status}, so it has no approval to revoke.")
        self._close("revoke", study, _decision(states.REVOKED, note))

    def rules(self) -> Policy | str:
        """The policy, or why it cannot be relied on."""
        try:
            known = self.store.worker_paths()
            if known and not known["policy"]:
                return f"The worker was started without --policy, so it runs anything. {REQUIRE}"
            return PolicyFile(self._policy or known.get("policy"), knows_callers=True).current()
        except FedexecError as error:
            return f"The policy could not be checked. {error}"

    def _close(self, event: str, study: Study, decision: Decision) -> None:
        self.store.decide(study, decision)  # First, so that no fault keeps a door open.
        try:
            self._log(event, study, decision)
        except FedexecError as error:
            raise FedexecError(
                f"{study.id} is {decision.status}, but the audit log does not say so. {error}"
            ) from None

    def _log(self, event: str, study: Study, decision: Decision) -> None:
        if (path := self.audit_log) is None:
            return
        owner = self.store.folder.stat().st_uid
        # Root must not make a log that locks the worker out, nor write wherever the worker says.
        if owner != os.geteuid() and not (
            os.path.exists(path) and (self._audit_log or os.stat(path).st_uid == owner)
        ):
            raise ArgumentError(
                f"{path!r} is not a log of the worker's. Give its file as --audit-log, or run "
                "this as the worker's user."
            )
        fields = dataclasses.asdict(decision)
        told = {name: fields[name] for name in ("by", "note", "until")}
        AuditLog(path).write(Entry(study.coordinator, "", event, study=study.id, decision=told))


def _decision(status: str, note: str, until: datetime.date | None = None) -> Decision:
    states.check_text("--note", note, _LONGEST_NOTE)
    by = os.environ.get("SUDO_USER") or psutil.Process().username()
    return Decision(status, by, states.timestamp(), note, until.isoformat() if until else None)
