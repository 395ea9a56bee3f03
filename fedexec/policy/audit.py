"""The audit log: a line of JSON for everything that was asked of a worker."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
import secrets
import stat
import threading
import time
from typing import NamedTuple

from fedexec.cache import Cache
from fedexec.errors import ArgumentError, PolicyError
from fedexec.policy.checksummed import checksum

VERSION = 1
_LONGEST_TYPE = 4000
# A line has these only where they apply.
_OPTIONAL = ("tables", "statistic", "columns", "withheld", "epsilon_spent", "study", "decision")
# After a longer pause, any step of a question counts as asking it again.
_PAUSE_SECONDS = 60


@dataclasses.dataclass
class Question:
    """The statistic of which a call is one step, as the site has read it from that call.

    Attributes:
        step: The same whenever this step is asked with these numbers. None if it is the only one.
        asked: The `request` of the log's line that has the words, once there is one.
    """

    words: str
    step: str | None
    asked: str | None = None


class _Asking(NamedTuple):
    first_step: str | None
    request: str
    last_seen: float


@dataclasses.dataclass
class Entry:
    """Filled in as a request goes along. It holds no data, no client's ID and no error's text."""

    coordinator: str | None
    address: str
    event: str
    fingerprint: str | None = None
    type: str | None = None
    clients: int = 0
    bytes_sent: int = 0
    outcome: str = "ok"
    error: str | None = None
    rule: str | None = None
    tables: list[str] | None = None
    statistic: str | None = None
    columns: list[str] | None = None
    question: Question | None = None
    withheld: list[str] | None = None
    epsilon_spent: float | None = None
    study: str | None = None
    decision: dict[str, str | None] | None = None
    request: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    started: float = dataclasses.field(default_factory=time.monotonic)


class AuditLog:
    """Raises `ArgumentError` if the file cannot be written to begin with."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._lock = threading.Lock()
        self._askings: Cache[_Asking] = Cache(4096)
        try:
            self._append(b"")
        except OSError as error:
            raise ArgumentError(f"Cannot write the audit log {path}: {error.strerror}.") from None

    def write(self, entry: Entry) -> None:
        """Returns once the line is on disk. Raises `PolicyError` if it cannot be.

        A question has one line with its words, which stands for the `start` of all its steps.
        """
        if (question := entry.question) is None:
            self._write(entry)
            return
        self._note(question, entry)
        if entry.event != "start":
            self._write(entry, asked=question.asked)

    def _note(self, question: Question, entry: Entry) -> None:
        """Writes its words, unless they were just written for an earlier step."""
        key = entry.coordinator, entry.address, entry.study, entry.clients, checksum(question.words)
        asking, now = self._askings.get(key), time.monotonic()
        if question.asked is None:
            if (
                asking is None
                or question.step in (None, asking.first_step)
                or now - asking.last_seen > _PAUSE_SECONDS
            ):
                begun = dataclasses.replace(
                    entry, event="question", outcome="ok", error=None, rule=None, bytes_sent=0
                )
                self._write(begun, question=question.words)
                asking = _Asking(question.step, entry.request, now)
            question.asked = asking.request
        if asking is not None:
            self._askings.put(key, asking._replace(last_seen=now))

    def _write(self, entry: Entry, **more: str | None) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        fields = {"version": VERSION, "time": now, **dataclasses.asdict(entry)}
        fields["seconds"] = round(time.monotonic() - fields.pop("started"), 3)
        del fields["question"]
        fields["type"] = entry.type and entry.type[:_LONGEST_TYPE]
        for name in _OPTIONAL:
            if fields[name] is None:
                del fields[name]
        try:
            self._append(json.dumps(fields | more).encode() + b"\n")
        except OSError as error:
            raise PolicyError(
                f"The site's audit log cannot be written ({error.strerror}), so nothing may leave. "
                "Its operator must fix that.",
                _detail=f"It is {self._path}.",
            ) from None

    def _append(self, line: bytes) -> None:
        # Opened each time, so that the log can be rotated.
        with self._lock, open(self._path, "a+b", buffering=0, opener=_private) as file:
            status = os.fstat(file.fileno())
            # A full disk or a crash may have left half a line.
            if line and status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":
                line = b"\n" + line
            while line:
                line = line[file.write(line) :]
            if stat.S_ISREG(status.st_mode):
                os.fsync(file.fileno())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
