"""A read-only array travels once to each worker, and is right when it must travel again."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec.executors import eager
from fedexec.language import read_only
from fedexec.limits import Limits
from fedexec.tensor_memory import aligned_bytes
from fedexec.transport.streaming import encoding
from fedexec.transport.streaming.encoding import ArgumentCache
from fedexec.transport.streaming.protocol_pb2 import Batch, Value
from tests.end_to_end.failures.peers import RawCoordinator

LENGTH = 25_000
SIZE = 4 * LENGTH
VECTOR = tff.TensorType(np.float32, [LENGTH])


@tff.tensorflow.computation((VECTOR, VECTOR), np.int32)
def first_values(pair, _):
    # Were the cached memory TensorFlow's to write in, this would change it.
    doubled = tf.Variable(pair[0]).assign_add(pair[0])
    return tf.stack([doubled[0] / 2, pair[1][0]])


@tff.federated_computation(
    tff.FederatedType((VECTOR, VECTOR), tff.SERVER), tff.FederatedType(np.int32, tff.CLIENTS)
)
def look(pair, clients):
    return pair, tff.federated_map(first_values, (tff.federated_broadcast(pair), clients))


def filled(value, writeable=False):
    array = np.full(LENGTH, value, np.float32)
    array.flags.writeable = writeable
    return array


def call(federation, *pair):
    """What the clients saw, how many arrays travelled, and in how many round trips."""
    with tff.framework.get_context_stack().install(federation.context):
        _, seen = look(pair, [0, 1, 2, 3])
    (values,) = {tuple(each) for each in seen}
    return list(values), federation.last_call.bytes_sent // SIZE, federation.last_call.round_trips


@pytest.fixture
def small(start_worker):
    return start_worker("small", "--limit", f"array_cache_bytes={2 * SIZE + SIZE // 2}")


def test_it_travels_once_to_each_worker_and_comes_back_as_itself(sites, connect):
    federation, frozen, changing = connect(*sites[:2]), filled(1), filled(2, writeable=True)
    assert call(federation, frozen, changing) == ([1, 2], 4, 1)
    assert call(federation, frozen, changing) == ([1, 2], 2, 1)
    assert call(federation, read_only.sealed(frozen), frozen) == ([1, 1], 0, 1)

    (same, copy), _ = look((frozen, changing), [0])
    assert same is frozen
    assert copy.flags.writeable and not np.shares_memory(copy, changing)


def test_an_array_that_was_changed_behind_its_flag_is_never_stale(sites, connect):
    federation, array = connect(sites[0]), filled(1, writeable=True)
    earlier_view = array[:]
    array.flags.writeable = False
    assert call(federation, array, array) == ([1, 1], 1, 1)
    earlier_view[0] = 5
    assert call(federation, array, array) == ([5, 5], 1, 1)


def test_a_view_of_a_writable_array_is_not_read_only(sites, connect):
    federation, view = connect(sites[0]), filled(3, writeable=True)[:]
    view.flags.writeable = False
    assert [call(federation, view, view)[1] for _ in range(2)] == [2, 2]


def test_an_eviction_or_a_restart_is_recovered_from(small, connect):
    federation, rival = connect(small), connect(small)
    one, two = filled(1), filled(2)
    assert call(federation, one, two) == ([1, 2], 2, 1)
    assert call(federation, filled(3), two) == ([3, 2], 1, 1)
    assert call(federation, one, two) == ([1, 2], 1, 1)
    assert call(rival, filled(4), filled(5)) == ([4, 5], 2, 1)
    assert call(federation, one, two) == ([1, 2], 2, 2)
    small.restart()
    assert call(federation, one, two)[0] == [1, 2]


def test_a_coordinator_cannot_name_anothers_array(sites):
    def naming(**content):
        batch = Batch(executor=1, compute="nothing")
        leaves = [{"shape": [2], "digest": bytes(32), **content}]
        type_ = encoding.encode_type(tff.TensorType(np.int32, [2]))
        batch.operations.add(value={"type": type_, "leaves": leaves})
        return batch

    with RawCoordinator(sites[0]) as owner, RawCoordinator(sites[0]) as other:
        owner.ask(batch=naming(inline=bytes(8)))
        assert not owner.ask(batch=naming()).missing
        assert other.ask(batch=naming()).missing


def test_a_worker_that_states_no_room_is_sent_plain_tensors():
    encoder, encoded = encoding.Encoder((), ArgumentCache(2**20, array_bytes=0)), Value()
    encoder.write(read_only.ReadOnlyArgument.of(filled(1)), VECTOR, encoded)
    assert (encoded.leaves[0].digest, len(encoder.blobs[0]), encoder.keyed) == (b"", SIZE, {})


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int32])
def test_tensorflow_reads_a_cached_array_where_it_lies(dtype):
    cached, type_ = aligned_bytes(SIZE), tff.TensorType(dtype, [SIZE // dtype().nbytes])
    named = Value(leaves=[{"shape": type_.shape, "digest": bytes(32)}])
    array = encoding.Decoder([], Limits(), find=lambda _: cached).read(named, type_)
    assert np.shares_memory(eager._to_array(eager._to_tensor(array, type_), type_), cached)
