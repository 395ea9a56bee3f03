"""Trains while workers are killed, frozen, cut off and restarted: python -m benchmarks.soak.

It fails unless the weights are those of an undisturbed run to the last bit, and memory, threads
and descriptors are flat at the coordinator and at the one worker that is never restarted.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from absl import logging

import fedexec
from benchmarks.soak_model import build_process, write_site
from fedexec.executors import spare_threads
from tests.nursery import PATIENCE, Nursery
from tests.relay import Relay
from tests.workers import Worker

SURVIVABLE = ("freeze", "cut", "partition")
HARMS = (*SURVIVABLE, "kill", "terminate")
# How much each may grow from the second fifth of the run to the last.
ALLOWED_GROWTH = {"megabytes": 20, "threads": 4, "descriptors": 4}
_DESCRIPTORS_OF_A_LOOP = 3


@dataclasses.dataclass
class Outcome:
    """`usage` has, for each end and resource, the medians of the second and the last fifth."""

    identical: bool
    harms: dict[str, int]
    reruns: int
    usage: dict[tuple[str, str], tuple[float, float]]

    def leaks(self) -> list[tuple[str, str]]:
        return [
            key
            for key, (early, late) in self.usage.items()
            if late - early > ALLOWED_GROWTH[key[1]]
        ]


def harm(kind: str, worker: Worker, relay: Relay, delay: float, seconds: float) -> None:
    time.sleep(delay)
    if kind in ("kill", "terminate"):
        worker.process.signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
        assert worker.process.wait() == (-signal.SIGKILL if kind == "kill" else 0)
        worker.start()
        return
    {"freeze": worker.process.freeze, "cut": relay.cut, "partition": relay.freeze}[kind]()
    time.sleep(seconds)
    worker.process.thaw()
    relay.mend()


def measure(process: psutil.Process) -> dict[str, float]:
    """Leaves out this process's idle threads, which come and go with the pace of its calls."""
    with spare_threads._lock:
        idle = spare_threads._idle if process.pid == os.getpid() else []
        return {
            "megabytes": process.memory_info().rss / 1e6,
            "threads": process.num_threads() - len(idle),
            "descriptors": process.num_fds()
            - _DESCRIPTORS_OF_A_LOOP * sum(len(thread.loops) for thread in idle),
        }


def soak(nursery: Nursery, folder: Path, rounds: int, harm_every: int, seed: int) -> Outcome:
    rng = random.Random(seed)
    with contextlib.ExitStack() as cleanup:
        workers, relays = [], []
        for name in ("steady", "shaky", "shakier"):
            worker = Worker(nursery, folder, name, "--data", write_site(folder / name, seed))
            cleanup.callback(lambda worker=worker: worker.process.kill())
            workers.append(worker)
            relays.append(cleanup.enter_context(Relay(worker.port)))
        federation = fedexec.connect([relay.address for relay in relays], timeout=PATIENCE)
        cleanup.enter_context(federation)
        clients, process = federation.client_ids, build_process()
        cohorts = [rng.choices(clients, k=rng.randint(1, 12)) for _ in range(rounds)]

        expected = state = process.initialize()
        durations = []
        for cohort in cohorts:
            expected = process.next(expected, cohort).state
            durations.append(federation.last_call.seconds)

        ends = {"coordinator": psutil.Process(), "worker": psutil.Process(workers[0].process.pid)}
        samples = collections.defaultdict(list)
        harms: collections.Counter[str] = collections.Counter()
        reruns = 0
        for cohort in cohorts:
            harming = None
            if rng.randrange(harm_every) == 0:
                index = rng.randrange(len(workers))
                harms[kind := rng.choice(HARMS if index else SURVIVABLE)] += 1
                when = rng.random() * np.median(durations), rng.uniform(0.02, 0.3)
                arguments = (kind, workers[index], relays[index], *when)
                harming = spare_threads.start_thread(lambda arguments=arguments: harm(*arguments))
            try:
                state = process.next(state, cohort).state
            finally:
                if harming is not None:
                    harming.result()
            reruns += federation.last_call.round_trips > 1
            for end, watched in ends.items():
                for resource, amount in measure(watched).items():
                    samples[end, resource].append(amount)

        weights = [tf.nest.flatten(process.get_model_weights(s)) for s in (state, expected)]
        identical = all(a.tobytes() == b.tobytes() for a, b in zip(*weights))
    usage = {key: _early_and_late(amounts) for key, amounts in samples.items()}
    return Outcome(identical, dict(harms), reruns, usage)


def _early_and_late(amounts: Sequence[Any]) -> tuple[float, float]:
    fifths = np.array_split(amounts, 5)
    return float(np.median(fifths[1])), float(np.median(fifths[4]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--harm-every", type=int, default=5, help="rounds, on average")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.set_verbosity(logging.ERROR)  # Not a line for each outage.
    with Nursery() as nursery, tempfile.TemporaryDirectory() as folder:
        outcome = soak(nursery, Path(folder), options.rounds, options.harm_every, options.seed)
    print(f"{options.rounds} rounds, of which {outcome.reruns} were run again: {outcome.harms}")
    print("weights:", "identical to the undisturbed run's" if outcome.identical else "DIFFERENT")
    for key, (early, late) in outcome.usage.items():
        print(f"{' '.join(key):24} {early:7.1f} -> {late:7.1f}", "LEAK" * (key in outcome.leaks()))
    return int(not outcome.identical or bool(outcome.leaks()))


if __name__ == "__main__":
    sys.exit(main())
