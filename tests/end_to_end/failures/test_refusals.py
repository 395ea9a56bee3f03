"""Set-ups that cannot work, and messages that make no sense."""

import hashlib
import struct

import grpc
import numpy as np
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec._tff import computation_pb2, executor_pb2
from fedexec._version import __version__
from fedexec.transport import tff_protocol
from fedexec.transport.channels import addresses
from fedexec.transport.streaming import encoding, framing
from harness.processes import PATIENCE
from tests.end_to_end.failures.peers import RawCoordinator, echo_batch, raw_worker, whole
from tests.end_to_end.failures.programs import expected, sum_given, summarise

VECTOR = np.arange(3, dtype=np.uint8)


def start(message_id, *sizes):
    return framing.START + struct.pack(f"<{1 + len(sizes)}Q", message_id, *sizes)


def assert_serves(coordinator):
    assert coordinator.ask(batch=echo_batch(VECTOR)).result.leaves[0].inline == VECTOR.tobytes()


def test_another_version_is_refused_at_once_with_both_versions(sites):
    with raw_worker({"protocol": 99, "version": "7.1"}) as address:
        both = f"{address}.*'7.1' with protocol 99.*'{__version__}' with protocol 2.*one version"
        with pytest.raises(fedexec.WorkerUnavailableError, match=both):
            fedexec.connect([address], timeout=100 * PATIENCE)
    with RawCoordinator(sites[0], protocol=99) as newer:
        assert (newer.greeting.hello.protocol, newer.greeting.hello.version) == (2, __version__)
        assert newer.receive() is None


def test_a_port_that_is_taken_is_an_error_and_its_owner_carries_on(
    launcher, sites, tmp_path, connect, gate
):
    argv = ["worker", "--port", str(sites[0].port)]
    second = launcher.start("harness.workers:serve", argv, {}, log=tmp_path / "log")
    assert second.wait() == 1
    assert f"Cannot listen on {sites[0].address}: the port is taken" in second.output
    connect(sites[0])
    assert summarise(gate.path, ["ann"]) == expected(["ann"])


def test_a_worker_that_is_listed_twice_is_an_error(sites, relay_to, connect, start_worker):
    north = sites[0]
    with pytest.raises(fedexec.ArgumentError, match=f"{north.address} is listed twice"):
        connect(north, north)
    relay = relay_to(north)
    with pytest.raises(fedexec.ArgumentError, match=f"{north.address} and {relay.address} are the"):
        connect(north, relay)
    with pytest.raises(fedexec.ArgumentError, match="both called 'north'.*--name"):
        connect(north, start_worker("north"))


BAD_FRAMES = {
    "an empty frame": [b""],
    "an unknown kind": [b"\x09abc"],
    "no message": [framing.WHOLE + b"\xff\xff\xff"],
    "a truncated message": [whole(batch=echo_batch(VECTOR))[:-4]],
    "a chunk without a start": [framing.CHUNK + b"abc"],
    "a truncated start": [start(1, 10)[:-1]],
    "two starts": [start(1, 10), start(2, 10)],
    "an empty part": [start(1, 10, 0)],
    "a chunk that is too long": [start(1, 2), framing.CHUNK + b"abc"],
    "a frame that is too long": [framing.START + bytes(2**26 + 8)],
}


@pytest.mark.parametrize("case", BAD_FRAMES)
def test_a_bad_frame_ends_its_own_stream_only(case, sites):
    with RawCoordinator(sites[0]) as bystander, RawCoordinator(sites[0]) as sender:
        sender.send(*BAD_FRAMES[case])
        assert sender.receive().error.message.startswith("The worker received a")
        assert sender.receive() is None
        assert_serves(bystander)


def value(type_, *leaves):
    serialized = type_ if isinstance(type_, bytes) else encoding.encode_type(type_)
    operation = {"name": "x", "value": {"type": serialized, "leaves": leaves}}
    return {"executor": 1, "operations": [operation], "compute": "x"}


def nested(depth):
    type_ = tff.TensorType(np.int32)
    for _ in range(depth):
        type_ = tff.StructType([type_])
    return tff.types.serialize_type(type_).SerializeToString()


def computation(serialized):
    leaf = {"inline": serialized, "digest": hashlib.sha256(serialized).digest()}
    return value(tff.FunctionType(None, np.int32), leaf)


