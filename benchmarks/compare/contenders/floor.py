"""No framework: a thread for each core calls one `tf.function`, which loops over its clients."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from benchmarks.compare import training
from benchmarks.compare.kernels import XLA
from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.training import Weights
from benchmarks.compare.workloads import Course


def run(course: Course, stopwatch: Stopwatch) -> None:
    cores = len(os.sched_getaffinity(0))
    # XLA runs on the ops' pool, where one thread would serve all the clients.
    training.tune_process(cores if os.environ.get(XLA) == "true" else 1)
    network = training.Network(course.workload)
    weights = list(map(tf.constant, course.initial_weights(untrained=True)))
    shares = [_share(course, network, ids, weights) for ids in _deal(course, cores)]
    sizes = course.workload.sizes()
    total_weight = float(len(sizes) if len(set(sizes)) == 1 else sum(sizes))

    @tf.function
    def mean(totals: list[Weights]) -> Weights:
        return [tf.add_n(parts) * (1 / total_weight) for parts in zip(*totals)]

    with concurrent.futures.ThreadPoolExecutor(len(shares)) as threads:
        while True:
            stopwatch.start()
            running = [threads.submit(share, weights) for share in shares]
            weights = mean([share.result() for share in running])
            stopwatch.stop(weights)


def _deal(course: Course, cores: int) -> list[list[str]]:
    """Gives each client, the largest first, to the core that has the fewest examples."""
    sizes = dict(zip(course.client_ids, course.workload.sizes()))
    shares: list[list[str]] = [[] for _ in range(min(cores, len(sizes)))]
    for client in sorted(sizes, key=sizes.get, reverse=True):
        min(shares, key=lambda share: sum(map(sizes.get, share))).append(client)
    return shares


def _share(
    course: Course, network: training.Network, clients: Sequence[str], like: Weights
) -> Callable[[Weights], Weights]:
    """From the server's weights to the weighted sum of these clients' trained ones."""
    workload = course.workload
    examples = [training.batched(workload, *course.examples(client)) for client in clients]
    x, y = (tf.concat(parts, 0) for parts in zip(*examples))
    counts = [len(labels) for _, labels in examples]
    bounds = tf.constant(np.cumsum([0, *counts]), tf.int32)
    sizes = tf.constant(counts, tf.float32) * workload.batch_size
    equal = len(set(workload.sizes())) == 1

    def trained(start: Weights, index: tf.Tensor) -> Weights:
        weights = network.train(start, x, y, bounds[index], bounds[index + 1])
        return weights if equal else [w * sizes[index] for w in weights]

    # XLA takes the steps, if it is on. It is slower when it takes their loop too.
    @tf.function(jit_compile=False)
    def share(start: Weights) -> Weights:
        return tf.while_loop(
            lambda index, _: index < len(clients),
            lambda index, totals: (index + 1, list(map(tf.add, totals, trained(start, index)))),
            (1, trained(start, 0)),
            parallel_iterations=1,
        )[1]

    return share.get_concrete_function(like)
