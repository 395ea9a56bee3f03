"""Layers that clients keep at their site."""

import contextlib
import functools
import hashlib
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import train
from fedexec.learning.loop import identity
from tests.learning import study
from tests.learning.study import CLIENTS, DATA, TWO_LAYERS, assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("federation")

# Written by format 1, after two rounds of `personal` with ada and di. Never write them anew.
KEPT = Path(__file__).parent / "format_1"
# The same in format 4, with monitor="eval/loss", where the second evaluation failed. Nor this.
FORMAT_4 = Path(__file__).parent / "format_4"


@pytest.fixture(scope="module")
def personal():
    return study.build(
        lambda: study.personal_model(keras),
        local_layers=["own"],
        shuffle=False,
        batch_size=4,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.3),
    )


@pytest.fixture(scope="module")
def losses():
    evaluation = study.build_evaluation(
        lambda: study.personal_model(keras), local_layers=["own"], per_client=True
    )
    return lambda weights, clients: [own["loss"] for own in evaluation(weights, clients)["clients"]]


class ByHand:
    """The same training in NumPy."""

    def __init__(self, *rounds):
        self.own, self.shared = {}, TWO_LAYERS[2:]
        for clients in rounds:
            models = [study.descend(self.model(c), c, 4, learning_rate=0.3)[0] for c in clients]
            self.own.update((client, model[:2]) for client, model in zip(clients, models))
            self.shared = study.average([model[2:] for model in models], study.sizes(clients))

    def model(self, client):
        return [*self.own.get(client, TWO_LAYERS[:2]), *self.shared]

    def losses(self, clients):
        return [study.losses(self.model(client), *DATA[client]).mean() for client in clients]


def file_of(study_folder, weights, site, client):
    digest = hashlib.sha256(client.encode()).hexdigest()
    folder = study_folder / "state" / site / str(weights.run) / digest
    return folder / f"{weights.round}.{weights.attempts[-1]:x}.npz"


def test_each_client_trains_and_is_evaluated_with_its_latest_layers(personal, losses):
    rounds = [["ada", "di"], ["di", "bo"], ["ada", "eve", "di"]]
    weights = []
    train(personal, lambda number: rounds[number - 1], rounds=3, evaluate=weights.append)

    for number, then in enumerate(weights, start=1):
        expected = ByHand(*rounds[:number])
        assert then.round == number
        assert_close(losses(then, CLIENTS), expected.losses(CLIENTS))
        with pytest.raises(fedexec.ArgumentError, match="no whole model.*build_evaluation"):
            fedexec.learning.to_keras(study.personal_model, then)
        shared = tff.learning.models.ModelWeights(then.trainable, then.non_trainable)
        model = fedexec.learning.to_keras(study.personal_model, shared)
        assert_identical(model.get_layer("own").get_weights(), TWO_LAYERS[:2])
        assert_close(model.get_layer("shared").get_weights(), expected.shared)


def test_a_round_that_is_run_again_counts_once(personal, losses):
    state, _ = personal.next(personal.initialize(), CLIENTS)
    for _ in range(3):
        after, _ = personal.next(state, [*CLIENTS, "ada"])
    expected = ByHand(CLIENTS, [*CLIENTS, "ada"])
    assert_close(losses(personal.get_model_weights(after), CLIENTS), expected.losses(CLIENTS))


def test_going_back_to_an_earlier_state_forgets_the_layers_that_came_after(personal, losses):
    start = personal.initialize()
    train(personal, ["ada", "di"], rounds=3, state=start)
    rounds = [["ada", "di", "bo"], ["ada", "di"], ["bo"]]
    other = train(personal, lambda number: rounds[number - 1], rounds=3, state=start)
    assert_close(losses(other.weights, CLIENTS), ByHand(*rounds).losses(CLIENTS))


def test_a_client_that_finished_and_was_then_dropped_does_not_keep_the_round(personal, losses):
    first, _ = personal.next(personal.initialize(), ["ada", "di"])
    # What the sites see when the call is run again without south, whose answer was lost.
    personal.next(first, ["ada", "di"])
    second, _ = personal.next(first, ["ada"])
    third, _ = personal.next(second, ["di"])
    expected = ByHand(["ada", "di"], ["ada"], ["di"])
    assert_close(losses(personal.get_model_weights(third), CLIENTS), expected.losses(CLIENTS))


