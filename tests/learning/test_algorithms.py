"""FedProx, SCAFFOLD and a step of one's own, against their papers' updates in NumPy."""

import collections
import inspect
import pickle
import shutil
from pathlib import Path

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.language import client_state
from fedexec.learning import train
from fedexec.learning.algorithms.fed_avg import build
from fedexec.learning.algorithms.hook import FedAvgState, Hook, Loaded
from fedexec.learning.option_checks import TrainingOptions
from tests.learning import study
from tests.learning.study import CLIENTS, DATA, LINEAR, assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("federation")

ROUNDS = [["ada", "di", "bo"], ["eve", "ada"], ["cy", "di", "flo", "eve"], ["bo", "ada"]]
RATE, BATCH = 0.3, 5
# Written by fedexec 0.2, after two rounds of `with_personal_layers` with ada and di, when a state's
# `run` had any rank. Never write it anew.
KEPT = Path(__file__).parent / "scaffold_and_personal_layers"
SGD = tff.learning.optimizers.build_sgdm
SETTINGS = {"shuffle": False, "batch_size": BATCH, "client_optimizer": SGD(RATE)}


def build_scaffold(model_fn=study.linear_model, **options):
    options = {"data": fedexec.client_dataset(study.EXAMPLE), "loss": study.LOSS, **options}
    return fedexec.learning.build_scaffold(model_fn, **{**SETTINGS, **options})


def training_options():
    parameters = inspect.signature(fedexec.learning.build_fed_avg).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    task = {"data": fedexec.client_dataset(study.EXAMPLE), "loss": study.LOSS, **SETTINGS}
    return TrainingOptions(**{**defaults, "model_fn": study.linear_model, **task})


def run(process, rounds=ROUNDS, **options):
    return train(process, lambda number: rounds[number - 1], rounds=len(rounds), **options)


def flat(weights):
    return np.concatenate([np.ravel(each) for each in weights]).astype(np.float64)


def descend(start, client, extra, rate=RATE):
    """The linear model's flat weights after SGD with a further term, and the number of steps."""
    weights, (images, labels) = start.copy(), DATA[client]
    starts = range(0, len(labels), BATCH)
    for first in starts:
        x, y = images[first : first + BATCH], labels[first : first + BATCH]
        layer = [weights[: -study.CLASSES].reshape(-1, study.CLASSES), weights[-study.CLASSES :]]
        error = (study.probabilities(layer, x) - np.eye(study.CLASSES)[y]) / len(y)
        weights = weights - rate * (flat([x.T @ error, error.sum(axis=0)]) + extra(weights))
    return weights, len(starts)


def fed_prox(strength):
    x = flat(LINEAR)
    for clients in ROUNDS:
        ends = [descend(x, c, lambda w, x=x: strength * (w - x))[0] for c in clients]
        x = np.average(ends, axis=0, weights=study.sizes(clients))
    return x


def scaffold(rounds, total, server_rate=1.0, rate_of=lambda client: RATE):
    """Algorithm 1 of Karimireddy et al., with option II."""
    x = flat(LINEAR)
    c, own = np.zeros_like(x), collections.defaultdict(float)
    for clients in rounds:
        moves, changes = [], []
        for i in clients:
            y, steps = descend(x, i, lambda _, term=c - own[i]: term, rate_of(i))
            new = own[i] - c + (x - y) / (steps * rate_of(i))
            moves.append(y - x)
            changes.append(new - own[i])
            own[i] = new
        x = x + server_rate * np.mean(moves, axis=0)
        c = c + len(clients) / total * np.mean(changes, axis=0)
    return x


def test_fed_prox_matches_its_paper():
    process = study.build(lambda: study.linear_model(keras_3), proximal_strength=0.7, **SETTINGS)
    assert_close([flat(run(process).weights.trainable)], [fed_prox(0.7)])
    assert np.abs(fed_prox(0.7) - fed_prox(0)).max() > 1e-3


def test_fed_prox_matches_tffs_own_but_for_its_sign():
    """TFF 0.87 adds `mu * (server - client)` to the gradient, which pushes the client away."""

    def model_fn():
        spec = tf.nest.map_structure(
            lambda each: tf.TensorSpec([None, *each.shape], each.dtype), study.EXAMPLE
        )
        return tff.learning.models.from_keras_model(study.linear_model(), study.LOSS, spec)

    examples = fedexec.client_dataset(study.EXAMPLE)
    stock = tff.simulation.compose_dataset_computation_with_learning_process(
        tff.tensorflow.computation(lambda client_id: examples(client_id).batch(BATCH), tf.string),
        tff.learning.algorithms.build_weighted_fed_prox(model_fn, 0.7, SGD(RATE)),
    )
    theirs = run(stock).weights.trainable
    assert_close([flat(theirs)], [fed_prox(-0.7)])
    pushing = training_options().model_copy(update={"proximal_strength": -0.7})
    assert_close(run(build(pushing)).weights.trainable, theirs)


