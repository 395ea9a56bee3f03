"""Dials a coordinator, for ever, on behalf of a worker that opens no port."""

from __future__ import annotations

import hashlib
import os
import socket
import threading
import time

from absl import logging

from fedexec.pki.folders import MemberFolder
from fedexec.transport.channels import sockets, tunnel
from fedexec.worker.worker_options import WorkerOptions

_DIAL_SECONDS = 10.0
_LONGEST_PAUSE = 2.0


def joining_name(options: WorkerOptions, credentials: MemberFolder | None) -> str:
    """A coordinator knows a returning worker by this, so it should survive a restart."""
    if options.name:
        return options.name
    if credentials is not None:
        return credentials.current().own.certificate.name
    source = os.path.abspath(options.data) if options.data else options.loader or str(os.getpid())
    return f"{socket.gethostname()}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:6]}"


def keep_joined(
    coordinator: str,
    name: str,
    credentials: MemberFolder | None,
    own_socket: str,
    stopping: threading.Event,
) -> None:
    pause, last_failure = 0.05, ""
    while not stopping.is_set():
        started = time.monotonic()
        try:
            pem = credentials.current().own.certificate.pem.decode() if credentials else ""
            with _dial(coordinator) as outer, socket.socket(socket.AF_UNIX) as inner:
                tunnel.keep_watch(outer)
                outer.sendall(tunnel.Greeting(name, pem).encode())
                inner.connect(own_socket)
                tunnel.splice(inner, outer)
            failure = "it has hung up"
        except Exception as error:  # Whatever it was, the site must not stop dialling.
            failure = repr(error)
        if failure != last_failure and not stopping.is_set():
            logging.info("Waiting for the coordinator at %s: %s.", coordinator, failure)
        lasted = time.monotonic() - started > _LONGEST_PAUSE
        pause, last_failure = 0.05 if lasted else min(2 * pause, _LONGEST_PAUSE), failure
        stopping.wait(pause)


def _dial(address: str) -> socket.socket:
    return sockets.dial(address, sockets.https_proxy(address), _DIAL_SECONDS)
