"""Which addresses are on this machine, and how to reach one."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import secrets
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import grpc

from fedexec.concurrency.threads import start_thread
from fedexec.errors import ArgumentError

# TFF's plain protocol sends a value as one message.
MESSAGE_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.max_send_message_length", 2**31 - 1),
]
# Linux's abstract names leave no file behind, but have no permissions either.
ABSTRACT = sys.platform == "linux"

# The addresses of the `LocalCluster`s that this process has started, or that it is a worker of.
OF_OWN_CLUSTERS: set[str] = set()


class ClusterAddress(str):
    """An address that keeps its cluster alive, and may bring its own way to be dialled."""

    cluster: Any
    endpoint: Any

    def __new__(cls, address: str, cluster: Any, endpoint: Any = None) -> ClusterAddress:
        self = super().__new__(cls, address)
        self.cluster, self.endpoint = cluster, endpoint
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, ("".join(self),)


def is_unix(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))


def is_local_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or is_unix(host)


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_local(address: str) -> bool:
    return is_unix(address) or is_local_host(address.rpartition(":")[0])


def is_host_and_port(address: str) -> bool:
    parts = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    return parts is not None and 0 < int(parts[2]) < 2**16


def check(address: str, insecure: bool) -> None:
    """`insecure` allows any address, as certificates do too."""
    if isinstance(address, ClusterAddress) and address.endpoint is not None:
        return  # It has certificates of its own.
    if not is_unix(address) and not is_host_and_port(address):
        raise ArgumentError(
            f"{address!r} is not an address. Write HOST:PORT, as in clinic-a:8470. For workers at "
            "a hub, give their names, and its URL as via=."
        )
    if not is_local(address) and not insecure:
        raise ArgumentError(
            f"{address} reaches beyond this machine, and the connection would be neither encrypted "
            "nor authenticated. Pass certs=, or on a network that you trust, insecure=True."
        )


def open_channel(
    address: str,
    credentials: grpc.ChannelCredentials | None = None,
    host: str | None = None,
    timeout: float = 30.0,
) -> grpc.Channel:
    """`host` is the name that the server's certificate must have, if not the address's own."""
    options: list[tuple[str, Any]] = [
        *MESSAGE_SIZE_OPTIONS,
        # Otherwise a new channel would inherit a dead connection, or an old one's backoff.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Only with keepalive does gRPC have the kernel give up on a write that nobody takes.
        ("grpc.keepalive_time_ms", 2 * 60 * 60 * 1000),
        stuck_write_option(timeout + 5),
        ("grpc.enable_http_proxy", int(not is_local(address))),
    ]
    if credentials is None:
        return grpc.insecure_channel(address, options)
    if host is not None:
        options.append(("grpc.ssl_target_name_override", host))
    return grpc.secure_channel(address, credentials, options)


def stuck_write_option(seconds: float) -> tuple[str, int]:
    return "grpc.keepalive_timeout_ms", int(1000 * min(seconds, 2e6))


@contextlib.contextmanager
def closing(channel: grpc.Channel) -> Iterator[grpc.Channel]:
    """gRPC's own close waits for a write that is stuck, so it is not waited for long."""
    try:
        yield channel
    finally:
        start_thread(channel.close, name="close").join(0.2)


def of_channel(channel: grpc.Channel) -> str:
    try:
        return channel._channel.target().decode().removeprefix("dns:///")
    except AttributeError:  # An intercepted channel does not say.
        return f"channel-{id(channel):x}"


class PrivateSocket:
    """A name for one.

    Attributes:
        address: What gRPC calls it.
        path: What Python calls it.
    """

    def __init__(self) -> None:
        if ABSTRACT:
            name = f"fedexec-{secrets.token_hex(16)}"
            self.address, self.path = f"unix-abstract:{name}", f"\0{name}"
        else:
            # Only its owner can enter it, and it lasts as long as this object.
            self._folder = tempfile.TemporaryDirectory(prefix="fedexec-")
            self.path = os.path.join(self._folder.name, "socket")
            self.address = f"unix:{self.path}"

    def close(self) -> None:
        if not ABSTRACT:
            self._folder.cleanup()


def is_from_us(connection: socket.socket) -> bool:
    if not ABSTRACT:
        return True
    caller = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", caller)[0] == os.getpid()
