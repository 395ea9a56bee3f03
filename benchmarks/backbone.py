"""How many copies of a large model a job holds at its peak: `python -m benchmarks.backbone`.

The job builds training and an evaluation, proposes them, trains with checkpoints, resumes, and
calls `to_keras`. A process's peak is the kernel's record of its resident memory, above what it
held at the start. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras as keras_3
import numpy as np
import tensorflow as tf

import fedexec
from fedexec import learning

SITES, CLIENTS, EXAMPLES, CLASSES = 2, 2, 4, 4


def memory(field: str, process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


class Meter:
    """Prints a row for each step of the job."""

    def __init__(self, copy_bytes: int, workers: list[int]) -> None:
        self._copy_bytes = copy_bytes
        self._start = {process: memory("VmRSS", process) for process in (os.getpid(), *workers)}
        print("| Step | Coordinator's peak | It then holds | A worker's peak |\n|---|--:|--:|--:|")

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        for process in self._start:
            Path(f"/proc/{process}/clear_refs").write_text("5")  # Resets the peak.
        yield
        own, *workers = (self._copies("VmHWM", process) for process in self._start)
        held = self._copies("VmRSS", os.getpid())
        print(f"| {name} | {own:.1f} | {held:.1f} | {max(workers):.1f} |", flush=True)

    def _copies(self, field: str, process: int) -> float:
        return (memory(field, process) - self._start[process]) / self._copy_bytes


def write_sites(folder: Path, width: int, count: int) -> list[Path]:
    random, sites = np.random.RandomState(0), [folder / f"site{i}" for i in range(count)]
    for site in sites:
        site.mkdir()
        for client in range(CLIENTS):
            x, y = random.randn(EXAMPLES, width), random.randint(CLASSES, size=EXAMPLES)
            np.savez(site / f"{site.name}-{client}.npz", x=x.astype(np.float32), y=y)
    return sites


@contextlib.contextmanager
def local_workers(sites: list[Path], state: Path) -> Iterator[tuple[Any, list[int]]]:
    with (
        fedexec.LocalCluster(sites, state_dir=state, threads=1) as cluster,
        fedexec.connect(cluster.addresses, timeout=120) as federation,
    ):
        yield federation, [worker.pid for worker in cluster.workers]


@contextlib.contextmanager
def tcp_workers(sites: list[Path], state: Path) -> Iterator[tuple[Any, list[int]]]:
    with contextlib.ExitStack() as stack:
        addresses, processes = [], []
        for site in sites:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = str(free.getsockname()[1])
            addresses.append(f"127.0.0.1:{port}")
            flags = ["--port", port, "--data", site, "--state-dir", state / site.name]
            command = [sys.executable, "-m", "fedexec", "worker", "--unrestricted", *flags]
            worker = stack.enter_context(
                subprocess.Popen([*command, "--threads", "1"], stderr=subprocess.DEVNULL)
            )
            stack.callback(worker.terminate)
            processes.append(worker.pid)
        yield stack.enter_context(fedexec.connect(addresses, timeout=120)), processes


def run(options: argparse.Namespace, folder: Path) -> None:
    keras = keras_3 if options.keras == 3 else tf.keras
    width = round(math.sqrt(options.megabytes * 1e6 / 4 / options.layers))

    def model_fn() -> Any:
        backbone = [
            keras.layers.Dense(width, use_bias=False, trainable=options.scaffold)
            for _ in range(options.layers)
        ]
        return keras.Sequential([keras.Input([width]), *backbone, keras.layers.Dense(CLASSES)])

    task = {
        "data": fedexec.client_dataset({"x": tf.TensorSpec([width]), "y": tf.int64}),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    }
    build = learning.build_scaffold if options.scaffold else learning.build_fed_avg
    workers = tcp_workers if options.tcp else local_workers
    with workers(write_sites(folder, width, options.sites), folder / "state") as (federation, ids):
        meter, clients = Meter(4 * width**2 * options.layers, ids), federation.client_ids
        with meter.step(f"`{build.__name__}`"):
            process = build(model_fn, **task)
        with meter.step("`build_evaluation`"):
            evaluation = learning.build_evaluation(model_fn, **task)

        def train(rounds: int) -> learning.History:
            return learning.train(
                process,
                clients,
                rounds=rounds,
                evaluate=lambda weights: evaluation(weights, clients),
                checkpoint_dir=folder / "run",
            )

        with meter.step("`propose`"):
            federation.propose([process, evaluation], title="A backbone")
        with meter.step("`initialize`"):
            process.initialize()
        with meter.step("`train`, 2 rounds"):
            train(2)
        with meter.step("A resume, 1 round"):
            history = train(3)
        with meter.step("`to_keras`"):
            model = learning.to_keras(model_fn, history.weights)

    examples = [np.load(path) for path in sorted(folder.glob("site*/*.npz"))]
    x, y = (np.concatenate([each[name] for each in examples]) for name in "xy")
    losses = history.to_dataframe()["eval/loss"]
    np.testing.assert_allclose(task["loss"](y, model(x)), losses.iloc[-1], rtol=1e-3, atol=1e-5)
    print(f"\nBytes sent in each round: {history.rounds()['bytes_sent'].tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="the backbone's size")
    parser.add_argument("--layers", type=int, default=8, help="how many tensors it is made of")
    parser.add_argument("--keras", type=int, choices=(2, 3), default=3)
    parser.add_argument("--sites", type=int, default=SITES)
    parser.add_argument("--tcp", action="store_true", help="workers on ports, not a LocalCluster")
    parser.add_argument("--scaffold", action="store_true", help="train every layer, by SCAFFOLD")
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
