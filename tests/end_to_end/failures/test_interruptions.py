"""Ctrl-C, `close`, a coordinator that dies, and a worker that is told to stop."""

import asyncio
import gc
import signal
import threading
import time

import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.concurrency.threads import start_thread
from fedexec.transport.tff_protocol import TffConnection, _Line
from harness.processes import PATIENCE, wait_for
from tests.end_to_end.failures.programs import deviation, expected, summarise

MODES = ["STREAMING", "REQUEST_REPLY"]


@pytest.fixture
def press_ctrl_c_after():
    def press(event):
        try:
            event()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell's background job ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    pressed = []
    yield lambda event: pressed.append(start_thread(lambda: press(event)))
    pressed[0].result(PATIENCE)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("rpc_mode", MODES)
def test_ctrl_c_cancels_the_remote_work_and_the_next_call_works(
    rpc_mode, sites, connect, gate, press_ctrl_c_after
):
    north = sites[0]
    connect(north, rpc_mode=rpc_mode)
    gate.hold("ann")
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c_after(lambda: gate.wait_for_arrival(north, "ann"))
        summarise(gate.path, ["ann"])
    north.wait_until(calls=0, executors=0)
    assert summarise(gate.path, ["art"]) == expected(["art"])


@pytest.mark.parametrize("waiting_in", ["a call", "client_ids"])
def test_ctrl_c_does_not_wait_for_a_frozen_worker(
    waiting_in, sites, relay_to, connect, gate, press_ctrl_c_after
):
    north = sites[0]
    relay = relay_to(north)
    federation = connect(relay)
    north.process.freeze()
    sent, started = relay.sent, time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c_after(lambda: wait_for(lambda: relay.sent > sent + 30, "the request"))
        summarise(gate.path, ["ann"]) if waiting_in == "a call" else federation.client_ids
    assert time.monotonic() - started < PATIENCE / 4
    north.process.thaw()
    assert summarise(gate.path, ["art"]) == expected(["art"])


def test_cancelling_a_coroutine_cancels_the_remote_work(sites, connect, gate):
    north = sites[0]
    federation = connect(north)
    gate.hold("ann")

    async def start_and_cancel():
        with tff.framework.get_context_stack().install(federation.async_context):
            task = asyncio.ensure_future(summarise(gate.path, ["ann"]))
        await asyncio.to_thread(gate.wait_for_arrival, north, "ann")
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(start_and_cancel())
    north.wait_until(calls=0, executors=0)


@pytest.mark.parametrize("rpc_mode", MODES)
@pytest.mark.parametrize("worker_is", ["working", "frozen", "dead"])
def test_close_ends_a_call_at_once_and_later_calls_raise(
    rpc_mode, worker_is, start_worker, site_flags, connect, gate, in_background
):
    north = start_worker("north", *site_flags["north"])
    federation = connect(north, rpc_mode=rpc_mode, min_clients=1)
    gate.hold("ann")
    call = in_background(federation, summarise, gate.path, ["ann"])
    gate.wait_for_arrival(north, "ann")
    if worker_is != "working":
        north.process.freeze() if worker_is == "frozen" else north.process.kill()

    started = time.monotonic()
    federation.close()
    for use in (call, lambda: summarise(gate.path, ["art"]), lambda: federation.client_ids):
        with pytest.raises(fedexec.FedexecError, match="This federation is closed"):
            use()
    assert time.monotonic() - started < PATIENCE / 4
    if worker_is == "working":
        north.wait_until(streams=0, calls=0, executors=0)


def test_close_waits_for_a_call_that_is_giving_up_its_executor(
    sites, connect, gate, in_background, monkeypatch
):
    north, has_begun = sites[0], threading.Event()
    federation = connect(north, rpc_mode="REQUEST_REPLY")
    tell, begin_closing = _Line.tell, TffConnection.begin_closing

    def tell_slowly(*arguments):
        has_begun.set()
        time.sleep(0.3)
        tell(*arguments)

    monkeypatch.setattr(_Line, "tell", tell_slowly)
    monkeypatch.setattr(
        TffConnection, "begin_closing", lambda own: (has_begun.wait(PATIENCE), begin_closing(own))
    )
    gate.hold("ann")
    call = in_background(federation, summarise, gate.path, ["ann"])
    gate.wait_for_arrival(north, "ann")
    federation.close()
    with pytest.raises(fedexec.FedexecError, match="This federation is closed"):
        call()
    north.wait_until(calls=0, executors=0)


