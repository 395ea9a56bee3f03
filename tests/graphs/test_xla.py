"""Steps with a loop: kept on one thread, and compiled by XLA where that is safe."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import ComputationError
from fedexec.graphs.running import loaded
from fedexec.graphs.speed import inline_steps, straight_line
from fedexec.graphs.speed.xla import steps
from tests.graphs.running import Loaded, assert_identical, compare, in_session, taking

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(7, size=(10, 3), dtype=np.int32)
LABELS = RANDOM.integers(4, size=10, dtype=np.int32)
TABLE, KERNEL = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(7, 4), (4, 4)])
FOUR = np.int64(4)


def recurrent(x, kernel, turns=3, **options):
    inputs = tf.TensorArray(tf.float32, 3).unstack(tf.transpose(x, [1, 0, 2]))
    return tf.while_loop(
        lambda time, _: time < turns,
        lambda time, h: (time + 1, tf.tanh(h @ kernel + inputs.read(time)) * x[:, 0]),
        (0, tf.zeros_like(x[:, 0])),
        **{"maximum_iterations": 3, **options},
    )[1]


def rectified(x, kernel):
    return tf.nn.relu(recurrent(x, kernel) @ kernel)


def training(network, wrap=lambda step: step):
    """An epoch of SGD on an embedding and a kernel."""

    def train(tokens, labels, size, start):
        table, kernel = tf.Variable(start), tf.Variable(KERNEL)

        def step(total, batch):
            with tf.GradientTape() as tape:
                logits = network(tf.gather(table, batch[0]), kernel)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)
            for variable, gradient in zip((table, kernel), tape.gradient(losses, (table, kernel))):
                variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
            return total + tf.reduce_sum(losses)

        batches = tf.data.Dataset.from_tensor_slices((tokens, labels)).batch(size)
        with tf.control_dependencies([total := batches.reduce(0.0, wrap(step))]):
            return total, table.read_value(), kernel.read_value()

    specs = [tf.TensorSpec(shape, tf.int32) for shape in ([None, 3], [None])]
    return taking(*specs, tf.int64, tf.TensorSpec([7, 4]))(train)


def is_split(graph):
    return "fedexec_core" in graph._loaded._ops_by_node


def assert_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5, rtol=1e-5)


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(loaded, "RERUN_SIGNS", ())


@pytest.fixture(scope="module")
def both_forms():
    computation = training(rectified)
    return computation, Loaded(computation), Loaded(computation, without=["compile_steps"])


def test_full_batches_are_compiled_and_the_rest_are_not(both_forms, no_second_try):
    computation, compiled, plain = both_forms
    assert is_split(compiled) and not is_split(plain)
    arguments = (TOKENS, LABELS, FOUR, TABLE)
    expected = in_session(computation, *arguments)
    assert_close(plain(*arguments), expected)
    assert_close(compiled(*arguments), expected)
    assert not all(map(np.array_equal, compiled(*arguments), plain(*arguments)))
    assert_identical(compiled(*arguments), Loaded(computation)(*arguments))
    for rows in (0, 3, 4):  # A client's only batch.
        arguments = (TOKENS[:rows], LABELS[:rows], FOUR, TABLE)
        assert_identical(compiled(*arguments), plain(*arguments))


def test_bad_data_fails_as_it_does_without_xla(both_forms):
    _, compiled, plain = both_forms
    for tokens, labels in ((TOKENS + 1, LABELS), (TOKENS, LABELS + 1), (TOKENS, LABELS - 1)):
        messages = []
        for graph in (compiled, plain):
            with pytest.raises(ComputationError) as failure:
                graph(tokens[:8], labels[:8], FOUR, TABLE)
            messages.append(str(failure.value))
        assert messages[0] == messages[1]
    arguments = (TOKENS[:8], LABELS[:8], FOUR, np.where(TABLE > 1, np.float32("nan"), TABLE))
    assert np.isnan(compiled(*arguments)[0])
    assert_close(compiled(*arguments), plain(*arguments))


def test_a_check_between_the_products_still_runs(no_second_try):
    def checked(x, kernel):
        logits = rectified(x, kernel)
        with tf.control_dependencies([tf.Assert(tf.reduce_max(logits) < 100, ["large"])]):
            return logits + 1

    compiled = Loaded(training(checked))
    assert is_split(compiled)
    assert np.isfinite(compiled(TOKENS[:8], LABELS[:8], FOUR, TABLE)[0])
    with pytest.raises(ComputationError):
        compiled(TOKENS[:8], LABELS[:8], FOUR, TABLE * 1000)


def slicing(x, kernel):
    return tf.while_loop(
        lambda time, _: time < 4,
        lambda time, h: (time + 1, tf.tanh(h @ kernel + tf.stop_gradient(x)[:, time])),
        (0, x[:, 0]),
        maximum_iterations=4,
    )[1]


PAST_THE_END = {
    "of a list": functools.partial(recurrent, turns=4, maximum_iterations=4),
    "of a tensor": slicing,
    "of the batch": lambda x, kernel: (
        (h := recurrent(x, kernel)) + tf.stop_gradient(tf.gather(h, [4]))
    ),
}


@pytest.mark.parametrize("network", PAST_THE_END.values(), ids=PAST_THE_END)
def test_a_programs_own_index_past_the_end_fails_though_every_batch_is_full(network):
    graph = Loaded(training(network))
    assert is_split(graph)
    with pytest.raises(ComputationError):
        graph(TOKENS[:8], LABELS[:8], FOUR, TABLE)


def first_index(x):
    return tf.cast(x[0, 0, 0] > 0, tf.int32)


UNFIT = {
    "no loop": lambda x, kernel: x[:, 0] @ kernel,
    "dropout": lambda x, kernel: (
        rectified(x, kernel) * tf.random.stateless_uniform(tf.shape(x)[::2], [1, 2])
    ),
    "an index from data": lambda x, kernel: rectified(x, kernel) + x[:, first_index(x)],
    "a gather after a product": lambda x, kernel: tf.gather(
        rectified(x, kernel), tf.range(4) * first_index(x), axis=1
    ),
    "turns from data": lambda x, kernel: recurrent(x, kernel, 2 + first_index(x)),
    "a wide layer": lambda x, kernel: recurrent(
        tf.tile(x, [1, 1, 99]), tf.tile(kernel / 99, [99, 99])
    )[:, :4],
    "no most turns, and no gradient": lambda x, kernel: (
        tf.stop_gradient(recurrent(x, kernel, maximum_iterations=None)) + x[:, 0] @ kernel
    ),
    "no most turns": functools.partial(recurrent, maximum_iterations=None),
    "a convolution": lambda x, kernel: rectified(tf.nn.conv1d(x, kernel[None], 1, "SAME"), kernel),
}


@pytest.mark.parametrize("network", UNFIT.values(), ids=UNFIT)
def test_what_xla_would_change_or_slow_is_left_to_tensorflow(network):
    computation = training(network)
    graph, arguments = Loaded(computation), (TOKENS, LABELS, FOUR, TABLE)
    assert not is_split(graph)
    assert_close(graph(*arguments), in_session(computation, *arguments))


def test_the_researchers_and_the_sites_own_settings_win(monkeypatch):
    assert not is_split(Loaded(training(rectified, tf.function(jit_compile=False))))
    monkeypatch.setenv(steps.VARIABLE, "false")
    assert not is_split(Loaded(training(rectified)))


def test_a_step_that_xla_refuses_runs_as_it_was_written():
    def growing(x, kernel):
        h = tf.while_loop(
            lambda time, _: time < 2,
            lambda time, h: (time + 1, tf.concat([h, h], 1)),
            (0, tf.stop_gradient(x[:, 0])),
            (tf.TensorShape([]), tf.TensorShape([None, None])),
            maximum_iterations=2,
        )[1]
        return (x[:, 1] + tf.reduce_mean(tf.stop_gradient(h))) @ kernel

    computation = training(growing)
    graph, arguments = Loaded(computation), (TOKENS, LABELS, FOUR, TABLE)
    assert_close(graph(*arguments), in_session(computation, *arguments))
    assert is_split(graph) and graph._loaded._plain is not None


def test_a_loop_in_a_step_stays_on_its_thread(monkeypatch):
    kept = []

    def spy(*arguments):
        kept.append(inline_steps.keep_loops_whole(*arguments))
        return kept[-1]

    def train(count):
        def step(total, number):
            inner = tf.while_loop(lambda i, _: i < number, lambda i, s: (i + 1, s + i), (0, total))
            return inner[1]

        return tf.data.Dataset.range(count, output_type=tf.int32).reduce(0, step)

    monkeypatch.setattr(straight_line, "keep_loops_whole", spy)
    compare("straighten", taking(tf.int64)(train), [np.int64(0)], [np.int64(6)])
    assert kept == [True]


def language_model(layer):
    x = keras.layers.Embedding(7, 4, mask_zero=layer == "GRU")(
        given := keras.Input([3], dtype="int32")
    )
    if layer == "attention":
        x = keras.layers.MultiHeadAttention(2, 2)(x, x)
        x = keras.layers.GlobalAveragePooling1D()(keras.layers.LayerNormalization()(x))
    else:
        x = getattr(keras.layers, layer)(4)(x)
    return keras.Model(given, keras.layers.Dense(4)(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .gru.*mask")
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "attention"])
def test_a_round_at_a_site_is_an_epoch_of_fit(layer, start_cluster, tmp_path):
    np.savez(tmp_path / "ward", x=TOKENS, y=LABELS)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = fedexec.learning.build_fed_avg(
        functools.partial(language_model, layer),
        data=fedexec.client_dataset(
            {"x": tf.TensorSpec([3], "int32"), "y": tf.TensorSpec([], "int32")}
        ),
        loss=loss,
        batch_size=4,
        shuffle=False,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.5),
    )
    with fedexec.connect(start_cluster(tmp_path, workers=1).addresses):
        state = process.initialize()
        first, again = (process.next(state, ["ward"]).state for _ in range(2))
        start, *trained = map(process.get_model_weights, (state, first, again))
    model = fedexec.learning.to_keras(functools.partial(language_model, layer), start)
    model.compile(keras.optimizers.SGD(0.5), loss)
    model.fit(TOKENS, LABELS, batch_size=4, shuffle=False, verbose=0)
    assert_close(trained[0].trainable, [weight.numpy() for weight in model.trainable_weights])
    assert_identical(trained[0].trainable, trained[1].trainable)
