"""Where the halves of `restore(shrink(x))` run, and what travels between them."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.executors.strategies import in_transit

SIZE = 10_000
VECTOR = tff.TensorType(np.float32, [SIZE])


def whole_numbers(scope):
    @tff.tensorflow.computation(VECTOR)
    def shrink(value):
        with tf.name_scope(scope):
            return tf.cast(tf.floor(value), tf.int8)

    restore = tff.tensorflow.computation(
        lambda small: tf.cast(small, tf.float32), shrink.type_signature.result
    )
    block = tff.framework.ComputationBuildingBlock.from_proto(
        in_transit.there_and_back(shrink, restore).proto
    )
    return tff.framework.ConcreteComputation.from_building_block(block)


@pytest.mark.parametrize(
    ("scope", "expected", "width"),
    # Each of two workers has two clients, who add 0.4 to the 2 that is left of 2.9.
    [(in_transit.SHRINKS, 2 * np.floor(4.8), 1), ("unmarked", np.floor(9.6), 4)],
)
def test_only_a_marked_function_has_the_network_between_its_halves(
    bare_federation, scope, expected, width
):
    rounding = whole_numbers(scope)
    add = tff.tensorflow.computation(lambda a, b: a + b, VECTOR, VECTOR)
    shift = tff.tensorflow.computation(lambda a, b: a + b, VECTOR, np.float32)
    zero = tff.tensorflow.computation(lambda: tf.zeros([SIZE]))

    @tff.federated_computation(
        tff.FederatedType(VECTOR, tff.SERVER), tff.FederatedType(np.float32, tff.CLIENTS)
    )
    def program(value, own):
        sent = tff.federated_broadcast(tff.federated_map(rounding, value))
        shifted = tff.federated_map(shift, (sent, own))
        return tff.federated_aggregate(shifted, zero(), add, add, rounding)

    for _ in range(2):
        total = program(np.full(SIZE, 2.9, np.float32), [0.4] * 4)

    np.testing.assert_array_equal(total, np.full(SIZE, expected))
    call = bare_federation.last_call
    assert [call.bytes_sent, call.bytes_received] == pytest.approx([2 * SIZE * width] * 2, rel=0.1)
    assert call.round_trips == 1
