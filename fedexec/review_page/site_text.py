"""Words a site's own set-up, from the files that its worker last started with."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedexec.data.data_options import person_column
from fedexec.data.dictionary import Dictionary
from fedexec.errors import FedexecError
from fedexec.operator_file import OperatorFile
from fedexec.pki.certificates import WORKER
from fedexec.pki.folders import MemberFolder
from fedexec.policy.consent.cohort_text import kind_of_column
from fedexec.policy.consent.review import OTHER_WORKER, Review
from fedexec.policy.consent.wording import counted, listed, quoted
from fedexec.policy.rules import SECURE_WORKERS, Policy
from fedexec.worker.worker_options import LENIENT_FLAGS, WorkerOptions

_NOT_RUNNING = {
    "other": OTHER_WORKER,
    "none": "The worker is not running, so no study can run and no proposal can arrive. Ask "
    "whoever looks after it to start it. Your decisions hold from its next start.",
    "unknown": "Whether the worker is running cannot be told. Ask whoever looks after it.",
}
_NOT_NOTED = "This is not known until the worker has been started again, with this state folder."
_EPSILON = (
    "Epsilon bounds what all answers together can tell of one person: the less, the better. The "
    "worker refuses what would overspend it, and everything while it has no ledger to count in."
)
_TABLES = "Tables and columns"


@dataclasses.dataclass
class Section:
    """`lines` are as a `Finding`'s."""

    lines: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SiteText:
    """`name` is that of its certificate."""

    name: str | None
    sections: dict[str, Section]

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[Section]:
        """A file that cannot be used spoils only its own."""
        section = self.sections.setdefault(title, Section())
        try:
            yield section
        except FedexecError as error:
            section.warnings.append(f"{error} Ask whoever runs the worker to mend that.")


def describe_site(review: Review, *, stays_here: bool) -> SiteText:
    """What may leave the site gets no names from a file: they can still be a row's cells."""
    text, paths, policy = SiteText(None, {}), {}, review.rules()
    with text.section("The worker") as section:
        if warning := _NOT_RUNNING.get(review.worker()):
            section.warnings.append(warning)
        else:
            section.lines.append("The worker is running.")
        paths = review.store.worker_paths()
        if paths and review.audit_log is None:
            section.warnings.append("It keeps no audit log. Ask for it to have an --audit-log.")
    noted = paths.get("site", {})
    with text.section("Rules") as section:
        if isinstance(policy, str):
            raise FedexecError(policy)
        if not paths:
            section.warnings.append(_NOT_NOTED)
        else:
            for name, protects, words in _rules(policy, noted):
                (section.lines if protects else section.warnings).append(f"{words} ({name}).")
            columns = " and the columns below" * bool(noted.get("dictionaries"))
            section.lines.append(
                f"Without any approval, a researcher sees the clients' IDs{columns}."
            )
    with text.section(_TABLES) as section:
        if not noted:
            section.warnings.append(_NOT_NOTED)
        elif not noted["dictionaries"]:
            section.lines += _without_dictionary(noted["columns"] * stays_here, noted["person"])
    for path in noted.get("dictionaries", ()):
        with text.section(_TABLES) as section:
            dictionary = OperatorFile(path, Dictionary.parse, "dictionary", "").current()
            section.lines += _table(dictionary, noted["person"])
    with text.section("Privacy budget") as section:
        if isinstance(policy, str):
            section.warnings.append("It cannot be told without the rules.")
        elif policy.budget is None:
            section.lines.append("This site has none, so no rule limits how often a study asks.")
        else:
            section.lines += [*review.budget(), _EPSILON]
    with text.section("Certificate") as section:
        if noted.get("certs"):
            own = MemberFolder(noted["certs"], WORKER).current().own
            text.name = own.certificate.name
            section.lines.append(
                f"It is for {quoted(text.name)}, and expires on {own.ends.date()}."
            )
            section.warnings += filter(None, [own.expiry_warning()])
        else:
            without = "The worker has none, so an approval holds for anyone who can reach it."
            section.warnings.append(without if noted else _NOT_NOTED)
    with text.section("Delivered models") as section:
        section.lines += [*_models(review.folder / "models")] or ["No study has left a model here."]
    return text


