"""An aggregate's zero counts once, as on stock TFF, or the call is refused."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.stacks import at_clients

local = tff.tensorflow.computation
FLOAT, LIST = np.float32, tff.TensorType(np.float32, [None])
PAIR = tff.StructType([FLOAT, FLOAT])
# Two workers on each protocol, and three groups.
SEVERAL = ("default", "plain", "composed")
VALUES = [1.0, 2.0, 3.0, 4.0]


def aggregate(zero, accumulate, merge=None, report=lambda x: x, state=FLOAT, computed=False):
    functions = (
        local(accumulate, state, FLOAT),
        local(merge or accumulate, state, state),
        local(report, state, unpack=False),
    )

    def run(values):
        start = local(lambda: zero)() if computed else zero
        return tff.federated_aggregate(values, start, *functions)

    return tff.federated_computation(run, at_clients(FLOAT))


def add(one, other):
    return one + other


def mean_from(zero, merge=lambda a, b: (a[0] + b[0], a[1] + b[1])):
    def accumulate(total, x):
        return total[0] + x, total[1] + 1

    return aggregate(zero, accumulate, merge, lambda t: t[0] / t[1], PAIR, computed=True)


def running_mean():
    """Merging two of its zeros gives NaN."""

    def merge(a, b):
        return (a[0] * a[1] + b[0] * b[1]) / (a[1] + b[1]), a[1] + b[1]

    return aggregate((0.0, 0.0), lambda t, x: merge(t, (x, 1.0)), merge, lambda t: t[0], PAIR)


def list_after(first):
    def join(one, other):
        return tf.concat([one, tf.reshape(other, [-1])], 0)

    return aggregate(np.array(first, FLOAT), join, state=LIST)


@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda: aggregate(1.0, add), 11),
        (lambda: aggregate(1.0, add, computed=True), 11),
        (lambda: aggregate(2.0, lambda a, b: a * b), 48),
        (lambda: aggregate(0.0, add, merge=lambda a, b: (a + b) / 2), 10),
        (lambda: mean_from((0.0, 1.0)), 2),
        (lambda: list_after([9]), [9, *VALUES]),
    ],
    ids=["sum", "computed", "product", "another merge", "mean", "list"],
)
def test_a_zero_that_would_count_twice_is_refused(on, make, expected):
    run = make()
    for stack in ("stock", "one_worker", "hand_built"):
        with on(stack):
            np.testing.assert_array_equal(run(VALUES), expected)
    for stack in SEVERAL:
        with on(stack), pytest.raises(fedexec.ComputationError, match="add the rest in report"):
            run(VALUES)


def test_a_call_that_it_does_not_change_vouches_for_no_other(on):
    run = mean_from((0.0, 1.0))
    with on("default"):
        assert run([0.0, 0.0]) == run([]) == 0
        assert run([4.0]) == 2
        with pytest.raises(fedexec.ComputationError, match="zero"):
            run(VALUES)


@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda: aggregate(2.5, lambda a, b: tf.maximum(a, b)), 4),
        (lambda: aggregate(1.0, lambda a, b: a * b), 24),
        (lambda: aggregate(1.0, add, merge=lambda a, b: a + b - 1), 11),
        (lambda: mean_from((0.0, 1e-9)), 2.5),
        (running_mean, 2.5),
        (lambda: list_after([]), VALUES),
    ],
    ids=["greatest", "product", "merge takes it out", "mean", "running mean", "list"],
)
def test_any_other_gives_what_stock_tff_does(on, make, expected):
    run = make()
    for stack in ("stock", *SEVERAL):
        with on(stack):
            np.testing.assert_allclose(run(VALUES), expected, rtol=1e-6)


def test_without_clients_the_zero_is_the_result(on):
    for stack in SEVERAL:
        with on(stack):
            assert aggregate(1.0, add)([]) == 1
