"""`fedexec review`."""

from __future__ import annotations

import argparse
import datetime
import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

from fedexec.cli import format_table
from fedexec.cli.flags import add_flags, read_flags
from fedexec.data.data_options import Place
from fedexec.display import printable
from fedexec.errors import ArgumentError, facts
from fedexec.policy.consent.review import (
    AuditSummary,
    Review,
    warnings_if_approved,
    warnings_if_closed,
    warnings_of_site,
)
from fedexec.policy.consent.study import DAMAGED, Study, Unreadable, worth_listing
from fedexec.policy.consent.study_text import NO_NAME, full_text, minute, one_line, short_title
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import STATISTICS, Policy
from fedexec.validation import Flags, option
from fedexec.worker import state_folders

_UNREADABLE = (
    "That study counts as not approved. If it was refused, nothing runs until it is proposed again "
    "or its files are deleted."
)


class SitePaths(Flags):
    state_dir: Place | None = option(None, "the worker's --state-dir; by default its own", "DIR")
    policy: Place | None = option(None, "the worker's --policy; by default its last", "FILE")
    audit_log: Place | None = option(None, "the worker's --audit-log; by default its last", "FILE")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "review",
        help="read what researchers ask of a site, and decide",
        description="Works on a worker's state folder, whether or not the worker is running. The "
        "worker's variables, such as FEDEXEC_STATE_DIR, serve in place of the flags.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[..., int], text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text)
        add_flags(command, SitePaths)
        command.set_defaults(run=run)
        return command

    add("list", run_list, "list the studies")
    show = add("show", run_show, "say what a study would read, keep and send")
    approve = add("approve", run_approve, "let a study run, for the coordinator who proposed it")
    reject = add("reject", run_reject, "turn a study down")
    revoke = add("revoke", run_revoke, "end an approval, from the next call on")
    audit = add("audit", run_audit, "sum up the audit log by study, or list a study's questions")
    audit.add_argument("id", metavar="ID", nargs="?", help="the study whose questions to list")
    budget = add("budget", run_budget, "say what has been spent of the privacy budget")
    budget.add_argument("--start", action="store_true", help="make the ledger, if there is none")
    for command in (show, approve, reject, revoke):
        command.add_argument("id", metavar="ID", help="as `fedexec review list` shows it")
    for command in (approve, reject, revoke):
        command.add_argument("--note", default="", help="for the record, and for the researcher")
    approve.add_argument(
        "--until", type=_date, metavar="DATE", help="its last day in UTC, such as 2030-12-31"
    )


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no date like 2030-12-31") from None


def _review(arguments: argparse.Namespace) -> Review:
    # No researcher's title may stop a terminal that lacks one of its letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    paths = read_flags(arguments, SitePaths)
    return Review(paths.state_dir or state_folders.find(), paths.policy, paths.audit_log)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning, keep='')}", file=sys.stderr)


def run_list(arguments: argparse.Namespace) -> int:
    review, faults = _review(arguments), []
    store = review.store
    studies: list[Study] = []
    for study_id in store.ids():
        try:
            studies += filter(None, [store.find(study_id)])
        except Unreadable as error:
            faults.append(f"{facts(error).detail} {_UNREADABLE}")
    faults += [
        f"The decisions on {study.id} cannot be read, so it counts as not approved. Decide again."
        for study in studies
        if study.status == DAMAGED
    ]
    rows = [
        (
            study.id,
            study.status,
            minute(study.time),
            one_line(study.coordinator, NO_NAME),
            short_title(study, 50),
        )
        for study in sorted(worth_listing(studies), key=lambda study: study.time)
    ]
    header = ("ID", "STATUS", "RECEIVED (UTC)", "FROM", "TITLE")
    print(format_table(header, rows) if rows else f"There are no studies in {store.folder.parent}.")
    _warn([*faults, *warnings_of_site(review)])
    return 0


