"""The arithmetic in bare TensorFlow, tuned by hand, for the floor and for Flower's clients."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.compare.models import keras_model
from benchmarks.compare.workloads import LEARNING_RATE, SIDE, Workload

Weights = Sequence[tf.Tensor]


def tune_process(op_threads: int = 1) -> None:
    """One thread for each client, and an allocator that keeps what it has been given."""
    tf.config.threading.set_inter_op_parallelism_threads(-1)
    tf.config.threading.set_intra_op_parallelism_threads(op_threads)
    keep_memory()


def keep_memory() -> None:
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in [(arena_max, 1), (mmap_max, 0), (trim_threshold, -1)]:
        ctypes.CDLL(None).mallopt(option, value)


class Network:
    """Weights are the trainable ones, and then the others."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._model, self._others = workload, None, 0
        if workload.network != "plain":
            import keras

            self._scope = keras.StatelessScope
            self._model = keras_model(workload, keras)
            self._others = len(self._model.non_trainable_weights)
        # It is this that TensorFlow's setting has XLA compile.
        self._step = tf.function(self._descend, autograph=False)

    def mean_loss(self, weights: Weights, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Weights]:
        """As in training. Also returns batch norm's new statistics."""
        if self._model is None:
            logits, others = self._by_hand(weights, x), []
        else:
            model = self._model
            variables = [*model.trainable_weights, *model.non_trainable_weights]
            with self._scope(list(zip(variables, weights))) as scope:
                logits = model(x, training=True)
            others = list(map(scope.get_current_value, model.non_trainable_weights))
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)), others

    def _by_hand(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        layers, convolutions = list(zip(weights[::2], weights[1::2])), len(self._workload.filters)
        if convolutions:
            x = tf.reshape(x, [-1, SIDE, SIDE, 1])
            for kernel, bias in layers[:convolutions]:
                x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
                x = tf.nn.max_pool2d(x, 2, 2, "VALID")
            x = tf.reshape(x, [-1, layers[convolutions][0].shape[0]])
        for kernel, bias in layers[convolutions:-1]:
            x = tf.nn.relu(tf.nn.bias_add(x @ kernel, bias))
        return tf.nn.bias_add(x @ layers[-1][0], layers[-1][1])

    def _descend(self, weights: Weights, x: tf.Tensor, y: tf.Tensor) -> Weights:
        trainable = weights[: len(weights) - self._others]
        with tf.GradientTape() as tape:
            tape.watch(trainable)
            loss, others = self.mean_loss(weights, x, y)
            # The rate is folded into the loss, which saves a pass over the gradients.
            loss *= LEARNING_RATE
        return [*map(_subtract, trainable, tape.gradient(loss, trainable)), *others]

    def train(self, start: Weights, x: tf.Tensor, y: tf.Tensor, first: Any, end: Any) -> Weights:
        """SGD over a range of the batches. Call it inside a `tf.function`."""
        return tf.while_loop(
            lambda index, _: index < end,
            lambda index, weights: (index + 1, self._step(weights, x[index], y[index])),
            (first, list(start)),
            parallel_iterations=1,
        )[1]


def _subtract(weight: tf.Tensor, gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.tensor_scatter_nd_sub(weight, gradient.indices[:, None], gradient.values)
    return weight - gradient


def batched(workload: Workload, x: np.ndarray, y: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    """With a leading dimension for the batches, so that each has a static shape."""
    shape = (-1, workload.batch_size)
    return tf.constant(x.reshape(*shape, x.shape[1])), tf.constant(y.reshape(shape))