@pytest.mark.parametrize(
    "coordinator_is", ["killed", pytest.param("frozen", marks=pytest.mark.slow)]
)
def test_a_worker_frees_what_a_lost_coordinator_left(
    coordinator_is, launcher, start_worker, site_flags, gate, tmp_path, cleanup
):
    limit = ["--limit", "idle_seconds=1"] * (coordinator_is == "frozen")
    worker = start_worker("north", *site_flags["north"], *limit)
    gate.hold("ann-again")
    coordinator = launcher.start(
        "tests.end_to_end.failures.coordinators:hold_a_call",
        worker.address,
        gate.path,
        log=tmp_path / "log",
    )
    cleanup.callback(coordinator.kill)
    gate.wait_for_arrival(worker, "ann-again")
    assert worker.census() == {"streams": 1, "executors": 1, "calls": 1}

    coordinator.kill() if coordinator_is == "killed" else coordinator.freeze()
    started = time.monotonic()
    worker.wait_until(streams=0, executors=0, calls=0)
    assert time.monotonic() - started < PATIENCE / 2  # So it was not the default of idle_seconds.


@pytest.mark.slow
def test_a_reply_that_is_stuck_on_its_way_does_not_keep_a_silent_coordinators_values(
    start_worker, site_flags, relay_to, connect, in_background
):
    worker = start_worker("north", *site_flags["north"], "--limit", "idle_seconds=2")
    relay = relay_to(worker)
    federation = connect(relay, timeout=6)
    large = tff.tensorflow.computation(lambda: tf.zeros([50_000_000], tf.uint8))
    fetch = tff.federated_computation(lambda: tff.federated_eval(large, tff.CLIENTS))
    relay.bytes_per_second = 1_000_000
    in_background(federation, fetch)
    wait_for(lambda: relay.received > 100_000, "the reply to begin")
    relay.freeze()
    worker.wait_until(executors=0, calls=0)


def test_after_sigterm_running_calls_finish_and_new_ones_wait_for_the_successor(
    sites, connect, gate, in_background
):
    north = sites[0]
    federation = connect(north)
    gate.hold("ann")
    running = in_background(federation, deviation, gate.path, ["ann", "art"])
    gate.wait_for_arrival(north, "ann")
    north.process.signal(signal.SIGTERM)
    north.process.wait_for_output("Shutting down")
    new = in_background(federation, summarise, gate.path, ["art"])
    wait_for(lambda: not federation.workers["north"].alive, "the new call to be turned away")

    gate.release()
    assert running() == 0.5  # Its second stage came after the signal.
    assert north.process.wait() == 0
    assert gate.arrivals(north, "art") == 1
    north.start()
    assert new() == expected(["art"])


def test_sigterm_does_not_wait_for_idle_coordinators(start_worker, connect):
    constants = {"fedexec.worker.server.GRACE_SECONDS": 10 * PATIENCE}
    worker = start_worker("idle", constants=constants)
    federations = [connect(worker, rpc_mode=mode) for mode in MODES]
    worker.process.signal(signal.SIGTERM)
    assert worker.process.wait() == 0
    wait_for(lambda: not any(w.alive for f in federations for w in f.workers.values()), "the news")


def test_sigterm_waits_no_longer_than_the_grace_period(
    start_worker, site_flags, connect, gate, in_background
):
    constants = {"fedexec.worker.server.GRACE_SECONDS": 0.5}
    worker = start_worker("north", *site_flags["north"], constants=constants)
    gate.hold("ann")
    call = in_background(connect(worker), summarise, gate.path, ["ann"])
    gate.wait_for_arrival(worker, "ann")
    worker.process.signal(signal.SIGTERM)
    assert worker.process.wait() == 0
    gate.release()
    worker.start()
    assert call() == expected(["ann"])


def test_a_federation_ends_when_nothing_refers_to_it(sites, start_worker, connect):
    worker = start_worker("solo")
    connect(sites[0])  # Its `with` block puts the tests' own context back.
    fedexec.connect([worker.address])
    assert worker.census()["streams"] == 1
    successor = fedexec.connect([sites[1].address])
    successor.close()
    wait_for(lambda: gc.collect() >= 0 and worker.census()["streams"] == 0, "the stream to end")


def test_a_with_block_puts_back_a_federation_that_nothing_else_refers_to(sites, connect, gate):
    connect(sites[2])
    fedexec.connect([sites[0].address])
    with fedexec.connect([sites[1].address]):
        time.sleep(0.7)  # Longer than an unclaimed context is held.
        gc.collect()
        assert summarise(gate.path, ["bob"]) == expected(["bob"])
    assert summarise(gate.path, ["ann"]) == expected(["ann"])
