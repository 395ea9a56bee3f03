"""`fedexec doctor`: checks the installation or a way to a hub, and says how to fix it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fedexec
from fedexec._version import __version__
from fedexec.cli.flags import user_path
from fedexec.compat import for_workers
from fedexec.errors import ArgumentError
from fedexec.machine import usable_cores
from fedexec.transport.dial_out.route import Route

if TYPE_CHECKING:
    from fedexec.pki.folders import Membership

_PYTHONS = ((3, 11), (3, 12), (3, 13))
_SHOWN = ("tensorflow", "keras", "tf-keras", "grpcio", "protobuf", "numpy")
_TRIAL_SECONDS = 300
# In a process of its own, since a broken TensorFlow crashes more often than it raises.
_TRIAL = (
    "import sys; del sys.path[0]; sys.path.append(sys.argv[1]); "
    "from fedexec.cli.doctor import try_out; try_out()"
)
_REINSTALL = "Install fedexec again, into a new virtual environment."
_TRIAL_STEPS = {
    "import": _REINSTALL,
    "devices": "Check the GPU's driver, or hide the GPU with CUDA_VISIBLE_DEVICES=-1.",
    "kernels": _REINSTALL,
    "speed-ups": _REINSTALL,
    "round": "A worker needs a Unix socket in the temporary folder, and 1 GB of free memory.",
}
_LEARNING_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class _Finding:
    """It is a fault if it has a fix."""

    subject: str
    text: str
    fix: str | None = None


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation, and say how to fix it",
        description="Checks Python, the platform, packages and devices, and then trains for one "
        "round on a local worker. The exit status is 1 if anything is wrong.",
    )
    parser.add_argument(
        "--join",
        metavar="ADDRESS",
        action="append",
        help="in place of that, try each step of dialling this hub or coordinator",
    )
    parser.add_argument("--certs", metavar="DIR", help="the member's certificates, for --join")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.join:
        routes = [Route.to_join(text) for text in arguments.join]
        faults = sum(_show(each) for route in routes for each in _dial(route, arguments.certs))
    elif arguments.certs is not None:
        raise ArgumentError("--certs is for trying an address. Give that as --join.")
    else:
        faults = sum(map(_show, (_python(), _platform(), *_packages(), _temporary_folder())))
        faults += sum(map(_show, _trial()))
    print(f"{faults} to fix." if faults else "All is well.")
    return int(faults > 0)


def _show(finding: _Finding) -> bool:
    verdict = "ok" if finding.fix is None else "FAIL"
    print(f"{verdict:5}{finding.subject:12}{finding.text}", flush=True)
    if finding.fix is not None:
        print(f"{'':17}{finding.fix}", flush=True)
    return finding.fix is not None


def _dial(route: Route, certs: str | None) -> Iterator[_Finding]:
    """Takes no worker's place, so it can run beside the worker."""
    from fedexec.transport.dial_out import dialling

    try:
        member = _member(route, certs)
    except ArgumentError as error:
        yield _Finding(dialling.CERTIFICATE, f"ours cannot be used for {route.text}", str(error))
        return
    failure = asyncio.run(dialling.try_out(route, member))
    for step, done in dialling.steps(route).items():
        if failure is not None and failure.step == step:
            cause, _, fix = str(failure).partition(". ")
            yield _Finding(step, cause, f"{fix or 'Check the address, and ask whoever runs it'}.")
            return
        yield _Finding(step, done)


def _member(route: Route, certs: str | None) -> Membership | None:
    from fedexec.pki import certificates, folders

    if certs is None:
        if route.is_hub:
            raise ArgumentError("A hub admits only members. Add --certs.")
        return None
    role = folders.read_certificate(user_path(certs) / certificates.CERTIFICATE_FILE).role
    role = role if role == certificates.COORDINATOR else certificates.WORKER
    return folders.MemberFolder(certs, role).current()


def _python() -> _Finding:
    fix = "fedexec needs Python 3.11 to 3.13. Install it under one of those."
    text = f"{platform.python_version()}, {sys.executable}"
    return _Finding("Python", text, None if sys.version_info[:2] in _PYTHONS else fix)


def _platform() -> _Finding:
    system = f"{platform.system()} {platform.machine()}"
    if platform.system() not in ("Linux", "Darwin"):
        return _Finding("platform", system, "fedexec needs Linux or macOS. On Windows, use WSL.")
    return _Finding("platform", f"{system}, {usable_cores()} cores")


def _packages() -> Iterator[_Finding]:
    try:
        from packaging.requirements import Requirement

        declared = [Requirement(line) for line in importlib.metadata.requires("fedexec") or ()]
    except ModuleNotFoundError as error:
        fix = f"In fedexec's source folder, run: {_pip('.')}"
        yield _Finding("packages", f"{error.name} is not installed", fix)
        return
    shown = [f"fedexec {__version__}"]
    for wanted in declared:
        needed = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        try:
            found = importlib.metadata.version(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            found = None
        if found is None and not needed:
            continue
        if found is None or not wanted.specifier.contains(found, prereleases=True):
            state = "is not installed" if found is None else f"is at {found}"
            fix = f"Run: {_pip(f'{wanted.name}{wanted.specifier}')}"
            yield _Finding("packages", f"{wanted.name} {state}", fix)
    for name in _SHOWN:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            shown.append(f"{name} {importlib.metadata.version(name)}")
    yield _Finding("versions", ", ".join(shown))


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _temporary_folder() -> _Finding:
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(2**16))
    except OSError as error:
        fix = "Free some space there, or set TMPDIR to a folder that you can write to."
        return _Finding("temporary", f"files cannot be written: {error.strerror}", fix)
    return _Finding("temporary", tempfile.gettempdir())


