"""`build_fed_avg`'s arithmetic, against NumPy, on two workers with clients of unequal size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.learning import study
from tests.learning.study import CLIENTS, LINEAR, assert_close, assert_identical, trainable

pytestmark = pytest.mark.usefixtures("federation")

SETTINGS = {
    "batch_size": tf.int32,
    "epochs": tf.int64,
    "learning_rate": tf.float32,
    "weight": tf.float32,
}


def settings(batch_size=4, epochs=1, learning_rate=0.3, weight=1.0):
    return {
        "weight": weight,
        "epochs": epochs,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
    }


@pytest.fixture(scope="module")
def adjustable():
    return study.build(shuffle=False, metadata_spec=SETTINGS)


@pytest.fixture(scope="module")
def tuned():
    return study.build(
        lambda: study.linear_model(keras),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics_fn=lambda: [keras.metrics.SparseCategoricalAccuracy("accuracy")],
        shuffle=False,
        batch_size=5,
        epochs=3,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.3),
        server_optimizer=tff.learning.optimizers.build_sgdm(0.5, momentum=0.9),
    )


@pytest.mark.parametrize(
    ("name", "options"), [("plain", {}), ("stock", {"batch_size": 5, "learning_rate": 0.3})]
)
def test_rounds_match_numpy(request, name, options):
    process = request.getfixturevalue(name)
    state, expected = process.initialize(), LINEAR
    for clients in (CLIENTS, CLIENTS[:3], ["bo", "di", "bo"], CLIENTS):
        state, _ = process.next(state, clients)
        expected = study.fed_avg(expected, clients, **options)
        assert_close(trainable(process, state), expected)
    assert np.abs(expected[0] - LINEAR[0]).max() > 5e-4


@pytest.mark.parametrize("name", ["plain", "stock"])
def test_a_warm_round_takes_one_trip_and_sends_the_weights_once(request, federation, name):
    process = request.getfixturevalue(name)
    state, _ = process.next(process.initialize(), CLIENTS)
    process.next(state, CLIENTS)

    size = sum(weight.nbytes for weight in LINEAR)
    assert set(federation.last_call.workers) == {"north", "south"}
    for worker in federation.last_call.workers.values():
        assert (worker.round_trips, worker.clients) == (1, 3)
        assert size <= worker.bytes_sent < 1.5 * size
        assert size <= worker.bytes_received < 1.5 * size


def test_epochs_and_both_optimizers_match_numpy_and_examples_count_once(tuned):
    state, expected, velocity = tuned.initialize(), LINEAR, [0, 0]
    for _ in range(3):
        state, metrics = tuned.next(state, CLIENTS)
        models, seen = zip(*(study.descend(expected, c, 5, 3, 0.3) for c in CLIENTS))
        mean = study.average(models, study.sizes(CLIENTS))
        velocity = [0.9 * v + (old - new) for v, old, new in zip(velocity, expected, mean)]
        expected = [old - 0.5 * v for old, v in zip(expected, velocity)]

        assert_close(trainable(tuned, state), expected)
        assert metrics["loss"] == pytest.approx(np.concatenate(seen).mean(), abs=1e-5)
        assert metrics["num_examples"] == sum(study.sizes(CLIENTS))
    names = {"loss", "num_examples", "empty_clients", "non_finite_clients", "aggregator"}
    assert set(metrics) == names | {"accuracy"}


def test_empty_clients_and_non_finite_updates_weigh_nothing(tuned):
    start = tuned.initialize()
    expected, clean = tuned.next(start, ["ada", "di"])
    with pytest.warns(RuntimeWarning) as caught:
        actual, metrics = tuned.next(start, ["empty", "ada", "wild", "empty", "di"])

    non_finite, empty = (str(w.message) for w in caught if w.category is RuntimeWarning)
    assert non_finite.startswith("1 client counts for nothing") and "infinity" in non_finite
    assert empty.startswith("2 clients count for nothing") and "lack of examples" in empty
    assert_identical(actual, expected)
    assert metrics == {**clean, "empty_clients": 2, "non_finite_clients": 1}


@pytest.mark.parametrize("clients", [[], ["empty"], ["wild", "empty"]])
def test_when_nothing_weighs_anything_not_even_momentum_moves_the_model(tuned, clients):
    before, _ = tuned.next(tuned.initialize(), CLIENTS)
    with pytest.warns(RuntimeWarning, match="learnt nothing: no client counted"):
        after, metrics = tuned.next(before, clients)

    assert_identical(trainable(tuned, after), trainable(tuned, before))
    assert (metrics["num_examples"], after.round) == (0, 2)


def test_metadata_overrides_each_setting_by_client_and_round(adjustable):
    state, expected = adjustable.initialize(), LINEAR
    for given in (
        [settings(2, 1, 0.1, 5), settings(10**9, 3, 0.5, 0.25), settings(7, 2, 0.2, 1)],
        [settings(3, 2, 0.4, 0), settings(1, 1, 0.05, 2), settings(5, 1, 0.0, 1)],
    ):
        names = ["ada", "eve", "ada"]
        state, _ = adjustable.next(state, zip(names, given))
        shares = [entry.pop("weight") for entry in given]
        models = [study.descend(expected, name, **entry)[0] for name, entry in zip(names, given)]
        expected = study.average(models, shares)
        assert_close(trainable(adjustable, state), expected)


@pytest.mark.parametrize("idle", [{"weight": 0.0}, {"learning_rate": 0.0}])
def test_a_round_that_changes_no_weight_draws_a_warning(adjustable, idle):
    with pytest.warns(RuntimeWarning, match="learnt nothing: no shared weight changed"):
        adjustable.next(adjustable.initialize(), [("ada", settings(**idle))])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_round_can_be_part_of_another_computation(plain):
    @tff.federated_computation(*plain.next.type_signature.parameter)
    def twice(state, clients):
        return plain.next(plain.next(state, clients).state, clients).state

    expected = study.fed_avg(study.fed_avg(LINEAR, CLIENTS), CLIENTS)
    assert_close(trainable(plain, twice(plain.initialize(), CLIENTS)), expected)


def test_a_client_with_metadata_is_a_pair(adjustable):
    assert str(adjustable.next.type_signature.parameter[1]) == (
        "{<str,<batch_size=int32,epochs=int64,learning_rate=float32,weight=float32>>}@CLIENTS"
    )


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"epochs": -1}, {"learning_rate": np.nan}, {"weight": -1.0}]
)
def test_a_setting_out_of_range_names_the_field_and_the_client(adjustable, wrong):
    with pytest.raises(fedexec.FedexecError, match=f"{next(iter(wrong))} must be") as caught:
        adjustable.next(adjustable.initialize(), [("ada", settings()), ("di", settings(**wrong))])
    assert caught.value.client_id == "di"


def test_set_model_weights_starts_a_run_from_other_weights(plain):
    doubled = [2 * weight for weight in LINEAR]
    state = plain.set_model_weights(
        plain.initialize(), tff.learning.models.ModelWeights(doubled, [])
    )
    state, _ = plain.next(state, CLIENTS)
    assert_close(trainable(plain, state), study.fed_avg(doubled, CLIENTS))


@pytest.mark.parametrize(
    ("aggregator", "shares"),
    [
        (tff.aggregators.MeanFactory(), study.sizes(CLIENTS)),
        (tff.aggregators.UnweightedMeanFactory(), None),
    ],
)
def test_an_aggregator_weights_by_examples_or_equally(aggregator, shares):
    clipping = tff.aggregators.clipping_factory(1e3, aggregator)
    process = study.build(shuffle=False, batch_size=4, aggregator=clipping)
    state, metrics = process.next(process.initialize(), [*CLIENTS, "empty", "wild"])

    expected = study.average([study.descend(LINEAR, c, 4)[0] for c in CLIENTS], shares)
    assert_close(trainable(process, state), expected, 1e-6)
    assert metrics["aggregator"]["clipping_norm"] == 1e3
    assert_identical(trainable(process, process.next(state, ["empty"]).state), state[0].trainable)
