"""What clients keep at their site: a write counts only if its round does."""

import concurrent.futures
import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.worker.client_state import state_services
from harness.processes import wait_for
from tests.learning import study

# Written by `Store(keep_rounds=2)`, after it saved ten times the round under `LINE`.
# Never write it anew.
KEPT = Path(__file__).parent / "state_format_2"
# Personal layers in format 1, of which the rounds 2 to 5 were saved and two kept. Nor this.
PRUNED = Path(__file__).parent / "pruned"
LINE = [1, 0xA1, 0xA2, 0xA3, 0xA4]
IDS = tff.FederatedType(np.str_, tff.CLIENTS)


@pytest.fixture(scope="module")
def visits():
    """A round adds to each client's total. Returns how to begin, to run one, and to look."""
    kept = fedexec.client_state("visits", {"total": tf.int32, "recent": tf.TensorSpec([2])})
    version_type = tff.FederatedType(kept.version_type, tff.SERVER)

    @tff.tensorflow.computation(np.str_, kept.version_type, np.int32)
    def add(client_id, version, amount):
        def step(old):
            new = {"total": old["total"] + amount, "recent": old["recent"] + 1}
            return new, new["total"]

        return kept.update(client_id, version, step)

    @tff.federated_computation(version_type, IDS, tff.FederatedType(np.int32, tff.CLIENTS))
    def next_round(version, client_ids, amounts):
        version = tff.federated_map(kept.advance, version)
        totals = tff.federated_map(add, (client_ids, tff.federated_broadcast(version), amounts))
        return version, tff.federated_sum(totals)

    @tff.federated_computation(version_type, IDS)
    def look(version, client_ids):
        read = tff.tensorflow.computation(kept.read, np.str_, kept.version_type)
        return tff.federated_map(read, (client_ids, tff.federated_broadcast(version)))["total"]

    return kept.initialize, next_round, look


def test_only_the_attempt_that_the_server_kept_counts(visits, federation):
    begin, next_round, look = visits
    first, total = next_round(begin(), ["ada", "di"], [1, 2])
    # To di's site, this is a round that it finished and was then dropped from.
    abandoned, _ = next_round(first, ["ada", "di"], [10, 20])
    second, _ = next_round(first, ["ada"], [100])
    third, last_total = next_round(second, ["di", "bo"], [1000, 5])

    assert (total, last_total) == (3, 1007)
    assert look(third, ["ada", "di", "bo", "cy"]) == [101, 1002, 5, 0]
    assert look(abandoned, ["ada", "di", "bo"]) == [11, 22, 0]
    assert look(begin(), ["ada"]) == [0]


def test_two_different_writes_under_one_version_are_refused(tmp_path):
    store = Store(tmp_path)
    store.save(LINE, 1)
    store.save(LINE, 1)
    with pytest.raises(fedexec.DataError, match="Call advance before each update"):
        store.save(LINE, 2)
    assert store.load(LINE) == 1


class Store:
    def __init__(self, folder, name="count", client="ada", **options):
        self._services, self._name = state_services(str(folder), **options), name
        self._client = client

    def _call(self, service, version, value):
        inputs = self._name, self._client, np.array(version, np.int64), [0], value
        return self._services[service](*map(tf.constant, inputs))[0].numpy()

    def save(self, version, value):
        self._call("state.save/2", version, value)

    def load(self, version, default=0):
        return self._call("state.load/2", version, default)


def test_pruning_keeps_the_rounds_that_counted_and_never_hides_a_gap(tmp_path):
    store = Store(tmp_path / "new", keep_rounds=2)
    store.save([1, 0xB1], -1)
    for number in range(1, 5):
        store.save(LINE[: number + 1], 10 * number)
    for attempt in (0xC4, 0xD4):
        store.save([*LINE[:4], attempt], -1)
    shutil.copytree(KEPT, tmp_path / "kept")

    for each in (store, Store(tmp_path / "kept")):
        assert [each.load(LINE[:end]) for end in (1, 4, 5)] == [0, 30, 40]
        with pytest.raises(fedexec.DataError, match="round 2 have been pruned"):
            each.load(LINE[:3])
    with pytest.raises(fedexec.DataError, match="round 1 have been pruned"):
        store.load([1, 0xB1])


