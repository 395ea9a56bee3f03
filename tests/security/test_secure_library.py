"""TFF's library runs unmodified on the secure sums."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

VECTOR = tff.TensorType(np.float32, [64])
UPDATES = list(np.random.default_rng(0).normal(0, 0.01, (6, 64)).astype(np.float32))


def test_secure_aggregator(connect, sites):
    connect(*sites)
    process = tff.learning.secure_aggregator().create(VECTOR, tff.TensorType(np.float32))
    weights = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    output = process.next(process.initialize(), UPDATES, weights)
    np.testing.assert_allclose(output.result, np.average(UPDATES, 0, weights), atol=1e-5)


def test_ddp_secure_aggregator(connect, sites):
    connect(*sites)
    factory = tff.learning.ddp_secure_aggregator(
        noise_multiplier=1e-3, expected_clients_per_round=6
    )
    process = factory.create(VECTOR)
    output = process.next(process.initialize(), UPDATES)
    np.testing.assert_allclose(output.result, np.mean(UPDATES, 0), atol=2e-4)


def test_private_heavy_hitters(connect, sites):
    connect(*sites)
    find = tff.analytics.heavy_hitters.iblt.build_iblt_computation(
        capacity=20, string_max_bytes=8, batch_size=2, secure_sum_bitwidth=32
    )
    words = [["flu", "cough"], ["flu", "rash", "flu"], ["cough"]]
    output = find([tf.data.Dataset.from_tensor_slices(each).batch(2) for each in words])
    counts = dict(zip(output.heavy_hitters, output.heavy_hitters_counts))
    assert counts == {b"flu": 3, b"cough": 2, b"rash": 1}
