"""A federation's certificate authority: it signs its members' keys, and revokes them."""

from __future__ import annotations

import contextlib
import datetime
import secrets
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from fedexec.errors import ArgumentError
from fedexec.pki import certificates, files, names, signing
from fedexec.pki.certificates import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, Certificate
from fedexec.pki.files import AUTHORITY_KEY_FILE
from fedexec.pki.register import REGISTER_FILE, Record, Register, key_digest
from fedexec.pki.requests import REQUEST_FILE, Request
from fedexec.pki.revocations import LIST_FILE, Revocations, UnusableList, may_revoke

AUTHORITY_DAYS, MEMBER_DAYS = 3650, 730


def create(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    # Distinct names let an error say which authority was expected.
    root = signing.root(f"fedexec authority {secrets.token_hex(4)}", key, AUTHORITY_DAYS)
    written = {AUTHORITY_KEY_FILE: certificates.key_to_pem(key), AUTHORITY_FILE: root.pem}
    files.write_new(folder, {**written, REGISTER_FILE: Register(complete=True).encode()})


def issue(
    authority: Path, name: str, role: str, hosts: Sequence[str], out: Path, days: int = MEMBER_DAYS
) -> None:
    """Makes the member's key too, which whoever runs this could keep."""
    key = ec.generate_private_key(ec.SECP256R1())
    _check_apart(authority, out)
    with _opened(authority) as signer:
        files.check_new(out, CERTIFICATE_FILE, AUTHORITY_FILE)
        certificate = signer.certify(key.public_key(), name, role, hosts, days)
        files.write_new(out, {KEY_FILE: certificates.key_to_pem(key), **signer.pack(certificate)})
        signer.record(certificate)


def sign(
    authority: Path,
    key: Any,
    name: str,
    role: str,
    hosts: Sequence[str],
    out: Path,
    days: int = MEMBER_DAYS,
) -> tuple[Certificate, list[Record]]:
    """Certifies a public key. Also returns the earlier certificates that are not revoked."""
    _check_apart(authority, out)
    with _opened(authority) as signer:
        _check_owner(out, key, signer.root)
        register, digest = signer.register, key_digest(key)
        if any(each.key == digest and register.is_revoked(each) for each in register.records):
            raise ArgumentError(
                "This request's key was revoked, and may be in other hands. Ask the member to run "
                "`fedexec certs request` again, in a new folder."
            )
        earlier = [each for each in register.records if not register.is_revoked(each)]
        certificate = signer.certify(key, name, role, hosts, days)
        files.replace(out, signer.pack(certificate))
        signer.record(certificate)
    return certificate, earlier


def revoke(authority: Path, name: str) -> list[Record]:
    """Revokes all the certificates that a name has had so far, and returns those on record."""
    names.check(name)
    with _opened(authority) as signer:
        root, register, listed = signer.root.leaf, signer.register, signer.listed
        own = [record for record in register.records if record.name == name]
        if not own and register.complete:
            known = ", ".join(sorted({record.name for record in register.records})) or "nobody"
            raise ArgumentError(f"{authority} has signed nothing for {name!r}, only for {known}.")
        if not may_revoke(root):
            raise ArgumentError(
                f"The authority in {authority} may not sign a list of revocations: its key usage "
                "lacks cRLSign. Leave the member out of each policy's coordinators, or make a new "
                "authority with: fedexec certs init"
            )
        now = certificates.now().replace(microsecond=0)
        times = [now, register.revoked.get(name, now), *(record.signed_at for record in own)]
        register.revoked[name] = max(times)
        for record in filter(register.is_revoked, register.records):
            listed.serials.setdefault((root.subject, record.serial), now)
        listed.names, listed.number = register.revoked, max(listed.number + 1, int(now.timestamp()))
        pem = listed.sign(root, signer.key)
        files.replace(authority, {LIST_FILE: pem, REGISTER_FILE: register.encode()})
    return own


class _Signer:
    """An authority's folder, as read under its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.root = folder, certificates.read_certificate(folder / AUTHORITY_FILE)
        self.key = certificates.read_key(folder / AUTHORITY_KEY_FILE, self.root)
        if fault := self.root.date_fault():
            raise ArgumentError(f"The authority {fault}. Make a new one with: fedexec certs init")
        self.register, self.listed, self._list = Register.read(folder), Revocations(), {}
        try:
            with contextlib.suppress(FileNotFoundError):
                self._list = {LIST_FILE: (folder / LIST_FILE).read_bytes()}
                self.listed = Revocations.parse(self._list[LIST_FILE], [self.root.leaf])
        except (OSError, UnusableList) as error:
            fault = (
                f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
            )
            raise ArgumentError(f"{folder / LIST_FILE} {fault}. Copy a member's back.") from None
        # Either file is enough to keep a name revoked.
        for name, time in self.listed.names.items():
            self.register.revoked[name] = max(time, self.register.revoked.get(name, time))

    def certify(
        self, key: Any, name: str, role: str, hosts: Sequence[str], days: int
    ) -> Certificate:
        time = certificates.now()
        if name in self.register.revoked:  # Or the revocation could cover the new one too.
            time = max(time, self.register.revoked[name] + datetime.timedelta(seconds=1))
        return signing.member(key, name, role, hosts, time, days, self.root, self.key)

    def pack(self, certificate: Certificate) -> dict[str, bytes]:
        return {AUTHORITY_FILE: self.root.pem, CERTIFICATE_FILE: certificate.pem, **self._list}

    def record(self, certificate: Certificate) -> None:
        self.register.records.append(Record.of(certificate))
        try:
            files.replace(self.folder, {REGISTER_FILE: self.register.encode()})
        except ArgumentError as error:  # An authority may be kept on a read-only disk.
            warnings.warn(
                f"{error} So this certificate is not on record, and to revoke it you would have "
                f"to set complete to false in {REGISTER_FILE}, if there is one.",
                RuntimeWarning,
                stacklevel=3,
            )


@contextlib.contextmanager
def _opened(authority: Path) -> Iterator[_Signer]:
    if not (authority / AUTHORITY_KEY_FILE).exists():
        raise ArgumentError(f"{authority} holds no authority. Make one with: fedexec certs init")
    with files.locked(authority):
        yield _Signer(authority)


def _check_apart(authority: Path, out: Path) -> None:
    if authority.resolve().is_relative_to(out.resolve()) or (out / AUTHORITY_KEY_FILE).exists():
        raise ArgumentError(
            "--out would hold the authority's key, which members must never get. Choose another."
        )


def _check_owner(out: Path, key: Any, root: Certificate) -> None:
    """A certificate may go to its own key's folder, and replace an earlier one there."""
    if (out / CERTIFICATE_FILE).exists():
        fits = certificates.read_certificate(out / CERTIFICATE_FILE).leaf.public_key() == key
    elif (out / REQUEST_FILE).exists():
        fits = Request.read(out / REQUEST_FILE).key == key
    else:
        fits = True
    if (out / AUTHORITY_FILE).exists():
        fits = fits and certificates.read_certificate(out / AUTHORITY_FILE).pem == root.pem
    if not fits:
        raise ArgumentError(f"{out} belongs to another key or authority. Choose a new folder.")