def test_weights_bring_their_layers_into_another_state(personal, losses):
    weights = train(personal, ["ada"], rounds=1).weights
    state, _ = personal.next(personal.set_model_weights(personal.initialize(), weights), ["ada"])
    expected = ByHand(["ada"], ["ada"]).losses(["ada"])
    assert_close(losses(personal.get_model_weights(state), ["ada"]), expected)


def test_runs_keep_apart_even_under_a_global_seed(personal, losses):
    tf.random.set_seed(0)
    try:
        one = train(personal, ["ada"], rounds=2)
        tf.random.set_seed(0)
        other = train(personal, ["bo"], rounds=2)
    finally:
        tf.random.set_seed(None)
    assert_close(losses(one.weights, CLIENTS), ByHand(["ada"], ["ada"]).losses(CLIENTS))
    assert_close(losses(other.weights, CLIENTS), ByHand(["bo"], ["bo"]).losses(CLIENTS))


def test_two_sites_clients_of_one_name_keep_apart(personal, losses):
    twins = ["north/twin", "south/twin"]
    history = train(personal, twins, rounds=2)
    assert_close(losses(history.weights, twins), ByHand(twins, twins).losses(twins))


def test_a_non_finite_update_does_not_spoil_the_clients_layers(personal, study_folder):
    history = train(personal, ["wild"], rounds=1)
    with np.load(file_of(study_folder, history.weights, "south", "wild")) as stored:
        assert_identical([stored["weight_0"], stored["weight_1"]], TWO_LAYERS[:2])


