"""Runs a worker as a process, from binding its port to its last call."""

from __future__ import annotations

import concurrent.futures
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import grpc
from absl import logging

from fedexec.errors import ArgumentError
from fedexec.transport import addresses
from fedexec.worker.options import WorkerOptions

# Under the 30 seconds that Kubernetes allows by default.
GRACE_SECONDS = 25.0
_RELEASE_MEMORY_AFTER_SECONDS = 10.0


def serve(options: WorkerOptions, *, cluster_name: str | None = None) -> NoReturn:
    """Serves until SIGTERM or SIGINT. `cluster_name` is given by the cluster that started us."""
    limits = options.limits()
    stopping = threading.Event()
    # Every stream and every plain request holds a thread. They start only when needed.
    threads = 2 * limits.coordinators + limits.running_calls + limits.waiting_calls
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(threads),
        options=[*addresses.MESSAGE_SIZE_OPTIONS, ("grpc.so_reuseport", 0)],
    )
    address = _bind(server, options)

    # Only now, so that a mistake above is reported without waiting for TensorFlow.
    from fedexec.worker import tuning
    from fedexec.worker.plain_service import PlainService
    from fedexec.worker.runtime import Runtime
    from fedexec.worker.streaming_service import StreamingService

    logging.use_absl_handler()
    tuning.tune_process(options.cores)
    runtime = Runtime(options, trusted=cluster_name is not None)
    streaming = StreamingService(runtime, options.name or cluster_name or "")
    plain = PlainService(runtime)
    server.add_generic_rpc_handlers([streaming.handler(), plain.handler()])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    server.start()
    print(f"listening on {address}", flush=True)

    released = 0.0
    while not stopping.wait(0.25):
        runtime.calls.enforce_deadlines()
        streaming.drop_silent_coordinators()
        plain.drop_idle_sessions()
        ended = runtime.calls.last_ended
        if (
            runtime.calls.idle
            and released < ended < time.monotonic() - _RELEASE_MEMORY_AFTER_SECONDS
        ):
            tuning.release_memory()
            released = ended

    # The port closes first, so that a coordinator that is turned away waits for our successor.
    stopped = server.stop(GRACE_SECONDS)
    runtime.calls.drain(GRACE_SECONDS)
    streaming.say_goodbye()
    stopped.wait()
    sys.stdout.flush()
    os._exit(0)  # Python would wait for any kernel that is still running.


def _bind(server: grpc.Server, options: WorkerOptions) -> str:
    host = options.host
    if not addresses.is_local_host(host) and not options.insecure:
        raise ArgumentError(
            f"--host {host} would let anyone who can reach this machine run computations on its "
            "data. On a network that you trust, add --insecure."
        )
    if addresses.is_unix(host):
        address = host
        with socket.socket(socket.AF_UNIX) as probe:  # gRPC would take a live socket over.
            if probe.connect_ex(host.removeprefix("unix:")) == 0:
                raise ArgumentError(f"Another process is listening on {host}. Choose another path.")
    else:
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        address = f"{host}:{options.port}"
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise ArgumentError(
            f"Cannot listen on {address}: the port is taken, or the host is not this machine's. "
            "Choose another --port, or --port 0 for any free one."
        ) from None
    return address if addresses.is_unix(host) else f"{host}:{port}"
