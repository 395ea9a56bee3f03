"""How a round's cost grows with workers and with clients: `python -m benchmarks.scale`.

Every row has its own coordinator and workers, which speak TLS over loopback. Each round trains a
new sample of the catalogue, whose clients are files.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import random
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

import fedexec
from benchmarks.compare.entrant import peak_bytes
from fedexec.pki import authority
from harness.processes import Launcher
from harness.workers import Worker

_FEATURES, _CLASSES, _EXAMPLES = 64, 10, 8
_DISTINCT_FILES = 100
_SMALL, _LARGE, _HUGE = (), (1024, 1024), (4096, 4096)
_MB = 1e6
_PATIENCE_SECONDS = 900


@dataclasses.dataclass(frozen=True)
class Case:
    workers: int
    clients: int
    catalogue: int
    hidden_units: Sequence[int]
    rounds: int
    # For how long the first worker stands still in each round.
    frozen_seconds: float = 0


@dataclasses.dataclass(frozen=True)
class Cost:
    """Times and bytes are those of a round."""

    seconds: float
    workers_cpu: float
    coordinator_cpu: float
    coordinator_memory: int
    traffic: int
    connect_seconds: float
    model_bytes: int


def coordinate(fields: dict, addresses: list[str], pids: list[int], certs: str) -> None:
    """Runs in a process of its own, so that its peak memory is one case's."""
    import tensorflow as tf

    case = Case(**fields)

    def make_model() -> tf.keras.Model:
        hidden = [tf.keras.layers.Dense(units, "relu") for units in case.hidden_units]
        last = tf.keras.layers.Dense(_CLASSES)
        return tf.keras.Sequential([tf.keras.layers.Input([_FEATURES]), *hidden, last])

    def clocks() -> np.ndarray:
        workers = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        return np.array([time.monotonic(), workers, time.process_time()])

    spec = {"x": tf.TensorSpec([_FEATURES]), "y": tf.TensorSpec([], tf.int32)}
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = fedexec.learning.build_fed_avg(
        make_model, data=fedexec.client_dataset(spec), loss=loss
    )
    memory_before, started = psutil.Process().memory_info().rss, time.monotonic()
    with fedexec.connect(addresses, certs=certs, timeout=_PATIENCE_SECONDS) as federation:
        catalogue = federation.client_ids
        connect_seconds = time.monotonic() - started
        assert len(catalogue) == case.catalogue
        sample = functools.partial(random.Random(0).sample, catalogue)
        # Compiles the round, and has the workers load it.
        state, _ = process.next(process.initialize(), sample(min(case.clients, 128)))
        times = []
        for _ in range(case.rounds):
            clients, before = sample(case.clients), clocks()
            if case.frozen_seconds:
                (slow := psutil.Process(pids[0])).suspend()
                threading.Timer(case.frozen_seconds, slow.resume).start()
            state, metrics = process.next(state, clients)
            times.append(clocks() - before)
            assert metrics["num_examples"] == case.clients * _EXAMPLES
        call = federation.last_call
        cost = Cost(
            *np.median(times, axis=0),
            coordinator_memory=peak_bytes(os.getpid()) - memory_before,
            traffic=call.bytes_sent + call.bytes_received,
            connect_seconds=connect_seconds,
            model_bytes=sum(part.nbytes for part in process.get_model_weights(state).trainable),
        )
    print(json.dumps(dataclasses.asdict(cost)), flush=True)