@contextlib.contextmanager
def wiretap(address):
    """Yields an address that relays one connection to a worker, and the bytes that come back."""
    heard = bytearray()

    def pump(source, sink, record):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                record.extend(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def relay():
        with server.accept()[0] as near, socket.socket(socket.AF_UNIX) as far:
            far.connect(address.removeprefix("unix:"))
            outward = threading.Thread(target=pump, args=(near, far, bytearray()), daemon=True)
            outward.start()
            pump(far, near, heard)
            outward.join(60)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield f"127.0.0.1:{server.getsockname()[1]}", heard
        thread.join(60)


def test_personal_layers_never_cross_the_wire(personal, losses, study_cluster, study_folder):
    with wiretap(study_cluster.addresses[0]) as (address, heard), fedexec.connect([address]):
        weights = train(personal, ["cy"], rounds=2).weights
        (loss,) = losses(weights, ["cy"])

    with np.load(file_of(study_folder, weights, "north", "cy")) as stored:
        assert_close([stored["weight_0"]], ByHand(["cy"], ["cy"]).own["cy"][:1])
        assert stored["weight_1"].tobytes() not in heard
        # All that the site said is too short to hold the layer, or its change, in any form.
        assert len(heard) < stored["weight_0"].nbytes / 2
    # The tap does hear what the site shares.
    assert np.float32(loss).tobytes() in heard


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_after_a_workers_restart(study_cluster, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.learning.killed_run",
        tmp_path,
        *study_cluster.addresses,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        try:
            process = study.build_with_everything_that_is_random_or_kept()
            assert b"4\n" in child.stdout
        finally:
            child.kill()
    study_cluster.workers[0].restart()

    rounds = int(max(tmp_path.glob("*.checkpoint")).stem.removeprefix("round-")) + 4
    options = {"rounds": rounds, "clients_per_round": 3, "seed": 1}
    resumed = train(process, CLIENTS, checkpoint_dir=tmp_path, **options)
    unbroken = train(process, CLIENTS, **options)

    assert rounds >= 7
    assert_identical(resumed.state._replace(run=0), unbroken.state._replace(run=0))
    assert resumed.to_dataframe().equals(unbroken.to_dataframe())


def test_a_checkpoint_and_personal_layers_of_format_1_still_open(
    personal, losses, study_folder, tmp_path
):
    shutil.copytree(KEPT / "state", study_folder / "state", dirs_exist_ok=True)
    shutil.copy(KEPT / "round-000002.checkpoint", tmp_path)
    clients = ["ada", "di"]

    stored = train(personal, clients, rounds=2, checkpoint_dir=tmp_path, seed=0)
    assert_close(losses(stored.weights, clients), ByHand(clients, clients).losses(clients))
    history = train(personal, clients, rounds=3, checkpoint_dir=tmp_path, seed=0)

    assert_close(losses(history.weights, clients), ByHand(*[clients] * 3).losses(clients))
    assert_close(history.weights.trainable[2:], ByHand(clients, clients, clients).shared)
    assert history.to_dataframe()["num_examples"].tolist() == [19, 19, 19]


def test_a_damaged_or_newer_file_is_named_and_left_alone(personal, losses, study_folder):
    weights = train(personal, ["ada"], rounds=2).weights
    path = file_of(study_folder, weights, "north", "ada")

    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(
        fedexec.DataError, match=r"2\.\w+\.npz, under --state-dir, are damaged"
    ) as caught:
        losses(weights, ["ada"])
    assert (caught.value.worker, caught.value.client_id) == ("north", "ada")
    assert path.read_bytes() == content

    np.savez(path, format=3)
    with pytest.raises(fedexec.DataError, match="have format 3.*Upgrade fedexec at the site"):
        losses(weights, ["ada"])


def test_evaluation_with_other_local_layers_than_were_trained_is_refused(personal):
    weights = train(personal, ["ada"], rounds=1).weights
    with pytest.raises(fedexec.DataError, match="not the ones asked for"):
        study.build_evaluation(study.personal_model, local_layers=["shared"])(weights, ["ada"])


def test_weights_and_local_layers_that_do_not_go_together_are_explained(personal, losses):
    weights = personal.get_model_weights(personal.initialize())
    with pytest.raises(fedexec.ArgumentError, match="trained with local_layers.*the same"):
        study.build_evaluation(study.personal_model)(weights, ["ada"])
    with pytest.raises(fedexec.ArgumentError, match="built with local_layers"):
        losses(tff.learning.models.ModelWeights(TWO_LAYERS, []), ["ada"])


@pytest.mark.parametrize("lost", ["run", "client", "round"])
def test_lost_layers_are_an_error_until_they_are_restored(
    personal, losses, study_folder, tmp_path, lost
):
    rounds = [["ada", "di"], ["ada"], ["di"], ["bo", "di"], ["ada", "cy"]]
    options = {"clients": lambda number: rounds[number - 1], "checkpoint_dir": tmp_path / "run"}
    latest = file_of(study_folder, train(personal, rounds=2, **options).weights, "north", "ada")
    weights = train(personal, rounds=3, **options).weights
    path = {"run": latest.parents[1], "client": latest.parent, "round": latest}[lost]
    shutil.move(path, tmp_path / "backup")

    with pytest.raises(fedexec.DataError, match="personal layers.*missing.*'ada'") as caught:
        losses(weights, CLIENTS)
    assert caught.value.client_id == "ada"
    # A client that has never trained has lost nothing, and nor has a new run.
    assert_close(losses(weights, ["bo", "south/di"]), ByHand(*rounds[:3]).losses(["bo", "di"]))
    assert_close(
        losses(train(personal, ["ada"], rounds=1).weights, ["ada"]), ByHand(["ada"]).losses(["ada"])
    )
    with pytest.raises(fedexec.DataError, match="personal layers.*missing"):
        train(personal, rounds=5, **options)

    restore = (
        shutil.copy if lost == "round" else functools.partial(shutil.copytree, dirs_exist_ok=True)
    )
    restore(tmp_path / "backup", path)
    expected = ByHand(*rounds).losses(CLIENTS)
    assert_close(losses(train(personal, rounds=5, **options).weights, CLIENTS), expected)


def test_format_4_still_opens(personal, losses, study_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "__version__", "later")
    shutil.copy(FORMAT_4 / "round-000002.checkpoint", tmp_path)
    clients = ["ada", "di"]

    def resume():
        evaluate = lambda weights: {"loss": losses(weights, clients)[0]}  # noqa: E731
        return train(personal, clients, rounds=3, checkpoint_dir=tmp_path, evaluate=evaluate)

    with pytest.raises(fedexec.DataError, match="missing at the site, for some of 'ada', 'di'"):
        resume()
    shutil.copytree(FORMAT_4 / "state", study_folder / "state", dirs_exist_ok=True)
    history = resume()
    expected = [ByHand(*[clients] * count).losses(["ada"])[0] for count in (1, 2, 3)]
    assert_close(history.to_dataframe()["eval/loss"], expected)
    assert history.best_round == 3
