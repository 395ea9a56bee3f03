"""`build_evaluation` and `to_keras`."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.metrics import roc_auc_score

import fedexec
from tests.conftest import NoContext
from tests.learning import study
from tests.learning.study import CLIENTS, DATA, LINEAR, assert_identical

WEIGHTS = tff.learning.models.ModelWeights([3 * weight for weight in LINEAR], [])


@pytest.fixture(scope="module")
def by_client():
    return study.build_evaluation(
        lambda: study.linear_model(keras_3),
        metrics_fn=lambda: [keras_3.metrics.SparseCategoricalAccuracy("accuracy")],
        batch_size=5,
        per_client=True,
    )


def expected_metrics(clients):
    x, y = (np.concatenate(parts) for parts in zip(*(DATA[client] for client in clients)))
    right = study.probabilities(WEIGHTS.trainable, x).argmax(axis=1) == y
    loss = study.losses(WEIGHTS.trainable, x, y).mean()
    return pytest.approx({"loss": loss, "num_examples": len(y), "accuracy": right.mean()}, abs=1e-5)


def test_metrics_are_pooled_and_given_by_client_in_argument_order(federation, by_client):
    clients = [*CLIENTS, "ada"]
    result = by_client(WEIGHTS, clients)

    assert federation.last_call.round_trips == 1
    entries = result.pop("clients")
    assert dict(result) == expected_metrics(clients)
    assert [entry.pop("client_id").decode() for entry in entries] == clients
    assert [dict(entry) for entry in entries] == [expected_metrics([name]) for name in clients]


def test_an_empty_client_changes_nothing(federation, by_client):
    result = by_client(WEIGHTS, ["empty", "bo"])
    assert result.pop("clients")[0]["num_examples"] == 0
    assert dict(result) == expected_metrics(["bo"])


def test_an_evaluation_that_means_nothing_is_nan(federation, by_client):
    with pytest.warns(RuntimeWarning, match="found no examples"):
        empty = by_client(WEIGHTS, ["empty"])
    with pytest.warns(RuntimeWarning, match="loss is not finite"):
        broken = by_client(WEIGHTS._replace(trainable=[np.nan * w for w in LINEAR]), ["bo"])
    for metrics in (empty, broken, *empty["clients"], *broken["clients"]):
        assert np.isnan([metrics["loss"], metrics["accuracy"]]).all()
    assert (empty["num_examples"], broken["num_examples"]) == (0, 23)


def test_a_stock_processs_weights_can_be_evaluated(federation, by_client, stock):
    result = by_client(stock.get_model_weights(stock.initialize()), ["bo"])
    assert result["loss"] == pytest.approx(study.losses(LINEAR, *DATA["bo"]).mean(), abs=1e-5)


def test_the_auc_is_that_of_all_the_examples_together(federation):
    def model_fn():
        layers = keras_3.layers
        return keras_3.Sequential([layers.Input([1]), layers.Dropout(0.9), layers.Dense(1)])

    def shift(examples, metadata):
        return examples.map(lambda x, y: (x + metadata["shift"], y))

    # Each client is ranked perfectly by itself, so a mean of their AUCs would be 1.
    scores, labels = np.float32([[0.11], [0.21], [0.31], [0.41]]), np.float32([0, 0, 1, 1])
    dataset = tf.data.Dataset.from_tensor_slices((scores, labels))
    evaluation = study.build_evaluation(
        model_fn,
        data=dataset.element_spec,
        loss="binary_crossentropy",
        metrics_fn=lambda: [keras_3.metrics.AUC(name="auc")],
        metadata_spec={"shift": tf.float32, "batch_size": tf.int32},
        preprocess=shift,
    )
    identity = tff.learning.models.ModelWeights([np.ones([1, 1]), np.zeros([1])], [])
    metadata = [{"batch_size": 3, "shift": 0.0}, {"batch_size": 1, "shift": 0.25}]
    result = evaluation(identity, zip([dataset, dataset], metadata))

    expected = roc_auc_score([*labels, *labels], [*scores, *(scores + 0.25)])
    assert expected < 0.9
    assert result["auc"] == pytest.approx(expected, abs=1e-6)
    assert list(result) == ["loss", "num_examples", "auc"]


def test_to_keras_needs_no_context_and_gives_a_plain_model(keras):
    with tff.framework.get_context_stack().install(NoContext()):
        model = fedexec.learning.to_keras(lambda: study.linear_model(keras), WEIGHTS)
    assert type(model) is keras.Sequential
    assert_identical(model.get_weights(), WEIGHTS.trainable)


def test_to_keras_takes_a_compiled_model():
    def model_fn():
        model = study.linear_model()
        model.compile("sgd", study.LOSS)
        return model

    assert_identical(fedexec.learning.to_keras(model_fn, WEIGHTS).get_weights(), WEIGHTS.trainable)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (LINEAR, "Pass history.weights"),
        (tff.learning.models.ModelWeights(study.TWO_LAYERS, []), r"shapes \[\(512, 4\), \(4,\)\]"),
    ],
)
def test_to_keras_refuses_weights_that_do_not_fit(weights, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        fedexec.learning.to_keras(study.linear_model, weights)


def test_each_sites_auc_is_that_of_its_own_examples(federation):
    def is_first_class(example):
        return example["x"], tf.cast(tf.equal([example["y"]], 0), tf.float32)

    def first_class_model():
        first = keras_3.layers.Lambda(lambda logits: tf.nn.softmax(logits)[:, :1])
        return keras_3.Sequential(
            [keras_3.Input([study.FEATURES]), study.linear_model(keras_3), first]
        )

    evaluation = study.build_evaluation(
        first_class_model,
        loss="mse",
        loss_weights=[3.0],
        metrics_fn=lambda: [keras_3.metrics.AUC(10_000, name="auc")],
        preprocess=lambda examples, _: examples.map(is_first_class),
        per_site=True,
    )
    sites = evaluation(WEIGHTS, CLIENTS)["sites"]

    assert list(sites) == list(study.SITES)
    for site, held in study.SITES.items():
        x, y = map(np.concatenate, zip(*(DATA[client] for client in CLIENTS if client in held)))
        scores = study.probabilities(WEIGHTS.trainable, x)[:, 0]
        assert sites[site]["auc"] == pytest.approx(roc_auc_score(y == 0, scores), abs=2e-3)
        assert sites[site]["loss"] == pytest.approx(3 * np.mean((scores - (y == 0)) ** 2), abs=1e-5)


def test_without_a_loss_the_models_own_is_evaluated(federation, keras):
    def penalised():
        dense = keras.layers.Dense(study.CLASSES, kernel_regularizer=keras.regularizers.L2(0.5))
        return keras.Sequential([keras.Input([study.FEATURES]), dense])

    evaluation = study.build_evaluation(
        penalised, loss=None, preprocess=lambda examples, _: examples.map(lambda e: e["x"])
    )
    expected = 0.5 * np.sum(WEIGHTS.trainable[0] ** 2)
    assert evaluation(WEIGHTS, CLIENTS)["loss"] == pytest.approx(expected, rel=1e-5)
