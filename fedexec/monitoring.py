"""Metrics for Prometheus, and a page for probes that have no certificate."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref import simple_server

import prometheus_client as prometheus
from absl import logging

from fedexec._version import __version__
from fedexec.concurrency.threads import start_thread
from fedexec.errors import ArgumentError


class Monitor:
    """Those of one worker or hub, as `role` says."""

    def __init__(self, role: str) -> None:
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(namespace="fedexec", registry=self.registry)
        about = prometheus.Info(f"fedexec_{role}", "The version", registry=self.registry)
        about.info({"version": __version__})

    def counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"fedexec_{name}", text, labels, registry=self.registry)

    def watch(self, name: str, text: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"fedexec_{name}", text, registry=self.registry).set_function(read)

    def serve(self, address: str, stopping: threading.Event) -> None:
        """`address` is a `MetricsPort`."""
        host, _, port = address.rpartition(":")
        host = host.strip("[]") or "127.0.0.1"
        metrics = prometheus.make_wsgi_app(self.registry)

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
            server = _Server(host, int(port))
        except (OSError, UnicodeError) as error:
            raise ArgumentError(
                f"Cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}. "
                "Choose another --metrics-port."
            ) from None
        server.set_app(pages)
        start_thread(server.serve_forever, name="metrics")
        logging.info("Metrics are at http://%s:%d/metrics", host, server.server_port)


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
