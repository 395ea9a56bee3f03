"""Words a study for the site's operator, with the researcher's own words set apart."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from fedexec.display import printable
from fedexec.policy.consent import cohort_text
from fedexec.policy.consent.description_text import quoted, render, section, steps
from fedexec.policy.consent.study import APPROVED, Decision, Study
from fedexec.policy.rules import Policy

_WIDTH = 80
NO_NAME = "(no certificate)"
_FINGERPRINTS = "The steps' fingerprints, by which the policy and the audit log know them"


def minute(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ")


def one_line(text: str | None, otherwise: str, width: int = 50) -> str:
    """Another's text, in quotes, so that it cannot pass for `otherwise` or for further columns."""
    if text is None:
        return otherwise
    text = " ".join(text.split())
    return quoted(text if len(text) <= width else f"{text[: width - 3]}...")


def short_title(study: Study, width: int) -> str:
    what = study.refused_statistic or "call"
    return one_line(study.title, f"(a refused {what})", width)


def full_text(
    study: Study, descriptions: Sequence[dict[str, Any]], warnings: Sequence[str], policy: Policy
) -> str:
    """`warnings` are about the policy and earlier decisions."""
    pairs = list(zip(study.parts, descriptions))
    programs = [description for part, description in pairs if part.is_program]
    cohorts = [description for part, description in pairs if not part.is_program]
    address = printable(re.sub("^ipv[46]:", "", study.address), keep="")
    who = (
        "anyone who can reach this worker, since it has no certificates"
        if study.coordinator is None
        else f"{one_line(study.coordinator, '', 64)}, as its certificate proves"
    )
    head = [
        f"Study {study.id}: {study.status}",
        f"Asked by {who}",
        f"Received {minute(study.time)} UTC from {address}",
        *(line for decision in study.decisions or () for line in _decided(decision)),
    ]
    sections = [
        head,
        *(
            [[section("Warnings about this site's policy and earlier decisions", warnings)]]
            if warnings
            else []
        ),
        _claims(study),
        ["WHAT THE WORKER FOUND IN THE PROGRAMS THEMSELVES"],
        *([cohort_text.render(cohort, policy)] for cohort in cohorts),
    ]
    if programs:
        sections += [
            ["Programs, which the researcher has written."] * bool(cohorts)
            + [render(programs, policy)],
            [_FINGERPRINTS, *(f"  {fingerprint}" for fingerprint in study.fingerprints)],
        ]
    if study.status != APPROVED:
        sections.append([f"To let it run: fedexec review approve {study.id}"])
    return "\n\n".join(map("\n".join, sections))


def _decided(decision: Decision) -> Iterator[str]:
    until = f", until {decision.until}" if decision.until else ""
    by = printable(decision.by, keep="")
    yield f"{decision.status.capitalize()} {minute(decision.time)} UTC by {by}{until}"
    yield from _quoted("Note", decision.note)


def _claims(study: Study) -> list[str]:
    if study.refused_statistic:
        return ["This was asked without a proposal, and refused. It comes with no explanation."]
    if study.title is None:
        return [
            "This call was made without a proposal, and refused. It comes with no explanation,",
            "and may be only the first step of a longer program.",
        ]
    numbers = collections.defaultdict(list)
    for number, part in enumerate((part for part in study.parts if part.is_program), 1):
        numbers[part.name].append(number)
    several = len(study.fingerprints) > 1
    names = [part.name for part in study.parts if part.name and not part.is_program]
    names += [name + f" ({steps(own)})" * several for name, own in numbers.items() if name]
    return [
        "WHAT THE RESEARCHER SAYS (nobody has checked this)",
        *_quoted("Title", study.title),
        *_quoted("Purpose", study.purpose),
        *_quoted("Programs", "; ".join(names)),
    ]


def _quoted(label: str, text: str) -> Iterator[str]:
    """Every line is marked, and short enough that no terminal breaks it into an unmarked one."""
    if not text.strip():
        return
    for paragraph in filter(str.strip, f"{label}: {text}".split("\n")):
        shown = printable(" ".join(paragraph.split()), keep="")
        # Outside ASCII, a character may take two columns.
        width = (_WIDTH - 4) // (1 if all(c < "\u1100" for c in shown) else 2)
        yield from (f"  > {line}" for line in textwrap.wrap(shown, width))
