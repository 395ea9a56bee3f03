"""Reads a member's folder of certificates, and says what is wrong with a certificate.

TLS decides whom to let in. The checks here explain its refusals, which gRPC does not. They stand in
for it with the peers of a secure sum, and with a worker whose certificate a channel is pinned to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import ipaddress
import os
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fedexec.errors import ArgumentError
from fedexec.pki import chains, key_kinds

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
WORKER, COORDINATOR = "worker", "coordinator"
# An alternative name. Its version is that of everything fedexec puts into a certificate.
ROLE_PREFIX = "urn:fedexec:v1:"
# How long before it is signed a certificate of ours begins, since sites' clocks differ.
BACKDATING = datetime.timedelta(days=1)
_WARN_AHEAD = datetime.timedelta(days=30)
_REISSUE = "Get a new one with: fedexec certs sign"


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class Certificate:
    """A certificate, and any intermediate ones that follow it. Raises `ValueError`."""

    def __init__(self, pem: bytes) -> None:
        try:
            self.chain = x509.load_pem_x509_certificates(pem)
            self.leaf = self.chain[0]
            names = chains.extension(self.leaf, x509.SubjectAlternativeName)
            common = self.leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        except (x509.InvalidVersion, x509.DuplicateExtension, TypeError, KeyError) as error:
            raise ValueError(error) from None
        # Written anew, since TLS is stricter about a file's form.
        self.pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in self.chain)

        def named(kind: type[x509.GeneralName]) -> list[str]:
            return [str(name.value) for name in names or () if isinstance(name, kind)]

        self.hosts = [*named(x509.DNSName), *named(x509.IPAddress)]
        self.name = str(common[0].value) if common else next(iter(self.hosts), "")
        uris = named(x509.UniformResourceIdentifier)
        # None for a certificate from another authority's tools.
        self.role: str | None = next(
            (uri.removeprefix(ROLE_PREFIX) for uri in uris if uri.startswith("urn:fedexec:")), None
        )

    @property
    def signed_at(self) -> datetime.datetime:
        start = self.leaf.not_valid_before_utc
        return start if self.role is None else start + BACKDATING

    def names_host(self, host: str) -> bool:
        host = host.strip("[]").lower()
        with contextlib.suppress(ValueError):
            host = str(ipaddress.ip_address(host))
        spellings = (host, "*." + host.partition(".")[2])
        return any(name.lower() in spellings for name in self.hosts or [self.name])

    def issuers(self, authority: Certificate) -> list[x509.Certificate]:
        """Those that lead from it to the authority, which is the last."""
        return (chains.path_to(self.chain, authority.chain) or [])[1:]

    def date_fault(self) -> str | None:
        return next(filter(None, map(_date_fault, self.chain)), None)

    def fault(self, authority: Certificate, role: str) -> str | None:
        """What keeps it from serving in a role, as the rest of a sentence about it."""
        path = chains.path_to(self.chain, authority.chain)
        if path is None:
            return (
                f"is foreign: it was not issued by the authority in {AUTHORITY_FILE} "
                f"({authority.name!r}). Issue all of a federation's certificates from one authority"
            )
        if fault := self.date_fault():
            return f"{fault}. {_REISSUE}"
        if fault := _date_fault(path[-1]):
            return f"comes from an authority that {fault}. Make a new one: fedexec certs init"
        if self.role not in (None, role):
            return f"has the role {self.role!r}, not {role!r}. {_REISSUE} --role {role}"
        for each in [self.leaf, *path[1:-1]]:
            uses = chains.extension(each, x509.ExtendedKeyUsage)
            if uses is not None and TLS_USES[role] not in uses:
                side = "server" if role == WORKER else "client"
                return f"is not for a TLS {side}, which a {role} is, whichever end dials"
        for index, each in enumerate(path):
            if not key_kinds.suits_tls(each, issues=index > 0):
                return (
                    f"{'has an issuer with' if index else 'has'} a key of the kind "
                    f"{key_kinds.describe(each)}, which gRPC's TLS cannot use. Issue it again "
                    "with a key of P-256, P-384 or RSA"
                )
        if breach := chains.breach(path, now()):
            return f"breaks the rules of its chain ({breach}). Ask its authority for another"
        return None


# The worker is always the TLS server, also when it dials. So TLS itself keeps the roles apart.
TLS_USES = {
    WORKER: x509.ExtendedKeyUsageOID.SERVER_AUTH,
    COORDINATOR: x509.ExtendedKeyUsageOID.CLIENT_AUTH,
}


def _date_fault(certificate: x509.Certificate) -> str | None:
    if now() > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now() < certificate.not_valid_before_utc:
        return f"is not valid before {certificate.not_valid_before_utc:%Y-%m-%d} (check the clock)"
    return None


def read_certificate(path: Path) -> Certificate:
    pem = _read(path)
    try:
        return Certificate(pem)
    except ValueError:
        raise ArgumentError(f"{path} is not a certificate in PEM form. Copy it again.") from None


def read_key(path: Path, certificate: Certificate) -> Any:
    pem = _read(path)
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ArgumentError(
            f"{path} is not a private key in PEM form without a password. Copy it again."
        ) from None
    if key.public_key() != certificate.leaf.public_key():
        raise ArgumentError(f"{path} is not the key of the certificate beside it. Copy both again.")
    return key


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        state = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        raise ArgumentError(
            f"{path} {state} ({error.strerror}). A member's folder holds {AUTHORITY_FILE}, "
            f"{CERTIFICATE_FILE} and {KEY_FILE}: `fedexec certs request` writes the key, and "
            "`fedexec certs sign` the others."
        ) from None


@dataclasses.dataclass(frozen=True)
class Credentials:
    """What a worker or a coordinator proves itself with, and whom it trusts."""

    folder: Path
    authority: Certificate
    certificate: Certificate
    key: Any = dataclasses.field(repr=False)

    @classmethod
    def load(cls, folder: str | os.PathLike, role: str) -> Credentials:
        """Raises `ArgumentError` unless the folder can serve in this role."""
        path = Path(folder).expanduser()
        certificate = read_certificate(path / CERTIFICATE_FILE)
        authority = read_certificate(path / AUTHORITY_FILE)
        key = read_key(path / KEY_FILE, certificate)
        if fault := certificate.fault(authority, role):
            raise ArgumentError(f"The certificate in {path} {fault}.")
        return cls(path, authority, certificate, key)

    @functools.cached_property
    def key_pem(self) -> bytes:
        return key_to_pem(self.key)

    def expiry_warning(self) -> str | None:
        latest_root = max(root.not_valid_after_utc for root in self.authority.chain)
        end = min(latest_root, *(each.not_valid_after_utc for each in self.certificate.chain))
        if end - now() > _WARN_AHEAD:
            return None
        return f"The certificate in {self.folder} expires on {end:%Y-%m-%d}. {_REISSUE}."


def key_to_pem(key: Any) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
