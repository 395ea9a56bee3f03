"""The kinds of key that gRPC's TLS can use."""

from __future__ import annotations

import contextlib

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa


def suits_tls(certificate: x509.Certificate, *, issues: bool) -> bool:
    """gRPC checks a certificate's signature by more kinds of key than a handshake's."""
    try:
        key = certificate.public_key()
    except (ValueError, UnsupportedAlgorithm):
        return False
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.curve.name in ("secp256r1", "secp384r1", *(["secp521r1"] if issues else []))
    if isinstance(key, rsa.RSAPublicKey):
        return certificate.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5
    return issues and isinstance(key, ed25519.Ed25519PublicKey)


def describe(certificate: x509.Certificate) -> str:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key = certificate.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key.curve.name.replace("secp521r1", "P-521")
        return type(key).__name__.removesuffix("PublicKey").replace("RSA", "RSA-PSS")
    return "unknown"
