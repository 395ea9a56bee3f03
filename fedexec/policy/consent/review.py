"""What a site's operator does with its studies. It needs neither TensorFlow nor a live worker."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from fedexec.errors import ArgumentError, FedexecError
from fedexec.policy import audit, plan_rules
from fedexec.policy.audit import AuditLog, Entry
from fedexec.policy.consent import precedence
from fedexec.policy.consent import study as states
from fedexec.policy.consent.study import (
    APPROVED,
    PENDING,
    REJECTED,
    REVOKED,
    Decision,
    Store,
    Study,
)
from fedexec.policy.rules import Policy, PolicyFile

_LONGEST_NOTE = 2000
_LIST = "`fedexec review list` shows the IDs."
_REQUIRE = 'The rule "approved": [] makes it ask, and is the default without --unrestricted.'
DECISIONS = ("approve", "reject", "revoke")
_TEXTS = ("coordinator", "fingerprint", "study", "statistic", "request", "question", "asked")
_WITHHELD = {
    "small_cell": "the counts of small cells",
    "small_group": "the people of a small group",
    "few_outcomes": "a group in which only a few had, or lacked, the outcome",
    "stands_out": "people who stood out",
    "outweighs": "people whose weights outweighed the rest",
    "near_answer": "people by whom two figures would have differed",
    "many_terms": "everyone, since the model had too many terms",
    "grouped": "single values and times, which were grouped",
    "concentrated": "a step whose weight lay on a few people",
}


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
        decision = self._decision(states.APPROVED, note, until)
        self._log("approve", study, decision)  # First, so that no door opens unrecorded.
        self.store.decide(study, decision)

    def reject(self, study: Study, note: str) -> None:
        if study.status == states.APPROVED:
            raise ArgumentError(f"{study.id} is approved. End that with `fedexec review revoke`.")
        self._close("reject", study, self._decision(states.REJECTED, note))

    def revoke(self, study: Study, note: str) -> None:
        if study.status in (states.PENDING, states.REJECTED):
            raise ArgumentError(f"{study.id} is {study.status}, so it has no approval to revoke.")
        self._close("revoke", study, self._decision(states.REVOKED, note))

    def rules(self) -> Policy | str:
        """The rules that are in force, with their defaults, or why they cannot be told."""
        try:
            known = self.store.worker_paths()
            closed = bool(known.get("closed"))
            path = None if known and not known["policy"] else self._policy or known.get("policy")
            return PolicyFile(path, knows_callers=True, closed=closed).current()
        except FedexecError as error:
            return f"The policy could not be checked. {error}"

    def _decision(self, status: str, note: str, until: datetime.date | None = None) -> Decision:
        states.check_text("--note", note, _LONGEST_NOTE)
        by = os.environ.get("SUDO_USER") or psutil.Process().username()
        # The latest decision holds, so this must be the latest even if a clock was set back.
        last = max((s.latest.time for s in self.store.studies() if s.latest), default="")
        if (time := states.timestamp()) <= last:
            later = datetime.datetime.fromisoformat(last) + datetime.timedelta(milliseconds=1)
            time = later.isoformat(timespec="milliseconds")
        return Decision(status, by, time, note, until.isoformat() if until else None)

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


def warnings_of_site(review: Review) -> Iterator[str]:
    if not review.store.folder.exists():
        yield "No worker with rules has used this folder. Is it the worker's --state-dir?"
    elif isinstance(policy := review.rules(), str):
        yield policy
    elif policy.approved is None:
        yield f"The worker asks for no approval, so what you have not refused runs. {_REQUIRE}"
    studies = list(review.store.studies())
    refused = [study for study in studies if study.status in (REJECTED, REVOKED)]
    for study in studies:
        if study.status == APPROVED and any(map(study.shared_with, refused)):
            yield from precedence.exceptions(study, studies)


def warnings_if_approved(review: Review, study: Study) -> Iterator[str]:
    for other in review.store.studies():
        # A new title makes a new study of the same steps.
        if (
            other.status in (REJECTED, REVOKED)
            and other.id != study.id
            and other.shared_with(study)
        ):
            yield (
                f"Some or all of it is also part of {other.id}, which was {other.status}. For what "
                "they share, the later decision holds."
            )
    if isinstance(policy := review.rules(), str):
        yield policy
        return
    if study.status == PENDING and not all(
        plan_rules.approval_needed(policy, p) for p in study.parts
    ):
        yield "The site's rules let some or all of it run without approval, unless you reject it."
    if policy.coordinators is not None and study.coordinator not in policy.coordinators:
        yield "The rule coordinators will refuse it: it does not name this researcher."
    if (least := policy.min_clients) is not None and study.clients < least:
        yield (
            f"The rule min_clients will refuse its aggregates: they need {least} clients, and "
            f"the site had {study.clients} when it was asked."
        )
    yield from plan_rules.objections_to(policy, study)


def warnings_if_closed(review: Review, study: Study) -> Iterator[str]:
    """What else a no to this study stops, and what it does not."""
    if isinstance(policy := review.rules(), str):
        yield policy
    elif policy.approved is None:
        yield f"The worker asks for no approval, so a changed program still runs. {_REQUIRE}"
    elif any(not plan_rules.approval_needed(policy, part) for part in study.parts if part.scope):
        yield "The policy allows its methods, so this researcher can still ask other questions."
    for other in review.store.studies():
        if other.status == APPROVED and other.id != study.id and other.shared_with(study):
            yield (
                f"This also stops what it shares with {other.id}. To let all of that study run: "
                f"fedexec review approve {other.id}"
            )


@dataclasses.dataclass
class Usage:
    """`outcomes` counts calls, and a question once, by its last step.

    What began and has no end in the log is "unfinished".
    """

    first: str
    last: str
    outcomes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    bytes_sent: int = 0


@dataclasses.dataclass
class Asked:
    """One question, with the `outcome` of its last step, and what was withheld from any."""

    time: str
    coordinator: str | None
    words: str
    outcome: str = "unfinished"
    bytes_sent: int = 0
    withheld: list[str] = dataclasses.field(default_factory=list)


class AuditSummary:
    """Reads a log a line at a time. Raises `ArgumentError` if it cannot be opened.

    Attributes:
        usage: By coordinator and by what was run: a study's ID, a statistic, or a fingerprint.
        questions: Those of the study or the statistic `questions_of`, by their `request`.
        decisions: The lines of approvals, rejections and revocations.
        unreadable: How many lines are cut off, damaged or of another version.
    """

    def __init__(
        self, path: str, studies: Iterable[Study], questions_of: str | None = None
    ) -> None:
        self.questions: dict[str, Asked] = {}
        self._questions_of = questions_of
        self.usage: dict[tuple[str | None, str], Usage] = {}
        self.decisions: list[dict[str, Any]] = []
        self.unreadable = 0
        # A call that a bare fingerprint let in, or another rule refused, names no study.
        self._owners = {(s.coordinator, each): s.id for s in studies for each in s.fingerprints}
        self._begun: dict[str, Usage] = {}
        self._last_steps: dict[str, tuple[Usage, str]] = {}
        try:
            with open(path, "rb") as log:
                for text in log:
                    if (line := _parsed(text)) is None:
                        self.unreadable += 1
                    else:
                        self._add(line)
        except OSError as error:
            raise ArgumentError(f"Cannot read the audit log {path}: {error.strerror}.") from None
        for usage, outcome in self._last_steps.values():
            usage.outcomes[outcome] += 1
        for usage in self._begun.values():
            usage.outcomes["unfinished"] += 1

    def _add(self, line: dict[str, Any]) -> None:
        if line["event"] in DECISIONS:
            self.decisions.append(line)
        elif line["event"] in ("start", "question"):
            self._begun[line["request"]] = self._usage_of(line)
            if line["question"] and self._questions_of == (line["study"] or line["statistic"]):
                words = line["time"], line["coordinator"], line["question"]
                self.questions[line["request"]] = Asked(*words)
        elif line["event"] == "call":
            self._begun.pop(line["request"], None)
            usage = self._usage_of(line)
            if line["asked"]:
                self._last_steps[line["asked"]] = usage, line["outcome"]
            else:
                usage.outcomes[line["outcome"]] += 1
            usage.bytes_sent += line["bytes_sent"]
            if asked := self.questions.get(line["asked"]):
                asked.outcome = line["outcome"]
                asked.bytes_sent += line["bytes_sent"]
                told = [_WITHHELD.get(reason, reason) for reason in line.get("withheld", ())]
                asked.withheld += [words for words in told if words not in asked.withheld]
        elif line["event"] == "proposal" and line["study"]:
            self._usage_of(line)

    def _usage_of(self, line: dict[str, Any]) -> Usage:
        who, fingerprint = line["coordinator"], line["fingerprint"]
        what = line["study"] or line["statistic"] or self._owners.get((who, fingerprint))
        key = who, what or (fingerprint[:15] if fingerprint else "unknown")
        usage = self.usage.setdefault(key, Usage(line["time"], line["time"]))
        usage.last = line["time"]
        return usage


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = {**dict.fromkeys(_TEXTS), **json.loads(text)}
        texts = [line["time"], line["event"], line["outcome"], *(line[n] or "" for n in _TEXTS)]
        texts += line.get("withheld", ())
        if line["event"] in DECISIONS:
            texts += [line["decision"][name] or "" for name in ("by", "note", "until")]
        fits = all(isinstance(each, str) for each in texts) and type(line["bytes_sent"]) is int
        return line if fits and line["version"] == audit.VERSION else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
