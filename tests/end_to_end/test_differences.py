"""Where fedexec and stock TFF differ. docs/compatibility.md lists the same."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.stacks import at_clients, at_server, mapped

local, federated = tff.tensorflow.computation, tff.federated_computation
INTS, NUMBERS = at_clients(np.int32), tff.SequenceType(np.int64)
add = local(lambda a, b: a + b, np.int32, np.int32)


def test_mappings_match_by_key_and_not_by_position(on):
    epochs = mapped(local(lambda m: m["epochs"], OrderedDict(size=np.int32, epochs=np.int32)))
    for stack, expected in {"stock": [20], "default": [1]}.items():
        with on(stack):
            assert epochs([OrderedDict(epochs=1, size=20)]) == expected


def test_a_dataset_that_two_computations_read_is_shuffled_anew_for_the_second(on):
    order = mapped(local(lambda numbers: numbers.batch(9).get_single_element(), NUMBERS))
    twice = federated(lambda clients: (order(clients), order(clients)), at_clients(NUMBERS))

    def same_order(stack, **options):
        with on(stack):
            return np.array_equal(*twice([tf.data.Dataset.range(9).shuffle(9, seed=1, **options)]))

    assert same_order("stock") and not same_order("default")
    assert same_order("default", reshuffle_each_iteration=False)


def test_select_keeps_the_fields_that_stock_tff_swaps(on):
    named = local(lambda value, key: OrderedDict(z=value, a=key), np.int32, np.int32)
    first_z = local(lambda slices: slices.get_single_element()["z"])

    @federated(at_server(np.int32), at_clients(tff.TensorType(np.int32, [1])))
    def run(value, keys):
        slices = tff.federated_select(keys, tff.federated_value(9, tff.SERVER), value, named)
        return tff.federated_map(first_z, slices)

    for stack, expected in {"stock": [3], "default": [100], "worker_binary": [100]}.items():
        with on(stack):
            assert run(100, [[3]]) == expected


def test_sequence_operators_keep_the_fields_that_stock_tff_swaps(on):
    element = OrderedDict(z=np.int32, a=np.int32)
    add_z = local(lambda total, each: total + each["z"], np.int32, element)
    run = federated(lambda given: tff.sequence_reduce(given, 0, add_z), tff.SequenceType(element))
    dataset = tf.data.Dataset.from_tensors(OrderedDict(z=100, a=3))
    for stack, expected in {"stock": 3, "default": 100}.items():
        with on(stack):
            assert run(dataset) == expected


def test_a_table_that_was_computed_does_not_travel(on):
    @local(np.int64)
    def look_up(key):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([key], [key]), -1)
        return tf.data.Dataset.range(2).map(table.lookup)

    with on("default"), pytest.raises(fedexec.ComputationError, match="lookup table.*constants"):
        mapped(look_up)([1])


def test_a_returned_dataset_may_not_read_files(on, tmp_path):
    (path := tmp_path / "lines.txt").write_text("a\nb\n")
    lines = local(lambda name: tf.data.TextLineDataset(name), np.str_)
    read = local(lambda name: lines(name).batch(9).get_single_element(), np.str_)
    with on("default"):
        with pytest.raises(fedexec.PolicyError, match="reads files.*Return its elements"):
            mapped(lines)([str(path)])
        assert mapped(read)([str(path)])[0].tolist() == [b"a", b"b"]


def test_the_plain_protocol_places_clients_by_position(start_cluster, bare_cluster, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "ada").write_text("at the site")
    (elsewhere := tmp_path / "bo").write_text("elsewhere")
    addresses = [*start_cluster([site]).addresses, bare_cluster.addresses[0]]
    read = mapped(local(lambda name: tf.io.read_file(name), np.str_))
    with fedexec.connect(addresses, rpc_mode="REQUEST_REPLY") as federation:
        assert federation.client_ids == []
        assert read(["ada", str(elsewhere)]) == [b"at the site", b"elsewhere"]
        with pytest.raises(fedexec.ComputationError, match="NotFound"):
            read(["ada", "ada"])


def test_streaming_to_tffs_own_worker_suggests_the_plain_protocol(stock_address):
    with pytest.raises(fedexec.WorkerUnavailableError, match='rpc_mode="REQUEST_REPLY"'):
        fedexec.connect([stock_address])


def test_failures_cross_the_plain_protocol_in_both_directions(on):
    divide = mapped(local(lambda x: 6 // x, np.int32))
    for stack, error in {
        "worker_binary": fedexec.ComputationError,
        "stock_coordinator": Exception,
    }.items():
        with on(stack):
            with pytest.raises(error, match="division by zero"):
                divide([1, 0])
            assert divide([1, 2]) == [6, 3]


def test_tffs_own_worker_cannot_map_a_lambda_that_captures(on):
    @federated(np.int32, INTS)
    def shift(offset, values):
        return tff.federated_map(federated(lambda x: add(x, offset), np.int32), values)

    with on("worker_binary"), pytest.raises(fedexec.ComputationError, match="NOT_FOUND"):
        shift(1, [2])
