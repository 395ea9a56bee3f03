"""A certificate and its chain, and what is wrong with them.

TLS decides whom to let in. The checks here explain its refusals, which gRPC does not. They stand in
for it at a hub, with the peers of a secure sum, and with a worker that a channel is pinned to.
"""

from __future__ import annotations

import contextlib
import datetime
import ipaddress
from collections.abc import Sequence
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from OpenSSL import crypto

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
WORKER, COORDINATOR, HUB = ROLES = "worker", "coordinator", "hub"
# An alternative name. Its version is that of everything fedexec puts into a certificate.
ROLE_PREFIX = "urn:fedexec:v1:"
# How long before it is signed a certificate of ours begins, since sites' clocks differ.
BACKDATING = datetime.timedelta(days=1)
# Those with which gRPC's TLS can shake hands.
CURVES = ("secp256r1", "secp384r1")
REISSUE = "Get a new one with: fedexec certs sign"
# What cryptography raises for a damaged certificate, request or list.
UNREADABLE = (
    ValueError,
    TypeError,
    LookupError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class Certificate:
    """A certificate, and any intermediate ones that follow it. Raises `ValueError`."""

    def __init__(self, pem: bytes) -> None:
        try:
            self.chain = x509.load_pem_x509_certificates(pem)
            self.leaf = self.chain[0]
            names = extension(self.leaf, x509.SubjectAlternativeName)
            common = self.leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        except UNREADABLE as error:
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

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        """For one without a `fault`, whose key is then of a kind that signs."""
        key: Any = self.leaf.public_key()
        try:
            key.verify(signature, message, *signature_scheme(key))
        except InvalidSignature:
            return False
        return True

    def issuers(self, authority: Certificate) -> list[x509.Certificate]:
        """Those that lead from it to the authority, which is the last."""
        return (_path_to(self.chain, authority.chain) or [])[1:]

    def date_fault(self) -> str | None:
        return next(filter(None, map(_date_fault, self.chain)), None)

    def fault(self, authority: Certificate, role: str) -> str | None:
        """What keeps it from serving in a role, as the rest of a sentence about it."""
        path = _path_to(self.chain, authority.chain)
        if path is None:
            return (
                f"is foreign: it was not issued by the authority in {AUTHORITY_FILE} "
                f"({authority.name!r}). Issue all of a federation's certificates from one authority"
            )
        if fault := self.date_fault():
            return f"{fault}. {REISSUE}"
        if fault := _date_fault(path[-1]):
            return f"comes from an authority that {fault}. Make a new one: fedexec certs init"
        if self.role not in (None, role):
            return f"has the role {self.role!r}, not {role!r}. {REISSUE} --role {role}"
        for each in [self.leaf, *path[1:-1]]:
            uses = extension(each, x509.ExtendedKeyUsage)
            if uses is not None and TLS_USES[role] not in uses:
                side = "client" if role == COORDINATOR else "server"
                return f"is not for a TLS {side}, which a {role} is, whichever end dials"
        for index, each in enumerate(path):
            if not _suits_tls(each, issues=index > 0):
                return (
                    f"{'has an issuer with' if index else 'has'} a key of the kind "
                    f"{_kind_of_key(each)}, which gRPC's TLS cannot use. Issue it again "
                    "with a key of P-256, P-384 or RSA"
                )
        if breach := _breach(path):
            return f"breaks the rules of its chain ({breach}). Ask its authority for another"
        return None


# The worker is always the TLS server, also when it dials. So TLS itself keeps the roles apart.
TLS_USES = {
    WORKER: x509.ExtendedKeyUsageOID.SERVER_AUTH,
    COORDINATOR: x509.ExtendedKeyUsageOID.CLIENT_AUTH,
    HUB: x509.ExtendedKeyUsageOID.SERVER_AUTH,
}


def signature_scheme(key: Any) -> tuple[Any, ...]:
    if isinstance(key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), 32), hashes.SHA256()
    return (ec.ECDSA(hashes.SHA256()),) if isinstance(key, ec.EllipticCurvePublicKey) else ()


def _date_fault(certificate: x509.Certificate) -> str | None:
    if now() > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now() < certificate.not_valid_before_utc:
        return f"is not valid before {certificate.not_valid_before_utc:%Y-%m-%d} (check the clock)"
    return None


def _suits_tls(certificate: x509.Certificate, *, issues: bool) -> bool:
    """gRPC checks a certificate's signature by more kinds of key than a handshake's."""
    try:
        key = certificate.public_key()
    except (ValueError, UnsupportedAlgorithm):
        return False
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.curve.name in CURVES or (issues and key.curve.name == "secp521r1")
    if isinstance(key, rsa.RSAPublicKey):
        return certificate.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5
    return issues and isinstance(key, ed25519.Ed25519PublicKey)


def _kind_of_key(certificate: x509.Certificate) -> str:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key = certificate.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key.curve.name.replace("secp521r1", "P-521")
        return type(key).__name__.removesuffix("PublicKey").replace("RSA", "RSA-PSS")
    return "unknown"


def _path_to(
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


def _breach(path: Sequence[x509.Certificate]) -> str | None:
    """Why OpenSSL refuses a path from a member to its authority.

    cryptography's own verifier knows only the forms of the public web. Private authorities use
    others that TLS takes: version 1, Ed25519, `.example.org` as a constraint.
    """
    try:
        member, *between, authority = map(crypto.X509.from_cryptography, path)
        trusted = crypto.X509Store()
        trusted.add_cert(authority)
        trusted.set_time(now())
        trusted.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # It need not be a root.
        crypto.X509StoreContext(trusted, member, between).verify_certificate()
    except (crypto.X509StoreContextError, crypto.Error) as error:
        return str(error)
    return None
