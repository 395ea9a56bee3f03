"""The Ray actor that holds one worker process."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray

from fedexec.clusters.local_worker import LocalWorker
from fedexec.errors import FedexecError
from fedexec.worker.worker_options import WorkerOptions

_POLL_SECONDS = 1.0
_LISTENING = re.compile(r"^listening on (\S+)\n", re.MULTILINE)


class WorkerActor:
    """Dies when its worker does, so that Ray starts both again, on whichever node has room."""

    def __init__(self, worker: dict[str, Any], surroundings: dict[str, Any]) -> None:
        os.environ.update(surroundings["variables"])
        sys.path.extend(entry for entry in surroundings["path"] if entry not in sys.path)
        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            with contextlib.suppress(OSError):  # Another machine may have no such folder.
                os.chdir(surroundings["working_folder"])
        self._folder = Path(tempfile.mkdtemp(prefix="fedexec-"))
        for name, text in worker["certs"].items():
            (self._folder / name).write_text(text)
        options = dataclasses.replace(
            WorkerOptions(**worker["options"]),
            host=ray.util.get_node_ip_address(),
            port=0,
            certs=str(self._folder),
        )
        self._worker = LocalWorker(worker["name"], options, self._folder / "log")
        self._log = self._worker.log_path.open(errors="replace")
        self._started = self._ended = False

    def poll(self) -> dict[str, Any]:
        """Waits briefly for news: `output`, a new `address` and `pid`, or an `error`."""
        if self._ended:
            self.stop()
            os._exit(1)
        if not self._started:
            return self._wait_until_ready()
        deadline = time.monotonic() + _POLL_SECONDS
        while True:
            self._ended = self._worker._state == "ended"
            if (output := self._log.read()) or self._ended or time.monotonic() > deadline:
                return {"output": output}
            time.sleep(0.05)

    def stop(self) -> dict[str, Any]:
        """Kills the worker, and returns its last output."""
        self._worker._kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._ended = True
        return {"output": self._log.read()}

    def _wait_until_ready(self) -> dict[str, Any]:
        try:
            self._worker._wait_until_ready()
        except FedexecError as error:
            self.stop()
            return {"error": str(error), "kind": type(error).__name__}
        self._started = True
        # The key has been read and the log is open, so a node that dies need leave neither behind.
        shutil.rmtree(self._folder, ignore_errors=True)
        before, address, after = _LISTENING.split(self._log.read(), maxsplit=1)
        return {"output": before + after, "address": address, "pid": self._worker.pid}
