"""A member's folder, followed while the member runs: renewals, and the list of revocations."""

from __future__ import annotations

import dataclasses
import errno
import math
import os
import threading
import time
from pathlib import Path

from absl import logging

from fedexec.errors import ArgumentError
from fedexec.pki import certificates
from fedexec.pki.certificates import Certificate, Credentials
from fedexec.pki.revocations import LIST_FILE, Revocations, UnusableList

_FILES = (certificates.AUTHORITY_FILE, certificates.CERTIFICATE_FILE, certificates.KEY_FILE)
# A new certificate may be refused only because its first day has not come.
_RETRY_SECONDS = 60


@dataclasses.dataclass(frozen=True, eq=False)
class Membership:
    """The folder at one moment.

    Attributes:
        listed: None if the folder has no list, or one that has `damage`.
    """

    own: Credentials
    listed: Revocations | None = None
    damage: str | None = None

    def revoked(self, certificate: Certificate) -> str | None:
        """The rest of a sentence about it. Ask `trouble` first."""
        return self.listed.fault(certificate) if self.listed else None

    def trouble(self) -> str | None:
        """Why this member must deal with nobody, in words that may be sent to the other end."""
        damage = self.damage
        if self.listed and (end := self.listed.ends) and end < certificates.now():
            damage = f"ran out on {end:%Y-%m-%d}"
        if damage:
            return f"list of revocations, {LIST_FILE}, {damage}. Get it from the authority again"
        if fault := self.revoked(self.own.certificate):
            return f"own certificate {fault}"
        return None


class MemberFolder:
    """Raises `ArgumentError` unless the folder can serve in this role."""

    def __init__(self, folder: str | os.PathLike, role: str) -> None:
        # Links are followed anew each time: Kubernetes renews a secret by changing one.
        self._path, self._role = Path(folder).expanduser().absolute(), role
        self._lock = threading.Lock()
        self._contents, self._retry_at = self._read(), math.inf
        own = Credentials.load(folder, role)
        self._owners = {self._path.stat().st_uid, os.geteuid(), 0}
        self._current = _with_list(own, self._contents[-1])
        if trouble := self._current.trouble():
            raise ArgumentError(f"{folder} cannot be used: its {trouble}.")

    def current(self) -> Membership:
        """The same object for as long as the files stay the same."""
        with self._lock:
            if (contents := self._read()) != self._contents or time.monotonic() > self._retry_at:
                self._retry_at = math.inf
                self._current = self._changed(contents)
                self._contents = contents
            return self._current

    def _changed(self, contents: list[bytes | int]) -> Membership:
        own, whole = self._current.own, all(isinstance(each, bytes) for each in contents[:-1])
        try:
            # Anybody can make a temporary folder again, once it has been removed.
            if self._path.stat().st_uid not in self._owners:
                whole = False
                raise ArgumentError(f"{self._path} has come to belong to another user.")
            loaded = Credentials.load(self._path, self._role)
            if (loaded.certificate.pem, loaded.authority.pem) != (
                own.certificate.pem,
                own.authority.pem,
            ):
                logging.info("Using the new certificate in %s.", self._path)
                own = loaded
        except ArgumentError as error:  # Its files may be half-way through being copied.
            logging.warning("Keeping the certificate that was read before. %s", error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        except OSError:
            pass  # A program may remove the folder once it has connected.
        if contents[-1] == errno.ENOENT and not whole:  # Losing the folder lifts no revocation.
            return dataclasses.replace(self._current, own=own)
        return _with_list(own, contents[-1])

    def _read(self) -> list[bytes | int]:
        return [_content(self._path / name) for name in (*_FILES, LIST_FILE)]


def _content(path: Path) -> bytes | int:
    """Or the number of the error."""
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno == errno.ENOENT and path.is_symlink():
            return errno.ENOLINK
        return error.errno or errno.EIO


def _with_list(own: Credentials, pem: bytes | int) -> Membership:
    if pem == errno.ENOENT:
        return Membership(own)
    if isinstance(pem, int):
        return Membership(own, damage=f"cannot be read ({os.strerror(pem)})")
    try:
        issuers = [*own.authority.chain, *own.certificate.issuers(own.authority)]
        return Membership(own, Revocations.parse(pem, issuers))
    except UnusableList as error:
        return Membership(own, damage=str(error))
