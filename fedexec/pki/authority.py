"""A federation's certificate authority: it signs its members' keys, records and revokes them."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import hashlib
import json
import secrets
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedexec import atomic_files
from fedexec.errors import ArgumentError
from fedexec.pki import certificates, folders, requests
from fedexec.pki.certificates import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, WORKER, Certificate
from fedexec.pki.folders import AUTHORITY_KEY_FILE
from fedexec.pki.requests import REQUEST_FILE, Request
from fedexec.pki.revocations import LIST_FILE, Revocations, UnusableList, may_revoke

AUTHORITY_DAYS, MEMBER_DAYS = 3650, 730
REGISTER_FILE = "issued.json"
_REGISTER_VERSION = 1


def create(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    # Distinct names let an error say which authority was expected.
    name = requests.subject_of(f"fedexec authority {secrets.token_hex(4)}")
    builder = _builder(name, key.public_key(), certificates.now(), AUTHORITY_DAYS, is_root=True)
    root = _signed(builder.issuer_name(name), key)
    written = {AUTHORITY_KEY_FILE: folders.key_to_pem(key), AUTHORITY_FILE: root.pem}
    folders.write_new(folder, {**written, REGISTER_FILE: Register(complete=True).encode()})


def issue(
    authority: Path, name: str, role: str, hosts: Sequence[str], out: Path, days: int = MEMBER_DAYS
) -> None:
    """Makes the member's key too, which whoever runs this could keep."""
    key = ec.generate_private_key(ec.SECP256R1())
    _check_apart(authority, out)
    with _opened(authority) as signer:
        folders.check_new(out, CERTIFICATE_FILE, AUTHORITY_FILE)
        certificate = signer.certify(key.public_key(), name, role, hosts, days)
        folders.write_new(out, {KEY_FILE: folders.key_to_pem(key), **signer.pack(certificate)})
        signer.record(certificate)


def sign(
    authority: Path, key: Any, name: str, role: str, hosts: Sequence[str], out: Path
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
        certificate = signer.certify(key, name, role, hosts, MEMBER_DAYS)
        folders.write_public(out, signer.pack(certificate))
        signer.record(certificate)
    return certificate, earlier


def revoke(authority: Path, name: str) -> list[Record]:
    """Revokes all the certificates that a name has had so far, and returns those on record."""
    requests.check_name(name)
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
        folders.write_public(authority, {LIST_FILE: pem, REGISTER_FILE: register.encode()})
    return own


class _Signer:
    """An authority's folder, as read under its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.root = folder, folders.read_certificate(folder / AUTHORITY_FILE)
        self.key = folders.read_key(folder / AUTHORITY_KEY_FILE, self.root)
        if fault := self.root.date_fault():
            raise ArgumentError(f"The authority {fault}. Make a new one with: fedexec certs init")
        self.register, self.listed, self._list = Register.read(folder), Revocations(), {}
        try:
            with contextlib.suppress(FileNotFoundError):
                self._list = {LIST_FILE: (folder / LIST_FILE).read_bytes()}
                self.listed = Revocations.parse(self._list[LIST_FILE], [self.root.leaf])
        except (OSError, UnusableList) as error:
            state = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            raise ArgumentError(f"{folder / LIST_FILE} {state}. Copy a member's back.") from None
        # Either file is enough to keep a name revoked.
        for name, time in self.listed.names.items():
            self.register.revoked[name] = max(time, self.register.revoked.get(name, time))

    def certify(
        self, key: Any, name: str, role: str, hosts: Sequence[str], days: int
    ) -> Certificate:
        requests.check_name(name)
        # A coordinator knows a worker that dials in by its name, so that is one of its hosts.
        hosts = [*hosts, name] if role == WORKER else hosts
        others = [*map(requests.parse_host, dict.fromkeys(hosts))]
        others.append(x509.UniformResourceIdentifier(certificates.ROLE_PREFIX + role))
        time = certificates.now()
        if name in self.register.revoked:  # Or the revocation could cover the new one too.
            time = max(time, self.register.revoked[name] + datetime.timedelta(seconds=1))
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = (
            _builder(requests.subject_of(name), key, time, days, is_root=False)
            .issuer_name(self.root.leaf.subject)
            .add_extension(x509.ExtendedKeyUsage([certificates.TLS_USES[role]]), critical=False)
            .add_extension(x509.SubjectAlternativeName(others), critical=False)
            .add_extension(issuer, critical=False)
        )
        return _signed(builder, self.key)

    def pack(self, certificate: Certificate) -> dict[str, bytes]:
        return {AUTHORITY_FILE: self.root.pem, CERTIFICATE_FILE: certificate.pem, **self._list}

    def record(self, certificate: Certificate) -> None:
        leaf = certificate.leaf
        member = certificate.name, certificate.role or "", certificate.hosts
        signed = key_digest(leaf.public_key()), leaf.serial_number, certificate.signed_at
        self.register.records.append(Record(*member, *signed))
        try:
            folders.write_public(self.folder, {REGISTER_FILE: self.register.encode()})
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
    with atomic_files.locking(authority):
        yield _Signer(authority)


def _check_apart(authority: Path, out: Path) -> None:
    if authority.resolve().is_relative_to(out.resolve()) or (out / AUTHORITY_KEY_FILE).exists():
        raise ArgumentError(
            "--out would hold the authority's key, which members must never get. Choose another."
        )


def _check_owner(out: Path, key: Any, root: Certificate) -> None:
    """A certificate may go to its own key's folder, and replace an earlier one there."""
    if (out / CERTIFICATE_FILE).exists():
        fits = folders.read_certificate(out / CERTIFICATE_FILE).leaf.public_key() == key
    elif (out / REQUEST_FILE).exists():
        fits = Request.read(out / REQUEST_FILE).key == key
    else:
        fits = True
    if (out / AUTHORITY_FILE).exists():
        fits = fits and folders.read_certificate(out / AUTHORITY_FILE).pem == root.pem
    if not fits:
        raise ArgumentError(f"{out} belongs to another key or authority. Choose a new folder.")


def key_digest(key: Any) -> str:
    """What `openssl pkey -pubout -outform der | sha256sum` gives."""
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(*form)).hexdigest()


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    role: str
    hosts: list[str]
    key: str
    serial: int
    signed_at: datetime.datetime


