"""`build_evaluation` and `to_keras`."""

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
        metrics_fn=lambda: [tf.keras.metrics.SparseCategoricalAccuracy("accuracy")],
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


def test_a_stock_processs_weights_can_be_evaluated(federation, by_client, stock):
    result = by_client(stock.get_model_weights(stock.initialize()), ["bo"])
    assert result["loss"] == pytest.approx(study.losses(LINEAR, *DATA["bo"]).mean(), abs=1e-5)


def test_the_auc_is_that_of_all_the_examples_together(federation):
    def model_fn():
        layers = tf.keras.layers
        return tf.keras.Sequential([layers.Input([1]), layers.Dropout(0.9), layers.Dense(1)])

    def shift(examples, metadata):
        return examples.map(lambda x, y: (x + metadata["shift"], y))

    # Each client is ranked perfectly by itself, so a mean of their AUCs would be 1.
    scores, labels = np.float32([[0.11], [0.21], [0.31], [0.41]]), np.float32([0, 0, 1, 1])
    dataset = tf.data.Dataset.from_tensor_slices((scores, labels))
    evaluation = study.build_evaluation(
        model_fn,
        data=dataset.element_spec,
        loss="binary_crossentropy",
        metrics_fn=lambda: [tf.keras.metrics.AUC(name="auc")],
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


def test_to_keras_needs_no_context_and_gives_a_plain_model():
    with tff.framework.get_context_stack().install(NoContext()):
        model = fedexec.learning.to_keras(study.linear_model, WEIGHTS)
    assert type(model) is tf.keras.Sequential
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
