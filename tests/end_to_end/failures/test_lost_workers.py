"""A worker that is killed, frozen or cut off, and may come back."""

import time

import numpy as np
import pytest

import fedexec
from fedexec.concurrency.threads import start_thread
from harness.processes import PATIENCE, wait_for
from tests.end_to_end.failures.programs import VALUES, deviation, echo, expected, summarise

EVERYONE = list(VALUES)
# How much later than `timeout` an error may come on a busy machine. gRPC alone takes 61 s.
SLACK = 10

HARMS = {
    "killed": lambda worker, relay: worker.process.kill(),
    "frozen": lambda worker, relay: worker.process.freeze(),
    "cut": lambda worker, relay: relay.cut(),
    "partitioned": lambda worker, relay: relay.freeze(),
}


def heal(worker, relay):
    worker.process.thaw()
    if worker.process.exit_code() is not None:
        worker.start()
    relay.mend()


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
@pytest.mark.slow
def test_every_kind_of_loss_is_an_error_with_the_address_within_about_timeout(
    rpc_mode, start_worker, site_flags, relay_to, connect, gate, in_background
):
    # Side by side, so that the timeout is waited for once.
    cases = [(harm, when) for harm in HARMS for when in ("before", "during")]
    workers = {harm: start_worker(harm, *site_flags["north"]) for harm in HARMS}
    relays = {harm: relay_to(worker) for harm, worker in workers.items()}
    federations = {case: connect(relays[case[0]], timeout=3, rpc_mode=rpc_mode) for case in cases}
    gate.hold("ann")
    calls = {}
    for harm, worker in workers.items():
        calls[harm, "during"] = in_background(
            federations[harm, "during"], summarise, gate.path, ["ann"]
        )
        gate.wait_for_arrival(worker, "ann")
        HARMS[harm](worker, relays[harm])
        calls[harm, "before"] = in_background(
            federations[harm, "before"], summarise, gate.path, ["art"]
        )
    gate.release()

    harmed = time.monotonic()
    for (harm, _), call in calls.items():
        with pytest.raises(fedexec.WorkerUnavailableError, match=relays[harm].address) as raised:
            call()
        assert raised.value.worker in (harm, relays[harm].address)
    assert time.monotonic() - harmed < 3 + SLACK

    for harm, worker in workers.items():
        heal(worker, relays[harm])
    for federation in federations.values():
        assert in_background(federation, summarise, gate.path, ["art"])() == expected(["art"])


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_worker_that_is_back_in_time_changes_nothing(
    harm, when, sites, relay_to, connect, gate, in_background
):
    north, south, west = sites
    relay = relay_to(south)
    federation = connect(north, relay, west)
    gate.hold("ann", "bob")
    if when == "before":
        HARMS[harm](south, relay)
        if harm in ("killed", "cut"):
            wait_for(lambda: not federation.workers["south"].alive, "the loss to be noticed")
    call = in_background(federation, summarise, gate.path, EVERYONE)
    if when == "during":
        gate.wait_for_arrival(south, "bob")
        HARMS[harm](south, relay)
    gate.release()
    heal(south, relay)

    assert call() == expected(EVERYONE)
    assert (federation.last_call.clients, federation.last_call.dropped) == (5, [])


def test_a_restart_between_two_stages_runs_both_again(sites, connect, gate, in_background):
    north, south, _ = sites
    federation = connect(north, south)
    gate.hold("bob-again")
    call = in_background(federation, deviation, gate.path, ["ann", "bob"])
    gate.wait_for_arrival(south, "bob-again")
    south.process.kill()
    gate.release()
    south.start()

    assert call() == (8 - 1) / 2
    assert gate.arrivals(north, "ann") == 2


def test_a_restart_on_the_plain_protocol_changes_nothing(sites, connect, gate, in_background):
    north = sites[0]
    federation = connect(north, rpc_mode="REQUEST_REPLY")
    gate.hold("ann")
    call = in_background(federation, summarise, gate.path, ["ann", "art"])
    gate.wait_for_arrival(north, "ann")
    north.process.kill()
    gate.release()
    north.start()
    assert call() == expected(["ann", "art"])


