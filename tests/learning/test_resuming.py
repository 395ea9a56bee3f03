"""Which study a checkpoint is taken for, and what a failed evaluation cannot take away."""

import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import train
from fedexec.learning.loop import identity
from tests.learning import study
from tests.learning.study import assert_close

pytestmark = pytest.mark.usefixtures("federation")

# Written by fedexec 0.2, after two rounds of `plain` with PAIR. Never write it anew.
KEPT = Path(__file__).parent / "format_3_fed_avg"
PAIR = ["ada", "di"]
SGD = tff.learning.optimizers.build_sgdm
FIRST = study.fed_avg(study.LINEAR, PAIR)
SECOND = study.fed_avg(FIRST, PAIR)


def relabelled(examples, metadata):
    return examples.map(lambda row: (row["x"], 3 - row["y"]))


def other_start():
    model = study.linear_model()
    model.set_weights([2 * weight for weight in study.LINEAR])
    return model


@pytest.fixture(scope="module")
def private():
    return study.build(shuffle=False, privacy=fedexec.Privacy(1, 1))


@pytest.fixture
def run(tmp_path):
    return lambda process, rounds, clients=PAIR, **options: train(
        process, clients, rounds=rounds, checkpoint_dir=tmp_path, **options
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": relabelled}, "another program"),
        ({"data": fedexec.client_dataset(study.EXAMPLE, holdout=0.5)}, "another program"),
        ({"privacy": fedexec.Privacy(1, 1)}, "another program"),
        ({"server_optimizer": SGD(0.5)}, "would be ignored"),
        ({"model_fn": other_start}, "would be ignored"),
        ({"seed": 1}, "another study.*seed=0 and not 1"),
    ],
)
def test_another_program_is_refused_and_the_run_stays_whole(run, plain, options, message):
    run(plain, 1)
    other = study.build(shuffle=False, **options)
    for rounds in (1, 2):
        with pytest.raises(fedexec.ArgumentError, match=message) as refusal:
            run(other, rounds)
        assert_close(refusal.value.history.weights.trainable, FIRST)
    assert_close(run(plain, 2).weights.trainable, SECOND)


def test_a_program_whose_first_round_failed_can_be_corrected(run, plain):
    mistyped = fedexec.client_dataset(study.EXAMPLE, columns={"y": "lable"})
    with pytest.raises(fedexec.DataError):
        run(study.build(data=mistyped), 1)
    assert_close(run(plain, 1).weights.trainable, FIRST)


def test_a_state_that_was_saved_without_a_round_is_kept(run, tally):
    run(tally, 0, [1], state=train(tally, [5], rounds=1).state)
    assert run(tally, 1, [1]).weights == 6


def test_the_runs_own_state_lets_it_go_on_under_other_initial_weights(run, plain):
    state, other = run(plain, 1).state, study.build(other_start, shuffle=False)
    assert_close(run(other, 2, state=state).weights.trainable, SECOND)


def test_a_changed_setting_holds_for_further_rounds_and_never_for_a_finished_run(run, plain):
    run(plain, 1)
    faster = study.build(shuffle=False, client_optimizer=SGD(0.3))
    with pytest.raises(fedexec.ArgumentError, match="has finished.*learning rate"):
        run(faster, 1)
    with pytest.warns(UserWarning, match="learning rate. It goes on with the new"):
        run(faster, 2)
    expected = study.fed_avg(FIRST, PAIR, learning_rate=0.3)
    assert_close(run(faster, 2).weights.trainable, expected)
    with pytest.warns(UserWarning, match="other clients"):
        history = run(faster, 3, ["bo"])
    assert_close(history.weights.trainable, study.fed_avg(expected, ["bo"], learning_rate=0.3))


@pytest.fixture(scope="module")
def with_rates():
    return study.build(metadata_spec={"learning_rate": tf.float32})


