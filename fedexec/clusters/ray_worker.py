"""One worker of a `RayCluster`, as the user's process knows it."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from fedexec.errors import ArgumentError, FedexecError, WorkerUnavailableError, facts
from fedexec.pki.folders import Credentials
from fedexec.transport.channels import addresses, proxies, tls
from fedexec.transport.channels.endpoints import Endpoint

_START_SECONDS = 600.0
_REMINDER_SECONDS = 60.0


class MovingEndpoint(Endpoint):
    """Ray may restart a worker at another address, so its certificate is checked by name."""

    def __init__(self, certified_name: str, credentials: Credentials) -> None:
        self.address, self.outlook = "", "Ray restarts it once a node has room."
        self._certified_name, self._credentials = certified_name, credentials

    def channel(
        self, closed: threading.Event, timeout: float
    ) -> contextlib.AbstractContextManager[grpc.Channel]:
        secured = tls.for_channel(self._credentials)
        return addresses.closing(
            addresses.open_channel(self.address, secured, self._certified_name, timeout)
        )

    def advice(self) -> str:
        return self.outlook + proxies.hint(self.address)


class RayWorker:
    """A worker process inside a Ray actor.

    Attributes:
        name: What federations call it.
        pid: The ID of the current process, on its node.
        log_path: A file on this machine with all that it has printed.
    """

    def __init__(
        self, name: str, endpoint: MovingEndpoint, log_path: Path, restart: Callable[[], None]
    ) -> None:
        self.name, self.log_path, self.pid = name, log_path, 0
        self._endpoint, self._order_restart = endpoint, restart
        self._changed = threading.Condition()
        self._state, self._starts = "starting", 0
        self._error: FedexecError | None = None
        self._unfinished_line = ""
        log_path.touch()

    @property
    def address(self) -> str:
        """Where it listens now."""
        return self._endpoint.address

    def restart(self) -> None:
        """Kills the process, and returns once Ray has started a new one."""
        with self._changed:
            if self._state == "ended":
                raise FedexecError(self._endpoint.outlook)
            starts, self._error = self._starts, None
        self._order_restart()
        self._wait_until_ready(starts)

    def __repr__(self) -> str:
        return f"<RayWorker {self.name!r} at {self.address}, pid {self.pid}, {self._state}>"

    def _wait_until_ready(self, starts: int = 0) -> None:
        deadline = time.monotonic() + _START_SECONDS
        advice = "Ray may lack the CPUs or GPUs for it: see `ray status`, or ask for fewer."
        with self._changed:
            while not self._changed.wait_for(
                lambda: self._starts > starts or self._error, _REMINDER_SECONDS
            ):
                if time.monotonic() > deadline:
                    message = f"Worker {self.name} did not start in {_START_SECONDS:g} s. {advice}"
                    raise WorkerUnavailableError(message, worker=self.name)
                print(f"Still waiting for worker {self.name}. {advice}", file=sys.stderr)
            if self._error is not None:
                raise type(self._error)(facts(self._error).message, worker=self.name)

    def _hear(self, news: dict[str, Any]) -> None:
        output = news.get("output", "")
        with self._changed:
            if "address" in news:
                self._endpoint.address, self.pid = news["address"], news["pid"]
                self._state, self._starts, self._error = "running", self._starts + 1, None
            elif "lost" in news:
                self._state = "restarting"
            elif "error" in news:
                if self._starts and self._error is None:  # Nobody may be waiting to be told.
                    output = f"{news['error']}\n"
                kind = ArgumentError if news["kind"] == "ArgumentError" else WorkerUnavailableError
                self._error = kind(news["error"])
            self._print(output)
            self._changed.notify_all()

    def _end(self, reason: str) -> None:
        with self._changed:
            self._print("\n" if self._unfinished_line else "")
            self._endpoint.outlook = reason
            self._state, self._error = "ended", self._error or WorkerUnavailableError(reason)
            self._changed.notify_all()

    def _print(self, output: str) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + output).split("\n")
        with contextlib.suppress(OSError), self.log_path.open("a", errors="replace") as log:
            log.write(output)
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write("".join(f"[{self.name}] {line}\n" for line in lines))
            sys.stderr.flush()
