"""Where a member dials: a hub's URL, or the address of a coordinator that listens."""

from __future__ import annotations

import dataclasses
import urllib.parse

from fedexec.errors import ArgumentError
from fedexec.transport.channels import addresses


@dataclasses.dataclass(frozen=True)
class Route:
    """`text` is what the user wrote, and `address` its HOST:PORT."""

    text: str
    address: str
    is_hub: bool

    @classmethod
    def to_hub(cls, url: str, option: str) -> Route:
        if "@" in url:  # It is not quoted, since that may be a password.
            raise ArgumentError(f"{option} takes a URL without a user: certificates admit members.")
        try:
            parts = urllib.parse.urlsplit(url)
            port = {"ws": 80, "wss": 443}[parts.scheme] if parts.port is None else parts.port
            host = parts.hostname or ""
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        except (ValueError, KeyError):
            address = ""
        is_plain_text = url.isprintable() and not {" ", "#"} & set(url)
        if not (url.startswith(("ws://", "wss://")) and is_plain_text):
            address = ""
        if not addresses.is_host_and_port(address):
            raise ArgumentError(
                f"{option} takes a hub's URL, as in wss://hub.example/fedexec, not {url!r}."
            )
        route = cls(url, address, is_hub=True)
        if not route.has_outer_tls and not addresses.is_local(address):
            raise ArgumentError(f"ws:// is only for a hub on this machine. Write wss{url[2:]}.")
        return route

    @classmethod
    def to_join(cls, text: str) -> Route:
        if "://" in text or "@" in text:
            return cls.to_hub(text, "--join")
        if not addresses.is_host_and_port(text):
            raise ArgumentError(
                f"--join takes a hub's wss://HOST/PATH or a coordinator's HOST:PORT, not {text!r}."
            )
        return cls(text, text, is_hub=False)

    @property
    def url(self) -> str:
        return self.text if self.is_hub else f"ws://{self.address}/"

    @property
    def host(self) -> str:
        return addresses.split(self.address)[0]

    @property
    def has_outer_tls(self) -> bool:
        return self.url.startswith("wss:")

    def __str__(self) -> str:
        return f"the {'hub' if self.is_hub else 'coordinator'} at {self.text}"
