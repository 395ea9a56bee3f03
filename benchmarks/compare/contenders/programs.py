"""The user's program, which stock TFF and fedexec both run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import CLASSES, KERNEL, LEARNING_RATE, SIDE, Course, Workload

EXAMPLE = collections.OrderedDict(x=tf.TensorSpec([SIDE * SIDE]), y=tf.TensorSpec([], tf.int32))
loss = functools.partial(tf.keras.losses.SparseCategoricalCrossentropy, from_logits=True)


def keras_model(workload: Workload) -> tf.keras.Model:
    layers = tf.keras.layers
    stack = [layers.Input([SIDE * SIDE])]
    if workload.filters:
        stack.append(layers.Reshape([SIDE, SIDE, 1]))
        for filters in workload.filters:
            stack.append(layers.Conv2D(filters, KERNEL, padding="same", activation="relu"))
            stack.append(layers.MaxPool2D())
        stack.append(layers.Flatten())
    stack += [layers.Dense(units, "relu") for units in workload.units]
    return tf.keras.Sequential([*stack, layers.Dense(CLASSES)])


def stock_process(workload: Workload, **options: Any) -> tff.learning.templates.LearningProcess:
    batch = tf.nest.map_structure(lambda e: tf.TensorSpec([None, *e.shape], e.dtype), EXAMPLE)
    return tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(keras_model(workload), loss(), batch),
        tff.learning.optimizers.build_sgdm(LEARNING_RATE),
        **options,
    )


def datasets(course: Course) -> list[tf.data.Dataset]:
    columns = (collections.OrderedDict(zip(EXAMPLE, course.examples(c))) for c in course.client_ids)
    return [
        tf.data.Dataset.from_tensor_slices(c).batch(course.workload.batch_size) for c in columns
    ]


def initial_state(process: tff.learning.templates.LearningProcess, workload: Workload) -> Any:
    weights = tff.learning.models.ModelWeights(workload.initial_weights(), [])
    return process.set_model_weights(process.initialize(), weights)


def run_rounds(
    process: tff.learning.templates.LearningProcess,
    clients: Sequence[Any],
    course: Course,
    stopwatch: Stopwatch,
    facts: Callable[[], dict[str, int]],
) -> None:
    """`facts` tells what has travelled since it was last called, or in the latest call."""
    state = initial_state(process, course.workload)
    while True:
        facts()
        stopwatch.start()
        state = process.next(state, clients).state
        stopwatch.stop(state.global_model_weights.trainable, **facts())