@pytest.mark.parametrize("direction", ["sent", "received"])
def test_a_cut_in_the_middle_of_an_upload_or_download_changes_nothing(
    direction, sites, relay_to, connect, in_background
):
    relay = relay_to(sites[0])
    federation = connect(relay)
    vector = np.random.default_rng(0).integers(256, size=4_000_000, dtype=np.uint8)
    relay.bytes_per_second = 10_000_000
    call = in_background(federation, echo(), [vector])
    wait_for(lambda: getattr(relay, direction) > 500_000, "the transfer to begin")
    relay.cut()
    relay.bytes_per_second = None
    relay.mend()
    np.testing.assert_array_equal(call()[0], vector)


@pytest.mark.slow
def test_an_upload_that_is_stuck_for_good_does_not_keep_the_worker_from_being_dialled_again(
    sites, relay_to, connect
):
    relay = relay_to(sites[0])
    federation = connect(relay, timeout=2)
    relay.freeze()
    with pytest.raises(fedexec.WorkerUnavailableError, match="silent for 2 s"):
        echo()([np.zeros(50_000_000, np.uint8)])  # More than the kernel's buffers take.
    wait_for(lambda: relay.connections > 1, "a new connection")
    relay.mend()
    wait_for(lambda: federation.workers["north"].alive, "north to return")
    assert list(echo()([np.ones(2, np.uint8)])[0]) == [1, 1]


def test_connect_waits_for_a_worker_that_starts_later(sites, relay_to, gate, in_background):
    north = sites[0]
    north.process.kill()
    relay = relay_to(north)
    connecting = start_thread(lambda: fedexec.connect([relay.address], timeout=PATIENCE))
    wait_for(lambda: relay.connections > 1, "connect to try twice")
    north.start()
    federation = connecting.result(PATIENCE)
    try:
        assert federation.client_ids == ["ann", "art"]
        assert in_background(federation, summarise, gate.path, ["ann"])() == expected(["ann"])
    finally:
        federation.close()


def test_an_outage_does_not_shrink_the_list_of_clients(sites, connect):
    federation = connect(*sites)
    sites[1].process.kill()
    wait_for(lambda: not federation.workers["south"].alive, "the loss to be noticed")
    assert federation.client_ids == EVERYONE
    assert federation.workers["south"].client_ids == ["bea", "bob"]


def test_a_call_does_not_wait_for_a_worker_that_it_does_not_need(sites, connect, gate):
    connect(*sites)
    sites[1].process.freeze()
    sites[2].process.kill()
    assert summarise(gate.path, ["ann", "art"]) == expected(["ann", "art"])


@pytest.mark.slow
def test_a_call_that_ends_its_worker_every_time_is_run_four_times(
    sites, connect, gate, in_background
):
    north = sites[0]
    federation = connect(north)
    gate.hold("ann")
    call = in_background(federation, summarise, gate.path, ["ann"])
    for _ in range(4):
        gate.wait_for_arrival(north, "ann")
        north.restart()  # As the kernel's out-of-memory killer and a supervisor would.

    with pytest.raises(fedexec.WorkerUnavailableError, match="lost a worker 4 times") as raised:
        call()
    assert raised.value.worker == "north"
    assert summarise(gate.path, ["art"]) == expected(["art"])
    assert gate.arrivals(north, "ann") == 0


@pytest.mark.slow
def test_busy_is_not_dead_nor_is_a_slow_link(sites, relay_to, connect, gate, in_background):
    north, south, _ = sites
    relay = relay_to(south)
    busy = [connect(north, timeout=2, rpc_mode=mode) for mode in ("STREAMING", "REQUEST_REPLY")]
    slow = connect(relay, timeout=2)
    gate.hold("ann")
    calls = [in_background(federation, summarise, gate.path, ["ann"]) for federation in busy]
    gate.wait_for_arrival(north, "ann", 2)
    relay.bytes_per_second = 1_000_000
    vector = np.random.default_rng(0).integers(256, size=3_000_000, dtype=np.uint8)

    np.testing.assert_array_equal(echo()([vector])[0], vector)  # Three seconds each way.
    gate.release()
    assert [call() for call in calls] == [expected(["ann"])] * 2
    assert slow.last_call.round_trips == 1
    assert gate.arrivals(north, "ann") == 2
