"""Conformance: datasets and the sequence operators, on every stack."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.stacks import (
    OURS,
    against_stock,
    assert_same,
    at_clients,
    at_server,
    beyond_stock,
    elements,
    everywhere,
    mapped,
    runs_on,
)

local, federated = tff.tensorflow.computation, tff.federated_computation
Dataset = tf.data.Dataset
our_coordinator = runs_on(*OURS, "worker_binary")

NUMBERS = tff.SequenceType(np.int64)
# Not in alphabetical order, which is how tf.data keeps the fields of a mapping.
RECORD = OrderedDict(z=np.int64, a=np.int64)
Record = namedtuple("Record", "z a")

count_to = local(lambda n: Dataset.range(n), np.int64)
first_eight = local(lambda numbers: numbers.batch(8).take(1).get_single_element(), NUMBERS)
each_first_eight = mapped(first_eight)
shift_in = local(lambda digits, digit: 10 * digits + digit, np.int64, np.int64)
double = local(lambda x: 2 * x, np.int64)


def records(container):
    return Dataset.range(1, 4).map(lambda i: container(z=10 * i, a=i))


def lists(arrays):
    return [array.tolist() for array in arrays]


@everywhere
def test_datasets_as_arguments():
    clients = [Dataset.range(3), Dataset.range(2).repeat(), [np.int64(4), np.int64(5)]]
    assert lists(each_first_eight(clients)) == [[0, 1, 2], [0, 1] * 4, [4, 5]]


@everywhere
def test_datasets_as_results():
    assert [elements(dataset) for dataset in mapped(count_to)([2, 0, 3])] == [[0, 1], [], [0, 1, 2]]
    assert elements(count_to(2)) == [0, 1]
    endless = mapped(local(lambda numbers: numbers.repeat(), NUMBERS))([Dataset.range(2)])
    assert elements(endless[0].take(5)) == [0, 1, 0, 1, 0]


@everywhere
def test_a_dataset_that_is_returned_untouched():
    same = federated(lambda clients: clients, at_clients(tff.SequenceType(RECORD)))
    assert_same(same([records(OrderedDict)]), [records(OrderedDict)])


@everywhere
def test_datasets_pass_between_placements():
    @federated(at_server(np.int64), at_clients(np.int64))
    def run(size, _):
        return each_first_eight(tff.federated_broadcast(tff.federated_map(count_to, size)))

    assert lists(run(3, [0, 0, 0])) == [[0, 1, 2]] * 3


# TFF's worker aborts on this one.
@runs_on(*OURS, "stock_coordinator")
def test_sequence_reduce_and_map():
    @federated(NUMBERS, at_server(NUMBERS), at_clients(NUMBERS))
    def run(unplaced, server, clients):
        zero = np.int64(0)
        return (
            tff.sequence_reduce(tff.sequence_map(double, unplaced), zero, shift_in),
            tff.sequence_reduce(server, tff.federated_value(zero, tff.SERVER), shift_in),
            tff.sequence_reduce(
                tff.sequence_map(double, clients), tff.federated_value(zero, tff.CLIENTS), shift_in
            ),
        )

    clients = [Dataset.range(1, 4), Dataset.range(0), Dataset.range(3, 5)]
    assert run(Dataset.range(1, 5), Dataset.range(7, 10), clients) == (2468, 789, [246, 0, 68])


@everywhere
def test_sequence_map_at_the_clients():
    @federated(at_clients(NUMBERS))
    def run(clients):
        zero = tff.federated_value(np.int64(0), tff.CLIENTS)
        return tff.sequence_reduce(tff.sequence_map(double, clients), zero, shift_in)

    assert run([Dataset.range(1, 4)]) == [246]


@against_stock
def test_sequence_operators_on_structures():
    pair = OrderedDict(a=np.int64, z=np.int64)
    swap = local(lambda a, z: OrderedDict(b=z + 1, y=(a,)), pair)
    step = local(
        lambda total, e: 1000 * total + e["b"] * 10 + e["y"][0],
        np.int64,
        swap.type_signature.result,
    )
    run = federated(
        lambda given: tff.sequence_reduce(tff.sequence_map(swap, given), np.int64(0), step),
        tff.SequenceType(pair),
    )
    assert mapped(run)([records(lambda z, a: OrderedDict(a=a, z=z))]) == [111_212_313]


@beyond_stock
def test_sequence_sum():
    pairs = tff.SequenceType(OrderedDict(a=np.int64, z=np.int64))
    total = federated(tff.sequence_sum, at_clients(pairs))
    assert total([records(OrderedDict), []]) == [{"z": 60, "a": 6}, {"z": 0, "a": 0}]
    assert federated(tff.sequence_sum, NUMBERS)(Dataset.range(5)) == 10


@beyond_stock
def test_sequence_map_stays_lazy_and_can_be_returned():
    quadruple = federated(lambda x: double(double(x)), np.int64)
    run = federated(lambda given: tff.sequence_map(quadruple, given), at_clients(NUMBERS))
    assert elements(run([Dataset.range(3)])[0]) == [0, 4, 8]
    run = federated(lambda given: tff.sequence_map(double, given), at_clients(NUMBERS))
    assert elements(run([Dataset.counter()])[0].take(3)) == [0, 2, 4]


@beyond_stock
def test_sequence_map_with_a_lambda_that_captures():
    @federated(np.int64, at_clients(NUMBERS))
    def run(digit, clients):
        append = federated(lambda x: shift_in(x, digit), np.int64)
        return each_first_eight(tff.sequence_map(append, clients))

    assert lists(run(7, [Dataset.range(3), Dataset.range(4, 5)])) == [[7, 17, 27], [47]]


@runs_on("default", "worker_binary")
@pytest.mark.parametrize("wanted", [OrderedDict, Record])
def test_fields_of_elements_match_by_name(wanted):
    def total(dataset):
        fields = dataset.map(lambda e: e if wanted is OrderedDict else e._asdict())
        return fields.reduce(np.int64(0), lambda total, e: total + e["z"] - e["a"])

    clients = [
        *(records(container) for container in (OrderedDict, dict, Record)),
        records(lambda z, a: OrderedDict(a=a, z=z)),
        records(lambda z, a: (z, a)),
        [{"a": i, "z": 10 * i} for i in (1, 2, 3)],
    ]
    assert mapped(local(total, tff.SequenceType(wanted(**RECORD))))(clients) == [54] * 6


@our_coordinator
def test_returned_datasets_keep_their_structure():
    def build(n):
        return Dataset.range(n).map(lambda i: (Record(z=i, a=tf.as_string(i)), {"b": [i, i][0]}))

    assert_same(mapped(local(build, np.int64))([2]), [build(2)])


def numbered(words):
    numbers = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
    table = tf.lookup.StaticHashTable(numbers, -1)
    return Dataset.from_tensor_slices(words).map(table.lookup)


@runs_on("default", "plain", "stock")
def test_arguments_that_capture_a_lookup_table_or_a_variable():
    offset = tf.Variable(10, dtype=tf.int64)
    clients = [numbered(["b", "c", "a"]), Dataset.range(2).map(lambda x: x + offset)]
    assert lists(each_first_eight(clients)) == [[2, -1, 1], [10, 11]]
    offset.assign(20)
    assert lists(each_first_eight(clients)) == [[2, -1, 1], [20, 21]]


@runs_on("default", "plain", "stock")
def test_results_that_capture_a_lookup_table():
    number = mapped(local(numbered, tff.TensorType(np.str_, [None])))
    passed_on = federated(
        lambda words: each_first_eight(number(words)), number.type_signature.parameter
    )
    assert lists(passed_on([["b", "c"], ["a"]])) == [[2, -1], [1]]
    assert [elements(dataset) for dataset in number([["b", "c"], ["a"]])] == [[2, -1], [1]]


@runs_on("default")
def test_a_dataset_that_a_computation_built_with_a_table_can_be_an_argument():
    number = local(numbered, tff.TensorType(np.str_, [None]))
    assert lists(each_first_eight([number(["b", "c"]), number(["a"])])) == [[2, -1], [1]]


def shuffled(seed):
    return Dataset.range(4).shuffle(4, seed=seed).repeat(2)


@against_stock
def test_a_seeded_shuffle_gives_the_same_epochs_on_every_call():
    expected = [elements(shuffled(seed)) for seed in (1, 2)]
    assert expected[0][:4] != expected[0][4:]
    clients, inside = [shuffled(1), shuffled(2)], mapped(local(shuffled, np.int64))
    run = federated(lambda seeds: each_first_eight(inside(seeds)), at_clients(np.int64))
    for _ in range(2):
        assert lists(each_first_eight(clients)) == expected
        assert first_eight(clients[0]).tolist() == expected[0]
        assert lists(run([1, 2])) == expected


@against_stock
def test_cached_datasets_keep_to_their_own_elements():
    clients = [Dataset.range(n, n + 2).cache().repeat(2) for n in range(3)]
    assert lists(each_first_eight(clients)) == [[n, n + 1] * 2 for n in range(3)]


@runs_on("default")
@pytest.mark.slow
def test_a_dataset_over_100_mb_travels_both_ways():
    rows = np.arange(2**20 * 14, dtype=np.int64).reshape(14, -1)
    assert rows.nbytes > 100 * 2**20
    skip = mapped(
        local(lambda given: given.skip(13), tff.SequenceType(tff.TensorType(np.int64, [2**20])))
    )
    (result,) = skip([Dataset.from_tensor_slices(rows)])
    np.testing.assert_array_equal(elements(result), rows[13:])
