"""Examples to learn from, against scikit-learn's preprocessing."""

import keras as keras_3
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedexec
from fedexec import ArgumentError, PolicyError
from fedexec.stats import Cohort
from tests.consent.sites import command
from tests.stats.study import CLIENTS, COLUMNS, TRIAL


def examples_of(data, clients=CLIENTS):
    gather = tff.tensorflow.computation(
        lambda client: data(client).batch(1000).get_single_element(), tf.string
    )
    ids = tff.FederatedType(np.str_, tff.CLIENTS)
    parts = tff.federated_computation(lambda each: tff.federated_map(gather, each), ids)(clients)
    return [np.concatenate(side) for side in zip(*parts)]


def test_features_are_scaled_by_the_training_side(cohort):
    features = cohort.features(["weight", "stage", "ill"], "days", holdout=0.3, seed=4)
    assert features.names == ["weight", "stage=I", "stage=II", "stage=III", "stage=IV", "ill"]
    (x, y), (test_x, test_y) = examples_of(features.train), examples_of(features.test)
    # Each person's days are their own, so they show who is on which side.
    held_out = TRIAL.days.astype(np.float32).isin(test_y)
    assert y.tolist() == TRIAL.days[~held_out].astype(np.float32).tolist()
    assert held_out.mean() == pytest.approx(0.3, abs=0.06)
    numbers = TRIAL[["weight", "ill"]].astype(float)
    scaler = make_pipeline(SimpleImputer(), StandardScaler()).fit(numbers[~held_out])
    scaled = scaler.transform(numbers)
    one_hot = [TRIAL.stage == level for level in ("I", "II", "III", "IV")]
    expected = np.column_stack([scaled[:, 0], *one_hot, scaled[:, 1]])
    np.testing.assert_allclose(x, expected[~held_out], atol=1e-6)
    np.testing.assert_allclose(test_x, expected[held_out], atol=1e-6)
    np.testing.assert_allclose(features.transform(TRIAL), expected, atol=1e-6)
    of_weight = scaler[1].mean_[0], scaler[1].scale_[0]
    assert features.scaling.loc["weight"].tolist() == pytest.approx(of_weight)
    with pytest.raises(ArgumentError, match="stage has no level 'V'"):
        features.transform(TRIAL.assign(stage="V"))


@pytest.mark.parametrize("keras", [tf.keras, keras_3], ids=["keras2", "keras3"])
def test_a_delivered_model_takes_a_sites_own_values(cohort, federation, sites, keras):
    def model_fn():
        layers = [keras.layers.Dense(3, "relu", name="own"), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input([4]), *layers])

    features, learning = cohort.features(["weight / 2", "sex", "seen"], "ill"), fedexec.learning
    process = learning.build_fed_avg(model_fn, data=features.train, loss="mse")
    with pytest.raises(ArgumentError, match="features=features"):
        federation.propose([cohort, process, learning.deliver(model_fn, name="m")], title="T")
    delivery = learning.deliver(model_fn, name="m", features=features)
    proposal = federation.propose([cohort, process, delivery], title="T")
    sites[0].rule(approved=[])
    assert not command("review", "approve", proposal.id, "--state-dir", sites[0].state).code

    weights = learning.train(process, CLIENTS, rounds=1).weights
    learning.deliver(model_fn, weights, ["ada"], name="m", features=features)
    delivered = keras.models.load_model(sites[0].state / "models/m/ada.keras")
    own = pd.get_dummies(TRIAL[["sex"]], prefix_sep="=", dtype=float)
    own["weight %2F 2"] = TRIAL.weight / 2
    own["seen"] = (TRIAL.seen - pd.Timestamp(0)).dt.days
    assert set(delivered.input) == set(own)
    found = delivered.predict({name: own[name].to_numpy(float) for name in own}, verbose=0)
    expected = learning.to_keras(model_fn, weights)(features.transform(TRIAL))
    np.testing.assert_allclose(found, expected, atol=1e-5)

    sites[0].rule()
    process = learning.build_fed_avg(
        model_fn, data=features.train, loss="mse", local_layers=["own"]
    )
    weights = learning.train(process, CLIENTS, rounds=1).weights
    learning.deliver(model_fn, weights, ["ada"], name="scaled", features=features)
    learning.deliver(model_fn, weights, ["ada"], name="bare")
    scaled, bare = (
        keras.models.load_model(sites[0].state / "models" / name / "ada.keras").get_weights()
        for name in ("scaled", "bare")
    )
    np.testing.assert_equal(scaled, bare)


def test_a_category_is_a_label_by_position_and_dates_are_days(cohort):
    features = cohort.features(["seen"], "stage")
    (x, y), (_, test_y) = examples_of(features.train), examples_of(features.test)
    assert y.dtype == np.int32
    assert np.bincount([*y, *test_y]).tolist() == TRIAL.stage.value_counts().sort_index().tolist()
    as_text = features.transform(TRIAL.astype({"seen": str}))
    assert np.array_equal(as_text, features.transform(TRIAL))
    assert np.isin(x, as_text).all()


def test_a_level_may_be_written_as_a_float(federation, sites):
    for site in sites:
        site.declare({**COLUMNS, "centre": {"type": "category", "levels": ["1", "2", "3"]}})
    features = Cohort(CLIENTS, where="centre in [1, 2, 3]").features(["centre"], "ill")
    found = features.transform(pd.DataFrame({"centre": [2.0, None]}))
    assert found.tolist() == [[0, 1, 0], [0, 0, 0]]


def test_reading_features_needs_approval_and_counts_people(cohort, sites):
    sites[0].rule(statistics=["features"], approved=[])
    features = cohort.features(["age"], "ill")
    with pytest.raises(PolicyError, match="rule approved"):
        examples_of(features.train)
    sites[0].rule(min_people=30)
    assert len(examples_of(features.train, ["bo"])[0]) > 30
    with pytest.raises(PolicyError, match="rule min_people"):
        examples_of(features.test, ["bo"])


@pytest.mark.parametrize("person", ["row", "id"])
def test_one_seed_gives_one_holdout(federation, sites, person):
    for site in sites:
        site.declare(person=person)
    features = Cohort(CLIENTS, where="age > 30").features(["age"], "days", holdout=0.3, seed=5)
    spec, columns = (tf.TensorSpec([]),) * 2, ("age", "days")
    held_out = fedexec.client_dataset(spec, columns=columns, holdout=0.3, seed=5, split="test")
    ages, days = examples_of(held_out)
    assert examples_of(features.test)[1].tolist() == days[ages > 30].tolist()


def test_a_label_may_be_that_a_value_is_missing(cohort):
    features = cohort.features(["age"], "weight is None")
    labels = np.concatenate([examples_of(side)[1] for side in (features.train, features.test)])
    assert (len(labels), labels.sum()) == (len(TRIAL), TRIAL.weight.isna().sum())