def _rules(policy: Policy, noted: dict[str, Any]) -> Iterator[tuple[str, bool, str]]:
    """The name of each, whether it protects people, and its words."""
    if policy.approved is None:
        yield "approved", False, "Programs run without approval, unless the site has said no"
    else:
        nothing = "Nothing else" if policy.approved or policy.statistics else "Nothing"
        yield "approved", True, f"{nothing} runs until the site approves it"
    if policy.approved:
        programs = counted(len(policy.approved), "program")
        yield "approved", False, f"Any researcher may run {programs} without approval"
    if policy.statistics:
        methods = ", ".join(sorted(policy.statistics))
        yield "statistics", False, f"These methods need no approval, on any column: {methods}"
    if policy.approved is None and policy.statistics is None:
        yield "statistics", False, "So do all built-in statistics, on any column"
    elif policy.approved is None:
        yield "statistics", True, "A built-in statistic needs approval, unless the policy lists it"
    if policy.aggregates_only:
        words = "Only sums and the like leave"
        alone = ", though one may be of a single client" * ((policy.min_clients or 1) < 2)
        yield "aggregates_only", True, words + alone
    else:
        yield "aggregates_only", False, "A value for each client may leave, and can be its records"
    if policy.budget is not None:
        words = "Only sums with noise leave, and a budget limits all that they tell of one person"
        yield "budget", True, f"{words}. Of the statistics, only a histogram can run"
    elif (least := policy.min_people or 1) > 1:
        words = (
            f"A statistic is withheld where it rests on fewer than {least} people. A researcher's "
            "own program must read that many, though its result can still tell of one"
        )
        yield "min_people", True, words
    else:
        yield "min_people", False, "What leaves may rest on one person"
    if policy.min_clients:
        clients = counted(policy.min_clients, "client")
        yield "min_clients", True, f"A sum must combine at least {clients} of this site"
    if policy.coordinators is not None:
        names = listed(policy.coordinators) or "nobody"
        yield "coordinators", True, f"Only these researchers may connect: {names}"
    elif noted.get("certs"):
        yield "coordinators", True, "Any researcher with this federation's certificate may connect"
    sites = counted(policy.min_secure_workers or SECURE_WORKERS, "site")
    yield "min_secure_workers", True, f"A secure sum, which shows only the total, needs {sites}"
    for flag in noted.get("flags", ()):
        yield WorkerOptions.spell(flag), False, LENIENT_FLAGS[flag]


def _person(person: str | None) -> str:
    if column := person_column(person):
        return f"The column {quoted(column)} says who a person is, and no study can read it."
    return f"Each {person} is one person." if person else "Nobody has said who a person is."


def _without_dictionary(columns: list[str | None], person: str | None) -> Iterator[str]:
    yield (
        "The site has no dictionary, so a study can ask for any column. To hide some, or to see "
        "each one's type here, ask whoever runs the worker to write one."
    )
    if any(columns):
        names = ", ".join(map(quoted, filter(None, columns)))
        yield f"When the worker started, its first file had the columns {names}."
    if unnamed := columns.count(None):
        yield (
            f"This page does not name {counted(unnamed, 'column')}, in case the first file "
            "begins with a person's row. With a dictionary it lists them all."
        )
    yield _person(person)


def _table(dictionary: Dictionary, person: str | None) -> Iterator[str]:
    table = dictionary.table
    name = "The site's one table" if table is None else f"The table {quoted(table)}"
    source = "a database" if dictionary.sql else "files"
    yield (
        f"{name} comes from {source}. {_person(dictionary.person or person)} A study can ask for "
        "these columns, and no others:"
    )
    for column in dictionary.columns.values():
        unit = f", in {column.unit}" if column.unit else ""
        yield f"\t{column.name}: {kind_of_column(column.levels or column.type)}{unit}"


def _models(folder: Path) -> Iterable[str]:
    """The files are called after clients, who may be people, so they are only counted."""
    for model in sorted(folder.glob("*/")):
        with contextlib.suppress(OSError, ValueError):  # It is being removed, or is empty.
            files = [path.stat() for path in model.glob("*.keras")]
            last = datetime.datetime.fromtimestamp(max(f.st_mtime for f in files), datetime.UTC)
            yield (
                f"{quoted(model.name)}, for {counted(len(files), 'client')}, last delivered on "
                f"{last.date()}. It is in {model}."
            )
