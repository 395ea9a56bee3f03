"""The list of revoked certificates: a standard CRL (RFC 5280).

A CRL gives serial numbers, which an authority knows only for the certificates in its register. So
ours also gives, in an extension that other tools pass over, each revoked name and a time: all that
name's certificates that were signed by then are revoked.
"""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedexec.pki import certificates
from fedexec.pki.certificates import Certificate

LIST_FILE = "crl.pem"
VERSION = 1
# Under 2.25 any UUID is an identifier, which needs no registration (ITU-T X.667).
_NAMES = x509.ObjectIdentifier("2.25.158954803029620413207377850566073769981")
_BEGIN = b"-----BEGIN X509 CRL-----"


class UnusableList(Exception):
    """Its text is the rest of a sentence about the list."""


@dataclasses.dataclass
class Revocations:
    """When each certificate, by its issuer and serial number, and each name was revoked."""

    serials: dict[tuple[x509.Name, int], datetime.datetime] = dataclasses.field(
        default_factory=dict
    )
    names: dict[str, datetime.datetime] = dataclasses.field(default_factory=dict)
    number: int = 0
    ends: datetime.datetime | None = None

    @classmethod
    def parse(cls, pem: bytes, issuers: Sequence[x509.Certificate]) -> Revocations:
        """The file may hold a list from each of several issuers. Raises `UnusableList`."""
        found = cls()
        try:
            for block in pem.split(_BEGIN)[1:] or [b""]:
                found._add(x509.load_pem_x509_crl(_BEGIN + block), issuers)
        except (*certificates.UNREADABLE, AttributeError):
            raise UnusableList("is damaged") from None
        return found

    def fault(self, certificate: Certificate) -> str | None:
        """The rest of a sentence about a certificate, if it or an issuer of it is revoked."""
        times = [self.serials.get((each.issuer, each.serial_number)) for each in certificate.chain]
        if (until := self.names.get(certificate.name)) and certificate.signed_at <= until:
            times.append(until)
        if time := next(filter(None, times), None):
            return f"was revoked on {time:%Y-%m-%d}. To join again, make a new key and request"
        return None

    def sign(self, root: x509.Certificate, key: Any) -> bytes:
        """It lasts as long as the authority, so that nobody has to send it round for its age."""
        builder = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(root.subject)
            .last_update(certificates.now() - certificates.BACKDATING)
            .next_update(root.not_valid_after_utc)
            .add_extension(x509.CRLNumber(self.number), critical=False)
            .add_extension(x509.UnrecognizedExtension(_NAMES, _encode(self.names)), critical=False)
        )
        if identifier := certificates.extension(root, x509.SubjectKeyIdentifier):
            issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier)
            builder = builder.add_extension(issuer, critical=False)
        for (_, serial), time in self.serials.items():
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(time)
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def _add(self, crl: x509.CertificateRevocationList, issuers: Sequence[Any]) -> None:
        named = [each for each in issuers if each.subject == crl.issuer and may_revoke(each)]
        if not named:
            raise UnusableList(
                f"is foreign: the authority in {certificates.AUTHORITY_FILE} did not make it"
            )
        if not any(crl.is_signature_valid(each.public_key()) for each in named):
            raise UnusableList("is damaged: its signature is wrong")
        for extension in crl.extensions:
            value = extension.value
            if extension.oid == _NAMES:
                for name, time in _decode(value.value).items():
                    self.names[name] = max(time, self.names.get(name, time))
            elif isinstance(value, x509.CRLNumber):
                self.number = max(self.number, value.crl_number)
            elif extension.critical and not isinstance(value, x509.IssuingDistributionPoint):
                raise UnusableList("is not a full list, but of a kind that fedexec cannot read")
        issuer = crl.issuer
        for each in crl:
            self.serials[issuer, each.serial_number] = each.revocation_date_utc
        self.ends = min(filter(None, (self.ends, crl.next_update_utc)), default=None)


def may_revoke(issuer: x509.Certificate) -> bool:
    usage = certificates.extension(issuer, x509.KeyUsage)
    return usage is None or usage.crl_sign


def _encode(names: Mapping[str, datetime.datetime]) -> bytes:
    """JSON, as a UTF8String in DER."""
    times = {name: time.isoformat() for name, time in names.items()}
    text = json.dumps({"version": VERSION, "names": times}).encode()
    size = len(text).to_bytes((len(text).bit_length() + 7) // 8, "big")
    return b"\x0c" + (bytes([0x80 + len(size)]) if len(text) > 127 else b"") + size + text


def _decode(der: bytes) -> dict[str, datetime.datetime]:
    fields = json.loads(der[2 + max(0, der[1] - 0x80) :])
    if fields["version"] != VERSION:
        raise UnusableList("was written by a later fedexec, which this one must be upgraded to")
    return {name: datetime.datetime.fromisoformat(time) for name, time in fields["names"].items()}
