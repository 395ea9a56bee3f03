"""What a hub costs in time, and what it holds in memory: `python -m benchmarks.hub`.

It fails if a round of a 100 MB model takes more than 1.5 times the direct one, or if the hub's
memory grows with the model or behind a slow reader. The rows for nginx need that installed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import fedexec  # isort: skip  First, since it adapts TFF.

import keras
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.pki import authority
from harness.hub import Hub, nginx
from harness.processes import PATIENCE, Launcher
from harness.relay import Relay
from harness.workers import Worker

MOST_RATIO, MOST_GROWTH_MB = 1.5, 20
TURNS, CLIENTS, EXAMPLES, BATCH = 7, 4, 128, 32
IDS = [f"client-{number}" for number in range(CLIENTS)]


def model() -> keras.Model:
    hidden = [keras.layers.Dense(4620, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input([784]), *hidden, keras.layers.Dense(10)])


def training() -> Callable[[], object]:
    process = fedexec.learning.build_fed_avg(
        model,
        data=fedexec.client_dataset({"x": tf.TensorSpec([784]), "y": tf.TensorSpec([], tf.int32)}),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        client_optimizer=tff.learning.optimizers.build_sgdm(0.01),
        batch_size=BATCH,
    )
    states = [process.initialize()]

    def step() -> None:  # From new weights, since a worker keeps those that it has been sent.
        states[0] = process.next(states[0], IDS).state

    return step


def echo(megabytes: int) -> Callable[[], object]:
    """Sends so much to the site and back, and works out next to nothing."""
    values = np.ones(megabytes * 250_000, np.float32)
    at_clients = tff.FederatedType(tff.TensorType(np.float32, values.shape), tff.CLIENTS)
    add_up = tff.federated_computation(tff.federated_sum, at_clients)
    return lambda: add_up([values])


def seconds(ways: dict[str, Any], work: Callable[[], object]) -> dict[str, list[float]]:
    """The ways take turns, after one for warming up."""
    taken: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(TURNS + 1):
        for way, federation in ways.items():
            tff.framework.set_default_context(federation.context)
            started = time.perf_counter()
            work()
            taken[way].append(time.perf_counter() - started)
    return {way: times[1:] for way, times in taken.items()}


def peak_megabytes(hub: Hub) -> float:
    status = Path(f"/proc/{hub.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1e3


class Consortium:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack, self.launcher = stack, stack.enter_context(Launcher())
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        authority.create(self.folder / "authority")
        self.lab, self.hub_certs = self.issue("lab", "coordinator"), self.issue("hub", "hub")
        self.data = self.folder / "data"
        self.data.mkdir()
        random = np.random.default_rng(0)
        for client in IDS:
            x, y = random.random((EXAMPLES, 784), np.float32), random.integers(10, size=EXAMPLES)
            np.savez(self.data / f"{client}.npz", x=x, y=y)

    def issue(self, name: str, role: str) -> Path:
        authority.issue(self.folder / "authority", name, role, ["127.0.0.1"], self.folder / name)
        return self.folder / name

    def hub(self) -> Hub:
        self.stack.callback((hub := Hub(self.folder, self.hub_certs)).kill)
        return hub

    def connect(self, *arguments: Any, **options: Any) -> fedexec.Federation:
        federation = fedexec.connect(*arguments, certs=self.lab, timeout=PATIENCE, **options)
        return self.stack.enter_context(federation)

    def direct(self) -> fedexec.Federation:
        flags = ("--data", self.data, "--certs", self.issue("direct", "worker"))
        return self.connect([Worker(self.launcher, self.folder, "direct", *flags).address])

    def join(self, name: str, url: str) -> Any:
        flags = ["--data", self.data, "--certs", self.issue(name, "worker"), "--join", url]
        argv = ["worker", "--unrestricted", *map(str, flags)]
        return self.launcher.start(
            "harness.workers:serve", argv, {}, log=self.folder / f"{name}.log"
        )


def compare_times(consortium: Consortium) -> bool:
    hub = consortium.hub()
    urls = {"The hub's own TLS": hub.url}
    if program := shutil.which("nginx"):
        front = nginx(program, consortium.folder, hub.port, consortium.hub_certs)
        urls["Behind nginx"] = f"wss://127.0.0.1:{consortium.stack.enter_context(front)}/fedexec"
    ways = {"Direct": consortium.direct()}
    for number, (way, url) in enumerate(urls.items()):
        consortium.join(f"site-{number}", url)
        ways[way] = consortium.connect([f"site-{number}"], via=url)
    print(f"The model has {model().count_params() * 4 / 1e6:.0f} MB.\n")
    print("| Work | Way | Seconds | Times the direct |\n|---|---|--:|--:|")
    ratios = {}
    for title, work in {"A round": training(), "Only there and back": echo(100)}.items():
        taken = seconds(ways, work)
        for way, times in taken.items():
            ratios[title, way] = ratio = statistics.median(np.divide(times, taken["Direct"]))
            print(f"| {title} | {way} | {statistics.median(times):.2f} | {ratio:.2f} |", flush=True)
    return all(ratios["A round", way] <= MOST_RATIO for way in urls)


def compare_memory(consortium: Consortium) -> bool:
    hub = consortium.hub()
    link = consortium.stack.enter_context(Relay(hub.port))
    worker = consortium.join("slow", f"wss://{link.address}/")
    consortium.connect(["slow"], via=hub.url)
    print("\n| After | The hub's peak, MB |\n|---|--:|")
    peaks = []

    def report(title: str, megabytes: int) -> None:
        echo(megabytes)()
        peaks.append(peak_megabytes(hub))
        print(f"| {title} | {peaks[-1]:.0f} |", flush=True)

    for megabytes in (1, 100, 400):
        report(f"{megabytes} MB", megabytes)
    link.bytes_per_second = 10e6
    report("100 MB to a site that takes 10 MB/s", 100)
    link.bytes_per_second = None
    worker.freeze()
    threading.Timer(10, worker.thaw).start()
    report("400 MB to a site that is frozen for 10 s", 400)
    return peaks[-1] - peaks[0] <= MOST_GROWTH_MB


def main() -> int:
    with contextlib.ExitStack() as stack:
        consortium = Consortium(stack)
        passed = [compare_times(consortium), compare_memory(consortium)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
