"""`fedexec review`."""

from __future__ import annotations

import argparse
import collections
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedexec.cli import format_table
from fedexec.cli.flags import add_flags, read_flags, user_path
from fedexec.data.data_options import Place
from fedexec.display import printable
from fedexec.errors import ArgumentError
from fedexec.policy.consent.activity import CALL, QUESTION, Item, LogReader
from fedexec.policy.consent.activity_text import Teller
from fedexec.policy.consent.review import Review
from fedexec.policy.consent.study import APPROVED, day
from fedexec.policy.consent.study_text import NO_NAME, short_title
from fedexec.policy.consent.wording import minute, one_line
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import STATISTICS
from fedexec.validation import Flags, option
from fedexec.worker import state_folders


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
    serve = add("serve", run_serve, "show all this on a page for a browser, and decide there")
    # It has no variable: FEDEXEC_PORT is the worker's own.
    serve.add_argument(
        "--port", type=int, default=8490, help="on 127.0.0.1; 0 picks a free one (default: 8490)"
    )
    report = add("report", run_report, "write one HTML file, to print or to hand on")
    report.add_argument("id", metavar="ID", nargs="?", help="its study; by default all of them")
    report.add_argument("--out", type=user_path, required=True, metavar="FILE", help="NAME.html")
    for command in (show, approve, reject, revoke):
        command.add_argument("id", metavar="ID", help="as `fedexec review list` shows it")
    for command in (approve, reject, revoke):
        command.add_argument("--note", default="", help="for the record, and for the researcher")
    approve.add_argument("--until", metavar="DATE", help="its last day in UTC, such as 2030-12-31")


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
    review = _review(arguments)
    rows = [
        (s.id, s.status, minute(s.time), one_line(s.coordinator, NO_NAME), short_title(s, 50))
        for s in review.listed()
    ]
    header = ("ID", "STATUS", "RECEIVED (UTC)", "FROM", "TITLE")
    print(format_table(header, rows) if rows else f"There are no studies in {review.folder}.")
    _warn(review.warnings())
    for study in review.studies:
        _warn(review.exceptions(study) if study.status == APPROVED else ())
    return 0


def run_show(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    reading = review.read(review.study(arguments.id))
    if reading.fault:
        raise ArgumentError(reading.fault)
    print(printable(str(reading)))
    return 0


def run_approve(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    until = None if arguments.until is None else day(arguments.until)
    study = review.decide(arguments.id, "approve", arguments.note, until)
    who = one_line(study.coordinator, "anyone who can reach the worker")
    print(f"Approved {study.id} for {who}, until {until or 'it is revoked'}.")
    _warn(review.read(study).warnings)
    return 0


def run_reject(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    study = review.decide(arguments.id, "reject", arguments.note)
    print(f"Rejected {study.id}.")
    _warn(review.read(study).if_closed)
    return 0


def run_revoke(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    study = review.decide(arguments.id, "revoke", arguments.note)
    print(f"Revoked {study.id}, from its next call on.")
    _warn(review.read(study).if_closed)
    return 0


def run_audit(arguments: argparse.Namespace) -> int:
    review = _review(arguments)
    activity, teller = LogReader().read(review.audit_log), Teller(review)
    calls = collections.defaultdict[tuple[str | None, str], list[Item]](list)
    for item in activity.items:
        if item.event in (CALL, QUESTION) or (item.event == "proposal" and item.study):
            what = teller.study_of(item) or item.statistic or (item.fingerprint or "unknown")[:15]
            calls[item.coordinator, what].append(item)
    if arguments.id is None:
        _print_usage(calls, review)
        _print_decisions(activity.items)
    else:
        asked = [item for key, items in calls.items() if key[1] == arguments.id for item in items]
        if asked or arguments.id in STATISTICS or review.study(arguments.id):
            _print_questions([item for item in asked if item.event != "proposal"], teller)
    _warn(activity.warnings)
    return 0


def _print_questions(items: Sequence[Item], teller: Teller) -> None:
    for item, _, what, details, left, held in map(teller.tell, items):
        who = one_line(item.coordinator, NO_NAME)
        times = f" {item.count:,} times" * (item.count > 1)
        lines = [
            f"{minute(item.first)} UTC, from {who}: {item.outcome}{times}, "
            f"{item.bytes_sent:,} bytes sent",
            *[what] * (item.words is None),
            *details,
            *(f"Left the site: {each}" for each in left),
            *held,
        ]
        print("\n  ".join(printable(line, keep="") for line in lines))
    if not items:
        print("The log holds no questions of it.")


def _print_usage(calls: dict[tuple[str | None, str], list[Item]], review: Review) -> None:
    rows, titles = [], {study.id: short_title(study, 30) for study in review.studies}
    for (who, what), items in calls.items():
        outcomes, sent = collections.Counter[str](), 0
        for item in items:
            if item.event != "proposal":
                outcomes[item.outcome] += item.count
                sent += item.bytes_sent
        ended = [outcomes[outcome] for outcome in ("ok", "refused", "cancelled")]
        counts = *ended, outcomes.total() - sum(ended), f"{sent:,}"
        days = items[0].first[:10], max(item.last for item in items)[:10]
        title = titles.get(what, "")
        if what in STATISTICS:
            what, title = "(none)", f"(the method {what}, without a study)"
        rows.append((what, one_line(who, NO_NAME), *counts, *days, title))
    counted = "RAN", "REFUSED", "CANCELLED", "FAILED", "BYTES SENT"
    header = ("STUDY", "FROM", *counted, "FIRST", "LAST", "TITLE")
    print(format_table(header, rows) if rows else "The log holds no calls.")


def _print_decisions(items: Sequence[Item]) -> None:
    rows = [
        (minute(d.time), item.study, item.event, d.by, d.until or "-", one_line(d.note or None, ""))
        for item in items
        if (d := item.decision)
    ]
    if rows:
        header = ("TIME (UTC)", "STUDY", "DECISION", "BY", "UNTIL", "NOTE")
        print(f"\n{format_table(header, rows)}")


def run_budget(arguments: argparse.Namespace) -> int:
    if not arguments.start:
        print(*_review(arguments).budget(), sep="\n")
        return 0
    # A folder that is named need not exist yet.
    ledger = Ledger(read_flags(arguments, SitePaths).state_dir or _review(arguments).folder)
    done = "Started the ledger" if ledger.start() else "Nothing changed, since there is a ledger:"
    print(f"{done} {printable(str(ledger.path))}")
    return 0


def run_serve(arguments: argparse.Namespace) -> int:
    from fedexec.review_page import server

    server.serve(_review(arguments), arguments.port)
    return 0


def run_report(arguments: argparse.Namespace) -> int:
    from fedexec.review_page import pages

    review = _review(arguments)
    _warn(pages.write_report(review, arguments.id, arguments.out))
    print(f"Wrote {printable(str(arguments.out))}. Open it in a browser to print it.")
    return 0