@pytest.mark.parametrize("given_as", [list, lambda pairs: lambda number: pairs])
def test_a_finished_run_is_not_returned_for_other_metadata(run, with_rates, given_as):
    def at(rate):
        return run(with_rates, 1, given_as([(c, {"learning_rate": rate}) for c in PAIR]))

    study.assert_identical(at(0.1).weights, at(0.1).weights)
    with pytest.raises(fedexec.ArgumentError, match="has finished.*other metadata"):
        at(0.2)


def test_a_finished_run_is_not_returned_for_another_schedule(run, tally):
    def warming_up(first):
        return run(tally, 3, lambda number: [first if number == 1 else 9]).weights

    assert warming_up(1) == warming_up(1) == 19
    with pytest.raises(fedexec.ArgumentError, match="has finished.*other metadata"):
        warming_up(2)


def test_an_id_as_bytes_is_the_same_client(run, plain):
    run(plain, 1)
    assert_close(run(plain, 1, [each.encode() for each in PAIR]).weights.trainable, FIRST)


def test_a_run_goes_on_when_its_model_draws_weights_by_chance(run):
    chance = np.random.RandomState(0)

    def drawn():
        model = study.linear_model()
        model.set_weights([0.1 * chance.randn(*weight.shape) for weight in study.LINEAR])
        return model

    first = run(study.build(drawn, shuffle=False), 1).weights.trainable
    with pytest.raises(fedexec.ArgumentError, match="would be ignored"):
        run(study.build(drawn, shuffle=False, server_optimizer=SGD(0.5)), 2)
    again = study.build(drawn, shuffle=False)
    with pytest.raises(fedexec.ArgumentError, match="has finished.*other weights"):
        run(again, 1)
    with pytest.warns(UserWarning, match="goes on from its own latest state"):
        assert_close(run(again, 2).weights.trainable, study.fed_avg(first, PAIR))


def test_values_of_another_evaluation_are_neither_returned_nor_compared(run, plain):
    def on(clients, **options):
        evaluation = study.build_evaluation(**options)
        return {"evaluate": lambda weights: evaluation(weights, clients), "monitor": "eval/loss"}

    with pytest.raises(fedexec.FedexecError, match="nobody"):
        run(plain, 1, **on(["nobody"]))
    first = run(plain, 1, **on(["bo"]))
    assert run(plain, 1, **on(["bo"])).to_dataframe().equals(first.to_dataframe())
    for other in (on(["eve"]), on(["bo"], preprocess=relabelled)):
        with pytest.raises(fedexec.ArgumentError, match="has finished.*another evaluation"):
            run(plain, 1, evaluate=other["evaluate"], monitor="loss")
        with pytest.raises(fedexec.ArgumentError, match="eval/loss may not be comparable"):
            run(plain, 2, **other)
    with pytest.warns(UserWarning, match="another evaluation"):
        assert_close(run(plain, 2, state=first.state, **other).weights.trainable, SECOND)


def test_a_finished_run_is_not_returned_for_a_patience_that_would_have_stopped_it(run, tally):
    options = {"clients": [1], "monitor": "loss", "mode": "max"}
    run(tally, 4, **options)
    assert run(tally, 4, patience=3, **options).weights == 4
    with pytest.raises(fedexec.ArgumentError, match="would have stopped after round 3"):
        run(tally, 4, patience=2, **options)


def test_datasets_are_told_apart_by_their_examples():
    def digest(labels):
        examples = tf.data.Dataset.from_tensor_slices((np.eye(2), labels))
        return identity.of_clients([examples.shuffle(2).map(lambda x, y: (x + 1, y))], None)

    assert digest([0, 1]) == digest([0, 1]) != digest([1, 0])


