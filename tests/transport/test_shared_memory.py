"""Blobs that pass through shared memory, between two links here and with real workers."""

import errno
import gc
import os
import signal
import socket

import numpy as np
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec.limits import Limits
from fedexec.transport.channels import addresses
from fedexec.transport.streaming import framing, shared_memory
from fedexec.transport.streaming.protocol_pb2 import Message, SharedBlobs
from harness.processes import PATIENCE, wait_for

pytestmark = pytest.mark.skipif(not shared_memory.AVAILABLE, reason="Only on Linux.")
SIZE = 2 * shared_memory.LEAST_BYTES
OURS = "unix:of-a-cluster"


def frames_of(link):
    link.heartbeat_seconds = 0
    return list(iter(link.outgoing().__next__, framing.HEARTBEAT))


def deliver(sender, receiver):
    return list(receiver.incoming(frames_of(sender)))


@pytest.fixture
def greeted(monkeypatch, cleanup):
    """Makes a coordinator's link and a worker's that have exchanged greetings."""
    monkeypatch.setattr(shared_memory, "_pool", shared_memory._Pool())
    addresses.OF_OWN_CLUSTERS.add(OURS)
    cleanup.callback(addresses.OF_OWN_CLUSTERS.discard, OURS)

    def make(first=OURS, second=OURS):
        one, other = framing.Link(Limits(), first), framing.Link(Limits(), second)
        for sender, receiver in ((one, other), (other, one)):
            sender.send(Message(hello={"protocol": 1}))
            deliver(sender, receiver)
        deliver(one, other)
        return one, other

    return make


def blob(number):
    return np.full(SIZE, number, np.uint8)


def send(sender, receiver, number):
    """Returns the blob as it arrived, and the bytes that the socket carried."""
    size = sender.send(Message(id=1, result={}), [b"odd", blob(number)])
    frames = frames_of(sender)
    (received,) = receiver.incoming(frames)
    assert (received.size, received.message) == (size, Message(id=1, result={}))
    assert received.blobs[0].tobytes() == b"odd" and received.blobs[1].ctypes.data % 64 == 0
    assert np.array_equal(received.blobs[1], blob(number))
    return received.blobs[1], sum(map(len, frames))


def segments():
    return [segment.name for segment in shared_memory._pool.segments]


def test_a_segment_is_used_again_but_never_while_a_part_of_it_is_held(greeted):
    one, other = greeted()
    assert send(one, other, 1)[1] < 100 and send(other, one, 2)[1] < 100
    first = segments()
    held = send(one, other, 3)[0][-5:]
    assert segments() == first and len(first) == 1
    for number in range(4, 9):
        send(one, other, number)
    assert held.tolist() == [3] * 5 and len(segments()) == 2
    shared_memory.drop_idle_segments(0)
    assert held.tolist() == [3] * 5 and not segments()


def test_a_message_that_is_still_on_its_way_keeps_its_segment(greeted):
    (one, slow), (two, other) = greeted(), greeted()
    one.send(Message(id=1), [blob(1)])
    frames = frames_of(one)
    shared_memory.drop_idle_segments(0)
    send(two, other, 2)
    assert np.array_equal(next(slow.incoming(frames)).blobs[0], blob(1))


def test_messages_that_never_arrive_leave_nothing(greeted):
    one, _ = greeted()
    for number in range(1, 4):
        one.send(Message(id=number), [blob(number)])
        one.withdraw(number)
    assert len(segments()) == 1
    one.send(Message(id=5), [blob(5)])
    frames_of(one)
    one.close()
    assert not segments()


def test_a_calls_workers_share_one_copy_and_cannot_change_it_for_each_other(greeted):
    pairs, model, call = [greeted(), greeted()], blob(1), object()
    copies = [sender.pack([model], call) for sender, _ in pairs]
    for (sender, _), copy in zip(pairs, copies):
        sender.send(Message(id=1), [model], copy=copy)
    first, second = [deliver(*pair)[0].blobs[0] for pair in pairs]
    first[:] = 9
    assert len(segments()) == 1 and np.array_equal(second, blob(1))

    model[:] = 2  # The user's array, before another call.
    pairs[0][0].send(Message(id=2), [model], copy=pairs[0][0].pack([model], object()))
    assert np.array_equal(deliver(*pairs[0])[0].blobs[0], blob(2))


def test_they_share_it_also_if_each_message_has_its_own_bytes_of_a_computation(greeted):
    model, call = blob(1), object()
    first, second = (greeted()[0].pack([bytes(range(99)), model], call) for _ in range(2))
    assert first is second is not None
    assert greeted()[0].pack([bytes(99), model], call) is not first


