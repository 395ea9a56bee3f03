"""Mutual TLS for gRPC, and why a handshake failed."""

from __future__ import annotations

import base64
import contextlib
import http.client
import socket
import ssl
import urllib.parse

import grpc
from cryptography.hazmat.primitives.serialization import Encoding

from fedexec.display import printable
from fedexec.pki import certificates
from fedexec.pki.certificates import COORDINATOR, WORKER, Certificate
from fedexec.pki.folders import Credentials, MemberFolder, Membership
from fedexec.transport.channels import addresses, proxies


def for_server(folder: MemberFolder) -> grpc.ServerCredentials:
    """gRPC asks for the certificate at each new connection."""

    def configuration() -> grpc.ServerCertificateConfiguration:
        own = folder.current().own
        pair = (own.key_pem, own.certificate.pem)
        return grpc.ssl_server_certificate_configuration([pair], own.authority.pem)

    return grpc.dynamic_ssl_server_credentials(
        configuration(), configuration, require_client_authentication=True
    )


def for_channel(own: Credentials, pinned: Certificate | None = None) -> grpc.ChannelCredentials:
    """With `pinned`, the server must have that very certificate, which the caller has checked.

    gRPC's Python takes no list of revocations, and does not say what certificate a server has.
    """
    trusted = own.authority.pem if pinned is None else pinned.leaf.public_bytes(Encoding.PEM)
    return grpc.ssl_channel_credentials(trusted, own.key_pem, own.certificate.pem)


def mismatch(member: Membership | None, worker: Certificate | None, host: str) -> str | None:
    """Why a coordinator and the worker that it knows as `host` cannot agree, if they cannot."""
    if member is None:
        return "it needs a certificate, which is missing here. Pass certs=" if worker else None
    if worker is None:
        return "its certificate is missing: it does not speak TLS. Start it with --certs"
    own = member.own
    if trouble := member.why_unusable():
        return f"our {trouble}"
    if fault := own.certificate.fault(own.authority, COORDINATOR):
        return f"our own certificate {fault}"
    if fault := worker.fault(own.authority, WORKER) or member.revoked(worker):
        return f"its certificate {fault}"
    if not worker.names_host(host):
        return (
            f"its certificate is wrongly named: it is for {worker.hosts}, not {host!r}. Use one of "
            "those, or issue it again with another --host"
        )
    return None


def certificate_at(address: str, own: Credentials | None, timeout: float) -> Certificate | None:
    """What a server presents, unverified, or None if it answers without TLS. Raises `OSError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if own is not None:  # Or the site's log would report a failed handshake.
        with contextlib.suppress(OSError):
            files = own.folder / certificates.CERTIFICATE_FILE, own.folder / certificates.KEY_FILE
            context.load_cert_chain(*files, password="")
    host = None if addresses.is_unix(address) else addresses.split(address)[0]
    try:
        with (
            _dial(address, timeout) as plain,
            context.wrap_socket(plain, server_hostname=host) as secured,
        ):
            # Before Python 3.13 only the private object gives the intermediates too.
            chain = secured._sslobj.get_unverified_chain()  # type: ignore[attr-defined]
        return Certificate("".join(each.public_bytes() for each in chain or ()).encode())
    except ssl.SSLError as error:
        if error.reason == "WRONG_VERSION_NUMBER":
            return None
        raise
    except ValueError as error:
        raise OSError(error) from None


def _dial(address: str, timeout: float) -> socket.socket:
    """The way that gRPC would go."""
    if addresses.is_unix(address):
        scheme, _, path = address.partition(":")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(path if scheme == "unix" else f"\0{path}")
            return connection.dup()
    if (proxy := proxies.grpc_proxy(address)) is None:
        return socket.create_connection(addresses.split(address), timeout)
    try:
        login, _, place = urllib.parse.urlsplit(proxy).netloc.rpartition("@")
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        headers = {"Proxy-Authorization": f"Basic {token}"} if login else {}
        with contextlib.closing(http.client.HTTPConnection(place, timeout=timeout)) as tunnel:
            tunnel.set_tunnel(address, headers=headers)
            tunnel.connect()
            return tunnel.sock.dup()
    except (OSError, http.client.HTTPException, ValueError) as error:
        # The text of the others may quote the password.
        cause = error if isinstance(error, OSError) else type(error).__name__
        raise OSError(f"the proxy cannot be used: {printable(str(cause), keep='')}") from None
