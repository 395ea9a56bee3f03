"""The program that a `LocalCluster` runs: a worker that ends when the cluster's process does."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import sys

import psutil

from fedexec.concurrency.threads import start_thread
from fedexec.errors import FedexecError
from fedexec.transport.channels.addresses import OF_OWN_CLUSTERS, is_unix
from fedexec.worker.server import serve
from fedexec.worker.worker_options import WorkerOptions


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    start_thread(_follow_parent, settings["parent"], settings["folder"], name="parent")
    # So that --loader finds what the parent could import. After our own, so that it shadows none.
    sys.path.extend(entry for entry in settings["path"] if entry not in sys.path)
    if is_unix(host := settings["options"]["host"]):
        OF_OWN_CLUSTERS.add(host)
    try:
        serve(WorkerOptions(**settings["options"]), cluster_name=settings["name"])
    except (FedexecError, ModuleNotFoundError) as error:
        sys.exit(str(error))


def _follow_parent(pid: int, folder: str) -> None:
    # The parent never writes again, and the pipe closes however it dies, unless a process that it
    # forked still holds a copy.
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            if select.select([sys.stdin], [], [], 1)[0]:
                break
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
