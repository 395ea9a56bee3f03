"""Calls that go on without lost or late workers."""

import warnings

import pytest

import fedexec
from harness.processes import wait_for
from tests.end_to_end.failures import programs
from tests.end_to_end.failures.programs import (
    VALUES,
    deviation,
    expected,
    list_values,
    sum_given,
    summarise,
)

EVERYONE = list(VALUES)
SURVIVORS = ["ann", "art", "cy"]
TIMEOUT = 2


def test_a_round_covers_exactly_the_survivors_until_the_worker_rejoins(
    sites, connect, gate, in_background
):
    south = sites[1]
    federation = connect(*sites, timeout=TIMEOUT, min_clients=3)
    gate.hold("bob")
    with pytest.warns(RuntimeWarning, match=f"without south: 2 of 5 clients.*{south.address}"):
        call = in_background(federation, summarise, gate.path, EVERYONE)
        gate.wait_for_passage(south, "bea")  # So part of the site's work was done.
        south.process.kill()
        assert call() == expected(SURVIVORS)
    gate.release()
    report = federation.last_call
    assert (report.clients, report.dropped) == (3, ["bea", "bob"])
    assert {name: (each.clients, each.dropped) for name, each in report.workers.items()} == {
        "north": (2, []),
        "south": (0, ["bea", "bob"]),
        "west": (1, []),
    }

    with warnings.catch_warnings(record=True) as shown:
        warnings.filterwarnings("default", category=RuntimeWarning)
        for _ in range(2):
            assert summarise(gate.path, ["bob", *SURVIVORS, "bob"]) == expected(SURVIVORS)
    assert sum("2 of 5 clients were dropped" in str(each.message) for each in shown) == 2
    assert federation.last_call.dropped == ["bob", "bob"]

    south.start()
    wait_for(lambda: federation.workers["south"].alive, "south to rejoin")
    assert summarise(gate.path, EVERYONE) == expected(EVERYONE)
    assert federation.last_call.dropped == []


@pytest.mark.slow
def test_a_loss_in_the_second_stage_leaves_no_trace_of_the_first(
    sites, connect, gate, in_background
):
    south = sites[1]
    federation = connect(*sites, timeout=TIMEOUT, min_clients=1)
    gate.hold("bob-again")
    with pytest.warns(RuntimeWarning, match="without south"):
        call = in_background(federation, deviation, gate.path, ["art", "bob", "cy"])
        gate.wait_for_arrival(south, "bob-again")
        south.process.freeze()
        assert call() == (16 - 2) / 2  # With bob in the mean it would be 9.33.


def test_too_few_clients_and_results_for_each_client_are_errors(
    sites, connect, gate, in_background
):
    federation = connect(*sites, timeout=TIMEOUT, min_clients=2)
    sites[1].process.kill()
    repeated = in_background(federation, summarise, gate.path, ["ann", "ann", "ann", "bob"])
    listed = in_background(federation, list_values, gate.path, EVERYONE)
    with pytest.raises(fedexec.WorkerUnavailableError, match="south.*leaves 1 distinct.* is 2"):
        repeated()
    with pytest.raises(fedexec.WorkerUnavailableError, match="south.*cannot drop any"):
        listed()


@pytest.mark.slow
def test_one_partition_may_take_more_workers_than_there_are_reruns(
    start_worker, site_flags, tmp_path, relay_to, connect, gate, in_background
):
    workers = []
    for index in range(6):
        data = programs.write_site(tmp_path / f"site{index}", {f"c{index}": 2**index})
        workers.append(start_worker(f"w{index}", *site_flags["west"][2:], "--data", data))
    relays = [relay_to(worker) for worker in workers]
    federation = connect(*relays, timeout=3, min_clients=1)
    clients = federation.client_ids
    gate.hold(*clients[1:])
    with pytest.warns(RuntimeWarning, match="5 of 6 clients"):
        call = in_background(federation, summarise, gate.path, clients)
        for worker, client in zip(workers, clients):
            gate.wait_for_arrival(worker, client)
        for relay in relays[1:]:
            heard = relay.received
            wait_for(lambda relay=relay, heard=heard: relay.received > heard, "a heartbeat")
            relay.freeze()  # Each falls silent at a moment of its own.
        gate.release()
        assert call() == {"sum": 1, "count": 1, "mean": 1}


@pytest.mark.slow
def test_replicas_and_workers_without_data_take_over(
    start_worker, site_flags, connect, gate, in_background
):
    first, second = [start_worker(name, *site_flags["north"], "--shared") for name in "ab"]
    tolerant = connect(first, second, timeout=TIMEOUT, min_clients=1)
    strict = connect(first, second, timeout=TIMEOUT)
    gate.hold("art")
    with pytest.warns(RuntimeWarning, match="without b: other workers ran all the clients"):
        calls = [in_background(f, summarise, gate.path, ["ann", "art"]) for f in (tolerant, strict)]
        gate.wait_for_arrival(second, "art", 2)
        second.process.kill()
        gate.release()
        refused = in_background(strict, sum_given, [1.0, 2.0, 4.0])
        assert [call() for call in calls] == [expected(["ann", "art"])] * 2
        assert in_background(tolerant, sum_given, [1.0, 2.0, 4.0])() == 7
    assert (tolerant.last_call.clients, tolerant.last_call.dropped) == (3, [])
    with pytest.raises(fedexec.WorkerUnavailableError, match=second.address):
        refused()


@pytest.mark.slow
def test_a_worker_that_is_down_at_connect_joins_later(sites, connect, gate):
    north, south, _ = sites
    south.process.kill()
    with pytest.warns(RuntimeWarning, match=f"{south.address}.*joins when it answers"):
        federation = connect(north, south, timeout=TIMEOUT, min_clients=1)
    with pytest.raises(fedexec.UnknownClientError, match=f"unavailable: {south.address}"):
        summarise(gate.path, ["ann", "bob"])

    south.start()
    wait_for(lambda: "bob" in federation.client_ids, "south to join")
    assert summarise(gate.path, ["ann", "bob"]) == expected(["ann", "bob"])