def run_show(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    study = review.study(arguments.id)
    # In the text itself, which may be saved and handed to whoever decides.
    warnings = list(warnings_if_approved(review, study))
    rules = review.rules()
    policy = rules if isinstance(rules, Policy) else Policy()  # So that nothing is promised.
    print(printable(full_text(study, review.store.descriptions(study), warnings, policy)))
    return 0


def run_approve(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    study = review.study(arguments.id)
    review.approve(study, arguments.note, arguments.until)
    who = one_line(study.coordinator, "anyone who can reach the worker")
    print(f"Approved {study.id} for {who}, until {arguments.until or 'it is revoked'}.")
    _warn(warnings_if_approved(review, review.study(study.id)))
    return 0


def run_reject(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    review.reject(study := review.study(arguments.id), arguments.note)
    print(f"Rejected {study.id}.")
    _warn(warnings_if_closed(review, study))
    return 0


def run_revoke(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    review.revoke(study := review.study(arguments.id), arguments.note)
    print(f"Revoked {study.id}, from its next call on.")
    _warn(warnings_if_closed(review, study))
    return 0


def run_audit(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    if review.audit_log is None:
        raise ArgumentError("Give the worker's --audit-log, or set FEDEXEC_AUDIT_LOG.")
    studies = {study.id: study for study in review.store.studies()}
    summary = AuditSummary(review.audit_log, studies.values(), arguments.id)
    if arguments.id is None:
        _print_usage(summary, studies)
    elif summary.questions or arguments.id in STATISTICS or review.study(arguments.id):
        _print_questions(summary)
    if summary.unreadable:
        _warn([f"Lines of the log that cannot be read, and are left out: {summary.unreadable}."])
    return 0


def _print_questions(summary: AuditSummary) -> None:
    for asked in summary.questions.values():
        who, outcome = one_line(asked.coordinator, NO_NAME), asked.outcome
        lines = [
            f"{minute(asked.time)} UTC, from {who}: {outcome}, {asked.bytes_sent:,} bytes sent",
            f"  {asked.words}",
            *(f"  Withheld: {reason}" for reason in asked.withheld),
        ]
        print("\n".join(printable(line, keep="") for line in lines))
    if not summary.questions:
        print("The log holds no questions of it.")


def _print_usage(summary: AuditSummary, studies: dict[str, Study]) -> None:
    rows = []
    for (who, what), usage in summary.usage.items():
        ended = [usage.outcomes[outcome] for outcome in ("ok", "refused", "cancelled")]
        counts = *ended, sum(usage.outcomes.values()) - sum(ended), f"{usage.bytes_sent:,}"
        days = usage.first[:10], usage.last[:10]
        title = short_title(studies[what], 30) if what in studies else ""
        if what in STATISTICS:
            what, title = "(none)", f"(the method {what}, without a study)"
        rows.append((what, one_line(who, NO_NAME), *counts, *days, title))
    counted = "RAN", "REFUSED", "CANCELLED", "FAILED", "BYTES SENT"
    header = ("STUDY", "FROM", *counted, "FIRST", "LAST", "TITLE")
    print(format_table(header, rows) if rows else "The log holds no calls.")
    decisions = [
        (minute(line["time"]), line["study"], line["event"], *_told(**line["decision"]))
        for line in summary.decisions
    ]
    if decisions:
        columns = ("TIME (UTC)", "STUDY", "DECISION", "BY", "UNTIL", "NOTE")
        print(f"\n{format_table(columns, decisions)}")


def run_budget(arguments: argparse.Namespace) -> int:
    if arguments.start:
        # A folder that is named need not exist yet.
        folder = read_flags(arguments, SitePaths).state_dir
        ledger = Ledger(folder or _review(arguments).store.folder.parent)
        done = (
            "Started the ledger" if ledger.start() else "Nothing changed, since there is a ledger:"
        )
        print(f"{done} {printable(str(ledger.path))}")
        return 0
    review = _review(arguments)
    if isinstance(policy := review.rules(), str):
        raise ArgumentError(policy)
    ledger = Ledger(review.store.folder.parent)
    spending = ledger.read()
    if (budget := policy.budget) is None:
        print("No budget is known. If the site has one, give the worker's --policy.")
    elif not ledger.path.exists():
        print("There is no ledger. If the site has spent nothing, make one with --start.")
    else:
        spent = spending.spent_of(budget.epsilon, budget.delta)
        print(f"Spent: epsilon {spent:.4g} of {budget.epsilon:g}, at delta {budget.delta:g}")
    print(f"Private sums charged: {spending.sums:,}")
    return 0


def _told(by: str, until: str | None, note: str, **_: object) -> tuple[str, str, str]:
    return by, until or "-", one_line(note or None, "")
