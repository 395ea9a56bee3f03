"""Parses the command line and runs one subcommand. `fedexec worker` is all flags, and is here."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from fedexec._version import __version__
from fedexec.cli import certs, data, demo, doctor, hub, review, status
from fedexec.cli.flags import add_flags, read_flags
from fedexec.errors import ArgumentError, FedexecError
from fedexec.worker.worker_options import WorkerOptions

# Each has `register(subparsers)`, which sets the default `run`. None imports TensorFlow until it
# runs, so that --help is quick.
COMMANDS = (hub, demo, status, data, certs, review, doctor)


class _Once(argparse.Action):
    """Stores a flag's value. argparse would let a second one replace it without a word."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        first = vars(namespace).setdefault("_given", {}).setdefault(self.dest, value)
        if first is not value and first != value:
            raise ArgumentError(f"{flag} is given twice, and takes one value. Keep one.")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations: a later flag would break the scripts that used them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Once)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fedexec",
        description="Runs TensorFlow Federated programs on workers that keep their own data.",
    )
    parser.add_argument("--version", action="version", version=f"fedexec {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _register_worker(subparsers)
    for command in COMMANDS:
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        arguments = build_parser().parse_args(argv)
        return arguments.run(arguments)
    except (FedexecError, ModuleNotFoundError, OSError) as error:
        print(f"fedexec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _register_worker(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="serve a site's data to computations",
        description="Runs computations beside a site's data. Each flag can also come from a "
        "variable: --allow-read from FEDEXEC_ALLOW_READ, with commas between several values.",
    )
    add_flags(parser, WorkerOptions)
    parser.set_defaults(run=_run_worker)


def _run_worker(arguments: argparse.Namespace) -> int:
    from fedexec.worker.server import serve

    serve(read_flags(arguments, WorkerOptions))
