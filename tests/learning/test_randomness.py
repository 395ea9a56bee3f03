"""Random layers draw afresh wherever they stand, and `seed` fixes what they draw."""

import functools

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning.loop.identity import digest_of
from tests.learning import study

pytestmark = [
    pytest.mark.usefixtures("federation"),
    pytest.mark.filterwarnings("error:seed does not reach"),
]


@pytest.mark.slow
def test_layers_in_preprocess_draw_for_each_example_round_client_and_seed(keras):
    def model_fn():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.Input([128]), dense])

    def build(seed):
        flip_image = keras.layers.RandomFlip("horizontal", seed=7)
        noise = keras.layers.RandomRotation(0.01, fill_mode="nearest", interpolation="nearest")

        def preprocess(examples, metadata):
            flip_mask = keras.layers.RandomFlip("horizontal", seed=7)

            def augment(index):
                pair = tf.constant([[[1.0], [0.0]]])
                image = noise(flip_image(pair, training=True), training=True)
                mask = flip_mask(pair, training=True)
                # Each example moves two weights of its own: by the image's flip, and the mask's.
                x = tf.one_hot(index, 128) * image[0, 0, 0]
                return x + tf.one_hot(index + 64, 128) * mask[0, 0, 0], [1.0]

            return tf.data.Dataset.range(64).map(augment, num_parallel_calls=4)

        options = {"loss": "mse", "batch_size": 64, "shuffle": False}
        return study.build(model_fn, preprocess=preprocess, seed=seed, **options)

    def flips(process, client, round_number=0):
        state, _ = process.next(process.initialize()._replace(round=round_number), [client])
        images, masks = np.reshape(study.trainable(process, state)[0] > 0, [2, 64])
        assert 12 < images.sum() < 52 and (images == masks).all()
        return images.tobytes()

    process, reseeded = build(0), build(1)
    first = flips(process, "ada")
    assert first == flips(process, "ada")
    assert len({first, flips(process, "bo"), flips(process, "ada", 1), flips(reseeded, "ada")}) == 4
    assert digest_of(build(0).next) == digest_of(process.next)


def test_dropout_in_a_cell_has_a_mask_for_each_time_step(keras):
    class Cell(keras.layers.Layer):
        state_size = 1

        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5)

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

        def call(self, x, states, training=None):
            return self.gain * self.dropout(x, training=training), states

    def model_fn():
        rnn = keras.layers.RNN(Cell(), return_sequences=True)
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.Input([64, 1]), rnn, keras.layers.Flatten(), dense])

    examples = tf.data.Dataset.from_tensors((tf.ones([64, 1]), [1.0]))
    process = study.build(model_fn, data=examples.element_spec, loss="mse")
    start = process.initialize()
    once, again, later = (
        study.trainable(process, process.next(state, [examples]).state)[-1] > 0
        for state in (start, start, start._replace(round=1))
    )
    assert 12 < once.sum() < 52
    assert (once == again).all() and (once != later).any()


def test_a_layer_that_draws_in_evaluation_repeats_and_differs_between_clients(keras):
    def model_fn():
        x = keras.Input([study.FEATURES])
        dropout = keras.layers.Dropout(0.5)

        class Sampling(keras.layers.Layer):
            def call(self, x):
                return dropout(tf.ones_like(x), training=True)

        return keras.Model(x, study.linear_model(keras)(Sampling()(x)))

    evaluation = study.build_evaluation(
        model_fn,
        per_client=True,
        preprocess=lambda examples, _: examples.take(1).map(lambda row: (row["x"], 0)),
    )
    result = evaluation(tff.learning.models.ModelWeights(study.LINEAR, []), ["ada", "bo", "ada"])
    ada, bo, again = (client["loss"] for client in result["clients"])
    assert ada == again != bo


GENERATOR = tf.random.Generator.from_seed(1)


@tf.function
def coin():
    return tf.random.uniform([], seed=3) < 0.5


