"""A contender's processes, as the race sees them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.contenders import Contender
from benchmarks.compare.kernels import ONEDNN, XLA, Kernels
from benchmarks.compare.workloads import Course

ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 900
# Roughly what all the contenders together hold at their peaks.
_COPIES_OF_THE_MODEL = 500
# Ray looks for cloud metadata servers, and TFF's worker and pfl's listen on every interface.
_LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONPATH": str(ROOT),
}


class ContenderFailed(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Round:
    seconds: float
    cpu_seconds: float
    wire_bytes: int | None = None
    round_trips: int | None = None


@functools.cache
def can_isolate() -> bool:
    try:
        return subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def reason_to_skip(contender: Contender, course: Course) -> str | None:
    workload = course.workload
    if contender.environment and not _python(contender).exists():
        return f"it is not installed (make {contender.environment})"
    if contender.environment and not can_isolate():
        return "it needs a network namespace of its own, which unshare and ip could not make"
    if contender.is_stock and workload.network != "plain":
        return "TFF's own FedAvg is compared on the plain networks"
    if workload.clients > (contender.most_clients or workload.clients):
        return f"it would need {workload.clients} processes"
    if contender.gives_way and not all_fit_in_memory(course):
        return "it would not fit in memory beside the others"
    return None


def all_fit_in_memory(course: Course) -> bool:
    model_bytes = sum(weight.nbytes for weight in course.initial_weights())
    return _COPIES_OF_THE_MODEL * model_bytes < psutil.virtual_memory().total


def _python(contender: Contender) -> Path:
    own = contender.environment
    return ROOT / f".venv-{own}/bin/python" if own else Path(sys.executable)


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].partition("kB")[0].strip() or 0)


class Entrant(contextlib.ExitStack):
    """Entering starts the contender and waits until it is ready. Leaving ends all its processes."""

    def __init__(
        self, contender: Contender, course: Course, kernels: Kernels | None = None
    ) -> None:
        """Without `kernels` it is left to choose its own."""
        super().__init__()
        self._contender, self._course = contender, course
        self._chosen = {} if kernels is None else kernels.environment()

    def __enter__(self) -> Entrant:
        home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (home / "ray_bootstrap_config.yaml").touch()  # Without it, Ray asks who is hosting it.
        self._log = home / "log"
        python = _python(self._contender)
        program = [python, "-m", "benchmarks.compare.contenders", self._contender.function]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name not in (ONEDNN, XLA)
        }
        started = time.monotonic()
        self._process = subprocess.Popen(
            [*(_LOOPBACK_ONLY if can_isolate() else []), *program, self._course.folder],
            env={
                **inherited,
                **_ENVIRONMENT,
                **self._chosen,
                "HOME": str(home),
                "TMPDIR": str(home),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self._log.open("wb")),
            bufsize=0,
            start_new_session=True,
        )
        self.enter_context(self._process)
        self.callback(self._kill)
        try:
            self._reply()
        except BaseException:
            self.close()
            raise
        self.setup_seconds = time.monotonic() - started
        return self

    def run_round(self, save: Path | None = None) -> Round:
        """With `save`, the round's weights are written there."""
        before = self._cpu_seconds()
        order = {"save": save and str(save), "isolated": can_isolate()}
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        reply = self._reply()
        return Round(**reply, cpu_seconds=self._cpu_seconds() - before)

    def peak_bytes(self) -> int:
        """The sum of each process's peak, which counts shared libraries once for each."""
        return sum(self._each(lambda process: peak_bytes(process.pid)))

    def held_bytes(self) -> int:
        """What its processes hold now, with each shared page counted once."""
        return sum(self._each(lambda process: process.memory_full_info().pss))

    def _cpu_seconds(self) -> float:
        return sum(self._each(lambda process: sum(process.cpu_times()[:2])))

    def _kill(self) -> None:
        self._each(psutil.Process.kill)
        with contextlib.suppress(ProcessLookupError):  # Those whose parent has already gone.
            os.killpg(self._process.pid, signal.SIGKILL)

    def _each(self, function: Any) -> list[Any]:
        results: list[Any] = []
        if self._process.poll() is None:
            first = psutil.Process(self._process.pid)
            for process in [*first.children(recursive=True), first]:
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    results.append(function(process))
        return results

    def _reply(self) -> dict[str, Any]:
        answered, _, _ = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)
        if not answered or not (line := self._process.stdout.readline()):
            log = self._log.read_text(errors="replace")[-3000:]
            raise ContenderFailed(
                f"{self._contender.label} stopped, perhaps for lack of memory. Its log ends:\n{log}"
            )
        return json.loads(line)
