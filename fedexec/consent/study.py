"""A study that waits at a site, and the site's decisions about it."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from fedexec.errors import ArgumentError
from fedexec.policy.rules import Policy

PENDING, APPROVED, REJECTED = "pending", "approved", "rejected"
REVOKED, EXPIRED, DAMAGED = "revoked", "expired", "damaged"
ID_LENGTH = 12
LONGEST_TITLE, LONGEST_TEXT = 200, 10_000


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def timestamp() -> str:
    return now().isoformat(timespec="milliseconds")


def checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_text(name: str, text: object, longest: int) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"{name} must be text, not a {type(text).__name__}.")
    if len(text) > longest:
        raise ArgumentError(f"{name} has {len(text):,} characters. Shorten it to {longest:,}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{name} has a character that UTF-8 cannot hold.") from None


def check_claims(title: str, purpose: str, names: Sequence[str] = ()) -> None:
    check_text("title", title, LONGEST_TITLE)
    check_text("purpose", purpose, LONGEST_TEXT)
    for name in names:
        check_text("A program's name", name, LONGEST_TITLE)
    if not title.strip():
        raise ArgumentError("title is empty. Say in a line what the study is.")


@dataclasses.dataclass(frozen=True)
class Part:
    """One stage of one program.

    Attributes:
        name: What the researcher calls its program.
        objections: From a rule to why it would refuse this, if the policy had that rule.
        statistic: The built-in statistic of which it is a step, if it is one.
        private_statistic: The same for a private sum, which counts as one only under a budget.
    """

    name: str
    fingerprint: str
    objections: dict[str, str]
    statistic: str | None
    private_statistic: str | None = None

    def statistic_under(self, policy: Policy) -> str | None:
        return self.statistic if policy.budget is None else self.private_statistic

    def is_allowed(self, policy: Policy) -> bool:
        """Whether the policy lets it run without a decision."""
        if self.fingerprint in (policy.approved or ()):
            return True
        if (statistic := self.statistic_under(policy)) and policy.statistics is not None:
            return statistic in policy.statistics
        return policy.approved is None


@dataclasses.dataclass(frozen=True)
class Decision:
    """`until` is the last day of an approval, in UTC."""

    status: str
    by: str
    time: str
    note: str = ""
    until: str | None = None


@dataclasses.dataclass(frozen=True)
class Study:
    """A proposal, or without a title, a call that was refused.

    Attributes:
        coordinator: The name in its certificate. Without certificates, all are one: None.
        clients: How many the site had at the time.
        decisions: The latest is last. None if their file is damaged.
    """

    coordinator: str | None
    address: str
    time: str
    title: str | None
    purpose: str
    clients: int
    parts: Sequence[Part]
    decisions: Sequence[Decision] | None = ()

    @property
    def digest(self) -> str:
        """Of all that is asked, but not of when, so that asking again finds the same study."""
        parts = [(part.name, part.fingerprint) for part in self.parts]
        return checksum([self.coordinator, self.title, self.purpose, parts])

    @property
    def id(self) -> str:
        return self.digest[:ID_LENGTH]

    @property
    def fingerprints(self) -> list[str]:
        return [part.fingerprint for part in self.parts]

    @property
    def latest(self) -> Decision | None:
        return self.decisions[-1] if self.decisions else None

    @property
    def status(self) -> str:
        if (latest := self.latest) is None:
            return DAMAGED if self.decisions is None else PENDING
        if latest.until is not None and now().date().isoformat() > latest.until:
            return EXPIRED
        return latest.status

    @property
    def refused_statistic(self) -> str | None:
        """The built-in statistic of which it is one step, if it is a refused call."""
        first = self.parts[0]
        return (first.statistic or first.private_statistic) if self.title is None else None

    def needs_no_decision(self, policy: Policy) -> bool:
        return all(part.is_allowed(policy) for part in self.parts)

    def objections(self, policy: Policy) -> list[str]:
        """A sentence for each reason why the policy will refuse it, even if it is approved."""
        pairs = dict.fromkeys(pair for part in self.parts for pair in part.objections.items())
        return [
            f"The rule {rule} will refuse it, approved or not: {reason}."
            for rule, reason in pairs
            if getattr(policy, rule, None)
        ]

    def covers(self, coordinator: str | None, fingerprint: str | None) -> bool:
        return coordinator == self.coordinator and fingerprint in self.fingerprints
