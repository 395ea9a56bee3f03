"""What Keras does in `compile` and `fit` is done too, or refused by name, on both versions."""

import functools

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.metrics import f1_score, r2_score

import fedexec
from fedexec.learning import to_keras
from tests.learning import study
from tests.learning.study import assert_close, trainable

pytestmark = pytest.mark.usefixtures("federation")

optimizers, slices = tff.learning.optimizers, tf.data.Dataset.from_tensor_slices
RANDOM = np.random.RandomState(2)
X, Y = RANDOM.randn(12, 3).astype(np.float32) * 2 + 1, RANDOM.rand(12, 1).astype(np.float32)
ROWS = slices((X, Y))
THIRDS = [slices((X[i : i + 4], Y[i : i + 4])) for i in (0, 4, 8)]


def line(keras, *before):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.2))
    return keras.Sequential([keras.Input([3]), *before, dense])


def build(model_fn, examples=ROWS, **options):
    options = {"loss": "mse", "shuffle": False, "batch_size": 4, **options}
    return study.build(model_fn, data=examples.element_spec, **options)


def evaluate(model_fn, clients, weights=None, **options):
    if weights is None:
        model = model_fn()
        groups = (model.trainable_weights, model.non_trainable_weights)
        weights = tff.learning.models.ModelWeights(*([w.numpy() for w in g] for g in groups))
    options = {"data": clients[0].element_spec, "loss": "mse", **options}
    return study.build_evaluation(model_fn, **options)(weights, clients)


def round_and_fit(process, model_fn, examples, optimizer, **compiled):
    """Asserts that one client's round ends where `fit` does, and returns both one's metrics."""
    state = process.initialize()
    reference = to_keras(model_fn, process.get_model_weights(state))
    reference.compile(optimizer, run_eagerly=True, **{"loss": "mse", **compiled})
    logs = reference.fit(examples.batch(4), verbose=0, shuffle=False).history
    after, metrics = process.next(state, [examples])
    assert_close(trainable(process, after), [w.numpy() for w in reference.trainable_weights])
    assert np.abs(trainable(process, after)[-1] - trainable(process, state)[-1]).max() > 1e-4
    return metrics, {name: values[0] for name, values in logs.items()}


@pytest.mark.slow
def test_a_subclassed_model_with_masks_attention_and_terms_of_its_own_trains_as_in_fit(keras):
    class Reader(keras.Model):
        def __init__(self):
            super().__init__()
            layers = keras.layers
            self.words = layers.Embedding(6, 4, mask_zero=True, embeddings_regularizer="l2")
            self.attention, self.norm = layers.MultiHeadAttention(2, 2), layers.BatchNormalization()
            self.lstm = layers.LSTM(3, return_sequences=True)
            self.head = layers.Dense(2, activity_regularizer="l1")
            self.size = keras.metrics.Mean(name="size")

        def call(self, x, training=False):
            words = self.words(x)
            hidden = self.lstm(self.norm(self.attention(words, words), training=training))
            self.add_loss(0.1 * tf.reduce_mean(hidden**2))
            self.size.update_state(tf.reduce_mean(tf.abs(hidden)))
            return self.head(hidden)

    def model_fn():
        model = Reader()
        model(np.ones([1, 5], np.int32))
        return model

    tokens = RANDOM.randint(1, 6, [8, 5]) * (np.arange(5) < RANDOM.randint(1, 6, [8, 1]))
    examples = slices((tokens.astype(np.int32), tokens % 2))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = build(model_fn, examples, loss=loss, metrics_fn=lambda: ["accuracy"])
    ours, theirs = round_and_fit(
        process, model_fn, examples, keras.optimizers.SGD(0.01), loss=loss, metrics=["accuracy"]
    )
    assert set(theirs) == {"loss", "accuracy", "size"}
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-5)


def test_add_metric_is_reported():
    def model_fn():
        model = line(tf.keras)
        model.add_metric(tf.reduce_mean(model.input, axis=1), name="level")
        return model

    assert evaluate(model_fn, THIRDS)["level"] == pytest.approx(X.mean())


