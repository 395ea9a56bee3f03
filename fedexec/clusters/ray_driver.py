"""The program that a `RayCluster` runs: the Ray driver that owns its actors.

It is a process of its own because Ray takes its settings from the environment, installs signal
handlers, and ties its processes to the thread that started them. Orders come on standard input
and news goes to standard output, as lines of JSON.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import select
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from fedexec.clusters.local import LocalWorker
from fedexec.concurrency.threads import start_thread
from fedexec.errors import FedexecError
from fedexec.worker.worker_options import WorkerOptions

_STOP_SECONDS = 5
_SMALLEST_OBJECT_STORE = 80 * 2**20  # Models travel over fedexec's own connections.
_POLL_SECONDS = 1.0
_LISTENING = re.compile(r"^listening on (\S+)\n", re.MULTILINE)


class _Driver:
    def __init__(self) -> None:
        self._news = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Ray's processes inherit it, and print.
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._actors: list[Any] = []

    def tell(self, **news: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            print(json.dumps(news), file=self._news, flush=True)

    def start(self, settings: dict[str, Any]) -> None:
        workers, request = settings["workers"], settings["request"]
        _init(settings, cpus=len(workers) * request["num_cpus"])
        needed, found = len(workers) * request["num_gpus"], ray.cluster_resources().get("GPU", 0)
        if settings["address"] is None and needed > found:  # Another Ray may yet grow.
            message = f"The workers need {needed:g} GPUs, and this machine has {found:g}."
            self.tell(error=f"{message} Lower num_gpus.", kind="ArgumentError")
            return
        actor = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **request)(WorkerActor)
        self._actors = [actor.remote(worker, settings["surroundings"]) for worker in workers]
        for index in range(len(workers)):
            start_thread(self._follow, index, name="follow")

    def restart(self, index: int) -> None:
        start_thread(self._stop_workers, [index], name="restart")

    def stop(self) -> None:
        self._stopping.set()
        self._stop_workers(range(len(self._actors)))
        for actor in self._actors:
            ray.kill(actor)
        ray.shutdown()

    def _stop_workers(self, indices: Sequence[int]) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for index, last in [(index, self._actors[index].stop.remote()) for index in indices]:
            with contextlib.suppress(ray.exceptions.RayError):
                left = max(0.0, deadline - time.monotonic())
                self.tell(index=index, **ray.get(last, timeout=left))

    def _follow(self, index: int) -> None:
        while not self._stopping.is_set():
            try:
                news = ray.get(self._actors[index].poll.remote())
            except ray.exceptions.RayError as error:
                news = {"lost": True}
                if getattr(error, "actor_init_failed", False):
                    message = f"Its Ray actor failed. Is fedexec installed on every node? {error}"
                    self.tell(index=index, error=message, kind="WorkerUnavailableError")
                    return
            if any(news.values()):
                self.tell(index=index, **news)
            if "lost" in news or "error" in news:
                self._stopping.wait(0.2)


def _init(settings: dict[str, Any], cpus: float) -> None:
    if settings["address"] is not None:
        ray.init(settings["address"], runtime_env=settings["runtime_env"], log_to_driver=False)
        return
    ray.init(
        "local",
        # As on a LocalCluster, workers may outnumber the cores.
        num_cpus=max(1, math.ceil(cpus)),
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=_SMALLEST_OBJECT_STORE,
        _node_ip_address="127.0.0.1",
        _temp_dir=settings["folder"],
    )


def _orders(parent: int) -> Iterator[Any]:
    """Ends when the parent does. The pipe stays open if a process that it forked has a copy."""
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        while os.getppid() == parent:
            if select.select([pipe], [], [], 1)[0]:
                if (order := json.loads(pipe.readline() or "null")) is None:
                    return
                yield order


def main() -> None:
    driver, orders = _Driver(), _orders(int(sys.argv[2]))
    try:
        for order in orders:
            if "restart" in order:
                driver.restart(order["restart"])
            else:
                driver.start(order)
    finally:
        driver.stop()
    shutil.rmtree(sys.argv[3], ignore_errors=True)  # After a failure the parent wants the log.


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
        options = WorkerOptions(**worker["options"]).replace(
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
