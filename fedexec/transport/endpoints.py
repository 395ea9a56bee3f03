"""Where a connection gets its channels from."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Iterator

import grpc

from fedexec.security.certificates import Credentials
from fedexec.transport import addresses, tls


class Endpoint(abc.ABC):
    """A way to reach one worker."""

    address: str
    silence = "it has not answered"
    _met = False

    @abc.abstractmethod
    def channel(
        self, closed: threading.Event, timeout: float
    ) -> contextlib.AbstractContextManager[grpc.Channel | None]:
        """A channel for one attempt, or None if `closed` is set while waiting for one."""

    def met(self) -> None:
        """Notes that the worker has answered."""
        self._met = True

    def diagnose(self) -> str | None:
        """After a failed attempt, the fault in the certificates, if that is the cause."""
        return None

    def mend(self) -> str:
        return "Check that it is running, and its address." + addresses.proxy_hint(self.address)


class Dialled(Endpoint):
    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        # A plain copy: an address may keep its cluster alive, and a connection's thread must not.
        self.address = "".join(address)
        self._credentials = credentials
        self._host = "localhost" if addresses.is_unix(address) else addresses.split(address)[0]

    def channel(
        self, closed: threading.Event, timeout: float
    ) -> contextlib.AbstractContextManager[grpc.Channel]:
        secured = self._credentials and tls.for_channel(self._credentials)
        host = self._host if addresses.is_unix(self.address) else None
        return addresses.closing(addresses.open_channel(self.address, secured, host, timeout))

    def diagnose(self) -> str | None:
        if addresses.proxy_hint(self.address) or (self._met and self._credentials is None):
            return None
        try:
            return tls.mismatch(self._credentials, tls.certificate_at(self.address), self._host)
        except OSError:
            return None


class Given(Endpoint):
    """A user's own channel, which is theirs to close."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.address, self._channel = addresses.of_channel(channel), channel

    @contextlib.contextmanager
    def channel(self, closed: threading.Event, timeout: float) -> Iterator[grpc.Channel]:
        yield self._channel


def endpoint_of(
    target: str | grpc.Channel | Endpoint, credentials: Credentials | None = None
) -> Endpoint:
    if isinstance(target, addresses.ClusterAddress) and target.endpoint is not None:
        return target.endpoint
    if isinstance(target, Endpoint):
        return target
    return Dialled(target, credentials) if isinstance(target, str) else Given(target)
