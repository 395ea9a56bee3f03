import numpy as np
import pytest
import tensorflow as tf

from fedexec import ComputationError
from tests.graphs.running import Loaded, compare, in_session, in_step, taking

Dataset = tf.data.Dataset
ZERO = np.int64(0)


def in_order(n):
    return Dataset.range(n).reduce(ZERO, lambda digits, x: digits * 10 + x + 1)


def nested(n):
    return Dataset.range(n).reduce(ZERO, lambda total, x: total * 3 + in_order(x))


def inside_a_map(n):
    return Dataset.range(n).map(in_order).reduce(ZERO, tf.add)


def over_windows(n):
    windows = Dataset.range(n).window(2)
    return windows.reduce(ZERO, lambda total, window: total * 2 + window.reduce(ZERO, tf.add))


def twice_over_one_dataset(n):
    numbers = Dataset.range(n)
    total = numbers.reduce(ZERO, tf.add)
    return total, numbers.reduce(ZERO, lambda spread, x: spread + tf.abs(x * n - total))


def state_that_grows(n):
    start = {"text": "", "seen": tf.zeros([0], tf.int64)}

    def step(state, pair):
        number, text = pair
        return {"text": state["text"] + text, "seen": tf.concat([state["seen"], number], 0)}

    pairs = Dataset.range(n).batch(2).map(lambda x: (x, tf.strings.as_string(x[0])))
    return pairs.reduce(start, step)


def sparse_elements(n):
    rows = Dataset.range(n).map(lambda x: tf.SparseTensor([[x]], [x + 1], [8]))
    return rows.reduce(tf.zeros([8], tf.int64), lambda total, row: total + tf.sparse.to_dense(row))


def state_in_variables_only(n):
    total = tf.Variable(ZERO)

    @tf.function
    def run():
        def step(nothing, x):
            total.assign(total * 2 + x)
            return nothing

        Dataset.range(n).reduce(0, step)
        return total.read_value()

    return run()


def dataset_reads_what_the_step_writes(n):
    latest = tf.Variable(np.int64(1))

    @tf.function
    def run():
        def step(total, x):
            latest.assign(x)
            return total + x

        return in_step(Dataset.range(n).map(lambda x: x + latest)).reduce(ZERO, step)

    return run()


def under_a_condition(n):
    return tf.cond(n > 1, lambda: in_order(n), lambda: -in_order(n + 2))


@pytest.mark.parametrize(
    "function",
    [
        in_order,
        nested,
        inside_a_map,
        over_windows,
        twice_over_one_dataset,
        state_that_grows,
        sparse_elements,
        state_in_variables_only,
        dataset_reads_what_the_step_writes,
        under_a_condition,
    ],
)
def test_a_loop_gives_what_the_reduction_gives(function):
    calls = [[np.int64(count)] for count in (0, 1, 5)]
    rewritten, plain = compare("rewrite_reductions", taking(tf.int64)(function), *calls)
    assert "ReduceDataset" in plain.ops
    assert "ReduceDataset" not in rewritten.ops


def failing_step(n):
    return Dataset.range(n).reduce(ZERO, lambda total, x: total + 6 // (2 - x))


def failing_dataset(n):
    return Dataset.range(n).map(lambda x: 6 // (2 - x)).reduce(ZERO, tf.add)


def step_that_runs_out(n):
    """Its error is the one that otherwise marks the end of a dataset."""

    def step(total, x):
        return total + next(iter(Dataset.range(2).skip(x)))

    return Dataset.range(n).reduce(ZERO, step)


@pytest.mark.parametrize("function", [failing_step, failing_dataset, step_that_runs_out])
def test_a_failure_is_the_same_failure(function):
    computation = taking(tf.int64)(function)
    with pytest.raises(tf.errors.OpError) as original:
        in_session(computation, 4)
    status = type(original.value).__name__.removesuffix("Error")
    for without in ([], ["rewrite_reductions"]):
        loaded = Loaded(computation, without)
        with pytest.raises(ComputationError, match=f"status {status}"):
            loaded(np.int64(4))
        assert loaded(np.int64(2)) == in_session(computation, 2)