@dataclasses.dataclass
class Register:
    """The contents of `issued.json`.

    Attributes:
        complete: Whether it goes back to the authority's start. The first release kept none.
        revoked: For each name, the time up to which its certificates are revoked.
    """

    complete: bool
    records: list[Record] = dataclasses.field(default_factory=list)
    revoked: dict[str, datetime.datetime] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, authority: Path) -> Register:
        path, time = authority / REGISTER_FILE, datetime.datetime.fromisoformat
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] != _REGISTER_VERSION:
                raise ArgumentError(f"{path} was written by a later fedexec. Upgrade this one.")
            records = [
                Record(
                    **{**row, "serial": int(row["serial"], 16), "signed_at": time(row["signed_at"])}
                )
                for row in fields["certificates"]
            ]
            revoked = {name: time(text) for name, text in fields["revoked"].items()}
            return cls(fields["complete"], records, revoked)
        except FileNotFoundError:
            return cls(complete=False)
        except ArgumentError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise ArgumentError(
                f"{path} is damaged or unreadable. Restore it from a backup."
            ) from None

    def encode(self) -> bytes:
        rows = [{**vars(record), "serial": f"{record.serial:x}"} for record in self.records]
        fields = {"complete": self.complete, "certificates": rows, "revoked": self.revoked}
        text = json.dumps(
            {"version": _REGISTER_VERSION, **fields}, indent=1, default=datetime.datetime.isoformat
        )
        return f"{text}\n".encode()

    def is_revoked(self, record: Record) -> bool:
        return record.name in self.revoked and record.signed_at <= self.revoked[record.name]


def _builder(
    subject: x509.Name, key: Any, time: datetime.datetime, days: int, *, is_root: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_root,
        crl_sign=is_root,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(time - certificates.BACKDATING)
        .not_valid_after(time + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.BasicConstraints(is_root, 0 if is_root else None), critical=True)
        .add_extension(usage, critical=True)
    )


def _signed(builder: x509.CertificateBuilder, key: Any) -> Certificate:
    return Certificate(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
