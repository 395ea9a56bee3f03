"""`RayCluster`: chooses a Ray, and has a driver process start the workers on it as actors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import numbers
import os
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedexec.clusters.base import Cluster, command_for, folder_for_sockets
from fedexec.clusters.plan import Data, plan_workers
from fedexec.clusters.ray_worker import MovingEndpoint, RayWorker
from fedexec.concurrency.threads import Job, start_thread
from fedexec.display import html_table
from fedexec.errors import ArgumentError, WorkerUnavailableError
from fedexec.pki import authority
from fedexec.pki.certificates import COORDINATOR, WORKER
from fedexec.pki.folders import Credentials
from fedexec.transport.channels import addresses
from fedexec.transport.channels.addresses import ClusterAddress
from fedexec.worker.worker_options import WorkerOptions

_STOP_SECONDS = 60
_DIAL_SECONDS = 10


class RayCluster(Cluster):
    """`LocalCluster` on Ray: starts workers as actors, and returns once they are listening.

    It uses the Ray that `ray.init` has joined or that RAY_ADDRESS names. Failing those it starts
    one on this machine, which ends with the cluster. Ray restarts a worker that dies, and
    federations follow it. Workers accept only the certificate that `addresses` carry.

    Args:
        data: A list of paths, one for each worker; or one path that all of them share. Every node
            must see them.
        workers: How many to start, unless `data` is a list. The default is one.
        num_cpus: The CPUs that each worker asks of Ray. The default is its `threads`.
        num_gpus: Likewise, and may be a fraction. The default is 1 if `device` is a GPU, or else 0.
        **worker_options: The flags of `fedexec worker`, as in `threads=2`.

    Attributes:
        workers: The processes, each with `pid`, `log_path` and `restart()`.

    Raises:
        ArgumentError: If an option is wrong, or a worker cannot use its data.
        WorkerUnavailableError: If Ray cannot be reached, or has no room for ten minutes.
    """

    def __init__(
        self,
        data: Data = None,
        *,
        workers: int | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        **worker_options: Any,
    ) -> None:
        _check_request(num_cpus=num_cpus, num_gpus=num_gpus)
        if worker_options.get("certs") is not None:
            raise ArgumentError("A RayCluster makes its own certificates, so it takes no certs.")
        if num_cpus and worker_options.get("threads") is None:
            worker_options["threads"] = math.ceil(num_cpus)
        session = RaySession.choose()
        self._planned = plan_workers(data, workers, worker_options, here=session.address is None)
        if any(each.closed and each.state_dir is None for each in self._planned.values()):
            raise ArgumentError(
                "With unrestricted=False a RayCluster needs a state_dir that every node sees. Each "
                "site's approvals are in a folder of its name there."
            )
        request = _request(next(iter(self._planned.values())), num_cpus, num_gpus)
        with self._starting() as ending:
            driver = ending.enter_context(contextlib.closing(_DriverProcess(session)))
            self.workers = driver.start(self._planned, request)

    @property
    def addresses(self) -> list[str]:
        """What to pass to `connect`, as they are: a copy of their text has no certificate."""
        return [ClusterAddress(worker.address, self, worker._endpoint) for worker in self.workers]

    def _repr_html_(self) -> str:
        rows = [
            (w.name, w.address, w.pid, w._state, self._planned[w.name].data or "")
            for w in self.workers
        ]
        return html_table(("worker", "address", "pid", "state", "data"), rows)


def _check_request(**amounts: Any) -> None:
    for name, amount in amounts.items():
        if amount is None:
            continue
        number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not (number and (0 <= amount <= 1 or (amount > 1 and amount % 1 == 0))):
            raise ArgumentError(
                f"{name} must be a whole number, or a fraction from 0 to 1, not {amount!r}."
            )


def _request(options: WorkerOptions, cpus: float | None, gpus: float | None) -> dict[str, float]:
    on_gpu = "GPU" in (options.device or "").upper()
    if on_gpu and gpus == 0:
        raise ArgumentError("Ray hides the GPUs from a worker that asks for none. Raise num_gpus.")
    return {
        "num_cpus": float(options.cores if cpus is None else cpus),
        "num_gpus": float(on_gpu if gpus is None else gpus),
    }


def _issue_certificates(folder: Path, names: list[str]) -> tuple[Credentials, list[dict[str, str]]]:
    """The authority's key is gone when this returns, so that nobody else can be admitted."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        root = Path(temporary)
        authority.create(root / "authority")
        for name, role in {**dict.fromkeys(names, WORKER), COORDINATOR: COORDINATOR}.items():
            authority.issue(root / "authority", name, role, (), root / name)
        files = [{f.name: f.read_text() for f in (root / name).iterdir()} for name in names]
        return Credentials.load(root / COORDINATOR, COORDINATOR), files