def names(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_pruned_personal_layers_of_format_1_still_open(tmp_path):
    store = Store(shutil.copytree(PRUNED, tmp_path / "kept"), name="")
    assert [store.load([1] + [0] * number) for number in (1, 4, 5, 6)] == [0, 40, 50, 50]
    with pytest.raises(fedexec.DataError, match="round 3 have been pruned.*--keep-rounds"):
        store.load([1, 0, 0, 0])


def test_a_worker_prunes_by_its_flag(start_worker, study_folder, tmp_path):
    state_dir = tmp_path / "state"
    worker = start_worker(
        "north", "--data", study_folder / "north", "--state-dir", state_dir, "--keep-rounds", 2
    )
    with fedexec.connect([worker.address]):
        process = study.build(study.personal_model, local_layers=["own"])
        run = fedexec.learning.train(process, ["ada"], rounds=4).state.run
    assert names(state_dir) == [f"1.{run[1]:x}.pruned", f"3.{run[3]:x}.npz", f"4.{run[4]:x}.npz"]
    with pytest.raises(fedexec.ArgumentError, match="--keep-rounds .* at least 2"):
        fedexec.LocalCluster(study_folder / "north", state_dir=state_dir, keep_rounds=1)


@pytest.mark.slow
def test_no_client_of_a_lost_worker_keeps_the_round(start_worker, study_folder, tmp_path):
    state_dir = tmp_path / "state"
    north, south = (
        start_worker(site, "--data", study_folder / site, "--state-dir", state_dir / site)
        for site in study.SITES
    )
    process = study.build(
        study.personal_model, local_layers=["own"], metadata_spec={"epochs": tf.int64}
    )
    evaluation = study.build_evaluation(study.personal_model, local_layers=["own"])
    quick = [(client, {"epochs": 1}) for client in ("ada", "di", "eve")]
    federation = fedexec.connect([north.address, south.address], min_clients=1, timeout=5)
    with federation, concurrent.futures.ThreadPoolExecutor() as threads:
        state, _ = process.next(process.initialize(), quick)

        def kill_once_di_has_finished():
            try:
                wait_for(lambda: any((state_dir / "south").rglob("2.*.npz")), "di's second round")
            finally:
                south.process.kill()

        killing = threads.submit(kill_once_di_has_finished)
        with pytest.warns(RuntimeWarning, match="2 of 3 clients were dropped"):
            after, _ = process.next(state, [*quick[:2], ("eve", {"epochs": 10**9})])
        killing.result()

    (written,) = (state_dir / "south").rglob("2.*.npz")
    assert written.name != f"2.{after.run[2]:x}.npz"
    back = start_worker(
        "back", "--data", study_folder / "south", "--state-dir", state_dir / "south"
    )
    with fedexec.connect([back.address]):
        weights = process.get_model_weights(after)
        assert evaluation(weights, ["di"]) == evaluation(weights._replace(round=1), ["di"])
        assert evaluation(weights, ["di"]) != evaluation(weights._replace(round=0), ["di"])


def test_a_full_disk_fails_the_save_and_keeps_the_layers(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(tmp_path, name="")
    store.save(LINE, 10)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(fedexec.DataError, match="under --state-dir: No space left"):
        store.save(LINE, 11)
    assert (store.load(LINE), names(tmp_path)) == (10, ["4.a4.npz"])


def test_no_id_acts_as_a_path(tmp_path):
    Store(tmp_path / "state", client="../../out").save(LINE, 10)
    (path,) = tmp_path.rglob("*.npz")
    assert path.parents[2] == tmp_path / "state" / "1"


def test_a_state_dir_that_cannot_be_written_is_refused_at_the_start():
    with pytest.raises(fedexec.ArgumentError, match="--state-dir must be a folder"):
        state_services(__file__)


def test_a_site_refuses_a_path_as_a_name_and_a_value_of_another_type(tmp_path):
    with pytest.raises(fedexec.ArgumentError, match="malformed"):
        Store(tmp_path, name="../out").save(LINE, 1)
    Store(tmp_path).save(LINE, 1)
    with pytest.raises(fedexec.DataError, match="not the ones asked for. Use the spec"):
        Store(tmp_path).load(LINE, default=0.5)


@pytest.mark.parametrize(
    ("name", "spec", "step", "message"),
    [
        ("A/b", tf.int32, None, "lower-case letter"),
        ("a", tf.string, None, "numbers or booleans"),
        ("a", tf.TensorSpec([None]), None, "fixed shapes"),
        ("a", tf.int32, lambda old: old, r"\(new_value, result\)"),
        ("a", tf.int32, lambda old: (old, ()), "tensors as its result"),
        ("a", tf.int32, lambda old: (tf.zeros([2], tf.int32), old), "must have the type int32"),
    ],
)
def test_mistakes_are_explained(name, spec, step, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        kept = fedexec.client_state(name, spec)
        tff.tensorflow.computation(lambda c, v: kept.update(c, v, step), np.str_, kept.version_type)


@pytest.mark.parametrize("written", [range(1, 41), [3, 17]])
def test_the_latest_round_is_found_without_listing_them_all(tmp_path, monkeypatch, written):
    store, line = Store(tmp_path), list(range(1, 61))
    for number in written:
        store.save(line[: number + 1], number)
    monkeypatch.delattr(os, "listdir")
    for number in range(59):
        assert store.load(line[: number + 1]) == max((n for n in written if n <= number), default=0)
    store.save(line, 59)
