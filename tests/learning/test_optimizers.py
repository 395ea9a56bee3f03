"""A Keras optimizer does at a client what it does in `fit`, and clients can keep its state."""

import functools
import shutil
from pathlib import Path

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import build_scaffold, to_keras, train
from tests.learning import study
from tests.learning.study import DATA, LINEAR, assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("federation")

KERAS = {"keras2": tf.keras, "keras3": keras_3}
IN_ORDER = {"shuffle": False, "batch_size": 8}
PAIR = ["bo", "di"]
# Written by `train(stored_process(), ["bo"], rounds=1, ...)`. Never write it anew.
KEPT = Path(__file__).parent / "kept_optimizer"


def rich_model(keras):
    """Its embedding's sparse gradients repeat rows, and a constraint acts in each step."""
    layers, x = keras.layers, keras.Input([study.FEATURES])
    tokens = layers.Lambda(lambda x: tf.cast(tf.abs(x[:, :6]) * 30, tf.int32) % 12, (6,))(x)
    parts = [layers.Flatten()(layers.Embedding(12, 2)(tokens)), layers.Dense(3, "tanh")(x)]
    pull = keras.constraints.MinMaxNorm(0.1, 0.2, rate=0.05)
    last = layers.Dense(study.CLASSES, kernel_constraint=pull)
    model = keras.Model(x, last(layers.Concatenate()(parts)))
    random = np.random.RandomState(1)
    model.set_weights([0.3 * random.randn(*weight.shape) for weight in model.weights])
    return model


def compiled(model, optimizer, keras=keras_3):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)
    return model


def fit(model, client="bo", epochs=1):
    model.fit(*DATA[client], epochs=epochs, verbose=0, **IN_ORDER)
    return model.get_weights()


def keeping(model_fn, optimizer, **options):
    options = {**IN_ORDER, "keep_optimizer_state": True, **options}
    return study.build(model_fn, client_optimizer=optimizer, **options)


def assert_like_fit(keras, make_optimizer):
    model_fn = functools.partial(rich_model, keras)
    weights = train(keeping(model_fn, make_optimizer()), ["bo"], rounds=2).weights
    expected = fit(compiled(model_fn(), make_optimizer(), keras), epochs=2)
    assert_close(to_keras(model_fn, weights).get_weights(), expected)


def test_three_rounds_of_adamw_are_three_epochs_of_fit_also_through_a_resume(keras, tmp_path):
    rates = keras.optimizers.schedules.CosineDecay(0.002, 8, warmup_target=0.02, warmup_steps=2)
    optimizer = keras.optimizers.AdamW(rates, weight_decay=0.5, global_clipnorm=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model_fn = functools.partial(rich_model, keras)

    train(keeping(model_fn, optimizer), ["bo"], rounds=2, checkpoint_dir=tmp_path)
    process = keeping(model_fn, optimizer)
    resumed = train(process, ["bo"], rounds=3, checkpoint_dir=tmp_path).weights

    assert_identical(resumed, train(process, ["bo"], rounds=3).weights)
    # This is the same object, which must still be unused.
    expected = fit(compiled(model_fn(), optimizer, keras), epochs=3)
    assert_close(to_keras(model_fn, resumed).get_weights(), expected, 1e-5)


def built_in_optimizers():
    refused = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer", "ScheduleFreeAdamW"}
    for version, keras in KERAS.items():
        for name, kind in vars(keras.optimizers).items():
            is_optimizer = isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)
            if is_optimizer and name not in refused and kind is not tf.keras.optimizers.Nadam:
                yield pytest.param(keras, kind, id=f"{version}-{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("keras", "kind"), list(built_in_optimizers()))
def test_every_built_in_optimizer_is_like_fit(keras, kind):
    assert_like_fit(keras, lambda: kind(0.01, weight_decay=0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "clipnorm": 0.05}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "clipvalue": 0.01}),
        ("Adam", {"amsgrad": True, "beta_1": 0.5, "clipnorm": 0.05}),
    ],
)
def test_an_optimizers_settings_count(keras, name, settings):
    assert_like_fit(keras, lambda: getattr(keras.optimizers, name)(0.02, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("ExponentialDecay", (0.3, 2, 0.5, True)),
        ("PiecewiseConstantDecay", ([1, 3], [0.3, 0.1, 0.02])),
        ("PolynomialDecay", (0.3, 2, 0.01, 2.0, True)),
        ("InverseTimeDecay", (0.3, 2, 0.5)),
        ("CosineDecay", (0.3, 4, 0.1)),
        ("CosineDecayRestarts", (0.3, 2, 1.5, 0.5)),
    ],
)
def test_every_built_in_schedule_is_like_fit(keras, name, numbers):
    rates = getattr(keras.optimizers.schedules, name)(*numbers)
    assert_like_fit(keras, lambda: keras.optimizers.SGD(rates))


