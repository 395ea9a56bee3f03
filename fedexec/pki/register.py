"""An authority's record of what it has signed and revoked."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization

from fedexec.errors import ArgumentError
from fedexec.pki.certificates import Certificate

REGISTER_FILE = "issued.json"
VERSION = 1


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

    @classmethod
    def of(cls, certificate: Certificate) -> Record:
        leaf = certificate.leaf
        member = certificate.name, certificate.role or "", certificate.hosts
        return cls(
            *member, key_digest(leaf.public_key()), leaf.serial_number, certificate.signed_at
        )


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
            if fields["version"] != VERSION:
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
            {"version": VERSION, **fields}, indent=1, default=datetime.datetime.isoformat
        )
        return f"{text}\n".encode()

    def is_revoked(self, record: Record) -> bool:
        return record.name in self.revoked and record.signed_at <= self.revoked[record.name]
