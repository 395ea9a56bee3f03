"""Fills the templates. Their words about studies are those of `fedexec review`'s commands."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources
import math
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from fedexec import atomic_files
from fedexec._version import __version__
from fedexec.display import printable
from fedexec.errors import ArgumentError, FedexecError
from fedexec.policy.consent import description_text, study_text, wording
from fedexec.policy.consent import study as states
from fedexec.policy.consent.activity import Activity, LogReader
from fedexec.policy.consent.activity_text import Teller
from fedexec.policy.consent.review import LONGEST_NOTE, Review
from fedexec.policy.consent.study import APPROVED, DAMAGED, EXPIRED, PENDING, Study
from fedexec.policy.consent.study_text import NO_NAME
from fedexec.review_page.site_text import describe_site

LONGEST_NAME = 100
_ROWS = 25
_NO_STUDY = "none"
_GROUPS = {PENDING: "waiting", DAMAGED: "waiting", APPROVED: "approved"}
_OFFERED = {
    PENDING: ("approve", "reject"),
    DAMAGED: ("approve", "reject"),
    APPROVED: ("revoke", "approve"),
    EXPIRED: ("approve", "revoke"),
}
# It stands in each page, so that a report is one file and nothing more is ever fetched.
_STYLE = (importlib.resources.files(__package__) / "templates/style.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
CONTENT_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; form-action 'self'; "
    "base-uri 'none'"
)
Query = Mapping[str, str]


class _Page(NamedTuple):
    """Some of a long list's rows, and the links to the others."""

    rows: Sequence[Any]
    total: int
    number: int
    last: int
    link: str

    @classmethod
    def of(cls, rows: Sequence[Any], query: Query, key: str) -> _Page:
        last, asked = max(1, math.ceil(len(rows) / _ROWS)), query.get(key, "")[:9]
        number = min(max(1, int(asked)), last) if asked.isdecimal() else 1
        kept = [(name, text) for name, text in query.items() if text and name != key]
        link = "?" + urllib.parse.urlencode([*kept, (key, "")])
        return cls(rows[(number - 1) * _ROWS : number * _ROWS], len(rows), number, last, link)


def _nested(lines: Sequence[str]) -> list[tuple[str, list[Any]]]:
    """From a `Finding`'s lines to each one's text and the lines below it."""
    levels: list[list[Any]] = [[]]
    for line in lines:
        text = line.lstrip("\t")
        del levels[1 + len(line) - len(text) :]
        levels.append([])
        levels[-2].append((text, levels[-1]))
    return levels[0]


def _spelled_out(value: Any) -> Any:
    """Escaping leaves the characters that reorder or hide text."""
    return printable(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_spelled_out,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    minute=wording.minute,
    paragraphs=wording.paragraphs,
    decided=study_text.decided,
    counted=wording.counted,
    nested=_nested,
)
_TEMPLATES.globals.update(
    style=_STYLE,
    content_policy=CONTENT_POLICY,
    client=description_text.CLIENT,
    short_title=study_text.short_title,
    fingerprints_heading=study_text.FINGERPRINTS,
    no_name=NO_NAME,
    no_study=_NO_STUDY,
)


def render(name: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def studies(review: Review, query: Query) -> str:
    groups: dict[str, list[Study]] = {"waiting": [], "approved": [], "ended": []}
    for each in states.worth_listing(review.studies):
        groups[_GROUPS.get(each.status, "ended")].append(each)
    paged = {name: _Page.of(group, query, name) for name, group in groups.items()}
    return render("studies", review=review, warnings=list(review.warnings()), **paged)


def study(
    review: Review, study: Study, form: Mapping[str, Any], *, done: bool = False, error: str = ""
) -> str:
    """`form` has the `form_token`, and whatever has been typed."""
    reading = review.read(study)
    verbs = _OFFERED.get(study.status, ("approve",))
    offered = [verb for verb in verbs if verb != "approve" or not reading.fault]
    # Or approving it again would lift its last day unnoticed.
    until = study.latest.until if study.latest and study.status == APPROVED else None
    return render(
        "study",
        reading=reading,
        offered=offered,
        form={"name": "", "note": "", **form, "until": form.get("until") or until or ""},
        done=done,
        error=error,
        longest={"name": LONGEST_NAME, "note": LONGEST_NOTE},
    )


def activity(review: Review, log: LogReader, query: Query) -> str:
    happened, teller = _happened(review, log), Teller(review)
    chosen = {name: query.get(name, "") for name in ("study", "researcher", "from", "to")}
    items, error = happened.items, ""
    people = {item.coordinator or NO_NAME for item in items} | {chosen["researcher"]}
    if chosen["study"]:
        wanted = None if chosen["study"] == _NO_STUDY else chosen["study"]
        items = [item for item in items if teller.study_of(item) == wanted]
    if chosen["researcher"]:
        items = [item for item in items if (item.coordinator or NO_NAME) == chosen["researcher"]]
    try:
        if chosen["from"]:
            first = states.day(chosen["from"]).isoformat()
            items = [item for item in items if item.last[:10] >= first]
        if chosen["to"]:
            last = states.day(chosen["to"]).isoformat()
            items = [item for item in items if item.first[:10] <= last]
    except ArgumentError as mistake:
        items, error = [], str(mistake)
    page = _Page.of(items[::-1], query, "page")
    return render(
        "activity",
        activity=happened,
        chosen=chosen,
        error=error,
        studies=review.studies,
        people=sorted(people - {""}),
        page=page,
        told=map(teller.tell, page.rows),
    )


def report(review: Review, log: LogReader, study: Study | None) -> tuple[Iterator[str], list[str]]:
    """Returns its text, which is made as it is taken, and what it warns of."""
    happened, teller = _happened(review, log), Teller(review)
    asked = collections.defaultdict(list)
    for item in happened.items:
        asked[teller.study_of(item)].append(item)
    chosen = review.listed()
    known = {each.id for each in chosen}
    others = [item for item in happened.items if teller.study_of(item) not in known]
    if study:  # What ran without an approval belongs to no study, though it may be like this one.
        chosen = [study]
        others = [i for i in others if i.coordinator == study.coordinator and i.ran_unapproved]
    warnings = [*happened.warnings, *(() if study else review.warnings())]
    text = _TEMPLATES.get_template("report.html").stream(
        study=study,
        studies=chosen,
        review=review,
        asked=asked,
        others=others,
        tell=lambda items: map(teller.tell, items),
        activity=happened,
        warnings=warnings,
        site=describe_site(review, stays_here=False),
        made=states.timestamp(),
        version=__version__,
    )
    text.enable_buffering(100)
    return text, warnings


def write_report(review: Review, study_id: str | None, out: Path) -> list[str]:
    """Returns what it warns of."""
    if out.suffix.lower() not in (".html", ".htm"):  # It would replace any file, even the log.
        raise ArgumentError(f"The report is HTML, so give --out a name such as {out.stem}.html.")
    study = None if study_id is None else review.study(study_id)
    text, warnings = report(review, LogReader(), study)
    try:
        with atomic_files.replacing(out, locked=False) as file:
            file.writelines(part.encode() for part in text)
    except OSError as error:
        raise ArgumentError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    return warnings


def _happened(review: Review, log: LogReader) -> Activity:
    try:
        return log.read(review.audit_log)
    except FedexecError as error:
        return Activity([], [str(error)])
