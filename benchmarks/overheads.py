"""What fedexec itself costs, and how that grows: `python -m benchmarks.overheads`.

It runs the stock FedAvg process, with the data at the workers.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow_federated as tff

import fedexec
from benchmarks.compare import workloads
from benchmarks.compare.contenders import programs, remote
from benchmarks.compare.entrant import peak_bytes
from benchmarks.compare.workloads import WORKLOADS, Course, Examples, Workload


@contextlib.contextmanager
def _rounds(
    workload: Workload, examples: Examples, **options: Any
) -> Iterator[tuple[Callable[[int], Any], list[int]]]:
    """Yields a function that runs a round of so many clients, and the workers' process IDs."""
    with tempfile.TemporaryDirectory() as folder:
        course = Course.lay_out(Path(folder), workload, examples)
        with fedexec.LocalCluster(course.data, **options) as cluster:
            pids = [worker.pid for worker in cluster.workers]
            with fedexec.connect(cluster.addresses):
                process = remote.stock_process_on_ids(workload)
                state = programs.initial_state(process, course)
                yield lambda count: process.next(state, course.client_ids[:count]), pids


def _median(clock: Callable[[], float], repeats: int, work: Callable, *arguments: Any) -> float:
    """After one run that is not counted."""
    spans = []
    for _ in range(repeats + 1):
        started = clock()
        work(*arguments)
        spans.append(clock() - started)
    return statistics.median(spans[1:])


def empty_call(_: Examples) -> None:
    @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
    def total(numbers: Any) -> Any:
        return tff.federated_sum(numbers)

    with fedexec.LocalCluster(workers=2) as cluster, fedexec.connect(cluster.addresses):
        seconds = _median(time.perf_counter, 500, total, [1, 2])
    print(f"The sum of one number from each of two workers: {seconds * 1e3:.1f} ms")


def worker_memory(examples: Examples) -> None:
    workload = dataclasses.replace(WORKLOADS["heavy"], clients=80)
    with _rounds(workload, examples, workers=2) as (run_round, pids):
        peaks = []
        for clients in (8, 80):
            for _ in range(2):
                run_round(clients)
            peaks.append(max(map(peak_bytes, pids)) / 1e6)
    print(
        f"A worker's peak memory, heavy: {peaks[0]:,.0f} MB with 8 clients a round, "
        f"{peaks[1]:,.0f} MB with 80 ({peaks[1] / peaks[0] - 1:+.1%})"
    )


def coordinator_time(examples: Examples) -> None:
    workload = dataclasses.replace(WORKLOADS["crowd"], clients=5000)
    with _rounds(workload, examples, workers=2) as (run_round, _):
        for clients in (500, 5000):
            seconds = _median(time.process_time, 2, run_round, clients)
            print(
                f"The coordinator's CPU, {clients:,} clients: {seconds / clients * 1e6:.0f} µs each"
            )


def cores_of_one_worker(examples: Examples) -> None:
    # With heavy's own 40 examples, one client's round is mostly the model's journey.
    alone = dataclasses.replace(WORKLOADS["heavy"], clients=1, examples=400)
    for workload in (alone, WORKLOADS["paper"]):
        name, clients = workload.name, workload.clients
        seconds, busy = {}, {}
        for threads in (1, 2):
            with _rounds(workload, examples, threads=threads) as (run_round, (pid,)):
                seconds[threads] = _median(time.perf_counter, 7, run_round, clients)
                worker = psutil.Process(pid)
                worker.cpu_percent()
                _median(time.perf_counter, 3, run_round, clients)
                busy[threads] = worker.cpu_percent() / 100
        print(
            f"One worker, {name}, clients: {clients}. Two threads are "
            f"{seconds[1] / seconds[2]:.2f} times as fast as one ({seconds[2]:.3f} s a round), "
            f"and keep {busy[2]:.2f} cores busy against {busy[1]:.2f}"
        )


_MEASURES = {
    "empty": empty_call,
    "memory": worker_memory,
    "coordinator": coordinator_time,
    "cores": cores_of_one_worker,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=_MEASURES, default=list(_MEASURES))
    parser.add_argument("--data", type=Path, default=workloads.FASHION_MNIST)
    options = parser.parse_args()
    examples = workloads.fashion_mnist(options.data, "train")
    for name in options.measures:
        _MEASURES[name](examples)


if __name__ == "__main__":
    main()
