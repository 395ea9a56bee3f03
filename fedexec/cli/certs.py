"""`fedexec certs`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from fedexec.security import authority
from fedexec.security.certificates import COORDINATOR, WORKER


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("certs", help="make a federation's certificates")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    init = commands.add_parser("init", help="make a certificate authority")
    init.add_argument("authority", metavar="AUTHORITY_DIR", type=Path, help="a new folder")
    init.set_defaults(run=run_init)

    issue = commands.add_parser("issue", help="make the folder that one member passes as certs")
    issue.add_argument("authority", metavar="AUTHORITY_DIR", type=Path)
    issue.add_argument("name", metavar="NAME", help="what policies and audit logs call the member")
    issue.add_argument("--role", required=True, choices=(WORKER, COORDINATOR))
    issue.add_argument(
        "--host",
        action="append",
        default=[],
        help="a name or IP address at which others dial this member; may be repeated",
    )
    issue.add_argument("--out", required=True, metavar="DIR", type=Path, help="a new folder")
    issue.set_defaults(run=run_issue)


def run_init(arguments: argparse.Namespace) -> int:
    authority.create(arguments.authority)
    print(
        f"Made an authority in {arguments.authority}. Whoever has it can admit members: guard it."
    )
    return 0


def run_issue(arguments: argparse.Namespace) -> int:
    name, role, out = arguments.name, arguments.role, arguments.out
    authority.issue(arguments.authority, name, role, arguments.host, out)
    use = "--certs" if role == WORKER else "certs="
    print(f"Wrote {out} for the {role} {name}, valid for two years. Pass it as {use}.")
    return 0
