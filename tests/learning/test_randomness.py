"""Random layers draw afresh wherever they stand, and `seed` fixes what they draw."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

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
