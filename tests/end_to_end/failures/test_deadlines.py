"""Graphs that never end."""

import os

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.transport.streaming import conversation
from fedexec.worker.calls import EXIT_STUCK
from harness.processes import wait_for
from tests.end_to_end.failures.deadlines import DEADLINE, pass_the_deadline, wait_for_replies
from tests.end_to_end.failures.programs import VALUES, expected, sum_given, summarise

EVERYONE = list(VALUES)
pytestmark = pytest.mark.usefixtures("watched_deadlines")


def at_one_client(function):
    step = tff.tensorflow.computation(function, np.int64)
    clients = tff.FederatedType(np.int64, tff.CLIENTS)
    return tff.federated_computation(lambda x: tff.federated_map(step, x), clients)


def endless_sequence():
    @tff.tensorflow.computation(np.int64)
    def nothing_ever(n):
        return tf.data.Dataset.from_tensors(n).repeat().filter(lambda x: x < 0)

    add = tff.tensorflow.computation(lambda a, b: a + b, np.int64, np.int64)

    @tff.federated_computation(np.int64)
    def total(n):
        return tff.sequence_reduce(nothing_ever(n), np.int64(0), add)

    clients = tff.FederatedType(np.int64, tff.CLIENTS)
    return tff.federated_computation(lambda x: tff.federated_map(total, x), clients)


