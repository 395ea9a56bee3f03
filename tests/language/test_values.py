"""Conformance: tensors, containers and state inside graphs, on every stack."""

from collections import OrderedDict, namedtuple

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.stacks import OURS, against_stock, assert_same, at_clients, everywhere, mapped, runs_on

local = tff.tensorflow.computation
# What TFF's own coordinator cannot send or rebuild.
our_coordinator = runs_on(*OURS, "worker_binary")

NUMBERS = [
    *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float16, np.float32, np.float64, np.complex64, np.complex128),
]
Point = namedtuple("Point", "y x")
Nothing = namedtuple("Nothing", "")


@attrs.define
class Box:
    label: object
    corner: object


def through_clients(*members):
    """Has every client copy a struct of these types."""
    return mapped(local(lambda value: tf.nest.map_structure(tf.identity, value), list(members)))


def extreme(dtype):
    return dtype(np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else 1.5)


copy_numbers = through_clients(
    *NUMBERS, *(tff.TensorType(dtype, [None, 2]) for dtype in NUMBERS for _ in range(2))
)


@everywhere
def test_every_numeric_dtype_as_a_scalar_a_matrix_and_an_empty_matrix():
    matrices = [np.full([rows, 2], extreme(dtype)) for dtype in NUMBERS for rows in (3, 0)]
    clients = [[*map(extreme, NUMBERS), *matrices]] * 2
    assert_same(copy_numbers(clients), clients)


@runs_on(*OURS)
def test_bfloat16_and_unknown_rank():
    bfloat16 = tf.bfloat16.as_numpy_dtype
    copy = through_clients(tff.TensorType(bfloat16, [2]), tff.TensorType(np.float32, None))
    clients = [
        [np.array([1.5, -2], bfloat16), np.float32(3)],
        [np.array([0, 8], bfloat16), np.ones([1, 2, 3], np.float32)],
    ]
    assert_same(copy(clients), clients)


copy_strings = through_clients(np.str_, tff.TensorType(np.str_, [None, 1]))


@everywhere
def test_strings_come_back_as_bytes():
    clients = [["ada", np.array([[b"a"], [b""], [b"\xff\x00"]], object)]]
    assert_same(copy_strings(clients), [[b"ada", clients[0][1]]])


@our_coordinator
def test_any_text_and_empty_arrays_of_it():
    result = copy_strings([["Zoë\0", [["東京"]]], [b"\0", np.zeros([0, 1], str)]])
    expected = [
        ["Zoë\0".encode(), np.array([["東京".encode()]], object)],
        [b"\0", np.zeros([0, 1], object)],
    ]
    assert_same(result, expected)


@everywhere
def test_results_have_the_containers_that_they_were_written_with():
    def nest(x):
        return OrderedDict(b=[x, (x,)], a=Box(Point(x, x + x), {"k": x}), c=OrderedDict(), d=[])

    assert_same(mapped(local(nest, np.int32))([1, 2]), [nest(np.int32(1)), nest(np.int32(2))])


@against_stock
def test_an_empty_named_tuple():
    assert_same(local(lambda x: (x, Nothing()), np.int32)(1), (np.int32(1), Nothing()))


@our_coordinator
def test_arguments_match_by_name_whatever_their_container():
    difference = mapped(local(lambda p: p["x"] - p["y"], OrderedDict(x=np.int32, y=np.int32)))
    clients = [{"y": 1, "x": 10}, Point(y=2, x=20), (30, 3), OrderedDict(y=tf.constant(4), x=40)]
    assert difference(clients) == [9, 18, 27, 36]
    assert local(lambda x: x / 2, np.float32)(3) == 1.5
    assert difference(zip(np.array([5, 6]), range(2))) == [5, 5]


def same_at_clients(member):
    return tff.federated_computation(lambda values: values, at_clients(member))


@our_coordinator
def test_sparse_tensors():
    sparsify = local(lambda dense: tf.sparse.from_dense(dense), tff.TensorType(np.int32, [None, 2]))
    clients = [[[0, 1], [2, 0], [0, 3]], [[0, 0]]]
    results = mapped(sparsify)(clients)
    for each in (results, same_at_clients(sparsify.type_signature.result)(results)):
        assert [tf.sparse.to_dense(sparse).numpy().tolist() for sparse in each] == clients
    parts = tff.StructType(tff.structure.to_elements(sparsify.type_signature.result))
    assert mapped(local(lambda sparse: tf.reduce_sum(sparse.values), parts))(results) == [6, 0]


@our_coordinator
def test_ragged_tensors():
    triangle = local(lambda rows: tf.ragged.range(tf.range(rows)), np.int32)
    results = mapped(triangle)([3, 1])
    for each in (results, same_at_clients(triangle.type_signature.result)(results)):
        assert [ragged.to_list() for ragged in each] == [[[], [0], [0, 1]], [[]]]


@against_stock
def test_variables_start_afresh_for_every_client_and_call():
    @local(np.int32)
    def count(x):
        total, start = tf.Variable(100), tf.Variable(x)
        with tf.control_dependencies([total.assign_add(start)]):
            return total.read_value()

    for _ in range(2):
        assert mapped(count)(list(range(6))) == list(range(100, 106))


@against_stock
def test_lookup_tables_start_afresh_for_every_client():
    @local(tff.TensorType(np.str_, [None]))
    def look_up(words):
        numbered = tf.lookup.KeyValueTensorInitializer(words, tf.range(tf.size(words)))
        seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        with tf.control_dependencies([seen.insert(words, tf.ones_like(words, tf.int32))]):
            return tf.lookup.StaticHashTable(numbered, -1).lookup(tf.constant("b")), seen.size()

    assert mapped(look_up)([["a", "b"], ["b"], ["c", "d", "e"]]) == [(1, 2), (0, 1), (-1, 3)]


@runs_on("in_process", "default")
def test_queues_start_afresh_for_every_client():
    @local(np.int32)
    def leave_one_behind(x):
        queue = tf.queue.FIFOQueue(100, tf.int32, [[]], shared_name="queue")
        with tf.control_dependencies([queue.enqueue_many([[x, x]])]):
            return queue.dequeue()

    assert mapped(leave_one_behind)([1, 2, 3, 4]) == [1, 2, 3, 4]


@runs_on("in_process", "default")
@pytest.mark.parametrize("size", [4, 2**16])
def test_arguments_and_results_share_no_memory(size):
    vector = tff.TensorType(np.float32, [size])

    @local(vector)
    def bump(x):
        variable = tf.Variable(x)
        with tf.control_dependencies([variable.assign_add(tf.ones_like(x))]):
            return variable.read_value(), x

    given = tf.zeros([size]).numpy()
    bumped, same = bump(given)
    same += 5
    assert not given.any() and (bumped == 1).all()
    first, second = tff.federated_computation(lambda x: x, at_clients(vector))([given, given])
    first += 1
    assert not second.any() and not given.any()
