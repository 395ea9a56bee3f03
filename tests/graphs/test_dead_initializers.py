import numpy as np
import pytest
import tensorflow as tf

from fedexec import ComputationError
from tests.graphs.running import Loaded, compare, taking

PAIR = tf.TensorSpec([2])
CALLS = [[np.float32([1, 2])], [np.float32([-1, 5])]]


def with_variable(use, initial=lambda: tf.random.stateless_uniform([2], [1, 2])):
    @taking(PAIR)
    def computation(x):
        variable = tf.Variable(initial)
        return tf.function(lambda: use(variable, x))()

    return computation


def assigned(variable, x):
    variable.assign(x)
    return variable * 2


def assigned_in_a_call(variable, x):
    tf.function(lambda: variable.assign(x))()
    return variable * 2


def read_first(variable, x):
    before = variable.read_value()
    variable.assign(x)
    return before + variable


def added_to(variable, x):
    return variable.assign_add(x)


def assigned_in_part(variable, x):
    variable[0].assign(x[0])
    return variable.read_value()


def assigned_sometimes(variable, x):
    if x[0] > 0:
        variable.assign(x)
    return variable.read_value()


def assigned_in_a_loop_that_may_not_run(variable, x):
    for _ in tf.range(x[0]):
        variable.assign(x)
    return variable.read_value()


@pytest.mark.parametrize("use", [assigned, assigned_in_a_call])
def test_a_value_that_nothing_reads_is_not_drawn(use):
    rewritten, plain = compare("drop_dead_initializers", with_variable(use), *CALLS)
    assert "StatelessRandomUniformV2" in plain.ops
    assert "StatelessRandomUniformV2" not in rewritten.ops


@pytest.mark.parametrize(
    "use",
    [
        read_first,
        added_to,
        assigned_in_part,
        assigned_sometimes,
        assigned_in_a_loop_that_may_not_run,
    ],
)
def test_a_value_that_may_be_read_is_kept(use):
    rewritten, _ = compare("drop_dead_initializers", with_variable(use), *CALLS)
    assert "StatelessRandomUniformV2" in rewritten.ops


def test_a_variable_that_another_starts_from_is_kept():
    @taking(PAIR)
    def computation(x):
        first = tf.Variable(lambda: tf.fill([2], 7.0))
        second = tf.Variable(first.initial_value + 1)
        return tf.function(lambda: assigned(first, x) + second)()

    rewritten, _ = compare("drop_dead_initializers", computation, *CALLS)
    np.testing.assert_array_equal(rewritten(np.float32([1, 2])), [[10, 12]])


def test_a_function_that_assigns_variables_of_two_shapes_is_left_alone():
    @taking(PAIR)
    def computation(x):
        pair, one = (tf.Variable(lambda n=n: tf.random.uniform([n])) for n in (2, 1))

        @tf.function(input_signature=[tf.TensorSpec([], tf.resource), tf.TensorSpec([None])])
        def assign(handle, value):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value, validate_shape=True)
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

        return tf.reshape(assign(pair.handle, x), [2]) + tf.reshape(assign(one.handle, x[:1]), [1])

    compare("drop_dead_initializers", computation, *CALLS)


def test_a_keras_model_that_is_given_its_weights_draws_none():
    @taking(PAIR)
    def computation(x):
        layer = tf.keras.layers.Dense(2, use_bias=False)
        layer.build([None, 2])
        return tf.function(lambda: assigned(layer.kernel, tf.stack([x, x])))()

    rewritten, _ = compare("drop_dead_initializers", computation, *CALLS)
    assert "StatelessRandomUniformV2" not in rewritten.ops


@pytest.mark.parametrize("without", [[], ["drop_dead_initializers"]])
def test_a_value_of_another_shape_is_still_refused(without):
    @taking(tf.TensorSpec([None]))
    def computation(x):
        variable = tf.Variable(lambda: tf.random.uniform([2]))
        return tf.function(lambda: assigned(variable, x))()

    with pytest.raises(ComputationError, match="InvalidArgument"):
        Loaded(computation, without)(np.float32([1, 2, 3]))


@pytest.mark.parametrize("without", [[], ["drop_dead_initializers"]])
def test_an_initial_value_that_fails_still_fails(without):
    computation = with_variable(
        assigned, lambda: tf.debugging.check_numerics(tf.constant([1, np.nan]), "start")
    )
    with pytest.raises(ComputationError, match="CheckNumerics"):
        Loaded(computation, without)(*CALLS[0])
