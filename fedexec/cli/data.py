"""`fedexec data check` and `fedexec data split`."""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedexec.cli import format_table
from fedexec.cli.flags import add_flags, read_flags, user_path
from fedexec.data.data_options import FILE_OPTIONS, DataOptions
from fedexec.display import printable
from fedexec.errors import ArgumentError

if TYPE_CHECKING:
    from fedexec.data.survey import Survey


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("data", help="check a site's data, or split a data set")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _register_check(commands)
    _register_split(commands)


def _register_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="show what a worker would make of a path",
        description="Reads all of a site's data as a worker would, and lists its clients, columns "
        "and problems. Exits with 1 if there is a problem. The output quotes cells.",
    )
    parser.add_argument("data", metavar="PATH", nargs="?", help="what the worker gets as --data")
    parser.add_argument("--name", help="the worker's name, which is a single file's client ID")
    parser.add_argument(
        "--write-dictionary", metavar="FILE", help="draft a dictionary of the columns, to edit"
    )
    add_flags(parser, DataOptions, skip={"data"})
    parser.set_defaults(run=run_check)


def _register_split(commands: Any) -> None:
    parser = commands.add_parser(
        "split",
        help="cut one data set into sites and clients",
        description="Writes a folder for each site, with a file for each of its clients.",
    )
    parser.add_argument("data", metavar="FILE", help="a table in any format that workers read")
    parser.add_argument(
        "--out", metavar="DIR", type=user_path, required=True, help="a new or empty folder"
    )
    parser.add_argument("--sites", metavar="N", type=int, required=True, help="how many folders")
    by = parser.add_mutually_exclusive_group(required=True)
    by.add_argument("--clients", metavar="N", type=int, help="how many clients, over all sites")
    by.add_argument("--client-column", metavar="NAME", help="one client for each of its values")
    parser.add_argument("--label", metavar="COLUMN", help="give clients unequal shares of these")
    parser.add_argument(
        "--alpha", metavar="A", type=float, help="the Dirichlet parameter: smaller is more skewed"
    )
    parser.add_argument("--seed", metavar="S", type=int, default=0, help="fixes who gets what")
    skip = {"data", "client_column", "loader", "dictionary", "person", "image_folders"}
    add_flags(parser, DataOptions, skip=skip)
    parser.set_defaults(run=run_split)


def run_check(arguments: argparse.Namespace) -> int:
    from fedexec.data.schema import SiteSchema
    from fedexec.data.sources.tables import Tables
    from fedexec.data.survey import Survey

    options = read_flags(arguments, DataOptions)
    if arguments.write_dictionary is not None and options.dictionary:
        raise ArgumentError("--write-dictionary drafts a new one, so leave out --dictionary.")
    tables = Tables(options, name=arguments.name, cache_bytes=options.limits().data_cache_bytes)
    for query in tables.queries.values():
        query.require_clients()
    surveys: dict[str | None, Survey] = {}
    for name, table in tables.each.items():
        if name is not None:
            print("\n" * bool(surveys) + f"Table {_printable(name)}\n")
        surveys[name] = Survey(*table)
        declared = SiteSchema(*table).columns() if options.dictionary else ()
        _print_survey(surveys[name], {column.name: column.type for column in declared})
    if len(surveys) > 1:
        _print_people(surveys)
    if arguments.write_dictionary is not None:
        _write_dictionary(surveys[None], options, arguments.write_dictionary)
    return 1 if any(survey.problems for survey in surveys.values()) else 0


