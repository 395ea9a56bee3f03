"""What ten times the size costs: `python -m benchmarks.growth [CASE ...]`.

A case is a function from a size and an empty folder to a `Cost`, and a row of `CASES`.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import functools
import os
import statistics
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import pandas as pd
import psutil

import fedexec
from fedexec._tff import tf, tff


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float | None = None


def processor_seconds() -> float:
    """Of this process and its workers. Other work on the machine adds little to them."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def cost_of(work: Callable[[], object]) -> Cost:
    """Runs it three times: to warm up, for the time, and for the most that this process holds."""
    work()
    start = processor_seconds()
    work()
    seconds = processor_seconds() - start
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Cost(seconds, peak)


@contextlib.contextmanager
def wards(folder: Path, count: int, people: int, **options) -> Iterator[fedexec.stats.Cohort]:
    """The cohort of one site, whose people have one row each, or two under `person="id"`."""
    random = np.random.default_rng(0)
    for ward in range(count):
        rows = {"days": random.exponential(500, people), "died": random.random(people) < 0.6}
        rows |= {
            "age": random.normal(60, 9, people),
            "id": (ward * people + np.arange(people)) // 2,
        }
        pd.DataFrame(rows).to_parquet(folder / f"ward-{ward}.parquet")
    with (
        fedexec.LocalCluster([folder], **options) as cluster,
        fedexec.connect(cluster.addresses) as federation,
    ):
        columns = {"days": float, "died": bool, "age": float}
        yield fedexec.stats.Cohort(federation.client_ids, columns)


def curves_by_client(clients: int, folder: Path, withholding: bool = False) -> Cost:
    policy = folder / "policy.json"
    policy.write_text('{"version": 1, "min_people": 5}' if withholding else '{"version": 1}')
    (data := folder / "data").mkdir()
    with wards(data, clients, 500, policy=policy) as cohort:
        # A site decides on each question once, so each run asks a new one.
        durations = (f"days + {number}" for number in range(3))
        return cost_of(lambda: cohort.kaplan_meier(next(durations), "died", by="client"))


def table_by_client(clients: int, folder: Path) -> Cost:
    with wards(folder, clients, 500) as cohort:
        return cost_of(lambda: cohort.describe(by="client"))


def clustered_cox(rows: int, folder: Path) -> Cost:
    with wards(folder, 4, rows // 4, person="id") as cohort:
        return cost_of(lambda: cohort.cox("age", duration="days", event="died"))


def behind_a_backlog(calls: int, folder: Path) -> Cost:
    """How long a small call takes by the clock, while another coordinator has long ones open."""

    @tff.tensorflow.computation(np.int64)
    def count_to(end: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(lambda n: n < end, lambda n: [n + 1], [tf.constant(0, tf.int64)])[0]

    count = tff.federated_computation(
        lambda ends: tff.federated_map(count_to, ends), tff.FederatedType(np.int64, tff.CLIENTS)
    )

    def long_call() -> None:
        tff.framework.set_default_context(busy.context)
        with contextlib.suppress(fedexec.FedexecError):  # It is cut short at the end.
            count([10**7])

    with (
        fedexec.LocalCluster() as cluster,
        concurrent.futures.ThreadPoolExecutor(calls) as threads,
        fedexec.connect(cluster.addresses) as busy,
        fedexec.connect(cluster.addresses),
    ):
        count([1])
        for _ in range(calls):
            threads.submit(long_call)
        time.sleep(5)
        return Cost(statistics.median(timeit.repeat(lambda: count([1]), number=1, repeat=9)))


def rounds_with_state(rounds: int, folder: Path) -> Cost:

    def model_fn() -> keras.Model:
        own = keras.layers.Dense(1, name="own")
        return keras.Sequential([keras.Input([4]), keras.layers.Dense(4), own])

    (data := folder / "data").mkdir()
    for client in range(10):
        np.savez(data / f"{client}.npz", x=np.eye(4), y=np.ones([4, 1]))
    examples = fedexec.client_dataset({"x": tf.TensorSpec([4]), "y": tf.TensorSpec([1])})
    process = fedexec.learning.build_fed_avg(
        model_fn, data=examples, loss="mse", local_layers=["own"]
    )
    with (
        fedexec.LocalCluster([data], state_dir=folder / "state") as cluster,
        fedexec.connect(cluster.addresses) as federation,
    ):
        state, _ = process.next(process.initialize(), federation.client_ids)
        start = processor_seconds()
        for _ in range(rounds):
            state, _ = process.next(state, federation.client_ids)
        return Cost(processor_seconds() - start)


# By name: the function, the smaller size, and what that counts.
CASES: dict[str, tuple[Callable[[int, Path], Cost], int, str]] = {
    "curves": (curves_by_client, 20, "clients"),
    "withheld-curves": (functools.partial(curves_by_client, withholding=True), 20, "clients"),
    "table": (table_by_client, 20, "clients"),
    "clustered-cox": (clustered_cox, 20_000, "rows"),
    "backlog": (behind_a_backlog, 20, "calls"),
    "client-state": (rounds_with_state, 60, "rounds"),
}


def measure(name: str) -> str:
    (function, size, unit), costs = CASES[name], []
    for each in (size, 10 * size):
        with tempfile.TemporaryDirectory() as folder:
            costs.append(function(each, Path(folder)))
    (short, little), (long, much) = costs
    memory = f"{much / 1e6:.1f} | {much / little:.1f}" if little and much else " | "
    times = f"{short:.3g} | {long:.3g} | {long / short:.1f}"
    return f"| {name} | {size:,} {unit} | {times} | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    print("| Case | Size | Time, s | At ten times, s | Ratio | Memory then, MB | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
