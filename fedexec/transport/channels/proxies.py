"""Which proxy a connection goes through, by the machine's variables."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import urllib.request

from fedexec.transport.channels import addresses


def https_proxy(address: str) -> str | None:
    if not (proxy := urllib.request.getproxies().get("https")) or _is_direct(address):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def grpc_proxy(address: str) -> str | None:
    """The one that gRPC would go through. It ignores one that is written in any other way."""
    proxy = os.environ.get(_grpc_variable() or "", "")
    return proxy if proxy.startswith("http://") and not _is_direct(address) else None


def hint(address: str) -> str:
    if grpc_proxy(address) is None:
        return ""
    return (
        f" The connection goes through the proxy in ${_grpc_variable()}, unless $no_proxy lists "
        "the host."
    )


def _grpc_variable() -> str | None:
    return next(filter(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy")), None)


def _is_direct(address: str) -> bool:
    if addresses.is_local(address):
        return True
    host = addresses.split(address)[0]
    # urllib knows no ranges, as 10.0.0.0/8 is.
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return any(map(urllib.request.proxy_bypass, (host, address)))
