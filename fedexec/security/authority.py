"""A federation's certificate authority, and the folders that it issues."""

from __future__ import annotations

import datetime
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedexec.errors import ArgumentError
from fedexec.security import certificates
from fedexec.security.certificates import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, WORKER

AUTHORITY_KEY_FILE = "ca-key.pem"
AUTHORITY_DAYS, MEMBER_DAYS = 3650, 730
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LONGEST_NAME = 64


def create(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    # Distinct names let an error say which authority was expected.
    name = _subject(f"fedexec authority {secrets.token_hex(4)}")
    certificate = (
        _builder(name, name, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    files = {AUTHORITY_KEY_FILE: certificates.key_to_pem(key), AUTHORITY_FILE: _pem(certificate)}
    _write_new(folder, files)


def issue(
    authority: Path, name: str, role: str, hosts: Sequence[str], out: Path, days: int = MEMBER_DAYS
) -> None:
    """A worker's name is also one of its hosts: a coordinator knows it by that when it dials in."""
    if not _HOST_NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ArgumentError(
            f"A name has up to {_LONGEST_NAME} letters, digits, dots and dashes, unlike {name!r}."
        )
    if not (authority / AUTHORITY_KEY_FILE).exists():
        raise ArgumentError(f"{authority} holds no authority. Make one with: fedexec certs init")
    if authority.resolve().is_relative_to(out.resolve()):
        raise ArgumentError(
            "--out would hold the authority's key, which members must never get. Choose another."
        )
    root = certificates.read_certificate(authority / AUTHORITY_FILE)
    root_key = certificates.read_key(authority / AUTHORITY_KEY_FILE, root)
    if fault := root.date_fault():
        raise ArgumentError(f"The authority {fault}. Make a new one with: fedexec certs init")
    names = [*map(_host, dict.fromkeys([*hosts, name] if role == WORKER else hosts))]
    names.append(x509.UniformResourceIdentifier(certificates.ROLE_PREFIX + role))
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_subject(name), root.leaf.subject, key, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([certificates.TLS_USES[role]]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), False
        )
        .sign(root_key, hashes.SHA256())
    )
    files = {
        KEY_FILE: certificates.key_to_pem(key),
        CERTIFICATE_FILE: _pem(certificate),
        AUTHORITY_FILE: root.pem,
    }
    _write_new(out, files)


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _HOST_NAME.fullmatch(host.removeprefix("*.")):
            raise ArgumentError(
                f"--host takes a host's name or IP address without a port, not {host!r}."
            ) from None
        return x509.DNSName(host)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _builder(subject: x509.Name, issuer: x509.Name, key: Any, days: int) -> x509.CertificateBuilder:
    today = certificates.now()
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(today - datetime.timedelta(days=1))  # Sites' clocks differ.
        .not_valid_after(today + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def _write_new(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all the files or none, and never beside another key."""
    for name in (AUTHORITY_KEY_FILE, KEY_FILE, *files):
        if os.path.lexists(folder / name):
            raise ArgumentError(
                f"{folder / name} exists, and keys are never overwritten. Choose a new folder."
            )
    written = []
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o600 if name in (AUTHORITY_KEY_FILE, KEY_FILE) else 0o644
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            written.append(folder / name)
            with open(descriptor, "wb") as file:
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None