def test_large_read_only_arrays_take_the_socket(greeted, monkeypatch):
    monkeypatch.setattr(shared_memory, "_ALWAYS_FITS", SIZE - 1)
    sender, frozen = greeted()[0], blob(1)
    assert sender.pack([frozen.data], None) is not None
    frozen.flags.writeable = False
    assert sender.pack([frozen.data], None) is None


def test_what_a_cache_keeps_does_not_hold_a_segment(greeted):
    one, other = greeted()
    kept = shared_memory.for_keeping(send(one, other, 1)[0])
    send(one, other, 2)
    assert len(segments()) == 1 and np.array_equal(kept, blob(1))


def test_without_memory_for_a_segment_the_socket_is_used(greeted, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    one, other = greeted()
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert send(one, other, 1)[1] > SIZE


@pytest.mark.parametrize("ends", [(OURS, "unix:other"), ("unix:other", OURS), ("host:1", "host:1")])
def test_only_a_clusters_own_processes_share(greeted, ends):
    one, other = greeted(*ends)
    assert send(one, other, 1)[1] > SIZE and send(other, one, 1)[1] > SIZE
    sender, _ = greeted()
    sender.send(Message(id=1), [blob(1)])
    frames = frames_of(sender)
    for link in (one, other):
        with pytest.raises(framing.ProtocolError, match="not agreed"):
            list(link.incoming(frames))


def test_nothing_but_a_segment_that_fits_its_description_is_opened(greeted, tmp_path):
    one, other = greeted()
    send(one, other, 1)
    (segment,) = shared_memory._pool.segments
    with open(tmp_path / "file", "wb") as file, socket.socket() as unconnected:
        for wrong in (
            {"file": file.fileno()},
            {"file": file.fileno(), "name": file.name},
            {"file": unconnected.fileno()},
            {"name": "fedexec-" + "0" * 32},
            {"sizes": [4 * SIZE]},
            {"receipt": 5000},
        ):
            shared = SharedBlobs(**{"file": segment.file, "name": segment.name, **wrong})
            frame = framing.WHOLE + Message(id=1, shared=shared).SerializeToString()
            with pytest.raises(framing.ProtocolError, match="cannot be opened"):
                list(other.incoming([frame]))
    assert (tmp_path / "file").read_bytes() == b""


VECTOR = tff.TensorType(np.float32, [SIZE])


@tff.federated_computation(
    tff.FederatedType(VECTOR, tff.SERVER), tff.FederatedType(np.float32, tff.CLIENTS)
)
def scale(model, factors):
    times = tff.tensorflow.computation(lambda x, y: x * y, VECTOR, np.float32)
    scaled = tff.federated_map(times, (tff.federated_broadcast(model), factors))
    return tff.federated_sum(scaled), scaled


def test_a_cluster_gives_the_same_results_without_using_its_sockets(bare_cluster, monkeypatch):
    models = np.random.default_rng(0).random((6, SIZE), np.float32)
    incoming, carried = framing.Link.incoming, []

    def counted(link, frames):
        return incoming(link, (carried.append(len(frame)) or frame for frame in frames))

    monkeypatch.setattr(framing.Link, "incoming", counted)
    for switched_off in ("1", "0"):
        carried.clear()
        with monkeypatch.context() as patch:
            patch.setenv("FEDEXEC_NO_SPEEDUPS", switched_off)
            federation = fedexec.connect(bare_cluster.addresses, timeout=PATIENCE)
        with federation:
            results = [scale(model, [2, 3]) for model in models]
        for model, (total, each) in zip(models, results):
            assert np.array_equal(each, [2 * model, 3 * model])
            assert np.array_equal(total, 2 * model + 3 * model)
        assert (sum(carried) > SIZE) == (switched_off == "1")


def held_segments():
    with open("/proc/self/maps") as maps:
        return {line.split()[5] for line in maps if "memfd:fedexec-" in line}


@pytest.mark.parametrize("lost", [0, 1])
def test_a_kill_leaves_no_segment_after_close(start_cluster, cleanup, lost):
    gc.collect()
    gc.disable()  # A program that has ended its calls may never collect again.
    cleanup.callback(gc.enable)
    cluster, model, before = start_cluster(workers=2), np.ones(SIZE, np.float32), held_segments()
    with fedexec.connect(cluster.addresses, timeout=1):
        scale(model, [2, 3])
        os.kill(cluster.workers[lost].pid, signal.SIGSTOP)
        with pytest.raises(fedexec.WorkerUnavailableError) as kept:
            scale(model, [2, 3])
        os.kill(cluster.workers[lost].pid, signal.SIGKILL)
    wait_for(lambda: held_segments() <= before, f"the segments to go after {kept.value}")
