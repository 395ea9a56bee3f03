"""The kernels that workers choose, and that a NaN gets through them."""

import os
import platform

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.compat import for_workers
from tests.graphs.running import Loaded, assert_identical, in_session, taking

ACTIVATIONS = [tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.tanh, tf.sigmoid]


@pytest.mark.parametrize(
    ("machine", "given", "chosen"),
    [("x86_64", None, "1"), ("x86_64", "0", "0"), ("aarch64", None, None)],
)
def test_onednn_is_chosen_on_x86_unless_the_user_has_chosen(machine, given, chosen, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(os, "environ", {for_workers.ONEDNN: given} if given else {})
    for_workers.choose_kernels()
    assert os.environ.get(for_workers.ONEDNN) == chosen


def test_no_layer_at_a_worker_turns_a_nan_into_a_number(bare_federation):
    def layers(x):
        image, bias = tf.reshape(x, [-1, 4, 4, 4]), tf.ones([8])
        dense = [tf.nn.bias_add(x @ tf.fill([64, 8], 1.0 + i), bias) for i in range(6)]
        kernels = [tf.fill([4, 4, 4, 8], 1.0 + i) for i in range(6)]
        convolved = [tf.nn.bias_add(tf.nn.conv2d(image, k, 1, "VALID"), bias) for k in kernels]
        results = [f(each) for f, each in zip(ACTIVATIONS * 2, [*dense, *convolved])]
        return tf.stack([tf.reshape(each, [-1, 8]) for each in results])

    def in_a_step(x):  # Only there are layers fused.
        batches = tf.data.Dataset.from_tensors(x)
        return batches.reduce(tf.zeros([12, 3, 8]), lambda _, batch: layers(batch))

    rows = tff.TensorType(np.float32, [3, 64])

    @tff.federated_computation(tff.FederatedType(rows, tff.CLIENTS))
    def at_clients(x):
        return tff.federated_sum(tff.federated_map(taking(rows)(in_a_step), x))

    x = np.ones([3, 64], np.float32)
    x[1, 5] = np.nan
    is_nan = np.isnan(at_clients([x]))
    assert is_nan.all(axis=2).tolist() == [[False, True, False]] * 12


@pytest.mark.parametrize("inside", [lambda function: function, tf.function])
def test_relu_keeps_its_values_and_its_gradient(inside):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.relu(x) + 2 * tf.nn.relu6(x)
        return y, tape.gradient(y, x)

    computation = taking(tf.TensorSpec([None]))(lambda x: inside(both)(x))
    x, loaded = np.float32([-np.inf, -1, 0, 1, 6, 7, np.inf]), Loaded(computation)
    assert {"Relu", "Relu6"}.isdisjoint(loaded.ops)
    assert_identical(loaded(x), in_session(computation, x))
