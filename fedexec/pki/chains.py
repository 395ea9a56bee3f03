"""Follows a chain of certificates to its authority, and holds it to its issuers' constraints."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import verification


def path_to(
    chain: Sequence[x509.Certificate], roots: Sequence[x509.Certificate]
) -> list[x509.Certificate] | None:
    """The certificates from the first to a root, each signed by the next."""
    for index, certificate in enumerate(chain):
        if index and not _issued(certificate, chain[index - 1]):
            return None
        for root in roots:
            if _issued(root, certificate):
                return [*chain[: index + 1], root]
    return None


def extension(certificate: x509.Certificate, kind: Any) -> Any:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def _issued(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    constraints = extension(issuer, x509.BasicConstraints)
    return constraints is not None and constraints.ca


def breach(path: Sequence[x509.Certificate], time: datetime.datetime) -> str | None:
    """What is wrong with a path from a member to its authority, each signed by the next.

    The verifier knows only the forms of the public web. Private authorities use others that TLS
    takes: version 1, Ed25519, `.example.org` as a constraint. So before a path is refused, the
    verifier is shown what it says in the web's form.
    """
    try:
        return _refusal(path, time) and _refusal(_restated(path), time)
    except (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType) as error:
        return str(error)


def _refusal(path: Sequence[x509.Certificate], time: datetime.datetime) -> str | None:
    either = verification.Criticality.AGNOSTIC
    anything = verification.ExtensionPolicy.permit_all()
    issuers = anything.require_present(x509.BasicConstraints, either, None)
    issuers = issuers.may_be_present(x509.KeyUsage, either, _require_signing)
    builder = verification.PolicyBuilder().store(verification.Store([path[-1]])).time(time)
    builder = builder.extension_policies(ca_policy=issuers, ee_policy=anything)
    try:
        builder.build_client_verifier().verify(path[0], list(path[1:-1]))
    except verification.VerificationError as error:
        return str(error).partition(" (encountered")[0].rpartition("exhausted: ")[2]
    return None


def _require_signing(_: Any, __: x509.Certificate, usage: x509.KeyUsage | None) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError("an issuer's key is not for signing certificates")


def _restated(path: Sequence[x509.Certificate]) -> list[x509.Certificate]:
    """The same names, dates and constraints, under keys that are thrown away."""
    keys = [ec.generate_private_key(ec.SECP256R1()) for _ in path]
    copies = []
    for index, (each, key, signer) in enumerate(zip(path, keys, [*keys[1:], keys[-1]])):
        builder = x509.CertificateBuilder(each.issuer, each.subject, key.public_key(), 1 + index)
        builder = builder.not_valid_before(each.not_valid_before_utc)
        builder = builder.not_valid_after(each.not_valid_after_utc)
        for part in each.extensions:
            value = part.value
            if isinstance(value, x509.NameConstraints):
                value = _restated_constraints(value, [below.subject for below in path[:index]])
            if value is not None and not isinstance(value, x509.CertificatePolicies):
                builder = builder.add_extension(value, part.critical)
        copies.append(builder.sign(signer, hashes.SHA256()))
    return copies


def _restated_constraints(
    constraints: x509.NameConstraints, subjects: Sequence[x509.Name]
) -> x509.NameConstraints | None:
    """Those on subjects, which the verifier has no form for, are settled here."""
    restated = []
    for names, wanted in (
        (constraints.permitted_subtrees or [], True),
        (constraints.excluded_subtrees or [], False),
    ):
        starts = [name.value.rdns for name in names if isinstance(name, x509.DirectoryName)]
        for subject in subjects if starts else ():
            if any(subject.rdns[: len(start)] == start for start in starts) != wanted:
                raise ValueError("a subject lies outside its issuer's name constraints")
        restated.append(
            [
                x509.DNSName(name.value.lstrip(".")) if isinstance(name, x509.DNSName) else name
                for name in names
                if not isinstance(name, x509.DirectoryName)
            ]
        )
    return x509.NameConstraints(restated[0] or None, restated[1] or None) if any(restated) else None