class Bench:
    def __init__(self, launcher: Launcher, folder: Path) -> None:
        self._launcher, self._folder = launcher, folder
        authority.create(folder / "authority")
        for role in ("worker", "coordinator"):
            authority.issue(folder / "authority", role, role, ["127.0.0.1"], folder / role)
        generator = np.random.default_rng(0)
        for index in range(_DISTINCT_FILES):
            x = generator.random((_EXAMPLES, _FEATURES), np.float32)
            y = generator.integers(_CLASSES, size=_EXAMPLES, dtype=np.int32)
            np.savez(folder / f"{index}.npz", x=x, y=y)

    def measure(self, case: Case) -> Cost:
        with contextlib.ExitStack() as stack:
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            workers = []
            for site in self._sites(case):
                flags = ["--data", site, "--certs", self._folder / "worker", "--threads", 1]
                workers.append(Worker(self._launcher, logs, site.name, *flags))
                stack.callback(workers[-1].process.kill)
            coordinator = self._launcher.start(
                "benchmarks.scale:coordinate",
                dataclasses.asdict(case),
                [worker.address for worker in workers],
                [worker.process.pid for worker in workers],
                str(self._folder / "coordinator"),
                log=logs / "coordinator",
            )
            stack.callback(coordinator.kill)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while coordinator.exit_code() is None and time.monotonic() < deadline:
                time.sleep(0.2)
            if coordinator.exit_code() != 0:
                raise RuntimeError(f"{case} failed:\n{coordinator.output}")
            return Cost(**json.loads(coordinator.output.splitlines()[-1]))

    def _sites(self, case: Case) -> list[Path]:
        root = self._folder / f"{case.catalogue}-clients-{case.workers}-workers"
        sites = [root / f"site-{index}" for index in range(case.workers)]
        if not root.exists():
            for site in sites:
                site.mkdir(parents=True)
            for client in range(case.catalogue):
                source = f"{self._folder}/{client % _DISTINCT_FILES}.npz"
                os.link(source, f"{sites[client % case.workers]}/client-{client:06}.npz")
        return sites


def table(bench: Bench, cases: Sequence[Case]) -> list[Cost]:
    print(
        "\n| Workers | Clients | Catalogue | Round (s) | Workers' CPU (s) | Coordinator's CPU (s) "
        "| Coordinator's memory (MB) | Traffic (MB) | Connecting (s) |\n" + "|--:" * 9 + "|"
    )
    costs = []
    for case in cases:
        costs.append(cost := bench.measure(case))
        print(
            f"| {case.workers} | {case.clients:,} | {case.catalogue:,} | {cost.seconds:.2f} "
            f"| {cost.workers_cpu:.2f} | {cost.coordinator_cpu:.3f} "
            f"| {cost.coordinator_memory / _MB:.0f} | {cost.traffic / _MB:.2f} "
            f"| {cost.connect_seconds:.1f} |",
            flush=True,
        )
    print(f"\nThe model has {costs[0].model_bytes:,} bytes.")
    return costs


def growth(unit: str, sizes: Sequence[int], costs: Sequence[Cost]) -> dict[str, float]:
    """Prints how each cost grew, and returns its slope."""
    print(f"With {sizes[-1] / sizes[0]:g} times the {unit}s:")
    slopes = {}
    for name in ("seconds", "workers_cpu", "coordinator_cpu", "coordinator_memory", "traffic"):
        values = [getattr(cost, name) for cost in costs]
        slopes[name] = slope = np.polyfit(sizes, values, 1)[0]
        print(f"  {name:19}{values[-1] / values[0]:6.1f} times; {slope:.3g} for each {unit}")
    return slopes


def estimate(slopes: dict[str, float], model_bytes: int) -> None:
    """Taking the slope to be all in proportion to the model errs on the side of caution."""
    cpu, traffic = (slopes[name] / model_bytes for name in ("coordinator_cpu", "traffic"))
    print(
        f"\nAn estimate. Each GB of workers x model costs the coordinator {cpu * 1e9:.1f} s of "
        f"CPU and {traffic:.1f} GB of traffic. A minute's round allows:"
    )
    limits = {f"{rate} Gbit/s": 60 * rate * 1e9 / 8 / traffic for rate in (1, 10)}
    limits["one core"] = 60 / cpu
    for name, size in limits.items():
        print(f"  {name:16}{size / 1e9:7.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    quick = parser.parse_args().quick
    catalogue = 1000 if quick else 100_000
    workers = (1, 4) if quick else (1, 2, 4, 8, 16)
    clients = (100, 300) if quick else (100, 1000, 10_000)
    with tempfile.TemporaryDirectory() as folder, Launcher() as launcher:
        bench = Bench(launcher, Path(folder))
        costs = table(bench, [Case(count, 128, catalogue, _LARGE, 5) for count in workers])
        estimate(growth("worker", workers, costs), costs[0].model_bytes)
        cases = [Case(2, count, catalogue, _SMALL, 3) for count in clients]
        costs = table(bench, [Case(2, clients[0], clients[0], _SMALL, 3), *cases])
        growth("client", clients, costs[1:])
        print("\nWith the first worker frozen until the others have finished:")
        counts, units, seconds = ((2, 6), _LARGE, 1) if quick else ((4, 8, 16), _HUGE, 10)
        table(bench, [Case(count, count, count, units, 1, seconds) for count in counts])
    print(f"\nLoad average at the end: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