def _print_survey(survey: Survey, types: Mapping[str, str]) -> None:
    _print_table(("client", "split", "rows", "missing values", "file"), _split_rows(survey))
    _print_table(("file", "read with"), _settled_rows(survey))
    _print_table(("column", "type", "missing", "found in"), _column_rows(survey, types))
    _print_table(("client", "metadata"), [(c, ", ".join(k)) for c, k in survey.metadata.items()])
    for kind, messages in (("Note", survey.notes), ("Problem", survey.problems)):
        for message in messages:
            print(f"{kind}: " + "\n    ".join(map(_printable, message.strip().split("\n"))))
    rows = sum(split.rows for split in survey.splits)
    counts = [_count(len(survey.client_ids), "client"), _count(rows, "row")]
    if survey.problems or not survey.unread:
        counts.append(_count(len(survey.problems), "problem"))
    if survey.unread:
        counts.append(f"{_count(survey.unread, 'file')} not read in full")
    print(f"{', '.join(counts)}.")


def _print_people(surveys: Mapping[str | None, Survey]) -> None:
    """Only the operator can tell whether two tables write one person's ID in different ways."""
    import numpy as np

    people = {name: found for name, each in surveys.items() if len(found := each.people())}
    rows = []
    for name, own in people.items():
        others = [own[:0], *(found for other, found in people.items() if other != name)]
        rows.append((name, len(own), np.isin(own, np.concatenate(others)).sum()))
    if len(rows) > 1:
        print()
        _print_table(("table", "people", "also in another table"), rows)
        for name in (name for name, _, shared in rows if not shared):
            print(
                f"Note: nobody in {_printable(repr(name))} is in another table. If some should "
                "be, write their IDs the same in all, or the site's rules count them twice."
            )


def _write_dictionary(survey: Survey, options: DataOptions, path: str) -> None:
    from fedexec.data.schema import draft

    if not (text := draft(survey, options)):
        raise ArgumentError("There is no dictionary to draft: no column has one value in each row.")
    try:
        with open(Path(path).expanduser(), "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ArgumentError(
            f"--write-dictionary makes a new file, and cannot make {path!r}: {error.strerror}."
        ) from None
    print(
        f"Wrote {_printable(path)}. Remove the columns that no study may read, name the one that "
        'identifies people as "person", and check it with --dictionary.'
    )


def run_split(arguments: argparse.Namespace) -> int:
    from fedexec.data.splitting import Plan, split

    flags = ("sites", "clients", "client_column", "label", "alpha", "seed")
    plan = Plan(**{flag: getattr(arguments, flag) for flag in flags})
    given = {option: getattr(arguments, option, None) for option in ("limit", *FILE_OPTIONS)}
    options = DataOptions(data=arguments.data, **{k: v for k, v in given.items() if v is not None})
    rows = []
    for site, clients in split(options, plan, arguments.out).items():
        sizes = clients.values()
        rows.append((Path(arguments.out, site), len(sizes), sum(sizes), min(sizes), max(sizes)))
    _print_table(("site", "clients", "rows", "smallest client", "largest client"), rows)
    print("Serve each with: fedexec worker --data SITE --person row")
    return 0


def _split_rows(survey: Survey) -> Iterable[Sequence[object]]:
    for split in survey.splits:
        missing = sum(column.profile.missing for column in split.columns.values())
        yield split.client_id, split.name, split.rows, missing, split.file or ""


def _settled_rows(survey: Survey) -> Iterable[Sequence[object]]:
    settled: dict[str | None, dict[str, None]] = collections.defaultdict(dict)
    for split in survey.splits:
        settled[split.file].update(split.settled)
    return [(file, ", ".join(filter(None, words))) for file, words in settled.items() if any(words)]


def _column_rows(survey: Survey, types: Mapping[str, str]) -> Iterable[Sequence[object]]:
    uses = collections.Counter(key for split in survey.splits for key in split.columns)
    for key, column in survey.columns.items():
        found_in = f"{uses[key]} of {_count(len(survey.splits), 'split')}"
        kind = types.get(column.name, column.profile.type)
        yield column.name, kind, column.profile.missing, found_in


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    if cells:
        print(format_table(header, cells), end="\n\n")


def _printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text, keep="").encode(encoding, "backslashreplace").decode(encoding)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
