"""The folders of members and authorities: writing, reading, and following one while it is used."""

from __future__ import annotations

import dataclasses
import datetime
import errno
import functools
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import logging
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fedexec import atomic_files
from fedexec.errors import ArgumentError
from fedexec.pki import certificates
from fedexec.pki.certificates import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, Certificate
from fedexec.pki.revocations import LIST_FILE, Revocations, UnusableList

AUTHORITY_KEY_FILE = "ca-key.pem"
_WARN_AHEAD = datetime.timedelta(days=30)
_FILES = (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)
# A new certificate may be refused only because its first day has not come.
_RETRY_SECONDS = 60


def check_new(folder: Path, *names: str) -> None:
    for name in (AUTHORITY_KEY_FILE, KEY_FILE, *names):
        if os.path.lexists(folder / name):
            raise ArgumentError(
                f"{folder / name} exists, and keys are never overwritten. Choose a new folder."
            )


def write_new(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all the files or none, and never beside another key."""
    check_new(folder, *files)
    written = []
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o600 if name in (AUTHORITY_KEY_FILE, KEY_FILE) else 0o644
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            written.append(folder / name)
            with open(descriptor, "wb") as file:
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None


def write_public(folder: Path, files: Mapping[str, bytes]) -> None:
    """For files that are no secret. A running member sees each of them whole."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            with atomic_files.replacing(folder / name) as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(content)
    except OSError as error:
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None


def read_certificate(path: Path) -> Certificate:
    pem = _read(path)
    try:
        return Certificate(pem)
    except ValueError:
        raise ArgumentError(f"{path} is not a certificate in PEM form. Copy it again.") from None


def read_key(path: Path, certificate: Certificate) -> Any:
    pem = _read(path)
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ArgumentError(
            f"{path} is not a private key in PEM form without a password. Copy it again."
        ) from None
    if key.public_key() != certificate.leaf.public_key():
        raise ArgumentError(f"{path} is not the key of the certificate beside it. Copy both again.")
    return key


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        state = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        raise ArgumentError(
            f"{path} {state} ({error.strerror}). A member's folder holds {AUTHORITY_FILE}, "
            f"{CERTIFICATE_FILE} and {KEY_FILE}: `fedexec certs request` writes the key, and "
            "`fedexec certs sign` the others."
        ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Credentials:
    """What a member proves itself with, and whom it trusts."""

    folder: Path
    authority: Certificate
    certificate: Certificate
    key: Any = dataclasses.field(repr=False)

    @classmethod
    def load(cls, folder: str | os.PathLike, role: str) -> Credentials:
        """Raises `ArgumentError` unless the folder can serve in this role."""
        path = Path(folder).expanduser()
        certificate = read_certificate(path / CERTIFICATE_FILE)
        authority = read_certificate(path / AUTHORITY_FILE)
        key = read_key(path / KEY_FILE, certificate)
        if fault := certificate.fault(authority, role):
            raise ArgumentError(f"The certificate in {path} {fault}.")
        return cls(path, authority, certificate, key)

    @functools.cached_property
    def key_pem(self) -> bytes:
        return key_to_pem(self.key)

    def sign(self, message: bytes) -> bytes:
        """The message must begin with its purpose, so that the signature serves no other."""
        return self.key.sign(message, *certificates.signature_scheme(self.key.public_key()))

    @property
    def ends(self) -> datetime.datetime:
        latest_root = max(root.not_valid_after_utc for root in self.authority.chain)
        return min(latest_root, *(each.not_valid_after_utc for each in self.certificate.chain))

    def expiry_warning(self) -> str | None:
        if self.ends - certificates.now() > _WARN_AHEAD:
            return None
        day = self.ends.date()
        return f"The certificate in {self.folder} expires on {day}. {certificates.REISSUE}."


def key_to_pem(key: Any) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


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
        """The rest of a sentence about it. Ask `why_unusable` first."""
        return self.listed.fault(certificate) if self.listed else None

    def why_unusable(self) -> str | None:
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
        if reason := self._current.why_unusable():
            raise ArgumentError(f"{folder} cannot be used: its {reason}.")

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
            is_renewed = loaded.certificate.pem != own.certificate.pem
            if is_renewed or loaded.authority.pem != own.authority.pem:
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
