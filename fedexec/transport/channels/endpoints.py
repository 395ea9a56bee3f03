"""Where a connection gets its channels from."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Iterator

import grpc

from fedexec.pki.certificates import Certificate
from fedexec.pki.folders import MemberFolder, Membership
from fedexec.transport.channels import addresses, proxies, tls

_PROBE_SECONDS = 2.0


class NoChannel(Exception):
    """Its text says why. Nobody need wait out a `permanent` cause."""

    def __init__(self, reason: str, *, permanent: bool) -> None:
        super().__init__(reason)
        self.permanent = permanent


class Endpoint(abc.ABC):
    """A way to reach one worker.

    Attributes:
        certified_name: The name in the worker's certificate, if it was seen before they met.
        required_name: The name that its certificate must have, and so its only one.
    """

    address: str
    certified_name = required_name = ""
    silence = "it has not answered"
    has_met = False

    @abc.abstractmethod
    def channel(
        self, closed: threading.Event, timeout: float
    ) -> contextlib.AbstractContextManager[grpc.Channel | None]:
        """A channel for one attempt, or None if `closed` is set while waiting for one.

        Raises `NoChannel`.
        """

    def is_outdated(self) -> bool:
        """Whether our certificates have changed so that the latest attempt must be made anew."""
        return False

    def met(self) -> None:
        """Notes that the worker has answered."""
        self.has_met = True

    def diagnose(self) -> str | None:
        """After a failed attempt, the fault in the certificates, if that is the cause."""
        return None

    def advice(self) -> str:
        return "Check that it is running, and its address." + proxies.hint(self.address)


class Certified(Endpoint):
    """One that follows the coordinator's folder of certificates, if it has one."""

    def __init__(self, folder: MemberFolder | None) -> None:
        self._folder = folder
        # What the latest attempt began with, and the certificate that it holds the worker to.
        self._attempt: tuple[Membership | None, Certificate | None] = (None, None)

    def is_outdated(self) -> bool:
        before, pinned = self._attempt
        if self._folder is None or before is None:
            return False
        now = self._folder.current()
        if now is before:
            return pinned is not None and now.why_unusable() is not None  # A list can run out.
        if now.own is not before.own or now.why_unusable() or before.why_unusable():
            return True
        if pinned is None:
            return bool(now.listed or before.listed)
        return now.revoked(pinned) is not None

    def _begin(self) -> Membership | None:
        member = self._folder.current() if self._folder else None
        self._attempt = member, None
        if member and (trouble := member.why_unusable()):
            raise NoChannel(f"our {trouble}", permanent=True)
        return member

    def _pin(
        self, member: Membership, worker: Certificate | None, host: str
    ) -> grpc.ChannelCredentials:
        """For a channel that takes only this certificate, which is checked here."""
        if fault := tls.mismatch(member, worker, host):
            raise NoChannel(fault, permanent=True)
        self._attempt = member, worker
        return tls.for_channel(member.own, worker)


class Dialled(Certified):
    def __init__(self, address: str, folder: MemberFolder | None = None) -> None:
        super().__init__(folder)
        # A plain copy: an address may keep its cluster alive, and a connection's thread must not.
        self.address = "".join(address)
        self._host = "localhost" if addresses.is_unix(address) else addresses.split(address)[0]

    def channel(
        self, closed: threading.Event, timeout: float
    ) -> contextlib.AbstractContextManager[grpc.Channel]:
        member = self._begin()
        worker = self._look(member, timeout) if member else None
        if member and member.listed:
            secured = self._pin(member, worker, self._host)
        else:
            secured = member and tls.for_channel(member.own)
        host = self._host if addresses.is_unix(self.address) else None
        return addresses.closing(addresses.open_channel(self.address, secured, host, timeout))

    def diagnose(self) -> str | None:
        if proxies.grpc_proxy(self.address) or (self.has_met and self._folder is None):
            return None
        member = self._attempt[0]
        try:
            worker = tls.certificate_at(self.address, None, _PROBE_SECONDS)
        except OSError:
            return None
        return tls.mismatch(member, worker, self._host)

    def _look(self, member: Membership, timeout: float) -> Certificate | None:
        """The worker's certificate, where it is needed: for the list, or for a name."""
        if self.has_met and member.listed is None:
            return None
        seconds = min(timeout, 2 * _PROBE_SECONDS if member.listed else _PROBE_SECONDS)
        try:
            worker = tls.certificate_at(self.address, member.own, seconds)
        except OSError as error:
            if member.listed is None:
                return None
            reason = f"it cannot be reached ({error.strerror or error})"
            raise NoChannel(reason, permanent=False) from None
        if worker and not self.has_met and not tls.mismatch(member, worker, self._host):
            self.certified_name = worker.name
        return worker


class Given(Endpoint):
    """A user's own channel, which is theirs to close."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.address, self._channel = addresses.of_channel(channel), channel

    @contextlib.contextmanager
    def channel(self, closed: threading.Event, timeout: float) -> Iterator[grpc.Channel]:
        yield self._channel


def endpoint_of(
    target: str | grpc.Channel | Endpoint, folder: MemberFolder | None = None
) -> Endpoint:
    if isinstance(target, addresses.ClusterAddress) and target.endpoint is not None:
        return target.endpoint
    if isinstance(target, Endpoint):
        return target
    return Dialled(target, folder) if isinstance(target, str) else Given(target)
