"""Tells the audit log, the metrics and the worker's own log how each request went."""

from __future__ import annotations

import dataclasses
import functools
import math
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref import simple_server

import prometheus_client as prometheus
from absl import logging

from fedexec._version import __version__
from fedexec.concurrency.cancellation import Cancelled
from fedexec.concurrency.threads import start_thread
from fedexec.errors import ArgumentError, PolicyError, facts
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


class Metrics:
    """For Prometheus, with a page for probes that have no certificate.

    No label holds a client's ID, or anything that a coordinator chose.
    """

    def __init__(self) -> None:
        prometheus.disable_created_metrics()
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(namespace="fedexec", registry=registry)
        prometheus.Info("fedexec_worker", "The version", registry=registry).info(
            {"version": __version__}
        )
        self._calls = prometheus.Counter(
            "fedexec_calls", "Calls that have ended", ["outcome"], registry=registry
        )
        for outcome in ("ok", "failed", "refused", "cancelled"):
            self._calls.labels(outcome)
        self._seconds = prometheus.Histogram(
            "fedexec_call_seconds", "How long calls took", buckets=_SECONDS, registry=registry
        )
        self._clients = prometheus.Counter(
            "fedexec_clients_run", "Clients in calls that succeeded", registry=registry
        )
        self._sent = prometheus.Counter("fedexec_sent_bytes", "Results sent", registry=registry)
        self._turned_away = prometheus.Counter(
            "fedexec_refused_requests", "Refusals other than of calls", registry=registry
        )

    def watch(self, name: str, text: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"fedexec_{name}", text, registry=self._registry).set_function(read)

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

    def serve(self, host: str, port: int, stopping: threading.Event) -> int:
        """Returns the port, which is a free one if 0 was asked for."""
        metrics = prometheus.make_wsgi_app(self._registry)

        def pages(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
            if request["PATH_INFO"] == "/metrics":
                return metrics(request, respond)
            if request["PATH_INFO"] != "/healthz":
                status, body = "404 Not Found", b"The pages here are /metrics and /healthz.\n"
            elif stopping.is_set():
                status, body = "503 Service Unavailable", b"shutting down\n"
            else:
                status, body = "200 OK", b"ok\n"
            respond(status, [("Content-Type", "text/plain")])
            return [body]

        try:
            server = _Server(host, port)
        except (OSError, UnicodeError) as error:
            raise ArgumentError(
                f"Cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}. "
                "Choose another --metrics-port."
            ) from None
        server.set_app(pages)
        start_thread(server.serve_forever, name="metrics")
        return server.server_port


class _Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)

    def server_bind(self) -> None:
        """Without the usual search for the host's name, which can hang where there is no DNS."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A probe may hang up, or fall silent, at any point."""


class _QuietHandler(simple_server.WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the lines for calls."""
