"""Steps that are written into their loops, and the products in them that are scaled early."""

import itertools
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec import ComputationError
from fedexec.graphs.speed import inline_steps, straight_line
from tests.graphs.running import Loaded, assert_identical, compare, in_session, in_step, taking

Dataset = tf.data.Dataset
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 5)).astype(np.float32), RANDOM.normal(size=(12, 3))
Y = Y.astype(np.float32)
COUNTS = [np.int64(count) for count in (0, 1, 3)]


def batches(count):
    return Dataset.from_tensor_slices((X, Y)).batch(4).take(count)


def descent(scale):
    """Least squares. `scale` turns the gradient and the rate, which is state, into the step."""

    def train(count, rate):
        weights = tf.Variable(tf.ones([5, 3]))

        @tf.function
        def step(rate, batch):
            gradient = tf.matmul(batch[0], batch[0] @ weights - batch[1], transpose_a=True)
            weights.assign(weights - scale(gradient, rate))
            return rate * 0.5

        with tf.control_dependencies([batches(count).reduce(rate, step)]):
            return weights.read_value()

    return train


def in_numpy(scale, count, rate):
    weights = np.ones((5, 3))
    for x, y in list(zip(np.split(X, 3), np.split(Y, 3)))[:count]:
        weights, rate = weights - scale(x.T @ (x @ weights - y), rate), rate * 0.5
    return weights


@pytest.fixture
def inlined(monkeypatch):
    """The body of each loop whose step was inlined, as a mapping from names to nodes."""
    bodies = []

    def spy(loop, step, library, *options):
        done = inline_steps.inline_step(loop, step, library, *options)
        if done:
            bodies.append(
                {node.name: node for node in library[loop.attr["body"].func.name].node_def}
            )
        return done

    monkeypatch.setattr(straight_line, "inline_step", spy)
    return bodies


def scales_a_product(body):
    products = {name for name, node in body.items() if node.op.endswith("MatMul")}
    factors = {i.split(":")[0] for node in body.values() if node.op == "Mul" for i in node.input}
    return bool(products & factors)


def waiting_for_the_gradient(gradient, rate):
    with tf.control_dependencies([gradient] if tf.is_tensor(gradient) else []):
        return rate * gradient


SCALAR, ROW = np.float32(0.05), np.float32([0.01, 0.02, 0.03])
COLUMN = np.float32([[0.01], [0.02], [0.03], [0.04], [0.05]])


@pytest.mark.parametrize(
    ("scale", "rate", "moved"),
    [
        (lambda gradient, rate: rate * gradient, SCALAR, True),
        (lambda gradient, rate: gradient * rate, SCALAR, True),
        (waiting_for_the_gradient, SCALAR, True),
        (lambda gradient, _: gradient * 0.125, SCALAR, True),
        (lambda gradient, rate: gradient * rate, ROW, False),
        (lambda gradient, rate: gradient * rate, COLUMN, False),
        (lambda gradient, _: gradient * COLUMN, SCALAR, False),
        (lambda gradient, rate: gradient * rate + abs(gradient) / 64, SCALAR, False),
    ],
)
def test_descent_gives_what_numpy_does(scale, rate, moved, inlined, monkeypatch):
    computation = taking(tf.int64, tf.TensorSpec(rate.shape))(descent(scale))
    rewritten, as_a_call = Loaded(computation), Loaded(computation, without=["straighten"])
    monkeypatch.setattr(inline_steps, "scale_before_products", lambda *_: None)
    only_inlined = Loaded(computation)
    assert [scales_a_product(body) for body in inlined] == [not moved, True]
    for count in COUNTS:
        for loaded in (rewritten, only_inlined, as_a_call):
            (weights,) = loaded(count, rate)
            np.testing.assert_allclose(weights, in_numpy(scale, count, rate), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("width", "moved"), [(3, False), (20_000, True)])
def test_a_large_update_in_place_is_scaled_early_too(width, moved, inlined):
    @taking(tf.int64, tf.float32)
    def computation(count, rate):
        weights = tf.Variable(tf.ones([5, width]))

        @tf.function
        def step(rate, batch):
            errors = batch[0] @ weights - batch[1][:, :1]
            gradient = tf.matmul(batch[0], errors, transpose_a=True)
            tf.raw_ops.ResourceApplyGradientDescent(var=weights.handle, alpha=rate, delta=gradient)
            return rate * 0.5

        with tf.control_dependencies([batches(count).reduce(rate, step)]):
            return weights.read_value()

    rewritten, as_a_call = Loaded(computation), Loaded(computation, without=["straighten"])
    (body,) = inlined
    assert moved != any(node.op == "ResourceApplyGradientDescent" for node in body.values())
    for count, loaded in itertools.product(COUNTS, (rewritten, as_a_call)):
        expected = in_numpy(lambda gradient, rate: rate * gradient, count, SCALAR)[:, :1]
        np.testing.assert_allclose(loaded(count, SCALAR)[0][:, -1:], expected, 1e-4, 1e-5)