BYTES, TEXT = tff.TensorType(np.uint8, [None]), tff.TensorType(np.str_)
BAD_REQUESTS = [
    (value(b"\xff"), "a type that cannot be read"),
    (value(b""), "a type that cannot be read"),
    (value(nested(31)), "nested more than 30 deep"),
    (value(BYTES), "fewer parts"),
    (value(BYTES, {"shape": [0]}, {}), "more parts"),
    (value(BYTES, {"shape": [2, 2]}), "another shape"),
    (value(BYTES, {"shape": [2**63], "inline": b"abc"}), "does not match its shape"),
    (value(BYTES, {"shape": [3], "blob": 7}), "blob that was not sent"),
    (value(TEXT, {"inline": struct.pack("<Q", 2**64 - 1)}), "does not match its shape"),
    (value(tff.FederatedType(np.int32, tff.CLIENTS), {"shape": [2**40]}), "the limit clients"),
    (value(tff.SequenceType(np.int32), {"inline": b"\xff"}), "holds a dataset"),
    (value(tff.SequenceType(np.int32), {}), "without its graph"),
    (value(tff.FunctionType(None, np.int32), {"inline": b"a", "digest": b"b"}), "its digest"),
    (computation(b"\xff"), "computation that cannot be"),
    (computation(computation_pb2.Computation().SerializeToString()), "cannot run"),
    ({"executor": 1, "compute": "nothing"}, "has no value 'nothing'"),
    (
        {"executor": 1, "operations": [{"name": "x"}]},
        "an operation of a kind that it does not know",
    ),
    ({"executor": 2, "clients": 2**32 - 1}, "the limit clients"),
]


def test_a_bad_request_is_refused_and_its_stream_goes_on(sites):
    with RawCoordinator(sites[0]) as coordinator:
        answers = [coordinator.ask(batch=batch).error.message for batch, _ in BAD_REQUESTS]
        assert [a for a, (_, reason) in zip(answers, BAD_REQUESTS) if reason not in a] == []
        assert "does not know" in coordinator.ask(missing=True).error.message
        assert_serves(coordinator)


def test_an_oversized_message_is_refused_before_any_of_it_is_sent(sites, start_worker):
    generous = start_worker("generous", "--limit", f"value_bytes={2**62}")
    for worker, reason in ((sites[0], "--limit value_bytes=N"), (generous, "free memory")):
        with RawCoordinator(worker) as coordinator:
            coordinator.send(start(7, 10, 2**50))
            refusal = coordinator.receive()
            assert (refusal.id, refusal.error.kind) == (7, "PolicyError")
            assert reason in refusal.error.message
            coordinator.send(framing.ABANDON)
            assert_serves(coordinator)


def test_a_message_that_breaks_off_leaves_nothing_behind(start_worker):
    worker = start_worker("solo")
    with RawCoordinator(worker) as coordinator:
        coordinator.send(start(9, 10, 2**20), framing.CHUNK + b"abc")
        assert_serves(coordinator)
    worker.wait_until(streams=0, executors=0, calls=0)


@pytest.mark.parametrize("method", ["GetExecutor", "CreateValue", "Compute"])
def test_the_plain_protocol_refuses_nonsense_too(method, sites):
    with addresses.open_channel(sites[0].address) as channel:
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(f"/{tff_protocol.SERVICE}/{method}")(b"\xff\xff", timeout=PATIENCE)
        assert raised.value.code() == grpc.StatusCode.INTERNAL
        reply = channel.unary_unary(f"/{tff_protocol.SERVICE}/GetExecutor")(b"", timeout=PATIENCE)
        executor = executor_pb2.GetExecutorResponse.FromString(reply).executor
        disposal = executor_pb2.DisposeExecutorRequest(executor=executor).SerializeToString()
        channel.unary_unary(f"/{tff_protocol.SERVICE}/DisposeExecutor")(disposal, timeout=PATIENCE)
        assert executor.id


BAD_REPLIES = {
    "a bad frame": (lambda _: [b"\x09"], fedexec.WorkerUnavailableError),
    "no value": (lambda number: [whole(id=number)], fedexec.ComputationError),
    "half a value": (
        lambda number: [whole(id=number, result={"leaves": [{"inline": b"ab"}]})],
        fedexec.ComputationError,
    ),
    "amnesia": (
        lambda number: [whole(id=number, missing=True)],
        fedexec.ComputationError,
    ),
    "a huge value": (lambda number: [start(number, 10, 2**50)], fedexec.PolicyError),
}


@pytest.mark.parametrize("case", BAD_REPLIES)
def test_a_bad_reply_is_an_error_that_names_the_worker(case):
    answer, kind = BAD_REPLIES[case]
    with (
        raw_worker({"protocol": framing.PROTOCOL_VERSION, "name": "odd"}, answer) as address,
        fedexec.connect([address], timeout=PATIENCE),
        pytest.raises(kind, match="odd") as raised,
    ):
        sum_given([1.0])
    assert raised.value.worker == "odd"
