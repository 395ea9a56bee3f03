"""What a site's operator does with its studies. It needs neither TensorFlow nor a live worker."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from fedexec import atomic_files
from fedexec.errors import ArgumentError, FedexecError, facts
from fedexec.policy import plan_rules
from fedexec.policy.audit import AuditLog, Entry
from fedexec.policy.consent import precedence, running
from fedexec.policy.consent import study as states
from fedexec.policy.consent.lacking import lacking
from fedexec.policy.consent.study import (
    APPROVED,
    DAMAGED,
    DECISIONS,
    PENDING,
    REJECTED,
    REVOKED,
    Decision,
    Store,
    Study,
    Unreadable,
)
from fedexec.policy.consent.study_text import Reading, findings
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import Policy, PolicyFile

LONGEST_NOTE = 2000
# So many overlapping studies are named in a warning.
_MOST_NAMED = 5
_LIST = "`fedexec review list` shows the IDs."
_REQUIRE = 'The rule "approved": [] makes it ask, and is the default without --unrestricted.'
_UNREADABLE = (
    "That study counts as not approved. If it was refused, nothing runs until it is proposed again "
    "or its files are deleted."
)
_DAMAGED = "The decisions on {} cannot be read, so it counts as not approved. Decide again."
_NO_NOTE = "No worker has noted its set-up in this folder. Start the worker again"
OTHER_WORKER = (
    "A worker with other rules or another audit log than those shown here is running on this state "
    "folder. Have it stopped or started again."
)


class Changed(FedexecError):
    """A study is no longer as it was shown."""


class Review:
    """It reads the list of studies once, so each page takes one `anew`.

    A policy or an audit log that is not given is the one that the worker last started with.
    """

    def __init__(self, state_dir: str, policy: str | None, audit_log: str | None) -> None:
        if not Path(state_dir).is_dir():
            raise ArgumentError(f"{state_dir!r} is no folder. Give the worker's --state-dir.")
        self.folder, self.store = Path(state_dir).absolute(), Store(state_dir)
        self._policy, self._audit_log = policy, audit_log

    def anew(self) -> Review:
        return Review(str(self.folder), self._policy, self._audit_log)

    @property
    def audit_log(self) -> str | None:
        return self._audit_log or self.store.worker_paths().get("audit_log")

    @functools.cached_property
    def studies(self) -> list[Study]:
        """Those that can be read, from the latest decision or arrival back."""
        return sorted(self.store.studies(), key=lambda s: (s.latest or s).time, reverse=True)

    def listed(self) -> list[Study]:
        """Those that are worth listing, in the order of their arrival."""
        return sorted(states.worth_listing(self.studies), key=lambda study: study.time)

    def study(self, study_id: str) -> Study:
        if (study := self.store.find(study_id)) is not None:
            return study
        # Named and not taken, since a decision must not fall on a study that nobody has read.
        text = study_id.strip().lower()
        near = [s.id for s in self.studies if s.id.startswith(text) or text in s.fingerprints]
        hint = f"Do you mean {' or '.join(near)}?" if text and near else _LIST
        raise ArgumentError(f"There is no study {study_id!r} here. {hint}")

    def read(self, study: Study) -> Reading:
        rules, found, fault = self.rules(), [], None
        try:
            policy = rules if isinstance(rules, Policy) else Policy()  # So nothing is promised.
            found = findings(study, self.store.descriptions(study), policy)
        except Unreadable as error:
            fault = f"{facts(error).detail} To approve it, have the researcher propose it again."
        warnings = [*self.exceptions(study), *self._if_approved(study, rules)]
        return Reading(study, found, warnings, list(self._if_closed(study, rules)), fault)

    def decide(
        self,
        study_id: str,
        verb: str,
        note: str,
        until: datetime.date | None = None,
        *,
        name: str | None = None,
        shown: str | None = None,
    ) -> Study:
        """Returns the study as it is afterwards.

        Args:
            verb: One of `DECISIONS`.
            name: What the person says that they are called. The account is recorded in any case.
            shown: The `digest` of the `Reading` on which they decided.

        Raises:
            Changed: If that has changed, other than by this same decision.
        """
        states.check_text("The note", note, LONGEST_NOTE)
        if until is not None and until < states.now().date():
            raise ArgumentError(f"The day {until} has passed. Give the approval's last day.")
        account = os.environ.get("SUDO_USER") or psutil.Process().username()
        by = f"{name} (on the page, under the account {account})" if name else account
        decision = Decision(DECISIONS[verb], by, "", note, until.isoformat() if until else None)
        self.study(study_id)  # There may be no folder to lock.
        with atomic_files.locking(self.store.folder):
            vars(self).pop("studies", None)
            study = self.study(study_id)
            if shown is not None and shown != self.read(study).digest:
                if study.latest and dataclasses.replace(study.latest, time="") == decision:
                    return study
                raise Changed(
                    "Nothing was decided, since the study, its status or the site's rules have "
                    "changed since you opened it. Read it as it is now, and then decide."
                )
            self._record(verb, study, dataclasses.replace(decision, time=self._next_time()))
            del self.studies
            return self.study(study_id)

    def rules(self) -> Policy | str:
        """The rules that are in force, with their defaults, or why they cannot be told."""
        try:
            known = self.store.worker_paths()
            if not (known or self._policy):
                return f"The site's rules are not known. {_NO_NOTE}, or give its --policy."
            closed = bool(known.get("closed"))
            path = None if known and not known["policy"] else self._policy or known.get("policy")
            return PolicyFile(path, knows_callers=True, closed=closed).current()
        except FedexecError as error:
            return f"The policy could not be checked. {error}"

    def worker(self) -> str:
        """Which one runs, as `running.find` says."""
        try:
            return running.find(self.folder, self.store.worker_paths())
        except Unreadable:
            return "unknown"

    def budget(self) -> list[str]:
        policy, ledger = self.rules(), Ledger(self.folder)
        if isinstance(policy, str) and (self._policy or self.store.worker_paths()):
            raise ArgumentError(policy)
        spending = ledger.read()
        if isinstance(policy, str) or (budget := policy.budget) is None:
            state = "No budget is known. If the site has one, give the worker's --policy."
        elif not ledger.path.exists():
            state = (
                "There is no ledger. If the site has spent nothing, make one with "
                "`fedexec review budget --start`."
            )
        else:
            spent = spending.spent_of(budget.epsilon, budget.delta)
            state = f"Spent: epsilon {spent:.4g} of {budget.epsilon:g}, at delta {budget.delta:g}"
        return [state, f"Private sums charged: {spending.sums:,}"]

    def warnings(self) -> Iterator[str]:
        """Of damaged files, and of rules under which a decision means less than it seems to."""
        for study_id in sorted(set(self.store.ids()) - {study.id for study in self.studies}):
            try:
                self.store.find(study_id)
            except Unreadable as error:
                yield f"{facts(error).detail} {_UNREADABLE}"
        yield from (_DAMAGED.format(study.id) for study in self.studies if study.status == DAMAGED)
        if self.worker() == "other":
            yield OTHER_WORKER
        if not self.store.folder.exists():
            yield "No worker with rules has used this folder. Is it the worker's --state-dir?"
        elif isinstance(policy := self.rules(), str):
            yield policy
        elif policy.approved is None:
            yield f"The worker asks for no approval, so what you have not refused runs. {_REQUIRE}"

    def exceptions(self, study: Study, most: int = _MOST_NAMED) -> list[str]:
        """The latest decisions on other studies that go against the one on this."""
        found = precedence.exceptions(study, self.studies) if study.status != PENDING else ()
        return list(itertools.islice(found, most))

    def _if_approved(self, study: Study, policy: Policy | str) -> Iterator[str]:
        if study.status == DAMAGED:
            yield _DAMAGED.format(study.id)
        if self.worker() == "other":
            yield OTHER_WORKER
        yield from lacking(self.store, study)
        may_end = study.status == PENDING or (study.latest and study.latest.until)
        if may_end and (approved := self._overlapping(study, APPROVED)):
            yield (
                f"Some or all of it is also part of {approved}, which the site has approved. A "
                "last day for this study does not end that approval."
            )
        # A new title makes a new study of the same steps.
        for status in (REJECTED, REVOKED):
            if refused := self._overlapping(study, status):
                yield (
                    f"Some or all of it is also part of {refused}, which the site has {status}. "
                    "For what they share, the later decision holds."
                )
        if isinstance(policy, str):
            yield f"{policy} So this account of the study assumes that no rule protects anyone."
            return
        is_free = not all(plan_rules.approval_needed(policy, part) for part in study.parts)
        if study.status == PENDING and is_free:
            yield "The rules let some or all of it run without approval, unless you reject it."
        if policy.coordinators is not None and study.coordinator not in policy.coordinators:
            yield "The rule coordinators will refuse it: it does not name this researcher."
        if (least := policy.min_clients) is not None and study.clients < least:
            yield (
                f"The rule min_clients will refuse its aggregates: they need {least} clients, and "
                f"the site had {study.clients} when it was asked."
            )
        yield from plan_rules.objections_to(policy, study)

    def _if_closed(self, study: Study, policy: Policy | str) -> Iterator[str]:
        if isinstance(policy, str):
            yield policy
        elif policy.approved is None:
            yield f"The worker asks for no approval, so a changed program still runs. {_REQUIRE}"
        elif any(not plan_rules.approval_needed(policy, p) for p in study.parts if p.scope):
            yield "The policy allows its methods, so this researcher can still ask other questions."
        if approved := self._overlapping(study, APPROVED):
            yield (
                f"A no to this study also stops what it shares with {approved}. To let all of an "
                "approved study run, approve it again."
            )

    def _overlapping(self, study: Study, status: str) -> str:
        others = (s for s in self.studies if s.status == status and s.id != study.id)
        ids = [other.id for other in others if other.shared_with(study)]
        more = len(ids) - _MOST_NAMED
        return ", ".join(ids[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)

    def _next_time(self) -> str:
        """The latest decision holds, so this must be the latest even if a clock was set back."""
        last = max((study.latest.time for study in self.studies if study.latest), default="")
        if (time := states.timestamp()) > last:
            return time
        later = datetime.datetime.fromisoformat(last) + datetime.timedelta(milliseconds=1)
        return later.isoformat(timespec="milliseconds")

    def _record(self, verb: str, study: Study, decision: Decision) -> None:
        if verb == "approve":
            self.store.descriptions(study)  # What cannot be read cannot be approved.
            self._log(verb, study, decision)  # First, so that no door opens unrecorded.
            self.store.decide(study, decision)
            return
        if verb == "reject" and study.status == APPROVED:
            raise ArgumentError(f"{study.id} is approved. End that with `fedexec review revoke`.")
        if verb == "revoke" and study.status in (PENDING, REJECTED):
            raise ArgumentError(f"{study.id} is {study.status}, so it has no approval to revoke.")
        self.store.decide(study, decision)  # First, so that no fault keeps a door open.
        try:
            self._log(verb, study, decision)
        except FedexecError as error:
            raise FedexecError(
                f"{study.id} is {decision.status}, but the audit log does not say so. {error}"
            ) from None

    def _log(self, event: str, study: Study, decision: Decision) -> None:
        noted, path = self.store.worker_paths(), self.audit_log
        if path is None and not noted:
            raise ArgumentError(f"No audit log is known. {_NO_NOTE}, or give its --audit-log.")
        if os.path.isfile(live := noted.get("audit_log") or ""):
            path = live  # The one that is given may have been rotated away.
        if path is None:
            return
        owner = self.store.folder.stat().st_uid
        # Root must not make a log that locks the worker out, nor write wherever the worker says.
        if owner != os.geteuid() and not (
            os.path.exists(path) and (path == self._audit_log or os.stat(path).st_uid == owner)
        ):
            raise ArgumentError(
                f"{path!r} is not a log of the worker's. Give its file as --audit-log, or run "
                "this as the worker's user."
            )
        told = {"by": decision.by, "note": decision.note, "until": decision.until}
        AuditLog(path).write(Entry(study.coordinator, "", event, study=study.id, decision=told))