def test_scaffold_matches_its_paper_with_a_rate_for_each_client():
    process = build_scaffold(
        lambda: study.linear_model(keras_3),
        num_clients=10,
        server_optimizer=SGD(0.8),
        metadata_spec={"learning_rate": tf.float32},
    )
    rates = {client: 0.1 * len(client) for client in [*CLIENTS, "empty", "wild"]}
    # Neither an empty client nor one that overflows may move the control variates.
    rounds = [[(c, {"learning_rate": rates[c]}) for c in [*r, "empty", "wild"]] for r in ROUNDS]
    with pytest.warns(RuntimeWarning, match="for nothing in this round"):
        history = run(process, rounds)
    assert_close([flat(history.weights.trainable)], [scaffold(ROUNDS, 10, 0.8, rates.get)])


@pytest.fixture(scope="module")
def of_six():
    return build_scaffold(num_clients=6)


def test_scaffold_moves_twice_the_bytes_of_fed_avg(of_six, plain, federation):
    def traffic(process, clients):
        state, _ = process.next(process.initialize(), clients)
        process.next(state, clients)
        return np.array([federation.last_call.bytes_sent, federation.last_call.bytes_received])

    for clients in (["ada", "di"], CLIENTS):
        np.testing.assert_allclose(traffic(of_six, clients) / traffic(plain, clients), 2, atol=0.15)


@pytest.mark.slow
def test_scaffold_counts_its_clients(of_six):
    everyone = run(build_scaffold(), [CLIENTS] * 3)
    assert_close([flat(everyone.weights.trainable)], [scaffold([CLIENTS] * 3, 6)])
    with pytest.raises(fedexec.ComputationError, match="^num_clients is 6, but more.* 7. Pass"):
        of_six.next(everyone.state, ["north/twin"])
    with pytest.raises(fedexec.ArgumentError, match="'ada' is listed twice"):
        of_six.next(everyone.state, ["ada", "ada"])


def test_scaffold_notices_lost_control_variates(of_six, study_folder):
    state, _ = of_six.next(of_six.initialize(), iter(CLIENTS))
    shutil.rmtree(study_folder / "state" / "south" / str(state.control.version[0]))
    of_six.next(state, ["ada", "bo"])
    with pytest.raises(fedexec.DataError, match="control variates.*missing.*the client 'di'"):
        of_six.next(state, ["ada", "di"])


@pytest.mark.slow
def test_scaffold_is_bit_identical_through_a_killed_worker_and_a_resume(
    of_six, study_cluster, tmp_path
):
    calls = []

    def kill_then_interrupt(weights):
        if not calls:
            study_cluster.workers[0].restart()
        calls.append(weights)
        if len(calls) == 3:  # The sites have written this round, and the checkpoint lacks it.
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(of_six, checkpoint_dir=tmp_path, evaluate=kill_then_interrupt)
    resumed, unbroken = run(of_six, checkpoint_dir=tmp_path), run(of_six)

    assert_identical(resumed.weights, unbroken.weights)
    assert_identical(resumed.state.control.total, unbroken.state.control.total)
    assert_close([flat(resumed.weights.trainable)], [scaffold(ROUNDS, 6)])


@pytest.fixture(scope="module")
def with_personal_layers():
    return build_scaffold(study.personal_model, local_layers=["own"])


@pytest.mark.filterwarnings("error:checkpoint_dir holds")
def test_a_stored_run_of_scaffold_with_personal_layers_goes_on(
    with_personal_layers, study_folder, tmp_path
):
    shutil.copytree(KEPT / "state", study_folder / "state", dirs_exist_ok=True)
    shutil.copy(KEPT / "round-000002.checkpoint", tmp_path)
    rounds = [["ada", "di"]] * 4
    options = {"clients": rounds[0], "checkpoint_dir": tmp_path}
    train(with_personal_layers, rounds=3, **options)
    resumed = train(with_personal_layers, rounds=4, **options)

    unbroken = run(with_personal_layers, rounds)
    assert resumed.weights.run == 2558162989203867288
    assert_close(resumed.weights.trainable, unbroken.weights.trainable, 1e-6)
    assert_close(resumed.state.control.total, unbroken.state.control.total, 1e-6)
    assert_identical(pickle.loads(pickle.dumps(resumed.state)), resumed.state)


def test_scaffold_leaves_personal_layers_uncorrected(with_personal_layers):
    # A single client's correction is zero, so both methods are plain SGD.
    ours = run(with_personal_layers, [["bo"]] * 3)
    expected, _ = study.descend(study.TWO_LAYERS, "bo", BATCH, epochs=3, learning_rate=RATE)
    assert_close(ours.weights.trainable[2:], expected[2:])
    assert [total.shape for total in ours.state.control.total] == [(4, 4), (4,)]