@pytest.mark.slow
def test_adafactor_does_not_cap_a_scheduled_rate(keras):
    rates = keras.optimizers.schedules.ExponentialDecay(0.5, 100, 0.9)
    assert_like_fit(keras, lambda: keras.optimizers.Adafactor(rates))


class Halving(keras_3.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`, which `fit` does not need."""

    def __call__(self, step):
        return 0.05 * 0.5 ** (tf.cast(step, tf.float32) / 3)


def test_without_kept_state_only_the_schedule_runs_on():
    # After a filter, the steps in an epoch have to be counted.
    preprocess = lambda examples, _: examples.filter(lambda row: row["y"] >= 0)  # noqa: E731
    model_fn = functools.partial(study.linear_model, keras_3)
    options = {"keep_optimizer_state": False, "preprocess": preprocess, "epochs": 2}
    process = keeping(model_fn, keras_3.optimizers.Adam(Halving()), **options)

    model = model_fn()
    for steps in (0, 6):
        rates = keras_3.optimizers.schedules.ExponentialDecay(Halving()(steps).numpy(), 3, 0.5)
        expected = fit(compiled(model, keras_3.optimizers.Adam(rates)), epochs=2)
    assert_close(train(process, ["bo"], rounds=2).weights.trainable, expected)


def test_a_schedule_counts_the_steps_that_were_taken_and_the_rounds_that_were_missed():
    optimizer = keras_3.optimizers.SGD(Halving())
    process = keeping(
        study.linear_model, optimizer, metadata_spec={"epochs": tf.int32}, batch_size=99
    )
    rounds = [("bo", 3), ("di", 1), ("bo", 2)]
    given = lambda n: [(rounds[n - 1][0], {"epochs": rounds[n - 1][1]})]  # noqa: E731

    expected = LINEAR
    for client, step in [("bo", 0), ("bo", 1), ("bo", 2), ("di", 1), ("bo", 5), ("bo", 6)]:
        expected, _ = study.descend(expected, client, 99, learning_rate=float(Halving()(step)))
    assert_close(train(process, given, rounds=3).weights.trainable, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("of_model", "of_optimizer"), [(tf.keras, keras_3), (keras_3, tf.keras)])
def test_the_optimizer_may_come_from_the_other_keras(of_model, of_optimizer):
    model_fn = functools.partial(rich_model, of_model)
    weights = train(
        keeping(model_fn, of_optimizer.optimizers.SGD(0.3, 0.5)), ["bo"], rounds=1
    ).weights
    expected = fit(compiled(model_fn(), of_model.optimizers.SGD(0.3, 0.5), of_model))
    assert_close(to_keras(model_fn, weights).get_weights(), expected)


@pytest.fixture(scope="module", params=["keras", "tff"])
def momentum(request):
    """The metadata gives the rate."""
    build = {"keras": keras_3.optimizers.SGD, "tff": tff.learning.optimizers.build_sgdm}
    options = {"metadata_spec": {"learning_rate": tf.float32}, "batch_size": 99}
    return keeping(study.linear_model, build[request.param](7.0, 0.9), **options)


def at_rate(clients):
    return [(client, {"learning_rate": 0.3}) for client in clients]


def by_hand(*rounds):
    weights, speeds = [np.float64(w) for w in LINEAR], {}
    for clients in rounds:
        for client in clients:
            stepped, _ = study.descend(weights, client, 99, learning_rate=0.3)
            old = speeds.get(client, [0, 0])
            speeds[client] = [0.9 * v + s - w for v, s, w in zip(old, stepped, weights)]
        mean = study.average([speeds[client] for client in clients], study.sizes(clients))
        weights = [w + change for w, change in zip(weights, mean)]
    return weights


def test_each_client_keeps_its_own_state_and_rounds_that_did_not_count_leave_no_trace(momentum):
    first, _ = momentum.next(momentum.initialize(), at_rate(PAIR))
    forgotten, _ = momentum.next(first, at_rate(PAIR))
    momentum.next(forgotten, at_rate(PAIR))
    second, _ = momentum.next(first, at_rate(["bo", "ada"]))
    third, _ = momentum.next(second, at_rate(PAIR))
    assert_close(study.trainable(momentum, third), by_hand(PAIR, ["bo", "ada"], PAIR))


def test_a_lost_state_is_an_error_until_it_is_restored(momentum, study_folder, tmp_path):
    state, _ = momentum.next(momentum.initialize(), at_rate(PAIR))
    folder = study_folder / "state" / "south" / str(state.kept[0])
    shutil.move(folder, tmp_path / "backup")
    with pytest.raises(fedexec.DataError, match="optimizer states .* missing .* client 'di'"):
        momentum.next(state, at_rate(PAIR))
    shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
    state, _ = momentum.next(state, at_rate(PAIR))
    assert_close(study.trainable(momentum, state), by_hand(PAIR, PAIR))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_round_that_diverges_leaves_the_state_as_it_was():
    optimizer, spec = keras_3.optimizers.SGD(0.3, 0.9), {"scale": tf.float32}

    def scaled(examples, metadata):
        return examples.map(lambda row: (row["x"] * metadata["scale"], row["y"]))

    process = keeping(
        study.linear_model, optimizer, metadata_spec=spec, preprocess=scaled, batch_size=99
    )
    history = train(process, lambda n: [("bo", {"scale": np.nan if n == 2 else 1.0})], rounds=3)
    assert_close(history.weights.trainable, by_hand(["bo"], ["bo"]))


def test_a_client_that_keeps_a_state_is_listed_once(momentum):
    with pytest.raises(fedexec.ArgumentError, match="'bo' is listed twice.*keep_optimizer_state"):
        momentum.next(momentum.initialize(), at_rate(["bo", "di", "bo"]))


def test_hyperparameters_are_not_set_on_a_state(momentum):
    state = momentum.initialize()
    with pytest.raises(
        fedexec.ArgumentError, match="set_hparams cannot .* Build the process again"
    ):
        momentum.set_hparams(state, {"learning_rate": 0.1})
    assert_identical(momentum.set_hparams(state, momentum.get_hparams(state)), state)


def test_a_run_goes_on_with_another_schedule(tmp_path):
    def run(rounds, rate, steps):
        rates = keras_3.optimizers.schedules.InverseTimeDecay(rate, steps, 1)
        process = keeping(study.linear_model, keras_3.optimizers.SGD(rates), batch_size=99)
        return train(process, ["bo"], rounds=rounds, checkpoint_dir=tmp_path).weights.trainable

    first = run(1, 0.3, 5)
    with pytest.warns(UserWarning, match="learning rate. It goes on with the new"):
        second = run(2, 0.8, 1.0)
    assert_close(second, study.descend(first, "bo", learning_rate=0.4)[0])


@pytest.mark.slow
def test_scaffold_personal_layers_and_kept_state_go_together():
    """With one client, SCAFFOLD's two terms cancel."""
    model_fn = functools.partial(study.personal_model, keras_3)
    options = {"data": fedexec.client_dataset(study.EXAMPLE), "loss": study.LOSS, "shuffle": False}
    process = build_scaffold(
        model_fn,
        client_optimizer=keras_3.optimizers.Adam(0.01),
        keep_optimizer_state=True,
        steps_per_round=2,
        batch_size=8,
        local_layers=["own"],
        **options,
    )
    expected = fit(compiled(model_fn(), keras_3.optimizers.Adam(0.01)), epochs=2)
    assert_close(train(process, ["bo"], rounds=3).weights.trainable[2:], expected[2:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "tolerance"),
    [
        ({"proximal_strength": 1e-6}, 1e-5),
        ({"compress": "float16"}, 2e-3),
        ({"aggregator": fedexec.learning.geometric_median()}, 1e-5),
    ],
    ids=["proximal_strength", "compress", "aggregator"],
)
def test_steps_and_kept_state_go_with_other_options(option, tolerance):
    model_fn = functools.partial(study.linear_model, keras_3)
    process = keeping(model_fn, stored_optimizer(), steps_per_round=2, **option)
    expected = fit(compiled(model_fn(), stored_optimizer()), epochs=2)
    assert_close(train(process, ["bo"], rounds=3).weights.trainable, expected, tolerance)


@pytest.mark.slow
def test_the_loss_is_scaled_under_mixed_precision(keras):
    def model_fn():
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return study.linear_model(keras)
        finally:
            keras.mixed_precision.set_global_policy("float32")

    optimizer = keras.optimizers.SGD(0.3, 0.9, clipnorm=0.5)
    weights = train(keeping(model_fn, optimizer), ["bo"], rounds=2).weights
    assert_close(weights.trainable, fit(compiled(model_fn(), optimizer, keras), epochs=2), 1e-3)


@pytest.mark.slow
def test_with_privacy_each_person_takes_the_steps_of_a_schedule():
    optimizer, privacy = keras_3.optimizers.SGD(Halving()), fedexec.Privacy(100.0, 0)
    process = study.build(client_optimizer=optimizer, steps_per_round=2, privacy=privacy)
    history = train(process, ["cy"], rounds=2)

    expected, losses = LINEAR, []
    for step in range(4):
        expected, seen = study.descend(expected, "cy", learning_rate=float(Halving()(step)))
        losses += seen
    assert_close(history.weights.trainable, expected)
    assert_close(history.to_dataframe()["loss"], np.reshape(losses, (2, 2)).mean(axis=1))


def stored_optimizer():
    return keras_3.optimizers.AdamW(keras_3.optimizers.schedules.CosineDecay(0.01, 8))


def stored_process():
    model_fn = functools.partial(study.personal_model, keras_3)
    return keeping(model_fn, stored_optimizer(), steps_per_round=2, local_layers=["own"])


def test_a_stored_run_goes_on(study_folder, tmp_path):
    shutil.copytree(KEPT / "state", study_folder / "state", dirs_exist_ok=True)
    shutil.copy(KEPT / "round-000001.checkpoint", tmp_path)
    history = train(stored_process(), ["bo"], rounds=3, checkpoint_dir=tmp_path)

    assert history.state.kept[0] == fedexec.learning.History.load(KEPT).state.kept[0]
    expected = fit(compiled(study.personal_model(keras_3), stored_optimizer()), epochs=2)
    assert_close(history.weights.trainable[2:], expected[2:])


class Forgetful(keras_3.optimizers.SGD):
    def __init__(self, boost=1.0, **settings):
        super().__init__(**settings)


class Copying(keras_3.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.add_variable_from_reference(variables[0]).assign(variables[0])


def excluding_a_stranger():
    optimizer = keras_3.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_list=study.linear_model(keras_3).weights)
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (keras_3.optimizers.Adam(use_ema=True), "Leave use_ema out"),
        (tf.keras.optimizers.Adam(use_ema=True), "Leave use_ema out"),
        (keras_3.optimizers.SGD(gradient_accumulation_steps=2), "gradient_accumulation_steps out"),
        (keras_3.optimizers.SGD(loss_scale_factor=8.0), "Leave loss_scale_factor out"),
        (keras_3.optimizers.LossScaleOptimizer(keras_3.optimizers.SGD()), "a LossScaleOptimizer"),
        (tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD()), "LossScaleOpt"),
        (keras_3.optimizers.MultiOptimizer(lambda _: keras_3.optimizers.SGD()), "MultiOptimizer"),
        (keras_3.optimizers.ScheduleFreeAdamW(), "cannot be a ScheduleFreeAdamW"),
        (tf.keras.optimizers.Nadam(), "Keras 2's Nadam.* Use Keras 3's"),
        (tf.keras.optimizers.legacy.Adam(), "a legacy Adam"),
        (keras_3.optimizers.Adam, r"such as keras.optimizers.Adam\(\)"),
        (keras_3.optimizers.SGD(lambda: 0.1), "learning_rate is a function"),
        (tff.learning.optimizers.build_adafactor(0.1), "Use keras.optimizers.Adafactor"),
        (Forgetful(2.0), r"Forgetful.get_config leaves out \['boost'\]"),
        (Copying(), "state of Copying begins from the weights"),
        (excluding_a_stranger(), "their var_names"),
    ],
)
def test_an_optimizer_that_would_not_be_like_fit_is_refused(optimizer, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        study.build(lambda: study.linear_model(keras_3), client_optimizer=optimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata_spec": {"learning_rate": tf.float32}}, "Leave out the field, or .* schedule"),
        ({"data": study.EXAMPLE}, "keep_optimizer_state keeps it under each client's ID"),
        (
            {"privacy": fedexec.Privacy(1.0, 1.0)},
            "keep_optimizer_state cannot be used with privacy",
        ),
        ({"client_optimizer": keras_3.optimizers.Muon()}, "Muon .* needs a Keras 3 model"),
        ({"client_optimizer": None}, "keep_optimizer_state has nothing to keep"),
        ({"keep_optimizer_state": "no"}, "keep_optimizer_state must be True or False"),
    ],
)
def test_what_does_not_go_with_a_schedule_or_kept_state_is_refused(options, message):
    given = {"client_optimizer": keras_3.optimizers.SGD(Halving()), "keep_optimizer_state": True}
    with pytest.raises(fedexec.ArgumentError, match=message):
        study.build(**{**given, **options})
