"""Sums up an audit log by study."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from fedexec.consent.study import Study
from fedexec.errors import ArgumentError
from fedexec.policy import audit

DECISIONS = ("approve", "reject", "revoke")
_TEXTS = ("coordinator", "fingerprint", "study", "statistic", "request")


@dataclasses.dataclass
class Usage:
    """`outcomes` counts calls. One that began and has no end in the log is "unfinished"."""

    first: str
    last: str
    outcomes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    bytes_sent: int = 0


class AuditSummary:
    """Reads a log a line at a time. Raises `ArgumentError` if it cannot be opened.

    Attributes:
        usage: By coordinator and by what was run: a study's ID, a statistic, or a fingerprint.
        decisions: The lines of approvals, rejections and revocations.
        unreadable: How many lines are cut off, damaged or of another version.
    """

    def __init__(self, path: str, studies: Iterable[Study]) -> None:
        self.usage: dict[tuple[str | None, str], Usage] = {}
        self.decisions: list[dict[str, Any]] = []
        self.unreadable = 0
        # A call that a bare fingerprint let in, or another rule refused, names no study.
        self._owners = {(s.coordinator, each): s.id for s in studies for each in s.fingerprints}
        self._begun: dict[str, Usage] = {}
        try:
            with open(path, "rb") as log:
                for text in log:
                    if (line := _parsed(text)) is None:
                        self.unreadable += 1
                    else:
                        self._add(line)
        except OSError as error:
            raise ArgumentError(f"Cannot read the audit log {path}: {error.strerror}.") from None
        for usage in self._begun.values():
            usage.outcomes["unfinished"] += 1

    def _add(self, line: dict[str, Any]) -> None:
        if line["event"] in DECISIONS:
            self.decisions.append(line)
        elif line["event"] == "start":
            self._begun[line["request"]] = self._usage_of(line)
        elif line["event"] == "call":
            self._begun.pop(line["request"], None)
            usage = self._usage_of(line)
            usage.outcomes[line["outcome"]] += 1
            usage.bytes_sent += line["bytes_sent"]
        elif line["event"] == "proposal" and line["study"]:
            self._usage_of(line)

    def _usage_of(self, line: dict[str, Any]) -> Usage:
        who, fingerprint = line["coordinator"], line["fingerprint"]
        what = line["study"] or line["statistic"] or self._owners.get((who, fingerprint))
        key = who, what or (fingerprint[:15] if fingerprint else "unknown")
        usage = self.usage.setdefault(key, Usage(line["time"], line["time"]))
        usage.last = line["time"]
        return usage


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = {**dict.fromkeys(_TEXTS), **json.loads(text)}
        texts = [line["time"], line["event"], line["outcome"], *(line[n] or "" for n in _TEXTS)]
        if line["event"] in DECISIONS:
            texts += [line["decision"][name] or "" for name in ("by", "note", "until")]
        fits = all(isinstance(each, str) for each in texts) and type(line["bytes_sent"]) is int
        return line if fits and line["version"] == audit.VERSION else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
