"""Totals behind a slow worker wait at their own workers."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.transport.streaming import conversation, merge_window
from harness.processes import wait_for
from tests.end_to_end.failures import programs

CLIENTS = ["ann", "bea", "cy"]
NOISE = np.random.default_rng(0).random((17, 10_000), np.float32)


@tff.federated_computation(np.str_, programs.IDS)
def large_total(gate, client_ids):
    widen = tff.tensorflow.computation(lambda x: tf.gather(NOISE, tf.cast(x, tf.int32)), np.float32)
    return tff.federated_sum(tff.federated_map(widen, programs.list_values(gate, client_ids)))


@pytest.fixture
def arrived(monkeypatch):
    """With room for one total, lists what each worker has answered."""
    monkeypatch.setattr(merge_window, "AT_ONCE", 1)
    monkeypatch.setattr(merge_window, "ROOM_BYTES", 10_000)
    deliver, seen = conversation.Conversation.deliver, []

    def noted(self, received):
        if (kind := received.message.WhichOneof("kind")) in ("waiting_bytes", "result"):
            seen.append((self._name(), kind))
        deliver(self, received)

    monkeypatch.setattr(conversation.Conversation, "deliver", noted)
    return seen


def test_totals_come_in_their_turn_and_add_up_to_the_same_bits(
    sites, connect, gate, in_background, arrived, monkeypatch
):
    federation = connect(*sites)
    gate.hold("ann")
    outcome = in_background(federation, large_total, gate.path, CLIENTS)
    wait_for(lambda: len(arrived) == 2, "the other two to finish")
    assert sorted(arrived) == [("south", "waiting_bytes"), ("west", "waiting_bytes")]
    gate.release()
    total = outcome()
    assert arrived[2:] == [(name, "result") for name in ("north", "south", "west")]
    assert np.array_equal(total, NOISE[1] + NOISE[4] + NOISE[16])

    assert programs.summarise(gate.path, CLIENTS) == programs.expected(CLIENTS)
    assert federation.last_call.round_trips == 1  # Small totals never wait.
    monkeypatch.setattr(merge_window, "AT_ONCE", 3)
    assert np.array_equal(large_total(gate.path, CLIENTS), total)
    assert federation.last_call.round_trips == 1


@pytest.mark.slow
def test_a_worker_that_waits_for_its_turn_is_not_late(sites, connect, gate, arrived):
    connect(*sites)
    large_total(gate.path, CLIENTS)  # Loads the graphs.
    connect(*sites, deadline=4, min_clients=1)
    gate.hold("ann")
    with pytest.warns(RuntimeWarning, match="without north: 1 of 3"):
        assert np.array_equal(large_total(gate.path, CLIENTS), NOISE[4] + NOISE[16])
    assert gate.arrivals(sites[2], "cy") == 2  # Once in each call.
    for worker in sites:
        worker.wait_until(executors=0, calls=0)


def test_a_worker_that_is_lost_while_it_waits_means_a_rerun(
    sites, connect, gate, in_background, arrived
):
    federation = connect(*sites)
    gate.hold("ann")
    outcome = in_background(federation, large_total, gate.path, CLIENTS)
    wait_for(lambda: ("west", "waiting_bytes") in arrived, "west to finish")
    sites[2].restart()
    gate.release()
    assert np.array_equal(outcome(), NOISE[1] + NOISE[4] + NOISE[16])
