"""Neither other coordinators, nor timing, nor an earlier failure changes a result."""

import itertools
import shutil
import socket

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.end_to_end.failures import programs
from tests.end_to_end.failures.peers import RawCoordinator, echo_batch
from tests.end_to_end.failures.programs import VALUES, deviation, expected, summarise

EVERYONE = list(VALUES)


def test_two_coordinators_keep_their_own_values_between_stages(sites, connect, gate, in_background):
    north, south, _ = sites
    # Both number their executors and values from the start, so every name collides.
    first, second, third = [connect(north, south) for _ in range(3)]
    gate.hold("bea", "bob")
    calls = [
        in_background(first, deviation, gate.path, ["ann", "bob"]),
        in_background(second, deviation, gate.path, ["art", "bea"]),
    ]
    for client in ("ann", "art"):
        gate.wait_for_passage(north, client)
    assert in_background(third, deviation, gate.path, ["art", "art"])() == 0
    third.close()
    gate.release()
    assert [call() for call in calls] == [(8 - 1) / 2, (4 - 2) / 2]


def test_a_coordinator_cannot_read_or_free_the_values_of_another(sites):
    secret = np.arange(5, dtype=np.uint8)
    with RawCoordinator(sites[0]) as owner, RawCoordinator(sites[0]) as other:
        owner.ask(batch=echo_batch(secret))
        fetch = {"executor": 1, "compute": "x"}
        assert "has no value 'x'" in other.ask(batch={**fetch, "dispose": ["x"]}).error.message
        other.tell(release=1)
        assert "has no value 'x'" in other.ask(batch=fetch).error.message
        assert owner.ask(batch=fetch).result.leaves[0].inline == secret.tobytes()


def test_the_order_of_replies_does_not_change_a_bit(
    start_worker, site_flags, tmp_path, connect, gate, in_background
):
    values = {"a": np.float32(1e8), "b": np.float32(-1e8), "c": np.float32(0.3)}
    sums = {x + y + z for x, y, z in itertools.permutations(values.values())}
    assert len(sums) > 1
    workers = {
        name: start_worker(
            name,
            *site_flags["west"][2:],
            "--data",
            programs.write_site(tmp_path / name, {name: value}),
        )
        for name, value in values.items()
    }
    federation = connect(*workers.values())
    for count, order in enumerate(itertools.permutations(values), 1):
        gate.hold(*values)
        call = in_background(federation, summarise, gate.path, list(values))
        for name in order:
            gate.release(name)
            gate.wait_for_passage(workers[name], name, count)
            workers[name].wait_until(calls=0)
        assert call()["sum"].tobytes() == (values["a"] + values["b"] + values["c"]).tobytes()


def test_an_unknown_id_is_named_and_the_next_call_works(sites, connect, gate):
    connect(*sites)
    with pytest.raises(fedexec.UnknownClientError, match="'bobb'.*nearest IDs are 'bob'") as raised:
        summarise(gate.path, ["ann", "bobb"])
    assert raised.value.client_id == "bobb"
    assert summarise(gate.path, EVERYONE) == expected(EVERYONE)


def test_a_client_that_has_moved_is_found_and_one_that_has_gone_is_named(
    start_worker, site_flags, tmp_path, connect, gate
):
    old = programs.write_site(tmp_path / "old", programs.SITES["north"])
    new = programs.write_site(tmp_path / "new", programs.SITES["west"])
    connect(
        *[start_worker(data.name, *site_flags["west"][2:], "--data", data) for data in (old, new)]
    )
    shutil.move(old / "ann.csv", new)
    assert summarise(gate.path, ["ann", "art"]) == expected(["ann", "art"])
    (new / "ann.csv").unlink()
    with pytest.raises(fedexec.UnknownClientError, match="'ann'"):
        summarise(gate.path, ["ann", "art"])


def test_an_unknown_id_that_the_graph_makes_up_is_not_tried_again(sites, connect, gate):
    read = fedexec.client_dataset({"x": tf.float32})

    @tff.tensorflow.computation(np.str_)
    def count_twin(client_id):
        return read(client_id + "-twin").reduce(0, lambda count, _: count + 1)

    federation = connect(sites[0])
    with pytest.raises(fedexec.UnknownClientError, match="ann-twin") as raised:
        tff.federated_computation(lambda ids: tff.federated_map(count_twin, ids), programs.IDS)(
            ["ann"]
        )
    assert (raised.value.worker, federation.last_call.round_trips) == ("north", 1)


def test_an_unreachable_address_is_named_and_the_federation_in_use_goes_on(sites, connect, gate):
    connect(*sites)
    with socket.socket() as ours:  # Bound, so that it is nobody else's, and not listening.
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(fedexec.WorkerUnavailableError, match=address) as raised:
            fedexec.connect([address], timeout=0.5)
    assert raised.value.worker == address
    assert summarise(gate.path, EVERYONE) == expected(EVERYONE)


def test_a_failure_in_a_graph_names_its_worker_and_client_and_stops_the_others(
    sites, connect, gate
):
    north = sites[0]

    @tff.tensorflow.computation(np.str_)
    def refuse_bob(client_id):
        with tf.control_dependencies([tf.debugging.Assert(tf.not_equal(client_id, "bob"), [0])]):
            return tf.identity(client_id)

    @tff.federated_computation(np.str_, programs.IDS)
    def checked(gate_path, client_ids):
        return summarise(gate_path, tff.federated_map(refuse_bob, client_ids))

    connect(*sites)
    gate.hold("ann")
    with pytest.raises(fedexec.ComputationError, match="south, client 'bob'.*Assert") as raised:
        checked(gate.path, EVERYONE)
    assert (raised.value.worker, raised.value.client_id) == ("south", "bob")
    north.wait_until(calls=0, executors=0)
    assert checked(gate.path, ["art", "bea"]) == expected(["art", "bea"])
