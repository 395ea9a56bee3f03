"""A worker's Prometheus metrics, and beside them a page for probes that have no certificate.

No label holds a client's ID, or anything that a coordinator chose.
"""

from __future__ import annotations

import contextlib
import http.server
import socket
import socketserver
import threading
from typing import Any, Callable

import prometheus_client as prometheus
from prometheus_client.exposition import choose_encoder

from fedexec._version import __version__
from fedexec.errors import ArgumentError
from fedexec.security.audit import Entry

_SECONDS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600)


class Metrics:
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
        try:
            server = _Server(host, port, self._registry, stopping)
        except (OSError, UnicodeError) as error:
            raise ArgumentError(
                f"Cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}. "
                "Choose another --metrics-port."
            ) from None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_address[1]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self,
        host: str,
        port: int,
        registry: prometheus.CollectorRegistry,
        stopping: threading.Event,
    ) -> None:
        self.registry, self.stopping = registry, stopping
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Pages)


class _Pages(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            self._answer(200, encode(self.server.registry), kind)
        elif path != "/healthz":
            self._answer(404, b"The pages here are /metrics and /healthz.\n")
        elif self.server.stopping.is_set():
            self._answer(503, b"shutting down\n")
        else:
            self._answer(200, b"ok\n")

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A probe may hang up at any point.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the lines for calls."""

    def _answer(self, status: int, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
