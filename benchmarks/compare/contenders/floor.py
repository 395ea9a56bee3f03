"""No framework: one `tf.function` for each client, on a thread for each core, in one process."""

from __future__ import annotations

import concurrent.futures
import functools
import os

import tensorflow as tf

from benchmarks.compare import training
from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.training import Weights
from benchmarks.compare.workloads import Course


def run(course: Course, stopwatch: Stopwatch) -> None:
    training.tune_process()
    workload, cores = course.workload, len(os.sched_getaffinity(0))
    clients = [tuple(map(tf.constant, course.examples(client))) for client in course.client_ids]
    weights = list(map(tf.constant, workload.initial_weights()))

    @tf.function
    def add_client(totals: Weights, start: Weights, x: tf.Tensor, y: tf.Tensor) -> Weights:
        trained = training.train(workload, start, x, y)
        return [t + (s - w) * float(len(x)) for t, s, w in zip(totals, start, trained)]

    @tf.function
    def update(start: Weights, partials: list[Weights]) -> Weights:
        examples = float(workload.clients * workload.examples)
        return [w - tf.add_n(parts) / examples for w, *parts in zip(start, *partials)]

    def run_share(start: Weights, thread: int) -> Weights:
        totals = list(map(tf.zeros_like, start))
        for x, y in clients[thread::cores]:
            totals = add_client(totals, start, x, y)
        return totals

    add_client.get_concrete_function(weights, weights, *clients[0])
    with concurrent.futures.ThreadPoolExecutor(cores) as threads:
        while True:
            stopwatch.start()
            share = functools.partial(run_share, weights)
            weights = update(weights, list(threads.map(share, range(cores))))
            stopwatch.stop(weights)