class _DriverProcess:
    """The process that runs `ray_driver`. It knows nothing of the cluster, which may be freed."""

    def __init__(self, session: RaySession) -> None:
        self._session = session
        self._workers: list[RayWorker] = []
        self._closing = False
        self._folder = folder = folder_for_sockets(depth=72)  # Ray's own.
        with (folder / "driver.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*command_for("fedexec.clusters.ray_driver"), str(os.getpid()), str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **session.driver_variables(folder)},
                start_new_session=True,  # Ctrl-C is for the call, not for the workers.
            )
        self._reader: Job | None = None

    def start(
        self, planned: Mapping[str, WorkerOptions], request: dict[str, float]
    ) -> list[RayWorker]:
        certified = [f"worker-{index}" for index in range(len(planned))]
        credentials, files = _issue_certificates(self._folder, certified)
        for index, name in enumerate(planned):
            endpoint = MovingEndpoint(certified[index], credentials)
            restart = functools.partial(self._order, {"restart": index})
            self._workers.append(RayWorker(name, endpoint, self._folder / f"{index}.log", restart))
        self._reader = start_thread(self._read, name="ray")
        workers = [
            {"name": name, "options": options.model_dump(), "certs": certs}
            for (name, options), certs in zip(planned.items(), files)
        ]
        settings = {"workers": workers, "request": request, "folder": str(self._folder)}
        settings.update(
            dataclasses.asdict(self._session), surroundings=self._session.surroundings()
        )
        self._order(settings)
        return list(self._workers)

    def close(self) -> None:
        self._closing = True
        self._order(None)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill_group()
            self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if self._reader is not None:
            self._reader.join(5)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _kill_group(self) -> None:
        """Ray's actors follow their driver, but its agents outlive one that is killed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _order(self, order: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # The reader reports a driver that has gone.
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def _read(self) -> None:
        reason = "The messages of Ray's driver cannot be read. Start a new cluster."
        try:
            reason = self._pass_on_news()
        finally:
            for worker in self._workers:
                worker._end(reason)

    def _pass_on_news(self) -> str:
        """Returns why there is no more."""
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for news in map(json.loads, lines):
                for worker in [self._workers[news["index"]]] if "index" in news else self._workers:
                    worker._hear(news)
        if self._closing:
            return "This cluster is closed. Start a new one."
        self._process.wait()
        self._kill_group()
        log = (self._folder / "driver.log").read_text(errors="replace")
        return f"Ray has stopped, or did not start. Its last words:\n{log[-2000:].strip()}"


@dataclasses.dataclass(frozen=True)
class RaySession:
    """The Ray that a cluster runs on. With no `address` it is new, and kept to this machine."""

    address: str | None
    runtime_env: dict[str, Any] | None = None

    @classmethod
    def choose(cls) -> RaySession:
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError(
                "RayCluster needs Ray. Run:\n\n    pip install 'ray>=2.52'", name="ray"
            )
        ray: Any = sys.modules.get("ray")
        if ray is not None and ray.is_initialized():
            if ray.util.client.ray.is_connected():
                raise ArgumentError(
                    "RayCluster cannot use a ray:// client. Run the program on a node of the Ray "
                    "cluster, or as a Ray job."
                )
            context = ray.get_runtime_context()
            return cls(context.gcs_address, dict(context.runtime_env))
        address = os.environ.get("RAY_ADDRESS") or "local"
        if addresses.is_host_and_port(address):
            try:  # Ray would keep trying for many minutes.
                socket.create_connection(addresses.split(address), _DIAL_SECONDS).close()
            except OSError as error:
                raise WorkerUnavailableError(
                    f"No Ray answers at RAY_ADDRESS={address} ({error}). Start it, or unset the "
                    "variable to have a new Ray on this machine."
                ) from None
        return cls(None if address == "local" else address)

    def driver_variables(self, folder: Path) -> dict[str, str]:
        """Also makes a new Ray's home in `folder`."""
        if self.address is not None:
            return {}
        # Without this file Ray asks cloud metadata servers who hosts it, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").touch()
        return {
            "HOME": str(folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this is what keeps Ray on loopback on any system.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Whoever can talk to a Ray can run code in it, other users of this machine included.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def surroundings(self) -> dict[str, Any]:
        """What lets workers find loaders and relative paths as this process would."""
        return {
            "variables": {"HOME": os.path.expanduser("~")} if self.address is None else {},
            "path": [os.path.abspath(entry) for entry in sys.path],
            "working_folder": os.getcwd(),
        }
