"""A linear model and three clients of unequal size, small enough to trace quickly."""

from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

SPEC = OrderedDict(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1]))


def _dataset(size):
    x = np.random.default_rng(size).normal(size=[size, 2]).astype(np.float32)
    y = x @ np.float32([[2], [-1]]) + size / 10
    return tf.data.Dataset.from_tensor_slices(OrderedDict(x=x, y=y)).batch(3)


DATASETS = [_dataset(size) for size in (4, 7, 11)]


def dense(units):
    return tf.keras.layers.Dense(units, kernel_initializer=tf.keras.initializers.Constant(0.5))


def model_fn():
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([tf.keras.Input([2]), dense(1)]),
        loss=tf.keras.losses.MeanSquaredError(),
        input_spec=SPEC,
    )
