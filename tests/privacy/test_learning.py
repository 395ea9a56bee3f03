import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import Privacy
from fedexec.learning import build_evaluation, build_fed_avg, train
from fedexec.policy.ledger import Ledger
from tests.privacy.site import AMPLE, WARDS, ward_rows

PEOPLE = [(rows[["a", "b"]].values, rows.y.values) for _, rows in ward_rows().groupby("who")]
START = np.array([0.5, -0.25])
KERASES = pytest.mark.parametrize("keras", [tf.keras, keras_3], ids=["tf.keras", "keras"])


def data():
    spec = (tf.TensorSpec([2]), tf.TensorSpec([1]))
    return fedexec.client_dataset(spec, columns=(["a", "b"], "y"))


def logistic(keras, *before):
    def model_fn():
        last = keras.layers.Dense(1, "sigmoid", use_bias=False, name="last")
        model = keras.Sequential([keras.Input([2]), *(layer() for layer in before), last])
        last.set_weights([START[:, None]])
        return model

    return {"model_fn": model_fn, "data": data(), "loss": "binary_crossentropy"}


def chance(x, weights=START):
    return 1 / (1 + np.exp(-x @ weights))


def loss(x, y):
    return -np.mean(np.log(np.where(y, chance(x), 1 - chance(x))))


def accuracy():
    return np.mean([np.mean((chance(x) > 0.5) == y) for x, y in PEOPLE])


@KERASES
def test_a_round_is_dp_fedavg_over_people(site, keras):
    process = build_fed_avg(
        **logistic(keras),
        metrics_fn=lambda: [keras.metrics.BinaryAccuracy()],
        client_optimizer=tff.learning.optimizers.build_sgdm(1.0),
        privacy=Privacy(0.3, 0),
    )
    state, metrics = process.next(process.initialize(), WARDS)
    updates = [x.T @ (chance(x) - y) / len(y) for x, y in PEOPLE]
    step = np.mean([u / max(1, np.linalg.norm(u) / 0.3) for u in updates], axis=0)
    np.testing.assert_allclose(state.global_model_weights.trainable[0][:, 0], START - step, 1e-4)
    wanted = {
        "loss": np.mean([loss(*person) for person in PEOPLE]),
        "num_people": len(PEOPLE),
        "binary_accuracy": accuracy(),
        "capped_people": 0,
    }
    assert metrics == pytest.approx(wanted, 1e-4)


@KERASES
def test_an_evaluation_weighs_people_the_same_and_says_when_it_caps(site, keras):
    options = logistic(keras)
    evaluation = build_evaluation(
        **options,
        metrics_fn=lambda: [keras.metrics.BinaryAccuracy(), keras.metrics.Recall(name="recall")],
        per_site=True,
        privacy=Privacy(0.7, 0),
    )
    weights = tff.learning.models.ModelWeights([START[:, None].astype("float32")], [])
    with pytest.warns(RuntimeWarning, match="above 0.7"):
        metrics = evaluation(weights, WARDS)
    losses = np.array([loss(*person) for person in PEOPLE])
    found = sum(np.mean((chance(x) > 0.5) & (y == 1)) for x, y in PEOPLE)
    wanted = {
        "loss": np.minimum(losses, 0.7).mean(),
        "num_people": len(PEOPLE),
        "binary_accuracy": accuracy(),
        "recall": found / sum(y.mean() for _, y in PEOPLE),
        "capped_people": (losses > 0.7007).sum(),
    }
    assert metrics.pop("sites")["site"] == pytest.approx(wanted, 1e-4)
    assert metrics == pytest.approx(wanted, 1e-4)


@pytest.mark.filterwarnings("ignore:Too few people")
@KERASES
@pytest.mark.slow
def test_a_spent_budget_ends_training_and_loses_nothing(site, tmp_path, keras):
    privacy, frozen = Privacy(1, 2, 0.5), lambda: keras.layers.BatchNormalization(trainable=False)
    process = build_fed_avg(
        **logistic(
            keras, frozen, keras.layers.LayerNormalization, lambda: keras.layers.Dropout(0.1)
        ),
        epochs=2,
        proximal_strength=0.1,
        privacy=privacy,
    )
    site.rule(budget=AMPLE)
    failures = site.worker.process.output.count("count as zero")
    train(process, WARDS, rounds=2, checkpoint_dir=tmp_path)
    assert site.worker.process.output.count("count as zero") == failures
    spending = Ledger(site.state).read()
    site.rule(budget={**AMPLE, "epsilon": spending.after(spending.latest).spent_of(1, 1e-6)})
    with pytest.raises(fedexec.PolicyError, match="has spent epsilon") as raised:
        train(process, WARDS, rounds=9, checkpoint_dir=tmp_path)
    assert raised.value.history.state.round == 3
    assert train(process, WARDS, rounds=3, checkpoint_dir=tmp_path).state.round == 3
    assert Ledger(site.state).read().sums == spending.sums + 1

    def evaluate(weights):
        site.rule(budget={**AMPLE, "epsilon": 0})
        return fedexec.stats.Cohort(WARDS).histogram("a", [0, 1], privacy=privacy)

    site.rule(budget=AMPLE)
    with pytest.raises(fedexec.PolicyError, match="has spent epsilon"):
        train(process, WARDS, rounds=9, checkpoint_dir=tmp_path, evaluate=evaluate)
    assert train(process, WARDS, rounds=4, checkpoint_dir=tmp_path).state.round == 4


def noisy(examples, metadata):
    return examples.map(
        lambda x, y: (x + tf.raw_ops.RandomStandardNormal(shape=[2], dtype=x.dtype), y)
    )


@pytest.mark.filterwarnings("ignore:seed does not reach")
@pytest.mark.parametrize(
    "build, options, named",
    [
        (build_fed_avg, {"aggregator": tff.learning.secure_aggregator()}, "aggregator cannot"),
        (build_fed_avg, {"local_layers": ["last"]}, "local_layers cannot"),
        (build_fed_avg, {"metadata_spec": {"epochs": tf.int32}}, "metadata_spec cannot"),
        (build_fed_avg, {"data": (tf.TensorSpec([2]), tf.TensorSpec([1]))}, "client_dataset"),
        (build_fed_avg, {"privacy": 1.0}, "must be a fedexec.Privacy"),
        (build_fed_avg, {"preprocess": noisy}, "RandomStandardNormal"),
        (build_fed_avg, logistic(tf.keras, tf.keras.layers.BatchNormalization), "BatchNormal"),
        (build_evaluation, {"per_client": True}, "per_client cannot"),
        (build_evaluation, {"local_layers": ["last"]}, "local_layers cannot"),
    ],
)
def test_what_cannot_be_private_is_refused_at_once(build, options, named):
    with pytest.raises(fedexec.ArgumentError, match=named):
        build(**{**logistic(tf.keras), "privacy": Privacy(1, 1), **options})


@pytest.mark.filterwarnings("ignore:Too few people")
def test_a_round_in_which_nobody_counts_has_no_loss(site):
    def diverging(examples, metadata):
        return examples.map(lambda x, y: (x * np.nan * tf.random.normal([2]), y))

    process = build_fed_avg(**logistic(keras_3), preprocess=diverging, privacy=Privacy(1, 0))
    metrics = process.next(process.initialize(), WARDS).metrics
    assert np.isnan(metrics["loss"]) and metrics["num_people"] == 0
