"""The pipeline of a client's examples, and the kinds of Keras model that can be trained."""

import functools

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.learning import study
from tests.learning.study import assert_close, assert_identical, trainable

pytestmark = pytest.mark.usefixtures("federation")

optimizers = tff.learning.optimizers
slices = tf.data.Dataset.from_tensor_slices
MSE = "mse"
RANDOM = np.random.RandomState(1)
ROWS = RANDOM.randn(14, 3).astype(np.float32) * 2 + 5
TARGETS = RANDOM.randn(14, 1).astype(np.float32)
SHARES = [slices((ROWS[:4], TARGETS[:4])), slices((ROWS[4:], TARGETS[4:]))]


def one_client_and_keras(model_fn, examples, batches, optimizer, loss=MSE, **options):
    """The weights after a round with one client, and after Keras's own `fit`."""
    process = study.build(model_fn, data=examples.element_spec, loss=loss, shuffle=False, **options)
    state = process.initialize()
    reference = fedexec.learning.to_keras(model_fn, process.get_model_weights(state))
    start = reference.trainable_weights[0].numpy()
    reference.compile(optimizer, loss, run_eagerly=True)
    reference.fit(batches, verbose=0, shuffle=False)
    assert np.abs(reference.trainable_weights[0].numpy() - start).max() > 1e-3

    state, _ = process.next(state, [examples])
    model = fedexec.learning.to_keras(model_fn, process.get_model_weights(state))
    return [[weight.numpy() for weight in each.trainable_weights] for each in (model, reference)]


class Order(tf.keras.metrics.Metric):
    """Spells the labels, which are digits, in the order in which they come."""

    def __init__(self):
        super().__init__("order")
        self.digits = self.add_weight("digits", initializer="zeros", dtype=tf.float64)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.digits.assign(self.digits * 10 + tf.cast(tf.reduce_sum(y_true), tf.float64))

    def result(self):
        return self.digits


@pytest.mark.filterwarnings("ignore:The metric order does not keep sums")
def test_shuffling_comes_between_preprocess_and_epochs_and_follows_seed_round_and_client():
    layers = tf.keras.layers

    def first_six(examples, metadata):
        assert metadata == {}
        return tf.data.Dataset.zip(examples.map(lambda e: e["x"][:1]), slices(tf.range(1.0, 7.0)))

    def build(seed):
        return study.build(
            lambda: tf.keras.Sequential([layers.Input([1]), layers.Dense(1)]),
            loss=MSE,
            metrics_fn=lambda: [Order()],
            preprocess=first_six,
            batch_size=1,
            epochs=2,
            seed=seed,
        )

    def order(process, state, client):
        return str(int(process.next(state, [client]).metrics["order"]))

    process, reseeded = build(seed=0), build(seed=1)
    first = process.initialize()
    second, _ = process.next(first, ["ada"])
    orders = [
        order(process, first, "ada"),
        order(process, first, "eve"),
        order(process, second, "ada"),
        order(reseeded, first, "ada"),
    ]
    epochs = [epoch for both in orders for epoch in (both[:6], both[6:])]
    assert {"".join(sorted(epoch)) for epoch in epochs} == {"123456"}
    assert len(set(epochs)) == 8
    assert order(process, first, "ada") == orders[0]
    assert trainable(process, first)[0] != trainable(reseeded, reseeded.initialize())[0]


def test_preprocess_sees_the_metadata_and_may_branch_on_it():
    def choose(examples, metadata):
        if metadata["limits"]["few"]:
            examples = examples.take(2)
        return examples.filter(lambda example: example["y"] >= metadata["limits"]["least"])

    spec = {"limits": {"least": tf.int32, "few": tf.bool}}
    process = study.build(metadata_spec=spec, preprocess=choose)
    clients = [("eve", {"limits": {"few": False, "least": 2}})]
    clients += [("bo", {"limits": {"few": True, "least": 0}})]
    _, metrics = process.next(process.initialize(), clients)
    assert metrics["num_examples"] == np.sum(study.DATA["eve"][1] >= 2) + 2


@pytest.mark.slow
def test_text_of_varying_length_is_padded_and_trains_as_in_keras(keras):
    def model_fn():
        layers = keras.layers
        words = layers.StringLookup(mask_token="")
        words.adapt(["dull", "lamp", "bright", "lamp"])
        embedding = layers.Embedding(words.vocabulary_size(), 4, mask_zero=True)
        pool, start = layers.GlobalAveragePooling1D(), layers.Input([None], dtype="string")
        return keras.Sequential([start, words, embedding, pool, layers.Dense(1)])

    texts = ["dull lamp", "bright", "a bright bright lamp", "lamp", "dull dull dull"]
    examples = slices((texts, [0.0, 1, 1, 0.5, -1])).map(lambda x, y: (tf.strings.split(x), y))
    for momentum in (None, 0.9):
        actual, expected = one_client_and_keras(
            model_fn,
            examples,
            examples.padded_batch(2),
            keras.optimizers.SGD(0.1, momentum or 0.0),
            batch_size=2,
            client_optimizer=optimizers.build_sgdm(0.1, momentum),
        )
        assert_close(actual, expected)


