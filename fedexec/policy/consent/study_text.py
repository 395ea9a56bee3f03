"""Words a study for the site's operator, with the researcher's own words set apart."""

from __future__ import annotations

import collections
import dataclasses
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from fedexec.display import printable
from fedexec.policy.checksummed import checksum
from fedexec.policy.consent import cohort_text
from fedexec.policy.consent.description_text import CLIENT, SPLIT, render
from fedexec.policy.consent.study import APPROVED, Decision, Study
from fedexec.policy.consent.wording import WIDTH, Finding, marked, minute, one_line, section, steps
from fedexec.policy.rules import Policy

NO_NAME = "(no certificate)"
_WARNINGS = "Warnings about this site's policy and earlier decisions"
_CLAIMS = "WHAT THE RESEARCHER SAYS (nobody has checked this)"
FINGERPRINTS = "The steps' fingerprints, by which the policy and the audit log know them"


def short_title(study: Study, width: int) -> str:
    what = study.refused_statistic or "call"
    return one_line(study.title, f"(a refused {what})", width)


@dataclasses.dataclass(frozen=True)
class Reading:
    """All that is shown of a study to whoever decides on it, in a terminal or on a page.

    Attributes:
        warnings: About the site's policy and its earlier decisions.
        if_closed: What else a no would stop, and what it would not.
        fault: Why there are no `findings`.
    """

    study: Study
    findings: Sequence[Finding]
    warnings: Sequence[str]
    if_closed: Sequence[str]
    fault: str | None = None

    @property
    def digest(self) -> str:
        """Changes with anything that is shown."""
        return checksum([self.study.status, dataclasses.asdict(self)])

    @property
    def asked_by(self) -> str:
        if self.study.coordinator is None:
            return "anyone who can reach this worker, since it has no certificates"
        return f"{one_line(self.study.coordinator, '', 64)}, as its certificate proves"

    @property
    def received(self) -> str:
        address = printable(re.sub("^ipv[46]:", "", self.study.address), keep="")
        return f"{minute(self.study.time)} UTC from {address}"

    @property
    def terms(self) -> str:
        return f"{CLIENT} {SPLIT}" if self.study.fingerprints else CLIENT

    @property
    def unexplained(self) -> str | None:
        """What stands in place of the claims, if it is a refused call."""
        if self.study.refused_statistic:
            return "This was asked without a proposal, and refused. It comes with no explanation."
        if self.study.title is None:
            return (
                "This call was made without a proposal, and refused. It comes with no explanation, "
                "and may be only the first step of a longer program."
            )
        return None

    @property
    def claims(self) -> dict[str, str]:
        """The researcher's own words, each under its label."""
        study, numbers = self.study, collections.defaultdict(list)
        for number, part in enumerate((part for part in study.parts if part.is_program), 1):
            numbers[part.name].append(number)
        several = len(study.fingerprints) > 1
        names = [part.name for part in study.parts if part.name and not part.is_program]
        names += [name + f" ({steps(own)})" * several for name, own in numbers.items() if name]
        claims = {
            "Title": study.title or "",
            "Purpose": study.purpose,
            "Programs": "; ".join(names),
        }
        return {label: text for label, text in claims.items() if text.strip()}

    def __str__(self) -> str:
        study = self.study
        head = [
            f"Study {study.id}: {study.status}",
            f"Asked by {self.asked_by}",
            f"Received {self.received}",
        ]
        for decision in study.decisions or ():
            head += [decided(decision), *marked("Note", decision.note)]
        claims = [line for claim in self.claims.items() for line in marked(*claim)]
        sections = [
            head,
            [section(_WARNINGS, self.warnings)] if self.warnings else [],
            textwrap.wrap(self.unexplained, WIDTH) if self.unexplained else [_CLAIMS, *claims],
            [
                "WHAT THE WORKER FOUND IN THE PROGRAMS THEMSELVES",
                *textwrap.wrap(self.terms, WIDTH),
            ],
            *([str(finding)] for finding in self.findings),
        ]
        if study.fingerprints:
            sections.append([FINGERPRINTS, *(f"  {each}" for each in study.fingerprints)])
        if study.status != APPROVED:
            sections.append([f"To let it run: fedexec review approve {study.id}"])
        return "\n\n".join(map("\n".join, filter(None, sections)))


def findings(study: Study, descriptions: Sequence[dict[str, Any]], policy: Policy) -> list[Finding]:
    pairs = list(zip(study.parts, descriptions))
    found = [cohort_text.render(each, policy) for part, each in pairs if not part.is_program]
    programs = [description for part, description in pairs if part.is_program]
    return [*found, render(programs, policy)] if programs else found


def decided(decision: Decision, *, dated: bool = True) -> str:
    when = f" {minute(decision.time)} UTC" * dated
    until = f", until {decision.until}" if decision.until else ""
    by = printable(decision.by, keep="")
    return f"{decision.status.capitalize()}{when} by {by}{until}"
