import numpy as np
import pytest
import tensorflow as tf

from fedexec import ComputationError
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.safety import check
from fedexec.graphs.serialized import SerializedDataset
from fedexec.graphs.speed.columns import columns_of
from fedexec.language import datasets

slices = tf.data.Dataset.from_tensor_slices
NUMBERS = np.arange(10)
COLUMNS = {
    "text": [str(n) * n for n in NUMBERS],
    "flags": NUMBERS % 3 == 0,
    "same": np.ones([10, 3], np.float32),
    "hollow": np.zeros([10, 0]),
    **{kind: np.arange(70).reshape(10, 7).astype(kind) for kind in ("uint8", "int32", "float64")},
}


def loaded(serialized, like):
    variant = GraphLoader().dataset(serialized)
    return tf.data.experimental.from_variant(variant, like.element_spec)


@pytest.mark.parametrize(
    ("make", "has_columns"),
    [
        (lambda: slices(COLUMNS).batch(3), True),
        (lambda: slices(COLUMNS).batch(3, drop_remainder=True), True),
        (lambda: slices((NUMBERS, NUMBERS)).batch(5), True),
        (lambda: slices(NUMBERS).batch(10), True),
        (lambda: slices(NUMBERS).batch(2).batch(2).repeat(2).map(tf.square), False),
        (lambda: slices(NUMBERS).batch(2).shuffle(5, 1, reshuffle_each_iteration=False), False),
        (lambda: tf.data.Dataset.zip((s := slices(NUMBERS), s.batch(4))), False),
        (lambda: slices(NUMBERS).batch(11), True),
        (lambda: slices(NUMBERS).batch(11, drop_remainder=True), True),
        (lambda: slices(NUMBERS[:0]).batch(2), True),
        (lambda: slices(NUMBERS).skip(1).batch(2), False),
        (lambda: slices(NUMBERS.astype(np.complex64)).batch(2), False),
        (lambda: slices(COLUMNS), True),
    ],
)
def test_the_batches_are_those_of_tf_data(make, has_columns):
    given = make()
    built = loaded(datasets.serialize(given), given)
    assert bool(columns_of(GraphLoader().dataset(datasets.serialize(given))).tensors) == has_columns
    assert built.cardinality() == given.cardinality()
    for dataset in (built, built, loaded(datasets.serialize(built), given)):
        np.testing.assert_equal(list(dataset.as_numpy_iterator()), list(given.as_numpy_iterator()))


def test_a_step_that_changes_its_batch_does_not_change_the_dataset():
    given = slices(np.ones([4, 64], np.float32)).batch(2)
    built = loaded(datasets.serialize(given), given)
    assert [built.map(lambda x: x + 1).reduce(0.0, add_up) for _ in range(2)] == [512, 512]


def add_up(total, batch):
    return total + tf.reduce_sum(batch)


def test_columns_of_different_lengths_are_refused_as_before():
    given = slices((NUMBERS, NUMBERS + 1)).batch(2)
    graph = check.parse(datasets.serialize(given).graph)
    graph.node[0].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(NUMBERS[:8]))
    with pytest.raises(ComputationError, match="InvalidArgument"):
        loaded(SerializedDataset(graph.SerializeToString()), given)