@pytest.mark.parametrize(
    "change", [{"clients": [2]}, {"clients_per_round": 1}, {"state": {"total": 7}}]
)
def test_a_run_that_stopped_early_has_finished_too(run, tally, change):
    options = {"clients": [1], "monitor": "loss", "mode": "max", "patience": 1}
    if "state" in change:
        change = {"state": {**tally.initialize(), **change["state"]}}
    assert run(tally, 9, **options).weights == run(tally, 9, **options).weights == 2
    with pytest.raises(fedexec.ArgumentError, match="has finished"):
        run(tally, 9, **{**options, **change})


def test_a_function_that_draws_by_chance_gets_its_finished_run_back(run, tally):
    coin = random.Random(0)
    totals = {run(tally, 1, lambda _: [coin.randrange(2)]).weights for _ in range(5)}
    assert len(totals) == 1


def test_the_same_stock_program_is_the_same_study_whatever_weights_it_draws():
    def described():
        def model_fn():
            layers, spec = tf.keras.layers, (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))
            model = tf.keras.Sequential([layers.Input([2]), layers.Dropout(0.1), layers.Dense(1)])
            return tff.learning.models.from_keras_model(model, tf.keras.losses.Huber(), spec)

        return identity.describe(tff.learning.algorithms.build_weighted_fed_avg(model_fn, SGD()))

    assert described() == described()


def test_a_run_of_format_3_is_known_by_its_program(run, plain, private, tmp_path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    other = study.build(shuffle=False, preprocess=relabelled)
    for rounds in (2, 3):
        with pytest.raises(fedexec.ArgumentError, match="program or settings differ"):
            run(other, rounds)
    with pytest.raises(fedexec.ArgumentError, match="would be ignored"):
        run(study.build(other_start, shuffle=False), 2)
    with pytest.raises(fedexec.ArgumentError, match="trained without privacy"):
        run(private, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_close(run(plain, 2).weights.trainable, SECOND)
        assert_close(run(plain, 3).weights.trainable, study.fed_avg(SECOND, PAIR))


def test_only_programs_that_had_other_graphs_in_format_3_escape_its_digest(with_rates):
    def noisy(examples, metadata):
        return examples.map(lambda row: (row["x"] + tf.random.normal([]), row["y"]))

    with_dropout = study.build(lambda: study.personal_model(dropout=0.1))
    # As fedexec 0.2 stores them.
    assert identity.describe(with_rates)["next"].startswith("29ac96289c42173b")
    assert identity.describe(with_dropout)["next"].startswith("7063810be62fb4b7")
    assert identity.describe(study.build(preprocess=noisy))["next"] is None


def test_after_an_upgrade_other_graphs_go_on_only_if_asked_to(run, plain, private, monkeypatch):
    run(plain, 1)
    monkeypatch.setattr(identity, "__version__", "99")
    assert_close(run(plain, 1).weights.trainable, FIRST)
    same = study.build(shuffle=False, preprocess=lambda examples, _: examples.take(100))
    with pytest.raises(fedexec.ArgumentError, match="other versions.*state=") as refusal:
        run(same, 2)
    state = refusal.value.history.state
    with pytest.raises(fedexec.ArgumentError, match="trained without privacy"):
        run(private, 2, state=state)
    run(same, 2, state=state)
    assert_close(run(same, 2).weights.trainable, SECOND)


@pytest.mark.parametrize("failing", [2, 100])
def test_a_round_is_saved_before_its_evaluation_and_is_not_run_again(run, tally, tmp_path, failing):
    asked, options = [], {"monitor": "eval/accuracy", "evaluate_every": failing}

    def clients(number):
        asked.append(number)
        return [1]

    def fail(total):
        assert (tmp_path / f"round-{total:06}.checkpoint").exists()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        run(tally, failing + 1, clients, evaluate=fail, **options)
    assert caught.value.history.weights == failing
    for _ in range(2):
        history = run(tally, failing + 1, clients, evaluate=lambda n: {"accuracy": n}, **options)
        assert history.to_dataframe()["eval/accuracy"].dropna().tolist() == [failing]
        assert history.best_round == history.best_weights == failing
    assert asked.count(failing) == 1