class Tether(Hook):
    """Pulls a client towards where it last ended, by 1 over the number of visits so far."""

    field = "tether"
    state_class = collections.namedtuple("TetherState", [*FedAvgState._fields, "tether"])
    sends = True

    def __init__(self, clients, shared):
        self.given_specs = (tf.TensorSpec([]), *shared.values())

    def initial(self):
        return tf.constant(1.0), client_state.first_version()

    def begin(self, server, finished_rounds):
        return server[0], client_state.next_version(server[1])

    def load(self, server, client, weights):
        before = client_state.previous_version(server[1])
        ended = client_state.load("tether", client.id, before, [0, 1], weights)
        return Loaded(weights, (1 / server[0], *ended))

    def change_gradients(self, gradients, variables, given, carried):
        strength, *ended = given
        return [g + strength * (v - e) for g, v, e in zip(gradients, variables, ended)], carried

    def save(self, server, client, loaded, outcome):
        written = client_state.save("tether", client.id, server[1], [0, 1], outcome.weights)
        return tf.cast(outcome.counts, tf.float32), [written]

    def update(self, server, total):
        return server[0] + total, server[1]


def test_a_new_algorithm_needs_only_a_hook(tmp_path):
    x, ended, visits = flat(LINEAR), {}, 1
    for clients in ROUNDS:
        for c in clients:
            last = ended.get(c, x)
            ended[c], _ = descend(x, c, lambda w, last=last, n=visits: (w - last) / n)
        x = np.average([ended[c] for c in clients], axis=0, weights=study.sizes(clients))
        visits += len(clients)

    process = build(training_options(), Tether)
    run(process, ROUNDS[:2], checkpoint_dir=tmp_path)
    history = run(process, checkpoint_dir=tmp_path)

    assert_close([flat(history.weights.trainable)], [x])
    assert history.state.tether[0] == visits
    assert np.abs(x - fed_prox(0)).max() > 1e-3


def test_a_local_step_replaces_the_gradient(keras):
    def step(model, batch):
        with tf.GradientTape() as tape:
            loss = study.LOSS(batch.y, model(batch.x, training=True))
        weights = model.trainable_weights
        return loss, [g + 0.1 * w for g, w in zip(tape.gradient(loss, weights), weights)]

    process = study.build(lambda: study.linear_model(keras), loss=None, local_step=step, **SETTINGS)
    history = run(process, [["ada", "bo"]])
    ends = [descend(flat(LINEAR), client, lambda w: 0.1 * w)[0] for client in ("ada", "bo")]
    assert_close([flat(history.weights.trainable)], [np.average(ends, axis=0, weights=[7, 23])])
    _, metrics = process.next(process.initialize(), ["cy", "flo"])
    losses = [study.losses(LINEAR, *DATA[client]) for client in ("cy", "flo")]
    assert metrics["loss"] == pytest.approx(np.concatenate(losses).mean(), abs=1e-5)


def test_metrics_beside_a_local_step_measure_its_first_predictions_for_the_batch(keras):
    def step(model, batch):
        model(-batch.x)
        with tf.GradientTape() as tape:
            loss = study.LOSS(batch.y, model(batch.x, training=True))
        return loss, tape.gradient(loss, model.trainable_weights)

    def metrics(**options):
        entropy = lambda: [keras.metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)]  # noqa: E731
        process = study.build(lambda: study.linear_model(keras), metrics_fn=entropy, **options)
        return process.next(process.initialize(), ["ada", "bo"]).metrics

    seen = [loss for c in ("ada", "bo") for loss in study.descend(LINEAR, c, 4)[1]]
    found = metrics(loss=None, local_step=step, batch_size=4, shuffle=False)
    assert found["entropy"] == pytest.approx(np.mean(seen), abs=1e-5)
    with pytest.raises(fedexec.ArgumentError, match=r"what model\(batch.x\) returns"):
        metrics(loss=None, local_step=lambda model, batch: (tf.reduce_sum(model(-batch.x)), []))


def returning(result):
    return {"loss": None, "local_step": lambda model, batch: result()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proximal_strength": -1}, "proximal_strength must be a finite number"),
        ({"local_step": lambda model, batch: 0}, "so loss would be ignored"),
        ({"local_step": lambda model: 0, "loss": None}, r"must take \(model, batch\)"),
        (returning(lambda: tf.zeros([])), r"must return \(loss, gradients\)"),
        (returning(lambda: (tf.zeros([3]), [None, None])), "must be a scalar"),
        (returning(lambda: (tf.zeros([]), [tf.zeros([4]), None])), "Keep the order"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        study.build(**options)


def test_scaffold_needs_ids():
    with pytest.raises(fedexec.ArgumentError, match="under each client's ID"):
        build_scaffold(data=study.EXAMPLE)
