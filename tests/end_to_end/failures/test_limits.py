"""Each limit refuses what is past it, names its setting, and leaves the worker serving."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.concurrency.threads import finish
from fedexec.limits import GIB, Limits
from fedexec.machine import free_memory
from fedexec.transport.channels import addresses
from fedexec.transport.streaming import encoding, framing
from harness.processes import wait_for
from tests.end_to_end.failures.peers import RawCoordinator
from tests.end_to_end.failures.programs import echo, expected, sum_given, summarise


def at_clients(function):
    step = tff.tensorflow.computation(function, np.float32)
    clients = tff.FederatedType(np.float32, tff.CLIENTS)
    return tff.federated_computation(lambda x: tff.federated_map(step, x), clients)


def many_nodes(x):
    for _ in range(300):
        x = tf.sin(x)
    return x


PAST_THE_LIMIT = {
    "value_bytes": (100_000, lambda: echo()([np.zeros(5_000_000, np.uint8)])),
    "computation_bytes": (
        100_000,
        lambda: at_clients(lambda x: tf.reduce_sum(x * np.arange(1e5, dtype=np.float32)))([1.0]),
    ),
    "graph_nodes": (200, lambda: at_clients(many_nodes)([1.0])),
    "clients": (3, lambda: sum_given([1.0] * 4)),
}


@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_a_workers_limit(name, start_worker, connect):
    limit, exceed = PAST_THE_LIMIT[name]
    worker = start_worker("small", "--limit", f"{name}={limit}")
    for rpc_mode in ("STREAMING", "REQUEST_REPLY"):
        connect(worker, rpc_mode=rpc_mode)
        with pytest.raises(fedexec.PolicyError, match=f"of {limit:,}.*--limit {name}=N") as raised:
            exceed()
        assert raised.value.worker in ("small", worker.address)
        assert sum_given([1.0] * 3) == 3


@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_a_coordinators_limit(name, sites, connect):
    limit, exceed = PAST_THE_LIMIT[name]
    if name == "graph_nodes":  # A coordinator counts the nodes of the graphs that it runs itself.
        exceed = lambda: tff.tensorflow.computation(many_nodes, np.float32)(1.0)  # noqa: E731
    federation = connect(sites[0], limits={name: limit})
    with pytest.raises(fedexec.PolicyError, match=f'of {limit:,}.*limits={{"{name}": N}}'):
        exceed()
    assert federation.last_call is None or federation.last_call.bytes_sent == 0
    assert sum_given([1.0] * 3) == 3


def test_what_is_past_a_limit_is_not_sent_to_its_end(sites, start_worker, relay_to, connect):
    size = 50_000_000
    relay = relay_to(start_worker("small", "--limit", "value_bytes=100000"))
    relay.bytes_per_second = 5_000_000
    connect(relay)
    with pytest.raises(fedexec.PolicyError, match="--limit value_bytes"):
        echo()([np.zeros(size, np.uint8)])
    assert sum_given([1.0]) == 1
    assert relay.sent < size / 2

    relay = relay_to(sites[0])
    relay.bytes_per_second = 5_000_000
    connect(relay, limits={"value_bytes": 100_000})
    with pytest.raises(fedexec.PolicyError, match='north.*limits={"value_bytes"'):
        at_clients(lambda x: tf.fill([size // 4], x))([1.0])
    assert sum_given([1.0]) == 1
    assert relay.received < size / 2


def test_calls_wait_their_turn_until_too_many_are_waiting(
    start_worker, site_flags, connect, gate, in_background
):
    limits = ["--limit", "running_calls=1", "--limit", "waiting_calls=1"]
    worker = start_worker("north", *site_flags["north"], *limits)
    gate.hold("ann")
    running = in_background(connect(worker), summarise, gate.path, ["ann"])
    gate.wait_for_arrival(worker, "ann")
    federations = [connect(worker), connect(worker)]
    others = [
        in_background(federation, summarise, gate.path, ["art"]) for federation in federations
    ]
    refused = wait_for(lambda: [f for f in federations if f.last_call], "one to be refused")
    with pytest.raises(fedexec.PolicyError, match="--limit waiting_calls=N"):
        others.pop(federations.index(refused[0]))()
    assert gate.arrivals(worker, "art") == 0
    gate.release()
    assert (running(), others[0]()) == (expected(["ann"]), expected(["art"]))


def test_the_numbers_of_coordinators_and_workers(sites, start_worker, connect):
    worker = start_worker("small", "--limit", "coordinators=1")
    with RawCoordinator(worker), pytest.raises(fedexec.FedexecError, match="--limit coordinators"):
        connect(worker)
    worker.wait_until(streams=0)
    connect(worker)
    assert sum_given([1.0]) == 1
    with pytest.raises(fedexec.PolicyError, match='limits={"workers": N}'):
        connect(*sites, limits={"workers": 2})


def test_what_a_small_cache_has_evicted_is_sent_again(start_worker, connect):
    federation = connect(start_worker("small", "--limit", "graph_cache_bytes=1"))
    assert [sum_given([1.0, 2.0]) for _ in range(2)] == [3, 3]
    assert federation.last_call.round_trips == 2


def test_a_silent_plain_coordinator_loses_its_values(start_worker):
    worker = start_worker("small", "--limit", "idle_seconds=1")
    with addresses.open_channel(worker.address) as channel:
        executor = fedexec.framework.RemoteExecutor(channel, rpc_mode="REQUEST_REPLY")
        finish(executor.create_value(1, np.int32))
        worker.wait_until(executors=0)
        executor.close()


def test_nesting(sites, connect):
    def deep_echo(depth):
        type_, value = tff.TensorType(np.int32), 7
        for _ in range(depth):
            type_, value = tff.StructType([type_]), (value,)
        clients = tff.FederatedType(type_, tff.CLIENTS)
        return tff.federated_computation(lambda x: x, clients)([value])

    connect(sites[0])
    for depth in (29, 30, 31):
        with pytest.raises(fedexec.ArgumentError, match="nested 30 deep at most, counting the two"):
            deep_echo(depth)
    assert tf.nest.flatten(deep_echo(28)) == [7]


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"client": 1}, "no limit 'client': write clients, or choose from"),
        ({"running_calls": 1}, "a worker's: set it with --limit"),
        ({"clients": 0}, "clients must be a whole number from 1"),
        ({"clients": True}, "clients must be a whole number from 1"),
        ([("clients", 1)], "limits must be a mapping of names"),
    ],
)
def test_a_wrong_limit_is_an_error(limits, reason, sites, connect):
    with pytest.raises(fedexec.ArgumentError, match=reason):
        connect(sites[0], limits=limits)


def test_the_manual_has_every_limit_with_its_default():
    pages = [Path(__file__).parents[3] / f"docs/{name}.md" for name in ("failures", "data")]
    tables = "".join(page.read_text().partition("## Limits")[2] for page in pages)
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+)( [GM]iB)? \|", tables, re.M)
    units = {"": 1, " MiB": 2**20, " GiB": GIB}
    listed = {name: int(n.replace(",", "")) * units[unit] for name, n, unit in rows}
    defaults = dict(Limits())
    assert listed == {**defaults, "idle_seconds": framing.IDLE_SECONDS}


def test_strings_and_many_small_tensors_stay_out_of_the_message(sites, connect, monkeypatch):
    monkeypatch.setattr(encoding, "_INLINE_BYTES_IN_ALL", 100)
    connect(sites[0])
    texts = [[b"", b"\0a\0", "é".encode() * 20_000], [], [b"x" * 90], [b"y" * 90]]
    assert [list(each) for each in echo(np.str_)(texts)] == texts

    encoder, message = encoding.Encoder(), encoding.Value()
    type_ = tff.FederatedType(tff.TensorType(np.uint8, [50]), tff.CLIENTS)
    encoder.write([np.zeros(50, np.uint8)] * 1000, type_, message)
    assert len(encoder.blobs) == 998


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["one tensor", "many tensors", "strings"])
def test_values_over_2_gib_travel_both_ways(kind, start_worker, connect):
    if free_memory() < (needed := 15 if kind == "strings" else 10) * GIB:
        pytest.skip(f"It needs {needed} GiB of free memory.")
    size = 2**31 + 2**20
    connect(start_worker("large"), timeout=30)
    if kind == "strings":
        sent = [[bytes([index]) * (size // 128) for index in range(128)]]
        assert [list(each) for each in echo(np.str_)(sent)] == sent
        return
    words = np.arange(size // 4, dtype=np.int32)
    sent = np.array_split(words, 1 if kind == "one tensor" else 64)
    returned = echo(np.int32)(sent)
    assert len(returned) == len(sent)
    assert all(map(np.array_equal, returned, sent))
