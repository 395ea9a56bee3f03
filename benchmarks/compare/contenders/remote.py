"""fedexec, on two worker processes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from benchmarks.compare import models
from benchmarks.compare.contenders import programs
from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import LEARNING_RATE, Course, Workload


def sending_datasets(course: Course, stopwatch: Stopwatch) -> None:
    """Exactly the program that stock TFF runs: the clients' datasets are its arguments."""
    process = programs.stock_process(course.workload)
    _run(process, programs.datasets(course), None, course, stopwatch)


def reading_at_sites(course: Course, stopwatch: Stopwatch) -> None:
    _run(stock_process_on_ids(course.workload), course.client_ids, course.data, course, stopwatch)


def build_fed_avg(course: Course, stopwatch: Stopwatch, keras: Any = tf.keras) -> None:
    process = fedexec.learning.build_fed_avg(
        functools.partial(models.keras_model, course.workload, keras),
        data=fedexec.client_dataset(programs.example(course.workload)),
        loss=models.loss(keras),
        batch_size=course.workload.batch_size,
        shuffle=False,
        client_optimizer=tff.learning.optimizers.build_sgdm(LEARNING_RATE),
    )
    _run(process, course.client_ids, course.data, course, stopwatch)


def build_fed_avg_on_keras_3(course: Course, stopwatch: Stopwatch) -> None:
    build_fed_avg(course, stopwatch, importlib.import_module("keras"))


def stock_process_on_ids(workload: Workload) -> tff.learning.templates.LearningProcess:
    examples = fedexec.client_dataset(programs.example(workload))

    @tff.tensorflow.computation(tf.string)
    def batches(client_id: tf.Tensor) -> tf.data.Dataset:
        return examples(client_id).batch(workload.batch_size)

    process = programs.stock_process(workload)
    return tff.simulation.compose_dataset_computation_with_learning_process(batches, process)


def _run(
    process: tff.learning.templates.LearningProcess,
    clients: Sequence[Any],
    data: Path | None,
    course: Course,
    stopwatch: Stopwatch,
) -> None:
    with fedexec.LocalCluster(data, workers=2) as cluster:
        federation = fedexec.connect(cluster.addresses)

        def facts() -> dict[str, int]:
            call = federation.last_call
            wire_bytes = call.bytes_sent + call.bytes_received
            return {"round_trips": call.round_trips, "wire_bytes": wire_bytes}

        programs.run_rounds(process, clients, course, stopwatch, facts)