def ways_to_choose():
    """Each picks about half of the numbers below 64."""
    numbers = tf.data.Dataset.range(64)
    draws = [
        coin,
        lambda: tf.random.uniform([], 0, 2, tf.int32, seed=0) > 0,
        lambda: tf.random.normal([]) > 0,
        lambda: tf.random.truncated_normal([]) > 0,
        lambda: tf.random.gamma([], 1.0) > 0.7,
        lambda: tf.random.poisson([], 0.7) > 0,
        lambda: tf.random.categorical([[0.0, 0.0]], 1)[0, 0] > 0,
        lambda: tf.random.shuffle([True, False])[0],
        lambda: tf.image.random_flip_left_right([[[1.0], [0.0]]])[0, 0, 0] > 0,
        lambda: GENERATOR.normal([]) > 0,
        lambda: tf.image.sample_distorted_bounding_box([99, 99, 1], [[[0, 0, 1, 1]]])[1][0] % 2 > 0,
    ]
    nothing = numbers.map(lambda n: n * 0 - 1)
    return [
        numbers.shuffle(64).take(32),
        numbers.shuffle(64, seed=5).take(32),
        tf.data.Dataset.sample_from_datasets([numbers, nothing], seed=5)
        .take(64)
        .enumerate()
        .filter(lambda _, n: n >= 0)
        .map(lambda place, _: place),
        *(numbers.filter(lambda _, draw=draw: draw()) for draw in draws),
    ]


def chosen(ways, count, **options):
    """A function from a round and clients to which numbers each way picked."""

    def model_fn():
        dense = keras_3.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras_3.Sequential([keras_3.Input([count * 64]), dense])

    def preprocess(examples, metadata):
        parts = [way.map(lambda n, i=i: n + 64 * i) for i, way in enumerate(ways())]
        joined = functools.reduce(tf.data.Dataset.concatenate, parts)
        return joined.map(lambda n: (tf.one_hot(n, count * 64), [1.0]))

    process = study.build(model_fn, preprocess=preprocess, loss="mse", batch_size=999, **options)

    def picks(clients, round_number=0):
        state, _ = process.next(process.initialize()._replace(round=round_number), clients)
        return np.reshape(study.trainable(process, state)[0] > 0, [count, 64])

    return picks


def test_tf_random_and_shuffles_draw_for_each_round_client_and_seed():
    coin()  # As in a notebook, it has been traced before.
    picks, reseeded = chosen(ways_to_choose, 14), chosen(ways_to_choose, 14, seed=1)
    first = picks(["ada"])
    assert ((first.sum(axis=1) > 12) & (first.sum(axis=1) < 52)).all()
    assert (first == picks(["ada"])).all()
    for other in (picks(["bo"]), picks(["ada"], 1), reseeded(["ada"])):
        assert (first != other).any(axis=1).all()


def test_one_seed_draws_alike_and_an_order_that_is_not_reshuffled_lasts():
    def ways():
        numbers = tf.data.Dataset.range(64)
        alike = [numbers.filter(lambda _: tf.random.uniform([], seed=0) < 0.5) for _ in range(2)]
        return [*alike, numbers.shuffle(64, 5, reshuffle_each_iteration=False).take(32)]

    picks = chosen(ways, 3, data=tf.TensorSpec([], tf.int64))
    one, other = tf.data.Dataset.range(2), tf.data.Dataset.range(3)
    image, mask, split = picks([one])
    assert (image == mask).all()
    for again in (picks([other]), picks([one], 1)):  # Clients without IDs differ too.
        assert (again[0] != image).any() and (again[2] == split).all()


def test_a_seed_that_cannot_be_replaced_is_refused():
    loaded = coin.get_concrete_function()
    with pytest.raises(fedexec.ArgumentError, match="RandomUniform.*same for every round"):
        study.build(preprocess=lambda examples, _: examples.filter(lambda _: loaded()))