def _trial() -> Iterator[_Finding]:
    command = [sys.executable, "-c", _TRIAL, str(Path(__file__).parents[2])]
    # Nothing is held back, so that a crash keeps its last words.
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"}
    try:
        ended = subprocess.run(
            command, capture_output=True, env=environment, timeout=_TRIAL_SECONDS
        )
        output, (failure, fix) = ended.stdout, _cause(ended.returncode, ended.stderr)
    except subprocess.TimeoutExpired as late:
        output, failure, fix = late.stdout or b"", f"took over {_TRIAL_SECONDS} s", None
    results = {}
    for line in output.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # Libraries print there too.
            results.update(json.loads(line))
    for step, usual_fix in _TRIAL_STEPS.items():
        if step not in results:
            yield _Finding(step, results.get("error", failure), fix or usual_fix)
            return
        yield _Finding(step, results[step])


def _cause(status: int, log: bytes) -> tuple[str, str | None]:
    if status == -signal.SIGILL:
        return "crashed: illegal instruction", (
            "TensorFlow needs a processor with AVX. In a virtual machine, pass the host's "
            "processor type through."
        )
    if status == -signal.SIGKILL:
        return "was killed", "That is usually for lack of memory. Free 2 GB, or raise the limit."
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}", None
    return log.decode(errors="replace").strip().rpartition("\n")[2], None


def try_out() -> None:
    """The part that loads TensorFlow. It prints a line of JSON for each step."""
    kernels = functools.partial(_kernels, os.environ.get(for_workers.ONEDNN))
    for_workers.choose_kernels()
    steps: list[Callable[[], str]] = [_import, _devices, kernels, _speedups, _round]
    try:
        for name, step in zip(_TRIAL_STEPS, steps):
            print(json.dumps({name: step()}), flush=True)
    except Exception as error:
        print(json.dumps({"error": " ".join(f"{type(error).__name__}: {error}".split())}))


def _import() -> str:
    started = time.monotonic()
    from fedexec._tff import tf, tff

    seconds = time.monotonic() - started
    return f"TensorFlow {tf.__version__} and TFF {tff.__version__} load in {seconds:.0f} s"


def _devices() -> str:
    from fedexec._tff import tf
    from fedexec.worker.process import list_devices, prepare_device

    prepare_device(None)  # Or this process would take the GPU's memory from the worker.
    names = list_devices()
    for name in names:
        with tf.device(name):
            if int(tf.reduce_sum(tf.matmul(tf.ones([2, 2]), tf.ones([2, 2])))) != 8:
                raise ArithmeticError(f"{name} multiplies wrongly")
    return ", ".join(names)


def _kernels(setting: str | None) -> str:
    from fedexec._tensorflow import uses_onednn
    from fedexec.graphs.speed.xla import steps

    kernels = "oneDNN" if uses_onednn() else "Eigen"
    xla = "XLA for small recurrent layers" if steps.is_wanted() else "no XLA"
    if setting is None:
        return f"workers choose {kernels} on this processor, and {xla}"
    return f"workers use {kernels}, with {for_workers.ONEDNN}={setting}, and {xla}"


def _speedups() -> str:
    import fedexec.worker.runtime  # noqa: F401  Each is declared where it is used.
    from fedexec.graphs.speed import speedups

    off = [f"{name} is off: {reason}" for name, reason in speedups.probe_all().items()]
    return "; ".join(off) or "all are on"


def _round() -> str:
    """With one batch for each client, FedAvg is one step of gradient descent on all the data."""
    import keras
    import numpy as np

    from fedexec._tff import tf, tff

    x, y = np.split(np.random.default_rng(0).random((12, 4), np.float32), [3], axis=1)
    expected = _LEARNING_RATE * 2 * x.T @ y / len(x)

    def make_model() -> keras.Model:
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.layers.Input([3]), layer])

    with tempfile.TemporaryDirectory(prefix="fedexec-doctor-") as folder:
        np.savez(Path(folder, "a.npz"), x=x[:4], y=y[:4])
        np.savez(Path(folder, "b.npz"), x=x[4:], y=y[4:])
        with fedexec.LocalCluster(folder) as cluster, fedexec.connect(cluster.addresses):
            process = fedexec.learning.build_fed_avg(
                make_model,
                data=fedexec.client_dataset({"x": tf.TensorSpec([3]), "y": tf.TensorSpec([1])}),
                loss=keras.losses.MeanSquaredError(),
                client_optimizer=tff.learning.optimizers.build_sgdm(_LEARNING_RATE),
            )
            state, _ = process.next(process.initialize(), ["a", "b"])
            (weights,) = process.get_model_weights(state).trainable
    if not np.allclose(weights, expected, rtol=1e-2):  # A GPU may multiply with ten bits.
        raise ArithmeticError(f"the weights are {weights.ravel()}, not {expected.ravel()}")
    return "FedAvg on a local worker gives the weights that NumPy does"
