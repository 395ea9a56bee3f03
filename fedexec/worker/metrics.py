"""A worker's Prometheus metrics. No label holds a client's ID, or anything a coordinator chose."""

from __future__ import annotations

from typing import Callable

import prometheus_client as prometheus

from fedexec._version import __version__
from fedexec.errors import ArgumentError
from fedexec.security.audit import Entry

_SECONDS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600)


class Metrics:
    def __init__(self) -> None:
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

    def serve(self, host: str, port: int) -> int:
        """Returns the port, which is a free one if 0 was asked for."""
        try:
            return prometheus.start_http_server(port, host, self._registry)[0].server_port
        except OSError as error:
            raise ArgumentError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another "
                "--metrics-port."
            ) from None
