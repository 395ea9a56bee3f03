"""Under `min_clients`, punctual workers work once wherever that gives what a rerun would."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.transport.streaming import conversation, merge_window
from harness.processes import wait_for
from tests.end_to_end.failures import programs
from tests.end_to_end.failures.deadlines import DEADLINE, pass_the_deadline, wait_for_replies
from tests.end_to_end.failures.programs import IDS, SITES, VALUES, deviation, expected, summarise
from tests.learning.study import assert_identical

pytestmark = pytest.mark.usefixtures("watched_deadlines")
EVERYONE, PUNCTUAL = list(VALUES), ["ann", "art", "cy"]


@pytest.fixture
def late(connect, gate, in_background):
    """Makes a call whose deadline passes while the `held` clients are the only ones at work.

    Gives its result, and how often the other workers ran each of their clients.
    """

    def call(workers, held, computation, *arguments, suffix="", **options):
        federation = connect(*workers, deadline=DEADLINE, min_clients=1, **options)
        gate.hold(*[client + suffix for client in held])
        outcome = in_background(federation, computation, *arguments)
        punctual = [worker for worker in workers if not SITES[worker.name].keys() & held]
        for worker in workers:
            for client in SITES[worker.name]:
                wait = gate.wait_for_arrival if client in held else gate.wait_for_passage
                wait(worker, client + suffix)
        wait_for_replies(federation, *punctual)
        with pytest.warns(RuntimeWarning, match="finished without"):
            pass_the_deadline()
            result = outcome()
        gate.release()
        for worker in workers:
            worker.wait_until(calls=0, executors=0)
        return result, {c: gate.arrivals(w, c) for w in punctual for c in SITES[w.name]}

    return call


@pytest.fixture
def own_sites(start_worker, site_flags, tmp_path):
    """North and south, each with a state folder and these rules."""

    def start(**rules):
        (policy := tmp_path / "rules.json").write_text(json.dumps({"version": 1, **rules}))
        return [
            start_worker(
                name, *site_flags[name], "--policy", policy, "--state-dir", tmp_path / name
            )
            for name in ("north", "south")
        ]

    return start


@pytest.mark.parametrize("held", [["art"], ["bob"], ["cy"], ["ann", "cy"]])
def test_the_punctual_run_once_wherever_the_late_stand(held, late, sites, gate):
    result, runs = late(sites, held, summarise, gate.path, EVERYONE)
    left = [client for site in SITES.values() if not site.keys() & held for client in site]
    assert result == expected(left)
    assert runs == dict.fromkeys(left, 1)


def test_also_on_tffs_protocol(sites, connect, gate, in_background, monkeypatch):
    merged = []
    monkeypatch.setattr(merge_window.MergeWindow, "note_merged", lambda _, n: merged.append(n))
    north, south, _ = sites
    federation = connect(north, south, deadline=DEADLINE, min_clients=1, rpc_mode="REQUEST_REPLY")
    gate.hold("bob")
    call = in_background(federation, summarise, gate.path, ["ann", "bob"])
    gate.wait_for_arrival(south, "bob")
    wait_for(lambda: 1 in merged, "north's total")
    with pytest.warns(RuntimeWarning, match="1 of 2 clients"):
        pass_the_deadline()
        assert call() == expected(["ann"])
    assert gate.arrivals(north, "ann") == 1


@pytest.mark.parametrize("compress", [None, "int8"])
def test_a_round_has_the_bits_of_one_without_the_late(compress, late, sites, gate):
    inputs = np.random.default_rng(0).normal(size=(6, 300)).astype(np.float32)

    @tff.tensorflow.computation(np.str_)
    def examples(client_id):
        value = programs.read_value()(gate.path, client_id)
        return tf.data.Dataset.from_tensor_slices((inputs * value, inputs[:, :8]))

    process = fedexec.learning.build_fed_avg(
        lambda: keras.Sequential([keras.Input([300]), keras.layers.Dense(8)]),
        data=examples,
        loss="mse",
        batch_size=2,
        compress=compress,
    )
    output, runs = late(sites, ["bob"], lambda: process.next(process.initialize(), EVERYONE))
    assert runs == dict.fromkeys(PUNCTUAL, 1)
    assert output.metrics["num_examples"] == 18
    assert_identical(output, process.next(process.initialize(), PUNCTUAL))


def test_later_stages_go_on_from_what_the_punctual_kept(late, sites, gate, monkeypatch):
    # Totals wait for their turn, which must come though the first worker has gone.
    monkeypatch.setattr(merge_window, "AT_ONCE", 1)
    monkeypatch.setattr(merge_window, "ROOM_BYTES", 3)
    result, runs = late(sites, ["ann"], deviation, gate.path, EVERYONE)
    assert result == pytest.approx(np.abs(np.array([4, 8, 16]) - 28 / 3).mean())
    assert runs == {"bea": 1, "bob": 1, "cy": 1}
    assert gate.arrivals(sites[0], "art-again") == 0


def test_a_worker_that_is_late_in_a_later_stage_means_a_rerun(late, sites, gate):
    result, runs = late(sites, ["bob"], deviation, gate.path, EVERYONE, suffix="-again")
    assert result == pytest.approx(np.abs(np.array([1, 2, 16]) - 19 / 3).mean())
    assert runs == dict.fromkeys(PUNCTUAL, 2)


def test_so_does_a_selection_by_each_clients_keys(late, sites, gate):
    key = tff.tensorflow.computation(lambda x: tf.cast([x], tf.int32), np.float32)
    times = tff.tensorflow.computation(lambda a, b: a * b, np.int32, np.int32)
    add_up = tff.tensorflow.computation(lambda s: s.reduce(0, tf.add), tff.SequenceType(np.int32))

    @tff.federated_computation(IDS)
    def selected(ids):
        keys = tff.federated_map(key, programs.list_values(gate.path, ids))
        most, ten = (tff.federated_value(n, tff.SERVER) for n in (17, 10))
        return tff.federated_sum(
            tff.federated_map(add_up, tff.federated_select(keys, most, ten, times))
        )

    assert late(sites, ["bob"], selected, EVERYONE) == (190, dict.fromkeys(PUNCTUAL, 2))


def test_so_does_a_secure_sum(late, own_sites, gate):
    whole = tff.tensorflow.computation(lambda x: tf.cast(x, tf.int32), np.float32)

    @tff.federated_computation(IDS)
    def total(ids):
        values = tff.federated_map(whole, programs.list_values(gate.path, ids))
        return tff.federated_secure_sum(values, 16)

    workers = own_sites(min_secure_workers=1)
    assert late(workers, ["bob"], total, EVERYONE[:4]) == (3, {"ann": 2, "art": 2})


def test_so_does_client_state_and_what_the_late_site_saved_is_void(late, own_sites, gate):
    kept = fedexec.client_state("kept", np.float32)

    @tff.tensorflow.computation(np.str_, np.float32, kept.version_type)
    def add(client_id, value, version):
        return kept.update(client_id, version, lambda old: (old + value, old + value))

    @tff.federated_computation(tff.FederatedType(kept.version_type, tff.SERVER), IDS)
    def next_round(version, ids):
        version = tff.federated_map(kept.advance, version)
        given = ids, programs.list_values(gate.path, ids), tff.federated_broadcast(version)
        return version, tff.federated_sum(tff.federated_map(add, given))

    clients = EVERYONE[:4]
    (version, total), runs = late(
        own_sites(), ["bob"], lambda: next_round(kept.initialize(), clients)
    )
    assert (total, runs) == (3, {"ann": 2, "art": 2})
    assert next_round(version, clients)[1] == 2 * (1 + 2) + 4 + 8


def test_a_replica_still_takes_over(start_worker, site_flags, connect, gate, in_background):
    first, second = (start_worker(name, *site_flags["north"], "--shared") for name in "ab")
    federation = connect(first, second, deadline=DEADLINE, min_clients=1)
    gate.hold("art")
    call = in_background(federation, summarise, gate.path, ["ann", "art"])
    gate.wait_for_arrival(second, "art")
    gate.wait_for_passage(first, "ann")
    wait_for_replies(federation, first)
    with pytest.warns(RuntimeWarning, match="without b: other workers ran all the clients"):
        pass_the_deadline()
        gate.release()
        assert call() == expected(["ann", "art"])


def test_too_few_punctual_clients_are_still_an_error(sites, connect, gate, in_background):
    north, south, _ = sites
    federation = connect(north, south, deadline=DEADLINE, min_clients=3)
    gate.hold("bob")
    call = in_background(federation, summarise, gate.path, EVERYONE[:4])
    gate.wait_for_arrival(south, "bob")
    gate.wait_for_passage(north, "art")
    wait_for_replies(federation, north)
    pass_the_deadline()
    with pytest.raises(fedexec.DeadlineExceededError, match="leaves 2 distinct clients"):
        call()


def test_a_punctual_sites_budget_is_charged_once(own_sites, connect, in_background, monkeypatch):
    north, south = own_sites(budget={"epsilon": 4, "delta": 1e-6}, min_clients=2)
    federation = connect(north, south, deadline=DEADLINE, timeout=DEADLINE, min_clients=1)
    cohort = fedexec.stats.Cohort(federation.client_ids, {"x": float})
    privacy = fedexec.Privacy(clip_norm=1, noise_multiplier=5)
    deliver, results = conversation.Conversation.deliver, []

    def noted(self, received):
        deliver(self, received)
        results.append(received.message.HasField("result"))

    monkeypatch.setattr(conversation.Conversation, "deliver", noted)
    south.process.freeze()
    call = in_background(federation, lambda: cohort.histogram("x", [0, 20], privacy=privacy))
    wait_for(lambda: any(results), "north's total")
    with pytest.warns(RuntimeWarning, match="without south"):
        pass_the_deadline()
        call()
    south.process.thaw()
    assert federation.budgets()["spent"][0] == pytest.approx(privacy.epsilon(1, 1e-6), abs=0.05)
