"""A request for a certificate (PKCS #10), with which a member's key stays where it was made."""

from __future__ import annotations

import dataclasses
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fedexec.errors import ArgumentError
from fedexec.pki import folders
from fedexec.pki.certificates import CURVES, KEY_FILE, UNREADABLE

REQUEST_FILE = "request.pem"
_LARGEST_BYTES = 2**16
_RSA_BITS = range(2048, 8192 + 1)
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LONGEST_NAME = 64


def write(name: str, hosts: Sequence[str], out: Path) -> None:
    """Makes a key, and a request for it."""
    check_name(name)
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(subject_of(name))
    if hosts:
        asked = x509.SubjectAlternativeName([*map(parse_host, dict.fromkeys(hosts))])
        builder = builder.add_extension(asked, critical=False)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    folders.write_new(out, {KEY_FILE: folders.key_to_pem(key), REQUEST_FILE: pem})


@dataclasses.dataclass(frozen=True)
class Request:
    """What somebody asks for. Its signature proves only that they have the key.

    Attributes:
        name: Empty unless it gives exactly one.
        asks_more: Whether it has anything besides a name and hosts, none of which is ever granted.
    """

    name: str
    hosts: list[str]
    key: Any
    asks_more: bool

    @classmethod
    def read(cls, path: Path) -> Request:
        try:
            with path.open("rb") as file:
                pem = file.read(_LARGEST_BYTES + 1)
        except OSError as error:
            raise ArgumentError(
                f"{path} cannot be read ({error.strerror}). Give the member's {REQUEST_FILE}."
            ) from None
        if b"PRIVATE KEY-----" in pem:
            raise ArgumentError(
                f"{path} holds a private key, which must stay with its member. If it was sent to "
                f"you, ask for a new key to be made, and for its {REQUEST_FILE} alone."
            )
        try:
            if len(pem) > _LARGEST_BYTES:
                raise ValueError
            signed = x509.load_pem_x509_csr(pem)
            request, is_intact = cls._of(signed), signed.is_signature_valid
        except UNREADABLE:
            raise ArgumentError(
                f"{path} is not a request in PEM form. Ask for the {REQUEST_FILE} that "
                "`fedexec certs request` writes."
            ) from None
        if not _is_strong(request.key):
            raise ArgumentError(
                f"The key in {path} is too weak, or of a kind that gRPC's TLS cannot use. Ask for "
                "one of P-256, P-384, or RSA with 2048 to 8192 bits."
            )
        if not is_intact:
            raise ArgumentError(
                f"The signature of {path} is wrong: it was changed on the way. Ask for it again."
            )
        return request

    @classmethod
    def _of(cls, signed: x509.CertificateSigningRequest) -> Request:
        common = signed.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        hosts, asks_more = [], len(signed.subject) > len(common)
        for extension in signed.extensions:
            value = extension.value
            for each in value if isinstance(value, x509.SubjectAlternativeName) else [value]:
                if isinstance(each, (x509.DNSName, x509.IPAddress)):
                    hosts.append(str(each.value))
                else:
                    asks_more = True
        name = str(common[0].value) if len(common) == 1 else ""
        return cls(name, hosts, signed.public_key(), asks_more)


def _is_strong(key: Any) -> bool:
    if isinstance(key, rsa.RSAPublicKey):
        return key.key_size in _RSA_BITS and key.public_numbers().e >= 65537
    return isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in CURVES


def check_name(name: str) -> None:
    if not _HOST_NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ArgumentError(
            f"A name has up to {_LONGEST_NAME} letters, digits, dots and dashes, unlike {name!r}."
        )


def subject_of(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def parse_host(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if not _HOST_NAME.fullmatch(text.removeprefix("*.")):
            raise ArgumentError(
                f"--host takes a host's name or IP address without a port, not {text!r}."
            ) from None
        return x509.DNSName(text)
