"""Mutual TLS for gRPC, and why a handshake failed."""

from __future__ import annotations

import socket
import ssl
from typing import Any

import grpc

from fedexec.security.certificates import COORDINATOR, WORKER, Certificate, Credentials
from fedexec.transport import addresses

_PROBE_SECONDS = 2.0


def for_server(own: Credentials) -> grpc.ServerCredentials:
    pair = (own.key_pem, own.certificate.pem)
    return grpc.ssl_server_credentials([pair], own.authority.pem, require_client_auth=True)


def for_channel(own: Credentials) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(own.authority.pem, own.key_pem, own.certificate.pem)


def mismatch(own: Credentials | None, worker: Certificate | None, host: str) -> str | None:
    """Why a coordinator and the worker that it knows as `host` cannot agree, if they cannot."""
    if own is None:
        return "it needs a certificate, which is missing here. Pass certs=" if worker else None
    if worker is None:
        return "its certificate is missing: it does not speak TLS. Start it with --certs"
    if fault := own.certificate.fault(own.authority, COORDINATOR):
        return f"our own certificate {fault}"
    if fault := worker.fault(own.authority, WORKER):
        return f"its certificate {fault}"
    if not worker.names_host(host):
        return (
            f"its certificate is wrongly named: it is for {worker.hosts}, not {host!r}. Use one of "
            "those, or issue it again with another --host"
        )
    return None


def certificate_at(address: str) -> Certificate | None:
    """What a server presents, unverified, or None if it answers without TLS. Raises `OSError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with _dial(address) as plain, context.wrap_socket(plain) as secured:
            # Before Python 3.13 only the private object gives the intermediates too.
            inner: Any = getattr(secured, "_sslobj", None)
            chain = inner.get_unverified_chain() if hasattr(inner, "get_unverified_chain") else []
            pem = "".join(each.public_bytes() for each in chain)
            leaf = secured.getpeercert(binary_form=True) or b""
        return Certificate((pem or ssl.DER_cert_to_PEM_cert(leaf)).encode())
    except ssl.SSLError as error:
        if error.reason == "WRONG_VERSION_NUMBER":
            return None
        raise
    except ValueError as error:
        raise OSError(error) from None


def _dial(address: str) -> socket.socket:
    if not addresses.is_unix(address):
        return socket.create_connection(addresses.split(address), _PROBE_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_PROBE_SECONDS)
    try:
        connection.connect(address.removeprefix("unix:"))
    except OSError:
        connection.close()
        raise
    return connection