def test_normalization_follows_the_weights_that_it_is_given(keras):
    def model_fn():
        return line(keras, keras.layers.Normalization())

    process = build(model_fn)
    state = process.initialize()
    weights = process.get_model_weights(state)._replace(non_trainable=[X.mean(0), X.var(0), 12])
    predicted = ((X - X.mean(0)) / X.std(0)).sum(1, keepdims=True) * 0.2
    expected = pytest.approx(np.mean((predicted - Y) ** 2), rel=1e-5)

    assert evaluate(model_fn, THIRDS, weights)["loss"] == expected
    assert process.next(process.set_model_weights(state, weights), THIRDS)[1]["loss"] == expected
    assert_close([to_keras(model_fn, weights)(X)], [predicted])


def test_half_precision_loses_neither_small_gradients_nor_steps(keras):
    def model_fn():
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            dense = keras.layers.Dense(4096, kernel_initializer="zeros")
            return keras.Sequential(
                [keras.Input([3]), dense, keras.layers.ReLU(dtype="float32", negative_slope=1.0)]
            )
        finally:
            keras.mixed_precision.set_global_policy("float32")

    x = 10 * X[:4] ** 2
    process = build(model_fn, slices((x, np.zeros([4, 4096], "f"))))
    for target in (1e-5, 300):  # One would underflow, and the other overflow.
        y = np.full([4, 4096], target, "f")
        state, _ = process.next(process.initialize(), [slices((x, y))])
        expected = 0.02 * x.T @ y / y.size
        np.testing.assert_allclose(trainable(process, state)[0], expected, rtol=0.01)


def f1(keras, *, keeps_sums):
    class F1(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="f1")
            self.hits, self.claims, self.latest = (
                self.add_weight(name=name, shape=(), initializer="zeros") for name in "abc"
            )
            self.two = self.add_weight(
                name="d", shape=(), initializer=keras.initializers.Constant(2)
            )

        def update_state(self, y_true, y_pred, sample_weight=None):
            true, said = tf.cast(y_true > 0.5, tf.float32), tf.cast(y_pred > 0.5, tf.float32)
            self.hits.assign(self.hits + tf.reduce_sum(true * said))
            self.claims.assign_add(tf.reduce_sum(true + said))
            self.latest.assign(self.two * self.hits / self.claims)

        def result(self):
            return self.two * self.hits / self.claims if keeps_sums else self.latest + 0

        def reset_state(self):
            for variable in (self.hits, self.claims, self.latest):
                variable.assign(0)

    return [F1()]


def test_a_metric_is_pooled_if_it_keeps_sums_and_otherwise_refused(keras):
    run = functools.partial(evaluate, lambda: line(keras))
    expected = pytest.approx(f1_score(Y > 0.5, 0.2 * X.sum(1) > 0.5))
    assert run(THIRDS, metrics_fn=lambda: f1(keras, keeps_sums=True))["f1"] == expected

    run = functools.partial(run, metrics_fn=lambda: f1(keras, keeps_sums=False))
    with pytest.warns(UserWarning, match="f1 does not keep sums"):
        with pytest.raises(fedexec.FedexecError, match="f1 does not keep sums"):
            run(THIRDS)
        result = run([ROWS, ROWS], per_client=True)
    assert np.isnan(result["f1"]) and result["clients"][0]["f1"] == expected


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_metrics_that_come_with_keras_are_pooled_as_in_evaluate(keras):
    def metrics_fn():
        m = keras.metrics
        return [
            m.AUC(name="auc"),
            m.Precision(name="precision"),
            m.F1Score(threshold=0.5, average="micro", name="f1"),
            m.BinaryIoU(name="iou"),
            m.RootMeanSquaredError(name="rmse"),
            m.R2Score(name="r2"),
        ]

    def model_fn():
        model = line(keras)
        model.add(keras.layers.Activation("sigmoid"))
        return model

    labels, reference = np.round(Y), model_fn()
    clients = [slices((X[part], labels[part])) for part in (slice(5), slice(5, 12))]
    result = evaluate(model_fn, clients, metrics_fn=metrics_fn)
    for metric in metrics_fn():
        metric.update_state(labels, reference(X))
        assert result[metric.name] == pytest.approx(float(metric.result()), abs=1e-5)
    assert result["r2"] == pytest.approx(r2_score(labels, reference(X)), abs=1e-5)


