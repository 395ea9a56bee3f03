"""Words a site's activity: what was asked, what left, and what was withheld or refused."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

from fedexec.policy.consent import description_text
from fedexec.policy.consent.activity import CALL, UNFINISHED, Item
from fedexec.policy.consent.review import Review
from fedexec.policy.consent.study import Study, Unreadable
from fedexec.policy.consent.study_text import decided
from fedexec.policy.consent.wording import one_line

# For each method or kind of request: what it is, and what leaves when it is answered.
_REQUESTS = {
    "describe": ("A summary of columns", "Counts, means, spreads or quartiles."),
    "histogram": ("A histogram", "A count for each bin."),
    "glm": ("A regression", "Sums over people, from which a model is fitted or tested."),
    "cox": ("A survival regression", "Sums over people, from which a model is fitted or tested."),
    "kaplan_meier": ("A survival curve", "Times, and how many had the event or left at each."),
    "log_rank": ("A comparison of survival", "Counts of events and of people at risk."),
    "features": ("The scales of a model's inputs", "Counts, means and spreads."),
    "catalogue": ("The list of clients", "The clients' IDs."),
    "schema": ("The list of columns", "The columns' names, types and levels."),
    "budget": ("The state of the privacy budget", "Its size, and how much is spent."),
    "keys": ("The start of a secure sum", "A public key."),
    "proposal": ("A proposal", "The study's status."),
    "decision": ("The status of a study", "The study's status."),
    "connect": ("A connection", "The worker's name."),
}
_WITHHELD = {
    "everyone": "everyone",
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
_REFUSED = {
    "approved": "no approval covered it",
    "statistics": "its method needs an approval, and none covered it",
    "coordinators": "the site does not admit this researcher",
    "aggregates_only": "it asked for values that are not combined over clients",
    "min_people": "it could have told of too few people",
    "min_clients": "it rested on too few clients",
    "min_secure_workers": "too few sites took part in its secure sum",
    "budget": "the privacy budget did not allow it",
}
_NO_RULE = "a limit, a certificate or a setting of the worker did not allow it"
_ENDINGS = {
    "failed": "Failed: the researcher got an error message",
    "cancelled": "Cancelled before it was answered",
    UNFINISHED: "Unfinished: it is still running, or the worker ended first",
}


class Told(NamedTuple):
    """An item in words.

    Attributes:
        details: The question, or what the program reads and keeps.
        left: What left the site.
        held: What was withheld, or why there was no answer.
    """

    item: Item
    study: Study | None
    what: str
    details: list[str]
    left: list[str]
    held: list[str]


class Teller:
    def __init__(self, review: Review) -> None:
        self._store = review.store
        self._studies = {study.id: study for study in review.studies}
        # A call that a bare fingerprint let in, or another rule refused, names no study.
        self._owners = {
            (study.coordinator, each): study
            for study in sorted(review.studies, key=lambda study: study.time, reverse=True)
            for each in study.fingerprints
        }
        self._program = functools.cache(self._read_program)

    def study_of(self, item: Item) -> str | None:
        """What ran before a study came is none of its doing."""
        owner = None if item.study or item.statistic else self._owner(item)
        return owner.id if owner and owner.time <= item.first else item.study

    def _owner(self, item: Item) -> Study | None:
        """The first study that had its program."""
        return self._owners.get((item.coordinator, item.fingerprint or ""))

    def tell(self, item: Item) -> Told:
        study = self._studies.get(self.study_of(item) or "")
        if item.decision is not None:
            return Told(item, study, decided(item.decision, dated=False), [], [], [])
        if item.event == CALL and item.statistic is None:
            known = study or self._owner(item)
            what, details, left = self._program(known.id if known else None, item.fingerprint)
        else:
            what, leaves = _REQUESTS.get(item.statistic or item.event, ("A request", "Its answer."))
            details, left = [item.words] if item.words else [], [leaves]
            if item.has_noise:
                left.append("Noise was added first.")
            elif not item.rests_on_people:
                left = ["No figures, other than roughly how many were withheld."]
        if item.ran_unapproved:
            details = [*details, "The site's rules let it run without an approval."]
        held = [f"Withheld: {_WITHHELD.get(reason, reason)}" for reason in item.withheld]
        if item.outcome == "refused" or item.rule:
            how = "Refused" if item.outcome == "refused" else "Refused in part"
            held.append(f"{how}: {_REFUSED.get(item.rule or '', _NO_RULE)}")
        if item.outcome not in ("ok", "refused"):
            held.append(_ENDINGS.get(item.outcome, item.outcome))
        if item.outcome != "ok" and item.bytes_sent:
            left = [*left, "Only its first steps were answered."]
        return Told(item, study, what, details, left if item.bytes_sent else [], held)

    def _read_program(
        self, study_id: str | None, fingerprint: str | None
    ) -> tuple[str, list[str], list[str]]:
        """What it is, what it does, and what leaves."""
        study, unknown = self._studies.get(study_id or ""), ["The program's result."]
        with contextlib.suppress(Unreadable):  # The study's own page says so.
            for part, found in zip(study.parts, self._store.descriptions(study)) if study else ():
                if part.fingerprint == fingerprint:
                    does, leaves = description_text.briefly(found)
                    named = f" that the researcher calls {one_line(part.name, '')}"
                    return "A program" + named * bool(part.name), does, leaves or unknown
        return "A program that no study here describes", [*filter(None, [fingerprint])], unknown
