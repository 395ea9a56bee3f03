"""Tells the audit log, the metrics and the worker's own log how each request went."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import prometheus_client as prometheus
from absl import logging

from fedexec.concurrency.cancellation import Cancelled
from fedexec.errors import PolicyError, facts
from fedexec.monitoring import Monitor
from fedexec.policy.audit import AuditLog, Entry

_SECONDS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600)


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


class Metrics(Monitor):
    """No label holds a client's ID, or anything that a coordinator chose."""

    def __init__(self) -> None:
        super().__init__("worker")
        self._calls = self.counter("calls", "Calls that have ended", "outcome")
        for outcome in ("ok", "failed", "refused", "cancelled"):
            self._calls.labels(outcome)
        self._seconds = prometheus.Histogram(
            "fedexec_call_seconds", "How long calls took", buckets=_SECONDS, registry=self.registry
        )
        self._clients = self.counter("clients_run", "Clients in calls that succeeded")
        self._sent = self.counter("sent_bytes", "Results sent")
        self._turned_away = self.counter("refused_requests", "Refusals other than of calls")

    def watch_budget(self, balance: Callable[[], dict[str, float]]) -> None:
        """Each is NaN without a budget, and while the policy or the ledger cannot be used."""

        def read(name: str) -> float:
            try:
                return balance()[name]
            except PolicyError:
                return math.nan

        texts = {"epsilon": "allows", "delta": "allows", "spent": "has been charged, in epsilon"}
        for name, text in texts.items():
            self.watch(f"budget_{name}", f"What the budget {text}", functools.partial(read, name))

    def observe(self, entry: Entry, seconds: float) -> None:
        if entry.event != "call":
            self._turned_away.inc()
            return
        self._calls.labels(entry.outcome).inc()
        self._seconds.observe(seconds)
        self._sent.inc(entry.bytes_sent)
        self._clients.inc(entry.clients if entry.outcome == "ok" else 0)