def test_a_stateful_rnn_trains_as_in_fit_and_names_a_batch_that_does_not_fit(keras):
    def model_fn():
        rnn = keras.layers.SimpleRNN(1, stateful=True)
        return keras.Sequential([keras.Input([3, 1], batch_size=4), rnn])

    examples = slices((X[..., None], Y))
    with pytest.raises(fedexec.ArgumentError, match="Pass shuffle=False"):
        build(model_fn, examples, shuffle=True)
    process = build(model_fn, examples)
    round_and_fit(process, model_fn, examples, keras.optimizers.SGD(0.01))
    for count in (7, 5):
        with pytest.raises(fedexec.FedexecError, match="every batch must have 4 examples"):
            process.next(process.initialize(), [examples.take(count)])


def test_weights_that_will_not_be_trained_are_named(keras):
    stray = tf.Variable(1.0, name="stray")

    class Half(keras.layers.Layer):
        def build(self, shape):
            self.unused = self.add_weight(name="unused", shape=(1,))

        def call(self, x):
            return x * stray

    with pytest.warns(UserWarning) as caught:
        build(lambda: line(keras, Half()))
    text = " ".join(str(warning.message) for warning in caught)
    assert "unused" in text and "stray" in text
    assert {each.filename for each in caught if each.category is UserWarning} == {study.__file__}

    def model_fn():
        nonlocal stray
        stray = tf.Variable(1.0, name="stray")
        return line(keras, Half())

    with pytest.raises(fedexec.ArgumentError, match="stray.*neither trained nor saved"):
        build(model_fn)


def test_the_other_versions_own_losses_and_metrics_work_and_subclasses_are_refused(keras):
    other = keras_3 if keras is tf.keras else tf.keras
    result = evaluate(
        lambda: line(keras),
        THIRDS,
        loss=other.losses.Huber(delta=0.1),
        metrics_fn=lambda: [
            other.metrics.MeanAbsoluteError("off"),
            other.losses.mean_squared_error,
        ],
    )
    error = np.abs(0.2 * X.sum(1, keepdims=True) - Y)
    huber = np.where(error < 0.1, error**2 / 2, 0.1 * (error - 0.05)).mean()
    actual = [result[name] for name in ("loss", "off", "mean_squared_error")]
    assert_close(actual, [huber, error.mean(), np.mean(error**2)])
    with pytest.raises(fedexec.ArgumentError, match=r"F1 is from Keras \d, but the model is from"):
        build(lambda: line(keras), metrics_fn=lambda: f1(other, keeps_sums=True))


def test_another_backend_is_refused(monkeypatch):
    model = line(keras_3)
    monkeypatch.setattr(keras_3.backend, "backend", lambda: "jax")
    with pytest.raises(fedexec.ArgumentError, match="jax backend.*KERAS_BACKEND=tensorflow"):
        build(lambda: model)


