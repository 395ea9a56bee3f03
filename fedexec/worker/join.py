"""Dials a coordinator, for ever, on behalf of a worker that opens no port."""

from __future__ import annotations

import hashlib
import http.client
import os
import socket
import threading
import time
import urllib.parse
import urllib.request

from absl import logging

from fedexec.security.certificates import Credentials
from fedexec.transport import addresses, tunnel
from fedexec.worker.options import WorkerOptions

_DIAL_SECONDS = 10.0
_LONGEST_PAUSE = 2.0


def joining_name(options: WorkerOptions, credentials: Credentials | None) -> str:
    """A coordinator knows a returning worker by this, so it should survive a restart."""
    if options.name:
        return options.name
    if credentials is not None:
        return credentials.certificate.name
    source = os.path.abspath(options.data) if options.data else options.loader or str(os.getpid())
    return f"{socket.gethostname()}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:6]}"


def keep_joined(
    coordinator: str, greeting: tunnel.Greeting, own_socket: str, stopping: threading.Event
) -> None:
    pause, last_failure = 0.05, ""
    while not stopping.is_set():
        started = time.monotonic()
        try:
            with _dial(coordinator) as outer, socket.socket(socket.AF_UNIX) as inner:
                tunnel.keep_watch(outer)
                outer.sendall(greeting.encode())
                inner.connect(f"\0{own_socket}")
                tunnel.splice(inner, outer)
            failure = "it has hung up"
        except (OSError, http.client.HTTPException) as error:
            failure = repr(error)
        if failure != last_failure and not stopping.is_set():
            logging.info("Waiting for the coordinator at %s: %s.", coordinator, failure)
        lasted = time.monotonic() - started > _LONGEST_PAUSE
        pause, last_failure = 0.05 if lasted else min(2 * pause, _LONGEST_PAUSE), failure
        stopping.wait(pause)


def _dial(address: str) -> socket.socket:
    host, port = addresses.split(address)
    proxy = urllib.request.getproxies().get("https")
    if not proxy or addresses.is_local(address) or urllib.request.proxy_bypass(host):
        return socket.create_connection((host, port), _DIAL_SECONDS)
    parts = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    through = http.client.HTTPConnection(parts.hostname or "", parts.port, _DIAL_SECONDS)
    through.set_tunnel(host, port)
    through.connect()
    return through.sock