def test_effects_keep_their_order(inlined):
    @taking(tf.int64)
    def computation(n):
        total, seen = tf.Variable(np.int64(1)), tf.Variable(np.int64(0))

        @tf.function
        def step(state, x):
            before = total.read_value()
            total.assign(total * 3 + x)
            seen.assign_add(before)  # No result of the step needs this.
            return state + before * total

        state = in_step(Dataset.range(n).map(lambda x: x + total)).reduce(np.int64(0), step)
        with tf.control_dependencies([state]):
            return state, total.read_value(), seen.read_value()

    rewritten, _ = compare("straighten", computation, *([count] for count in COUNTS))
    assert len(inlined) == 1
    # The total goes 1, 4, 17, 70.
    assert rewritten(np.int64(3)) == [1 * 4 + 4 * 17 + 17 * 70, 70, 1 + 4 + 17]


def test_an_inner_reduction_is_right_beside_an_inlined_one(inlined):
    def total(n):
        return Dataset.range(n).reduce(np.int64(0), tf.add)

    @taking(tf.int64)
    def computation(n):
        return Dataset.range(n).reduce(total(n), lambda state, x: state * 2 + total(x))

    compare("straighten", computation, *([count] for count in COUNTS))
    assert len(inlined) == 1


def test_a_check_in_a_step_still_fails_and_a_print_prints(inlined, capfd):
    @taking(tf.int64)
    def computation(n):
        @tf.function
        def step(state, x):
            tf.print("at", x)
            tf.raw_ops.Assert(condition=x < 2, data=[x])
            return state

        return Dataset.range(n).reduce(n, step)

    with pytest.raises(ComputationError, match="InvalidArgument"):
        Loaded(computation)(np.int64(3))
    assert len(inlined) == 1
    assert capfd.readouterr().err.startswith("at 0\nat 1\n")


def test_a_step_with_a_convolution_stays_a_call(inlined):
    @taking(tf.int64)
    def computation(n):
        kernel = tf.ones([2, 2, 1, 1])
        return Dataset.range(n).reduce(
            tf.ones([1, 3, 3, 1]), lambda image, _: tf.nn.conv2d(image, kernel, 1, "SAME")
        )

    compare("straighten", computation, *([count] for count in COUNTS))
    assert not inlined


def test_threads_share_an_inlined_step():
    computation = taking(tf.int64, tf.float32)(descent(lambda gradient, rate: rate * gradient))
    loaded, results = Loaded(computation), []
    expected = loaded(np.int64(3), SCALAR)
    np.testing.assert_allclose(expected, in_session(computation, 3, SCALAR), rtol=1e-4, atol=1e-5)
    threads = [
        threading.Thread(
            target=lambda: results.extend(loaded(np.int64(3), SCALAR) for _ in range(20))
        )
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(results) == 80
    for result in results:
        assert_identical(result, expected)


@tf.function
def cube(x):
    matrix = tf.fill([1, 1], tf.cast(x, tf.float32))
    return Dataset.range(2).reduce(matrix, lambda power, _: power @ matrix)[0, 0]


def test_a_dataset_whose_function_reduces_can_leave_a_worker(bare_federation):
    @tff.tensorflow.computation(np.int64)
    def cubes(n):
        return Dataset.range(n).map(cube), cube(n)

    @tff.federated_computation(
        tff.FederatedType(np.int64, tff.CLIENTS),
        tff.FederatedType(tff.SequenceType(np.int64), tff.CLIENTS),
    )
    def both(counts, sequences):
        mapped = tff.sequence_map(tff.tensorflow.computation(np.int64)(cube), sequences)
        return tff.federated_map(cubes, counts), mapped

    ((made, single),), (mapped,) = both([3], [Dataset.range(4)])
    assert (list(made.as_numpy_iterator()), single) == ([0, 1, 8], 27)
    assert list(mapped.as_numpy_iterator()) == [0, 1, 8, 27]


@pytest.mark.parametrize(
    ("scale", "a", "b"),
    [(1e20, 1e-20, 1e20), (1e-20, 1e20, 1e-20), (1e-30, 1e25, 1e-15), (0.5, 3.0, 2.0)],
)
def test_a_scaled_product_is_right_at_any_magnitude(scale, a, b, inlined):
    @taking(tf.TensorSpec([2, 1]), tf.TensorSpec([2, 1]))
    def computation(left, right):
        def step(total, pair):
            return total + scale * tf.matmul(*pair, transpose_a=True)

        return Dataset.from_tensors((left, right)).reduce(tf.zeros([1, 1]), step)

    (product,) = Loaded(computation)(*(np.full([2, 1], each, np.float32) for each in (a, b)))
    assert [scales_a_product(body) for body in inlined] == [False]  # It was moved.
    np.testing.assert_allclose(product, [[2 * scale * a * b]], rtol=1e-5)
