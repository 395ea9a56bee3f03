"""The name and the hosts of a member, as certificates and requests hold them."""

from __future__ import annotations

import ipaddress
import re

from cryptography import x509

from fedexec.errors import ArgumentError

_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LONGEST_NAME = 64


def check(name: str) -> None:
    if not _HOST_NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ArgumentError(
            f"A name has up to {_LONGEST_NAME} letters, digits, dots and dashes, unlike {name!r}."
        )


def subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def host(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if not _HOST_NAME.fullmatch(text.removeprefix("*.")):
            raise ArgumentError(
                f"--host takes a host's name or IP address without a port, not {text!r}."
            ) from None
        return x509.DNSName(text)
