"""The user's program, which stock TFF and fedexec both run."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.compare.models import keras_model, loss
from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import LEARNING_RATE, Course, Workload


def example(workload: Workload) -> collections.OrderedDict[str, tf.TensorSpec]:
    return collections.OrderedDict(x=tf.TensorSpec(*workload.input), y=tf.TensorSpec([], tf.int32))


def stock_process(workload: Workload, **options: Any) -> tff.learning.templates.LearningProcess:
    batch = tf.nest.map_structure(
        lambda e: tf.TensorSpec([None, *e.shape], e.dtype), example(workload)
    )
    return tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            keras_model(workload, tf.keras), loss(tf.keras), batch
        ),
        tff.learning.optimizers.build_sgdm(LEARNING_RATE),
        **options,
    )


def datasets(course: Course) -> list[tf.data.Dataset]:
    columns = (collections.OrderedDict(zip("xy", course.examples(c))) for c in course.client_ids)
    return [
        tf.data.Dataset.from_tensor_slices(c).batch(course.workload.batch_size) for c in columns
    ]


def initial_state(process: tff.learning.templates.LearningProcess, course: Course) -> Any:
    state = process.initialize()
    others = process.get_model_weights(state).non_trainable
    weights = tff.learning.models.ModelWeights(course.initial_weights(), others)
    return process.set_model_weights(state, weights)


def run_rounds(
    process: tff.learning.templates.LearningProcess,
    clients: Sequence[Any],
    course: Course,
    stopwatch: Stopwatch,
    facts: Callable[[], dict[str, int]],
) -> None:
    """`facts` tells what has travelled since it was last called, or in the latest call."""
    state = initial_state(process, course)
    while True:
        facts()
        stopwatch.start()
        state = process.next(state, clients).state
        stopwatch.stop(state.global_model_weights.trainable, **facts())
