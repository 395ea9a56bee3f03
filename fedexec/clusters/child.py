"""The program that a `LocalCluster` runs: a worker that ends when its parent does."""

from __future__ import annotations

import json
import os
import select
import shutil
import sys
import threading

from fedexec.errors import FedexecError
from fedexec.worker.options import WorkerOptions
from fedexec.worker.server import serve


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_follow_parent, args=(settings["folder"],), daemon=True).start()
    # So that --loader finds what the parent could import. After our own, so that it shadows none.
    sys.path.extend(entry for entry in settings["path"] if entry not in sys.path)
    try:
        serve(WorkerOptions(**settings["options"]), cluster_name=settings["name"])
    except (FedexecError, ModuleNotFoundError) as error:
        sys.exit(str(error))


def _follow_parent(folder: str) -> None:
    # The parent never writes again, and the pipe closes however it dies, unless a process that it
    # forked still holds a copy.
    parent = os.getppid()
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
