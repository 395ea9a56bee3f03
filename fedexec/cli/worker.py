"""`fedexec worker`."""

from __future__ import annotations

import argparse
from typing import Any

from fedexec.cli.flags import add_flags, read_flags
from fedexec.worker.worker_options import WorkerOptions


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="serve a site's data to computations",
        description="Runs computations beside a site's data. Each flag can also come from a "
        "variable: --allow-read from FEDEXEC_ALLOW_READ, with commas between several values.",
    )
    add_flags(parser, WorkerOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from fedexec.worker.server import serve

    serve(read_flags(arguments, WorkerOptions))
