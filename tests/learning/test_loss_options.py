"""`class_weight`, `loss_weights`, several outputs and `loss=None`, against Keras's own `fit`."""

import numpy as np
import pytest
import tensorflow as tf

import fedexec
from tests.learning import study
from tests.learning.study import DATA, assert_close

pytestmark = pytest.mark.usefixtures("federation")
X, Y = DATA["bo"]


def one_round(model_fn, change=None, **options):
    preprocess = change and (lambda examples, _: examples.map(lambda e: change(e["x"], e["y"])))
    process = study.build(model_fn, shuffle=False, batch_size=10, preprocess=preprocess, **options)
    state, metrics = process.next(process.initialize(), ["bo"])
    return state.global_model_weights.trainable, metrics


def fitted(keras, model, y, compiled, **options):
    model.compile(keras.optimizers.SGD(0.01), run_eagerly=True, **compiled)
    history = model.fit(X, y, batch_size=10, shuffle=False, verbose=0, **options).history
    return model.get_weights(), {name: values[0] for name, values in history.items()}


def test_class_weight_weighs_the_loss_and_not_the_metrics(keras):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    weights, metrics = one_round(
        lambda: study.linear_model(keras),
        loss=loss,
        class_weight={0: 5.0, 2: 0.0},
        metrics_fn=lambda: [keras.metrics.SparseCategoricalAccuracy("hits")],
    )
    compiled = {"loss": loss, "metrics": [keras.metrics.SparseCategoricalAccuracy("hits")]}
    by_class = {0: 5.0, 1: 1.0, 2: 0.0, 3: 1.0}
    expected, logs = fitted(keras, study.linear_model(keras), Y, compiled, class_weight=by_class)
    assert_close(weights, expected)
    assert_close([metrics["loss"], metrics["hits"]], [logs["loss"], logs["hits"]])


def test_class_weight_takes_one_hot_labels_and_multiplies_sample_weights():
    loss = tf.keras.losses.CategoricalCrossentropy(from_logits=True)
    weights, _ = one_round(
        study.linear_model,
        lambda x, y: (x, tf.one_hot(y, 4), 1 + x[0]),
        loss=loss,
        class_weight={1: 3},
    )
    each = (1 + X[:, 0]) * np.where(Y == 1, 3, 1)
    model, y = study.linear_model(), np.eye(4)[Y]
    assert_close(weights, fitted(tf.keras, model, y, {"loss": loss}, sample_weight=each)[0])


@pytest.mark.parametrize("named", [False, True])
def test_loss_weights_weigh_several_outputs(keras, named):
    def make_model():
        x = keras.Input([study.FEATURES])
        start = keras.initializers.Constant(0.01)
        outputs = {n: keras.layers.Dense(1, None, True, start, name=n)(x) for n in ("up", "down")}
        return keras.Model(x, outputs if named else list(outputs.values()))

    def pair(up, down):
        return {"up": up, "down": down} if named else (up, down)

    compiled = {"loss": pair("mse", "mae"), "loss_weights": pair(0.25, 3.0)}
    if not named:
        compiled = {key: list(value) for key, value in compiled.items()}
    weights, metrics = one_round(
        make_model, lambda x, y: (x, pair(tf.cast(y, tf.float32)[None], x[:1])), **compiled
    )
    expected, logs = fitted(keras, make_model(), pair(Y[:, None] * 1.0, X[:, :1]), compiled)
    assert_close(weights, expected)
    assert_close([metrics["loss"]], [logs["loss"]])
    assert_close([0.25 * metrics["up_loss"] + 3 * metrics["down_loss"]], [metrics["loss"]])


def test_without_a_loss_the_model_trains_on_its_own_and_needs_no_labels(keras):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.square(x - 1)))
            return x

    def make_model():
        return keras.Sequential([keras.Input([512]), study.linear_model(keras), Penalty()])

    weights, metrics = one_round(make_model, lambda x, y: x, loss=None)
    model, ones = study.linear_model(keras), np.ones([len(X), 4])
    expected, logs = fitted(keras, model, ones, {"loss": "mse"})
    assert_close(weights, expected)
    assert_close([metrics["loss"]], [logs["loss"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": None}, "no loss of its own"),
        ({"data": {"x": tf.TensorSpec([512])}}, "Only with loss=None"),
        ({"class_weight": [1, 2]}, "must be a mapping from classes"),
        ({"class_weight": {"0": 1}}, "classes' numbers"),
        ({"class_weight": {0: float("nan")}}, "finite weights"),
        ({"loss_weights": [float("inf")]}, "loss_weights must be a finite number"),
        ({"class_weight": {4: 2}}, "only the classes 0 to 3"),
        ({"class_weight": {0: 2}, "loss": None}, "weighs loss, which is None"),
        ({"loss_weights": [1, 2]}, "a weight for each"),
        ({"loss_weights": {"typo": 2}}, "loss must be a dict"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        study.build(**options)
