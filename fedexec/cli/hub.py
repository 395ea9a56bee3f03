"""`fedexec hub`."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import resource
import signal
import socket
import threading
from typing import TYPE_CHECKING, Any

from fedexec.cli.flags import add_flags, read_flags
from fedexec.data.data_options import Filled, Place
from fedexec.errors import ArgumentError
from fedexec.validation import Flags, MetricsPort, Port, option

if TYPE_CHECKING:
    from fedexec.transport.dial_out.hub import Hub

_DAY = 24 * 60 * 60


class HubOptions(Flags):
    certs: Place | None = option(None, "the hub's folder of certificates", "DIR")
    host: Filled = option("127.0.0.1", "the address to listen on", "HOST")
    port: Port = option(8480, "the port to listen on; 0 picks a free one", "PORT")
    metrics_port: MetricsPort | None = option(None, "serve /metrics and /healthz", "[HOST:]PORT")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "hub",
        help="relay between researchers and sites that open no port",
        description="Relays between the members of one federation, and can read nothing that "
        "passes. Each flag can also come from a variable: --certs from FEDEXEC_CERTS.",
    )
    add_flags(parser, HubOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from absl import flags, logging

    from fedexec.monitoring import Monitor
    from fedexec.pki.certificates import HUB
    from fedexec.pki.folders import MemberFolder
    from fedexec.transport.dial_out.callers import bind
    from fedexec.transport.dial_out.hub import Hub

    options = read_flags(arguments, HubOptions)
    if options.certs is None:
        raise ArgumentError(
            "A hub admits only members, so it needs --certs. Get them with: fedexec certs sign "
            "--role hub"
        )
    flags.FLAGS.mark_as_parsed()  # Or the log would open with a complaint.
    logging.use_absl_handler()
    logging.set_verbosity(logging.INFO)
    with contextlib.suppress(ValueError):  # The usual 1,024 would not do for one member.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    monitor, stopping = Monitor("hub"), threading.Event()
    hub, host = Hub(MemberFolder(options.certs, HUB), monitor), options.host.strip("[]")
    with bind(host, options.port) as port:
        if options.metrics_port is not None:
            monitor.serve(options.metrics_port, stopping)
        asyncio.run(_serve(hub, f"[{host}]" if ":" in host else host, port))
    stopping.set()
    return 0


async def _serve(hub: Hub, host: str, port: socket.socket) -> None:
    from absl import logging

    serving = asyncio.create_task(hub.serve(port))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    print(f"listening on {host}:{port.getsockname()[1]}", flush=True)
    while not serving.done():
        if warning := hub.folder.current().own.expiry_warning():
            logging.warning("%s", warning)
        await asyncio.wait([serving], timeout=_DAY)
    if not serving.cancelled():
        serving.result()
