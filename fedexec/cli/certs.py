"""`fedexec certs`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from fedexec.cli.flags import user_path
from fedexec.errors import ArgumentError
from fedexec.pki import authority, requests
from fedexec.pki.authority import Record, Register, key_digest
from fedexec.pki.certificates import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    COORDINATOR,
    ROLES,
    Certificate,
)
from fedexec.pki.revocations import LIST_FILE

_NAME = "what policies and audit logs call the member"
_HOST = "a name or IP address at which others dial this member; may be repeated"


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("certs", help="make and revoke a federation's certificates")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    init = commands.add_parser("init", help="make a certificate authority")
    init.add_argument("authority", metavar="AUTHORITY_DIR", type=user_path, help="a new folder")
    init.set_defaults(run=run_init)

    request = commands.add_parser("request", help="make a member's key, and a request to sign it")
    request.add_argument("name", metavar="NAME", help=_NAME)
    request.add_argument("--host", action="append", default=[], help=_HOST)
    request.add_argument("--out", required=True, metavar="DIR", type=user_path, help="a new folder")
    request.set_defaults(run=run_request)

    sign = commands.add_parser("sign", help="answer a request with a certificate")
    sign.add_argument("authority", metavar="AUTHORITY_DIR", type=user_path)
    sign.add_argument("request", metavar="REQUEST", type=user_path, help="the member's request.pem")
    sign.add_argument("--role", required=True, choices=ROLES)
    sign.add_argument("--name", help="in place of the name that the request asks for")
    sign.add_argument(
        "--host", action="append", help="in place of the hosts that it asks for; may be repeated"
    )
    sign.add_argument(
        "--out", required=True, metavar="DIR", type=user_path, help="what to send back"
    )
    sign.set_defaults(run=run_sign)

    revoke = commands.add_parser("revoke", help="put a member's certificates on the list crl.pem")
    revoke.add_argument("authority", metavar="AUTHORITY_DIR", type=user_path)
    revoke.add_argument("name", metavar="NAME")
    revoke.set_defaults(run=run_revoke)

    issue = commands.add_parser("issue", help="make a key and its certificate in one step")
    issue.add_argument("authority", metavar="AUTHORITY_DIR", type=user_path)
    issue.add_argument("name", metavar="NAME", help=_NAME)
    issue.add_argument("--role", required=True, choices=ROLES)
    issue.add_argument("--host", action="append", default=[], help=_HOST)
    issue.add_argument("--out", required=True, metavar="DIR", type=user_path, help="a new folder")
    issue.set_defaults(run=run_issue)


def run_init(arguments: argparse.Namespace) -> int:
    authority.create(arguments.authority)
    print(
        f"Made an authority in {arguments.authority}. Whoever has it can admit members: guard it."
    )
    return 0


def run_request(arguments: argparse.Namespace) -> int:
    requests.write(arguments.name, arguments.host, arguments.out)
    path = arguments.out / requests.REQUEST_FILE
    print(f"Made a key in {arguments.out}, where it stays. Send only {path} to the authority.")
    print(f"  key    {key_digest(requests.Request.read(path).key)}")
    return 0


def run_sign(arguments: argparse.Namespace) -> int:
    request, out = requests.Request.read(arguments.request), arguments.out
    name = request.name if arguments.name is None else arguments.name
    hosts = request.hosts if arguments.host is None else arguments.host
    try:
        if arguments.name is None:
            requests.check_name(name)
        for host in hosts if arguments.host is None else ():
            if requests.parse_host(host) and "*" in host:
                raise ArgumentError(f"Its host {host!r} would cover other members' too.")
    except ArgumentError as error:
        raise ArgumentError(
            f"{arguments.request} cannot be signed as it is. {error} Decide with --name and --host."
        ) from None
    certificate, earlier = authority.sign(
        arguments.authority, request.key, name, arguments.role, hosts, out
    )
    print(f"Signed, until {certificate.leaf.not_valid_after_utc:%Y-%m-%d}:")
    print(f"  name   {certificate.name}")
    print(f"  role   {certificate.role}")
    print(f"  hosts  {', '.join(certificate.hosts) or 'none'}")
    print(f"  key    {key_digest(request.key)}")
    if request.asks_more:
        print("The request asks for more than a name and hosts. The rest was left out.")
    for note in dict.fromkeys(_overlaps(certificate, earlier)):
        print(note)
    if certificate.role == COORDINATOR and name in Register.read(arguments.authority).revoked:
        print(f"Take care: {name} was once revoked. What sites approved for it holds for this key.")
    # By name, since the folder may also hold the member's key.
    sent = [each for each in (CERTIFICATE_FILE, AUTHORITY_FILE, LIST_FILE) if (out / each).exists()]
    print(f"If that is right, send the member these files in {out}: {', '.join(sent)}.")
    return 0


def _overlaps(certificate: Certificate, earlier: Sequence[Record]) -> Iterator[str]:
    """How the new certificate could pass for another member."""
    key = key_digest(certificate.leaf.public_key())
    for record in earlier:
        if record.name != certificate.name:
            for host in filter(certificate.names_host, record.hosts if certificate.hosts else ()):
                yield f"Take care: {host} is also a host of {record.name}."
        elif record.key != key:
            yield f"Take care: {record.name} already has a certificate, for another key."


def run_revoke(arguments: argparse.Namespace) -> int:
    name, records = arguments.name, authority.revoke(arguments.authority, arguments.name)
    print(f"Revoked every certificate that {name} has had so far ({len(records)} on record).")
    if not records:
        print(
            "This authority's record is incomplete, so check the name's spelling. fedexec goes by "
            "the name; other tools, which go by serial numbers, will not see this revocation."
        )
    if any(record.role == COORDINATOR for record in records):
        print(
            f"Sites' approvals go by name, and would hold for a new certificate for {name}. If its "
            "key was stolen, ask the sites to check `fedexec review list`."
        )
    path = arguments.authority / LIST_FILE
    print(f"Send {path} to every member, to put beside its certificate. Nobody needs a restart.")
    return 0


def run_issue(arguments: argparse.Namespace) -> int:
    name, role, out = arguments.name, arguments.role, arguments.out
    authority.issue(arguments.authority, name, role, arguments.host, out)
    use = "certs=" if role == COORDINATOR else "--certs"
    print(f"Wrote {out} for the {role} {name}, valid for two years. Pass it as {use}.")
    return 0