@pytest.mark.parametrize("loss", ["mse", None])
def test_a_models_own_compute_loss_is_used_as_in_fit(keras, loss):
    class Penalised(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.size = line(keras), keras.metrics.Mean(name="size")

        def call(self, x):
            return self.body(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            self.size.update_state(y_pred)
            own = tf.reduce_mean(tf.abs(y_pred - x[:, :1]))
            return own + (super().compute_loss(x, y, y_pred, sample_weight) if loss else 0)

    def model_fn():
        model = Penalised()
        model(X)
        return model

    ours, theirs = round_and_fit(
        build(model_fn, loss=loss), model_fn, ROWS, keras.optimizers.SGD(0.01), loss=loss
    )
    assert ours["size"] == pytest.approx(theirs["size"], abs=1e-5)
    predicted = 0.2 * X.sum(1, keepdims=True)
    expected = np.mean(np.abs(predicted - X[:, :1]) + bool(loss) * (predicted - Y) ** 2)
    assert evaluate(model_fn, THIRDS, loss=loss)["loss"] == pytest.approx(expected, rel=1e-5)


def test_keras_own_distiller_trains_as_in_fit():
    def model_fn():
        teacher, student = (
            keras_3.Sequential([keras_3.Input([3]), keras_3.layers.Dense(2, name="out")])
            for _ in range(2)
        )
        model = keras_3.distillation.Distiller(
            teacher, student, keras_3.distillation.LogitsDistillation()
        )
        model(X)
        return model

    examples = slices((X, np.hstack([Y, -Y])))
    round_and_fit(build(model_fn, examples), model_fn, examples, keras_3.optimizers.SGD(0.01))


def test_what_a_models_own_compile_would_set_is_asked_for(keras):
    class Late(keras.Sequential):
        def compile(self, factor):
            self.factor = factor

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return self.factor * y_pred

    with pytest.raises(fedexec.ArgumentError, match="own compile is not called(?s:.*)factor"):
        build(lambda: Late([keras.Input([3]), line(keras)]))


def test_adapted_tf_idf_and_bins_train_as_in_fit(keras):
    def model_fn():
        bins = keras.layers.Discretization(num_bins=4)
        bins.adapt(X)
        counts = keras.layers.IntegerLookup(output_mode="tf_idf")
        counts.adapt(np.array([[0, 1, 2], [1, 2, 3]]))
        return line(keras, bins, counts)

    round_and_fit(build(model_fn), model_fn, ROWS, keras.optimizers.SGD(0.01))


def test_a_layer_of_ones_own_that_caches_its_weights_is_refused(keras):
    class Cached(keras.layers.Dense):
        def finalize_state(self):
            self.copy = self.kernel.numpy()

    with pytest.raises(fedexec.ArgumentError, match="keeps a copy of its weights"):
        build(lambda: line(keras, Cached(2)))


def test_what_keras_names_has_one_name_in_every_builder(keras):
    def model_fn():
        x = keras.Input([3])
        return keras.Model(x, [keras.layers.Dense(1, "sigmoid")(x) for _ in range(2)])

    def metrics_fn():
        m = keras.metrics
        return [[m.AUC(), m.AUC(curve="PR"), m.Recall()], [m.Precision(name="precision_5")]]

    spec = (tf.TensorSpec([3]), (tf.TensorSpec([1]),) * 2)
    task = {"data": spec, "loss": ["mse", "mae"], "metrics_fn": metrics_fn}
    trained = study.build(model_fn, **task).next.type_signature.result.metrics.member
    evaluated = study.build_evaluation(model_fn, **task).type_signature.result.member
    names = {"loss", "num_examples", "dense_loss", "dense_1_loss", "dense_1_precision_5"}
    names |= {"dense_auc", "dense_auc_1", "dense_recall"}
    assert set(tff.structure.name_list(evaluated)) == names
    assert names < set(tff.structure.name_list(trained))


def test_a_metric_that_keeps_a_matrix_needs_no_reset_state(keras):
    class Gram(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="gram")
            self.sums = self.add_weight(name="sums", shape=(2, 2), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            both = tf.concat([y_true, y_pred], axis=1)
            self.sums.assign_add(tf.transpose(both) @ both)

        def result(self):
            return self.sums + 0

    both = np.hstack([Y, 0.2 * X.sum(1, keepdims=True)])
    result = evaluate(lambda: line(keras), THIRDS, metrics_fn=lambda: [Gram()])
    np.testing.assert_allclose(result["gram"], both.T @ both, rtol=1e-5)
