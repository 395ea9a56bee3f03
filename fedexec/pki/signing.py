"""All that goes into a certificate."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedexec.pki import certificates, names
from fedexec.pki.certificates import WORKER, Certificate


def root(name: str, key: Any, days: int) -> Certificate:
    subject = names.subject(name)
    builder = (
        _builder(subject, subject, key.public_key(), certificates.now(), days)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
    )
    return _signed(builder, key)


def member(
    key: Any,
    name: str,
    role: str,
    hosts: Sequence[str],
    time: datetime.datetime,
    days: int,
    issuer: Certificate,
    issuer_key: Any,
) -> Certificate:
    """A worker's name is also one of its hosts: a coordinator knows it by that when it dials in."""
    names.check(name)
    others = [*map(names.host, dict.fromkeys([*hosts, name] if role == WORKER else hosts))]
    others.append(x509.UniformResourceIdentifier(certificates.ROLE_PREFIX + role))
    builder = (
        _builder(names.subject(name), issuer.leaf.subject, key, time, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([certificates.TLS_USES[role]]), critical=False)
        .add_extension(x509.SubjectAlternativeName(others), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False
        )
    )
    return _signed(builder, issuer_key)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: Any, time: datetime.datetime, days: int
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(time - certificates.BACKDATING)
        .not_valid_after(time + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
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


def _signed(builder: x509.CertificateBuilder, key: Any) -> Certificate:
    return Certificate(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
