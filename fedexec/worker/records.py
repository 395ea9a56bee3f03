"""Tells the audit log, the metrics and the worker's own log how each request went."""

from __future__ import annotations

import dataclasses
import time

from absl import logging

from fedexec.concurrency.cancellation import Cancelled
from fedexec.errors import PolicyError, facts
from fedexec.policy.audit import AuditLog, Entry
from fedexec.worker.metrics import Metrics


class Records:
    def __init__(self, audit_log: str | None, metrics: Metrics) -> None:
        self._audit = None if audit_log is None else AuditLog(audit_log)
        self._metrics = metrics

    def write_start(self, entry: Entry) -> None:
        """Comes before a call runs, since the call may end the worker. Raises as `write` does."""
        if self._audit is not None:
            self._audit.write(dataclasses.replace(entry, event="start"))

    def write(self, entry: Entry, failure: Exception | None = None) -> None:
        """Comes before any answer. Raises `PolicyError` if the audit log cannot be written."""
        if failure is not None:
            _note_failure(entry, failure)
        try:
            if self._audit is not None:
                self._audit.write(entry)
        except PolicyError:
            if failure is not None:  # A success is reported again, as this failure.
                self._tell_operator(entry)
            raise
        self._tell_operator(entry)

    def _tell_operator(self, entry: Entry) -> None:
        if entry.event != "call" and entry.outcome == "ok":
            return
        seconds = time.monotonic() - entry.started
        self._metrics.observe(entry, seconds)
        logging.info(
            "%s coordinator=%r clients=%d seconds=%.3f bytes_sent=%d outcome=%s",
            entry.event,
            entry.coordinator or entry.address,
            entry.clients,
            seconds,
            entry.bytes_sent,
            " ".join(filter(None, (entry.outcome, entry.error, entry.rule))),
        )


def _note_failure(entry: Entry, failure: Exception) -> None:
    entry.bytes_sent = 0
    if isinstance(failure, Cancelled):
        entry.outcome = "cancelled"
        return
    entry.outcome = "refused" if isinstance(failure, PolicyError) else "failed"
    entry.error = type(failure).__name__
    entry.rule = facts(failure).rule if isinstance(failure, PolicyError) else None
