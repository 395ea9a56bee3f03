"""Coordinators share a worker's turns."""

import pytest

from harness.processes import wait_for
from tests.end_to_end.failures.programs import expected, summarise
from tests.service.watched import WatchedWorker


@pytest.fixture
def busy(launcher, tmp_path, cleanup, site_flags, connect, gate, in_background):
    """Starts a worker, at which one coordinator has some calls that are held."""

    def start(calls, *limits):
        flags = [word for limit in limits for word in ("--limit", limit)]
        worker = WatchedWorker(launcher, tmp_path, "north", *site_flags["north"], *flags)
        cleanup.callback(worker.process.kill)
        federation = connect(worker)
        gate.hold("ann")
        outcomes = [in_background(federation, summarise, gate.path, ["ann"]) for _ in range(calls)]
        wait_for_calls(worker, calls)
        return worker, outcomes

    return start


def wait_for_calls(worker, count):
    def taken():
        metrics = worker.metrics()
        return metrics["fedexec_running_calls"] + metrics["fedexec_waiting_calls"]

    wait_for(lambda: taken() == count, f"{count} calls")


def test_one_coordinator_cannot_take_every_turn(busy, connect, gate, in_background):
    worker, outcomes = busy(9, "running_calls=8")
    assert in_background(connect(worker), summarise, gate.path, ["art"])() == expected(["art"])
    gate.release()
    assert [outcome() for outcome in outcomes] == [expected(["ann"])] * 9


def test_the_next_turn_is_not_for_a_backlog(busy, connect, gate, in_background):
    worker, outcomes = busy(4, "running_calls=1", "waiting_calls=3")
    gate.hold("art")
    other = in_background(connect(worker), summarise, gate.path, ["art"])
    wait_for_calls(worker, 5)
    gate.release("ann")
    gate.wait_for_arrival(worker, "art")
    assert gate.arrivals(worker, "ann") == 1
    gate.release()
    assert [outcome()["sum"] for outcome in (*outcomes, other)] == [1, 1, 1, 1, 2]