ENDLESS = {
    "loop": lambda: at_one_client(lambda n: tf.while_loop(lambda x: x > 0, lambda x: [x], [n])[0]),
    "dataset": lambda: at_one_client(
        lambda n: tf.data.Dataset.from_tensors(n).repeat().reduce(n, lambda a, b: a + b)
    ),
    "filter": lambda: at_one_client(
        lambda n: (
            tf.data.Dataset.from_tensors(n).repeat().filter(lambda x: x < 0).reduce(n, tf.maximum)
        )
    ),
    "sequence": endless_sequence,
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_an_endless_graph_really_stops(kind, start_worker, connect, in_background):
    worker = start_worker("solo")
    process = psutil.Process(worker.process.pid)
    federation = connect(worker, deadline=DEADLINE)
    before = process.cpu_times().user
    call = in_background(federation, ENDLESS[kind](), [1])
    wait_for(lambda: process.cpu_times().user > before + 0.4, "the graph to be running")
    pass_the_deadline()
    with pytest.raises(fedexec.DeadlineExceededError, match="deadline of 1000 s, waiting for solo"):
        call()
    worker.wait_until(calls=0, executors=0)


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_a_deadline_names_the_late_worker_and_leaves_other_calls_alone(
    rpc_mode, sites, connect, gate, in_background
):
    south = sites[1]
    gate.hold("bea", "bob")
    other = in_background(connect(south), summarise, gate.path, ["bea"])
    hurried = connect(south, deadline=DEADLINE, rpc_mode=rpc_mode)
    call = in_background(hurried, summarise, gate.path, ["bob"])
    for client in ("bea", "bob"):
        gate.wait_for_arrival(south, client)
    pass_the_deadline()
    with pytest.raises(fedexec.DeadlineExceededError) as raised:
        call()
    assert raised.value.worker in ("south", south.address)

    south.wait_until(calls=1)
    gate.release()
    assert other() == expected(["bea"])
    assert summarise(gate.path, ["bob"]) == expected(["bob"])


@pytest.mark.parametrize(
    ("options", "named"),
    [({"deadline": 0.5}, "deadline of 0.5 s"), ({"limits": {"call_seconds": 1}}, "call_seconds")],
)
def test_the_clock_ends_a_call(options, named, sites, connect):
    federation = connect(sites[0], **options)
    with pytest.raises(fedexec.DeadlineExceededError, match=named):
        sum_given([-1.0])
    assert 0.5 <= federation.last_call.seconds < 10


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_a_deadline_does_not_wait_for_a_frozen_worker(
    rpc_mode, start_worker, site_flags, connect, gate, in_background
):
    north = start_worker("north", *site_flags["north"])
    federation = connect(north, deadline=DEADLINE, timeout=DEADLINE, rpc_mode=rpc_mode)
    gate.hold("ann")
    call = in_background(federation, summarise, gate.path, ["ann"])
    gate.wait_for_arrival(north, "ann")
    north.process.freeze()
    pass_the_deadline()
    with pytest.raises(fedexec.DeadlineExceededError, match="waiting for"):
        call()


def test_a_deadline_stops_work_at_the_coordinator_too(sites, connect):
    spin = tff.tensorflow.computation(
        lambda n: tf.while_loop(lambda x: x > 0, lambda x: [x], [n])[0], np.int32
    )
    connect(sites[0], deadline=0.5, min_clients=1)
    with pytest.raises(fedexec.DeadlineExceededError) as raised:
        spin(1)
    assert raised.value.worker is None


def test_min_clients_gives_a_round_without_the_late_worker(sites, connect, gate, in_background):
    north, south, west = sites
    federation = connect(*sites, deadline=DEADLINE, min_clients=3)
    gate.hold("bob")
    with pytest.warns(RuntimeWarning, match="without south.*deadline of 1000 s, waiting for south"):
        call = in_background(federation, summarise, gate.path, EVERYONE)
        for worker, client in zip(sites, ["art", "bob", "cy"]):
            gate.wait_for_arrival(worker, client)
        wait_for_replies(federation, north, west)
        pass_the_deadline()
        assert call() == expected(["ann", "art", "cy"])
    assert federation.last_call.dropped == ["bea", "bob"]
    south.wait_until(calls=0, executors=0)
    gate.release()
    assert summarise(gate.path, EVERYONE) == expected(EVERYONE)


def test_a_deadline_that_is_shorter_than_the_timeout_drops_only_the_dead_worker(
    sites, connect, gate, in_background
):
    north, south, _ = sites
    federation = connect(*sites, deadline=DEADLINE, min_clients=1)
    gate.hold("ann", "bob")
    with pytest.warns(RuntimeWarning, match="without south:"):
        call = in_background(federation, summarise, gate.path, EVERYONE)
        gate.wait_for_arrival(north, "ann")  # So north has not answered when south is lost.
        gate.wait_for_arrival(south, "bob")
        south.process.kill()
        north.wait_until(calls=0, executors=0)
        gate.release()
        pass_the_deadline()
        assert call() == expected(["ann", "art", "cy"])


def test_an_endless_client_does_not_take_every_worker_with_it(sites, connect, in_background):
    north, south, _ = sites
    federation = connect(north, south, deadline=DEADLINE, min_clients=2)
    seen = [worker.process.output.count("given") for worker in (north, south)]
    with pytest.warns(RuntimeWarning, match="without north: 2 of 4 clients"):
        call = in_background(federation, sum_given, [1.0, -1.0, 4.0, 8.0])
        north.process.wait_for_output("given", seen[0] + 2)
        south.process.wait_for_output("given", seen[1] + 2)
        wait_for_replies(federation, south)
        pass_the_deadline()
        south.process.wait_for_output("given", seen[1] + 4)  # It has taken north's clients over.
        pass_the_deadline()
        assert call() == 12
    assert federation.last_call.dropped == [0, 1]


def test_a_workers_own_time_limit_drops_that_worker_alone(
    sites, start_worker, site_flags, connect, gate, in_background
):
    north = sites[0]
    hasty = start_worker("hasty", *site_flags["south"], "--limit", "call_seconds=1")
    strict, tolerant = connect(hasty), connect(north, hasty, min_clients=1)
    gate.hold("ann", "bob")
    with pytest.warns(RuntimeWarning, match="without hasty: 1 of 2"):
        refused = in_background(strict, summarise, gate.path, ["bob"])
        call = in_background(tolerant, summarise, gate.path, ["ann", "bob"])
        with pytest.raises(fedexec.DeadlineExceededError, match="--limit call_seconds=N"):
            refused()
        gate.wait_for_arrival(north, "ann", 2)  # North was still at work, and is asked again.
        gate.release()
        assert call() == expected(["ann"])


def test_a_worker_that_cannot_stop_a_call_exits(start_worker, tmp_path, connect, in_background):
    os.mkfifo(pipe := tmp_path / "pipe")  # Opening it blocks inside a kernel of TensorFlow.
    constants = {"fedexec.worker.calls.STOP_SECONDS": 0.5}
    worker = start_worker("stuck", "--allow-read", tmp_path, constants=constants)

    @tf.function
    def read(_):
        with tf.control_dependencies([tf.print("reading")]):
            return tf.io.read_file(str(pipe))

    federation = connect(worker)
    call = in_background(federation, at_one_client(read), [0])
    worker.process.wait_for_output("reading")
    federation.close()
    with pytest.raises(fedexec.FedexecError, match="closed"):
        call()
    assert worker.process.wait() == EXIT_STUCK
    assert "will not stop" in worker.process.output


def test_a_long_call_says_whom_it_is_waiting_for(
    sites, connect, gate, in_background, monkeypatch, caplog
):
    monkeypatch.setattr(conversation, "REMINDER_SECONDS", 0.1)
    federation = connect(*sites)
    gate.hold("bob")
    call = in_background(federation, summarise, gate.path, EVERYONE)
    wait_for(lambda: caplog.text.count("Still waiting for worker south") > 1, "two reminders")
    gate.release()
    assert call() == expected(EVERYONE)