def test_ragged_examples_are_batched_and_counted():
    layers = tf.keras.layers

    def model_fn():
        rows = layers.Input([None, None], dtype=tf.int32, ragged=True)
        total = layers.Lambda(lambda x: tf.reduce_sum(x, [1, 2]))
        return tf.keras.Sequential([rows, layers.Embedding(study.CLASSES, 1), total])

    def to_ragged(example):
        return tf.RaggedTensor.from_row_lengths(tf.fill([3], example["y"]), [2, 1]), example["y"]

    evaluation = study.build_evaluation(
        model_fn, loss=MSE, batch_size=4, preprocess=lambda examples, _: examples.map(to_ragged)
    )
    result = evaluation(tff.learning.models.ModelWeights([np.ones([study.CLASSES, 1])], []), ["bo"])
    assert result["num_examples"] == 23
    assert result["loss"] == pytest.approx(np.mean((study.DATA["bo"][1] - 3) ** 2))


class Gate(tf.keras.layers.Layer):
    def call(self, x):
        if tf.reduce_mean(x) > 0:
            x = 2 * x
        return x


@pytest.mark.slow
def test_named_inputs_two_outputs_sample_weights_and_penalties_train_as_in_keras(keras):
    def model_fn():
        layers = keras.layers
        # Only Keras 2 converts Python's `if`.
        gate = Gate() if keras is tf.keras else layers.Identity()
        inputs = {"wide": layers.Input([2], name="wide"), "one": layers.Input([1], name="one")}
        hidden = layers.Dense(
            3, "tanh", kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(0.5)
        )(layers.concatenate([inputs["wide"], inputs["one"]]))
        return keras.Model(inputs, [layers.Dense(1)(gate(hidden)), layers.Dense(1)(hidden)])

    x, y = {"wide": ROWS[:, :2], "one": ROWS[:, 2:]}, (TARGETS, -TARGETS)
    importance = np.linspace(0, 2, len(ROWS), dtype=np.float32)
    actual, expected = one_client_and_keras(
        model_fn,
        slices({"sample_weight": importance, "y": y, "x": x}),
        slices((x, y, importance)).batch(4),
        keras.optimizers.SGD(0.01),
        loss=["mse", "mae"],
        batch_size=4,
    )
    assert_close(actual, expected)


def normalizing_model(keras):
    layers = keras.layers
    frozen = layers.Dense(2, trainable=False)
    moving, fixed = layers.BatchNormalization(momentum=0.5), layers.BatchNormalization()
    fixed.trainable = False
    return keras.Sequential([layers.Input([3]), moving, frozen, fixed, layers.Dense(1)])


def trained_layers(keras, **options):
    model_fn = functools.partial(normalizing_model, keras)
    process = study.build(model_fn, data=SHARES[0].element_spec, loss=MSE, **options)
    before = process.initialize()
    after, _ = process.next(before, SHARES)
    models = [
        fedexec.learning.to_keras(model_fn, process.get_model_weights(state))
        for state in (before, after)
    ]
    return [[layer.get_weights() for layer in model.layers] for model in models]


def test_batch_norm_statistics_are_averaged_and_frozen_weights_stay_bit_identical(keras):
    before, after = trained_layers(keras, server_optimizer=optimizers.build_adam(0.1))

    variance = np.average([ROWS[:4].var(0), ROWS[4:].var(0)], axis=0, weights=[4, 10])
    assert_close(after[0][2:], [0.5 * ROWS.mean(0), 0.5 + 0.5 * variance])
    assert_identical(after[1:3], before[1:3])


def test_statistics_pass_through_a_private_aggregator_and_frozen_weights_get_no_noise():
    clip = 0.01
    private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1e-3, 2, clip)
    before, after = trained_layers(keras_3, aggregator=private)

    # Unclipped, the means alone would move by more than 2.
    moved = np.linalg.norm(np.subtract(after[0][2:], before[0][2:]))
    assert clip / 2 < moved < 1.01 * clip
    assert_identical(after[1:3], before[1:3])


def test_weights_that_model_fn_loads_are_the_initial_weights(tmp_path):
    saved = normalizing_model(tf.keras)
    saved.set_weights([np.full_like(w, i + 1) for i, w in enumerate(saved.get_weights())])
    saved.save(tmp_path / "start.keras")

    def model_fn():
        return tf.keras.models.load_model(tmp_path / "start.keras")

    process = study.build(model_fn, data=SHARES[0].element_spec, loss=MSE)
    weights = process.get_model_weights(process.initialize())
    assert_identical(
        weights, [w.numpy() for w in saved.trainable_weights + saved.non_trainable_weights]
    )


def test_dropout_and_augmentation_differ_between_rounds_and_repeat_in_a_rerun(keras):
    def model_fn():
        layers = keras.layers
        noisy = [layers.RandomFlip(), layers.GaussianNoise(0.1), layers.Reshape([8, 64])]
        return keras.Sequential(
            [layers.Input([study.FEATURES]), layers.Reshape([8, 64, 1]), *noisy]
            + [layers.SimpleRNN(4, dropout=0.2, recurrent_dropout=0.2), layers.Dropout(0.5)]
        )

    process = study.build(model_fn, shuffle=False, batch_size=8)
    start = process.initialize()
    once, again = (process.next(start, study.CLIENTS).state for _ in range(2))
    later = process.next(start._replace(round=1), study.CLIENTS).state

    assert_identical(once, again)
    assert not np.array_equal(trainable(process, once)[0], trainable(process, later)[0])
