"""TFF's aggregators and analytics, unmodified, give stock TFF's answers."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.stacks import assert_same, at_clients, runs_on

aggregators, analytics = tff.aggregators, tff.analytics
VECTOR, SCALAR = tff.TensorType(np.float32, [8]), tff.TensorType(np.float32)
# The last client is an outlier, for the robust aggregators to leave out.
UPDATES = list(
    np.random.default_rng(0).normal(size=[5, 8]).astype(np.float32)
    * np.float32([[1], [1], [0.1], [1], [1000]])
)
WEIGHTS = [1.0, 2.0, 3.0, 4.0, 5.0]

FACTORIES = {
    "robust": tff.learning.robust_aggregator,
    "private_without_noise": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        0.0, 5, clipped_count_stddev=0.0
    ),
    "quantized": lambda: aggregators.EncodedSumFactory.quantize_above_threshold(16, threshold=1),
    "compressing": lambda: tff.learning.compression_aggregator(zeroing=False, clipping=False),
    "rotated": lambda: aggregators.concat_factory(aggregators.HadamardTransformFactory()),
}
# Quantising rounds at random, and rotating takes its seed from the clock.
TOLERANCES = {"quantized": 0.1, "rotated": 1e-3}


@pytest.mark.parametrize("name", FACTORIES)
def test_two_rounds(on, name):
    factory = FACTORIES[name]()
    weighted = isinstance(factory, aggregators.WeightedAggregationFactory)
    process = factory.create(VECTOR, SCALAR) if weighted else factory.create(VECTOR)
    arguments = (UPDATES, WEIGHTS) if weighted else (UPDATES,)

    def run(stack):
        with on(stack):
            first = process.next(process.initialize(), *arguments)
            second = process.next(first.state, *arguments)
        return first.result, second.result, second.measurements

    assert_same(run("default"), run("stock"), TOLERANCES.get(name, 1e-5))


@pytest.mark.parametrize("stack", ["stock", "default"])
def test_private_noise_is_added_once_and_drawn_anew_every_round(on, stack):
    factory = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 4, clip=3.0)
    process = factory.create(tff.TensorType(np.float32, [20_000]))
    zeros = [np.zeros(20_000, np.float32)] * 4
    with on(stack):
        state = process.initialize()
        first, second = (process.next(state, zeros).result for _ in range(2))
    assert first.std() == pytest.approx(2.0 * 3.0 / 4, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


@runs_on("stock", "default")
def test_sampling():
    reservoir = aggregators.UnweightedReservoirSamplingFactory(3).create(tff.TensorType(np.int32))
    sample = tff.federated_computation(
        lambda values: aggregators.federated_sample(values, 3), at_clients(np.int32)
    )
    clients = list(range(10, 18))
    for chosen in (sample(clients), reservoir.next(reservoir.initialize(), clients).result):
        assert len(chosen) == len(set(chosen) & set(clients)) == 3


WORDS = [["fig", "pear", "fig"], ["plum", "fig"], ["pear", "fig", "lime"]]


@pytest.mark.slow
def test_heavy_hitters(on):
    count = analytics.heavy_hitters.iblt.build_iblt_computation(capacity=20, string_max_bytes=4)
    for stack in ("stock", "default"):
        with on(stack):
            found = count([tf.data.Dataset.from_tensor_slices(words).batch(1) for words in WORDS])
        counts = dict(zip(map(bytes.decode, found.heavy_hitters), found.heavy_hitters_counts))
        assert counts == collections.Counter(sum(WORDS, []))


def test_count_distinct(on):
    count = analytics.count_distinct.create_federated_hyperloglog_computation()
    clients = [tf.data.Dataset.range(start, start + 60).map(tf.as_string) for start in (0, 40, 80)]
    with on("stock"):
        expected = count(clients)
    with on("default"):
        assert count(clients) == expected > 0


@pytest.mark.slow
def test_hierarchical_histogram(on):
    process = analytics.build_hierarchical_histogram_process(0, 4, 4, enable_secure_sum=False)
    values = [[0.5, 1.5, 1.5], [3.5], [1.5, 2.5]]
    for stack in ("default", "stock"):
        with on(stack):
            output, _ = process.next(
                process.initialize(), list(map(tf.data.Dataset.from_tensor_slices, values))
            )
        tree = output.aggregated_hierarchical_histogram
        assert tree["flat_values"].tolist() == [6, 4, 2, 1, 3, 1, 1]
