"""`LocalCluster`: worker processes on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedexec.clusters import forking
from fedexec.clusters.base import Cluster, folder_for_sockets, start_program
from fedexec.clusters.forking import ForkedProcess
from fedexec.clusters.plan import Data, plan_workers
from fedexec.concurrency.threads import Job, start_thread
from fedexec.display import html_table
from fedexec.errors import ArgumentError, FedexecError, WorkerUnavailableError
from fedexec.transport.channels.addresses import OF_OWN_CLUSTERS, ClusterAddress
from fedexec.worker.worker_options import WorkerOptions

_START_SECONDS = 300
_READY = b"listening on "


class LocalCluster(Cluster):
    """Starts real worker processes, and returns once they are listening.

    They listen on Unix sockets in a private folder. They end on `close`, when nothing refers to
    the cluster any more, or when this process dies. What they print is printed here too.

    Args:
        data: A list of paths, one for each worker; or one path that all of them share. A site
            whose tables are all queries has None.
        workers: How many to start, unless `data` is a list. The default is one.
        **worker_options: The flags of `fedexec worker`, as in `threads=2`. With
            `unrestricted=False` the workers are closed, as real sites are. Unless `state_dir` is
            given, their approvals end with the cluster. `dictionary` may be a list with an entry
            for each worker: a path, a list of paths for several tables, or None.

    Attributes:
        workers: The processes, each with `pid`, `log_path`, `state_dir` and `restart()`.

    Raises:
        ArgumentError: If an option is wrong, or a worker cannot use its data.
        WorkerUnavailableError: If a worker crashes as it starts, or takes five minutes.
    """

    def __init__(
        self,
        data: Data = None,
        *,
        workers: int | None = None,
        **worker_options: Any,
    ) -> None:
        planned = plan_workers(data, workers, worker_options)
        self.workers: list[LocalWorker] = []
        with self._starting() as ending:
            folder = folder_for_sockets(depth=20)
            ending.callback(shutil.rmtree, folder, ignore_errors=True)
            closed = threading.Event()
            relay = start_thread(_relay, self.workers, closed, name="output")
            ending.callback(_finish_relay, relay, self.workers, closed)
            logs = [folder / f"{index}.log" for index in range(len(planned))]
            forked: Sequence[forking.ForkedProcess | None] = [None] * len(logs)
            if forking.CAN_FORK and len(logs) > 1:
                forked = ending.enter_context(contextlib.closing(forking.Forker(logs))).processes
            for index, (name, options) in enumerate(planned.items()):
                options = options.replace(host=f"unix:{folder}/{index}.sock")
                if options.closed and options.state_dir is None:
                    options = options.replace(state_dir=folder / f"{index}.state")
                OF_OWN_CLUSTERS.add(options.host)
                ending.callback(OF_OWN_CLUSTERS.discard, options.host)
                self.workers.append(LocalWorker(name, options, logs[index], forked[index]))
                ending.callback(self.workers[-1]._kill)

    @property
    def addresses(self) -> list[str]:
        """What to pass to `connect`. The federation then keeps this cluster alive."""
        return [ClusterAddress(worker.address, self) for worker in self.workers]

    def _repr_html_(self) -> str:
        rows = [(w.name, w.pid, w._state, w._options.data or "") for w in self.workers]
        return html_table(("worker", "pid", "state", "data"), rows)

    def _relay_output(self) -> None:
        for worker in self.workers:
            worker._relay_output()


def _relay(workers: Sequence[LocalWorker], closed: threading.Event) -> None:
    while not closed.wait(0.1):
        for worker in workers:
            worker._relay_output()


def _finish_relay(relay: Job, workers: Sequence[LocalWorker], closed: threading.Event) -> None:
    closed.set()
    if relay.join(5):
        for worker in workers:
            worker._relay_output()


class LocalWorker:
    """A worker process.

    Attributes:
        name: What federations call it.
        address: Where it listens, also after a restart.
        log_path: The file with all that it has printed.
        state_dir: Its state folder, if it has one: what `fedexec review` takes as `--state-dir`.
    """

    def __init__(
        self, name: str, options: WorkerOptions, log_path: Path, forked: ForkedProcess | None = None
    ) -> None:
        self.name, self.address, self.log_path = name, options.host, log_path
        self.state_dir, self._options = options.state_dir, options
        self._working_folder = os.getcwd()  # So that relative paths mean the same after a restart.
        self._import_path = [os.path.abspath(entry) for entry in sys.path]
        self._output_lock = threading.Lock()
        self._relayed = 0
        self._ready = False
        self._start(forked)

    @property
    def pid(self) -> int:
        """The ID of the current process."""
        return self._process.pid

    def restart(self) -> None:
        """Kills the process if it is running, and returns once a new one is listening."""
        if not self.log_path.exists():
            raise FedexecError("This cluster is closed. Start a new one.")
        self._kill()
        self._relay_output()
        self._start()
        self._wait_until_ready()

    def __repr__(self) -> str:
        return f"<LocalWorker {self.name!r}, pid {self.pid}, {self._state}>"

    @property
    def _state(self) -> str:
        return "running" if self._process.poll() is None else "ended"

    def _start(self, forked: ForkedProcess | None = None) -> None:
        self._ready = False
        self._process = forked or start_program(
            "fedexec.clusters.child", self.log_path, cwd=self._working_folder
        )
        settings = {
            "name": self.name,
            "parent": os.getpid(),
            "folder": str(self.log_path.parent),
            "path": self._import_path,
            "options": self._options.model_dump(),
        }
        assert self._process.stdin is not None
        with contextlib.suppress(ConnectionError):  # It has ended, and its log says why.
            self._process.stdin.write(json.dumps(settings).encode() + b"\n")
            self._process.stdin.flush()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            self._relay_output()
            if self._ready:
                return
            time.sleep(0.02)
        last_words = self.log_path.read_bytes()[self._relayed :][-2000:].decode(errors="replace")
        self._relayed = self.log_path.stat().st_size
        kind = ArgumentError if self._process.poll() == 1 else WorkerUnavailableError
        raise kind(f"Worker {self.name} did not start. {last_words.strip()}", worker=self.name)

    def _relay_output(self) -> None:
        """Prints the log's new lines. Those of a worker that is starting wait for the outcome."""
        with self._output_lock, contextlib.suppress(OSError, ValueError):
            if self.log_path.stat().st_size == self._relayed:
                return
            with self.log_path.open("rb") as log:
                log.seek(self._relayed)
                lines = [line for line in log if line.endswith(b"\n")]
            shown = lines
            if not self._ready:
                shown = [line for line in lines if not line.startswith(_READY)]
                self._ready = len(shown) < len(lines)
            if self._ready:
                self._relayed += sum(map(len, lines))
                prefix = f"[{self.name}] "
                sys.stderr.write("".join(prefix + line.decode(errors="replace") for line in shown))
                sys.stderr.flush()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        # An unfinished last line would be lost, and would hide the next process's first.
        with contextlib.suppress(OSError), self.log_path.open("r+b") as log:
            log.seek(-1, os.SEEK_END)
            if log.read() != b"\n":
                log.write(b"\n")
