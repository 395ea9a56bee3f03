"""`==` and `!=` inside TFF's computations."""

import operator

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.language import syntax
from fedexec.policy.fingerprints import graph_digest

local = tff.tensorflow.computation
ARMS = np.array(["drug", "placebo", "drug"])
TEXTS = tff.TensorType(np.str_, [3])


def count(rows, test):
    return rows.reduce(0, lambda total, row: total + tf.cast(test(row), tf.int32))


def rows(arms):
    return tf.data.Dataset.from_tensor_slices(arms)


@tf.function
def two_if_first_is_drug(arms):
    if arms[0] == "drug":
        return 2
    return 0


def total(flags):
    return tf.reduce_sum(tf.cast(flags, tf.int32))


def of_a_variable(arms):
    variable = tf.Variable([0, 0, 0])
    with tf.control_dependencies([variable.assign(tf.strings.length(arms))]):
        return total(variable == 4)


WAYS = {
    "at the top": lambda arms: total(arms == "drug"),
    "reversed": lambda arms: total(np.array([4, 4, 4], np.int32) == tf.strings.length(arms)),
    "unequal": lambda arms: total(arms != "placebo"),
    "two tensors": lambda arms: total(arms == arms[0]),
    "reduce": lambda arms: count(rows(arms), lambda arm: arm == "drug"),
    "filter": lambda arms: count(rows(arms).filter(lambda arm: arm != "placebo"), lambda _: True),
    "map": lambda arms: count(rows(arms).map(lambda arm: arm == "drug"), lambda flag: flag),
    "operator": lambda arms: count(rows((arms, ["drug"] * 3)).map(operator.eq), lambda flag: flag),
    "if": two_if_first_is_drug,
    "variable": of_a_variable,
    "ragged": lambda arms: total(tf.strings.bytes_split(arms) == "d"),
}


@pytest.mark.parametrize("way", WAYS)
def test_values_are_compared(on, way):
    with on("default"):
        assert local(lambda arms: WAYS[way](arms), TEXTS)(ARMS) == 2


def test_it_is_the_same_program_as_with_tf_equal():
    one, other = (
        graph_digest(syntax.as_function(local(function, TEXTS)).serialized)
        for function in (lambda arms: arms == "drug", lambda arms: tf.equal(arms, "drug"))
    )
    assert one == other


@pytest.mark.parametrize("test", [lambda x: 1 if x == 1 else 0, lambda x: x in (1, 2)])
def test_python_cannot_decide_on_a_tensor(test):
    with pytest.raises(TypeError, match="symbolic"):
        local(test, np.int32)


@pytest.mark.parametrize("test", [lambda x: {"ada": 2}.get(x, 1), lambda x: x in {"ada", "bo"}])
def test_nor_can_it_look_one_up(test):
    with pytest.raises(TypeError, match="StaticHashTable"):
        local(test, np.str_)


def test_none_hashing_and_other_graphs_are_as_they_were(on):
    with on("default"):
        assert local(lambda x: {x: x + 1}[x] if x != None else x, np.int32)(1) == 2  # noqa: E711
    with tf.Graph().as_default():
        assert (tf.constant(1) == tf.constant(1)) is False


@pytest.mark.parametrize("keras", [tf.keras, keras_3], ids=["keras2", "keras3"])
def test_a_layer_compares_values_too(on, keras):
    class IsTwo(keras.layers.Layer):
        def call(self, x):
            return tf.cast(x == 2, tf.float32)

    with on("default"):
        assert local(lambda x: IsTwo()(x), tff.TensorType(np.float32, [2]))([1, 2]).tolist() == [
            0,
            1,
        ]
