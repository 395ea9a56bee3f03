"""Which decision holds where several of a researcher's studies cover the same work: the latest.

An approval that has expired yields to any other decision, and refuses if there is none. A decision
that cannot be read may have been a no, so it outweighs them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from fedexec.policy.consent.study import APPROVED, DAMAGED, EXPIRED, PENDING, Part, Study


def deciding(studies: Iterable[Study], part: Part) -> Study | None:
    """Of one researcher's studies, the one whose decision holds for a part, if any has one."""
    decided = [study for study in studies if study.status != PENDING and study.covers(part)]
    return max(decided, key=_weight, default=None)


def overruling(study: Study, studies: Sequence[Study]) -> list[Study]:
    """The others whose decisions hold for some of a study."""
    near = [other for other in studies if other.shared_with(study)]
    found = (deciding(near, part) for other in near for part in other.shared_with(study))
    return list({other.id: other for other in found if other and other.id != study.id}.values())


def exceptions(study: Study, studies: Sequence[Study]) -> Iterator[str]:
    """Says where another study's decision goes against what this one's status suggests."""
    for other in overruling(study, studies):
        if other.status != APPROVED and study.status in (APPROVED, PENDING):
            yield f"What {study.id} shares with {other.id}, which is {other.status}, does not run."
        elif other.status == APPROVED and study.status not in (APPROVED, PENDING):
            yield f"What {study.id} shares with {other.id}, which is approved, still runs."


def _weight(study: Study) -> tuple[bool, bool, str, bool]:
    time = study.latest.time if study.latest else ""
    return study.status == DAMAGED, study.status != EXPIRED, time, study.status != APPROVED
