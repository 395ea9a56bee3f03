"""The sequence operators and `federated_select`, on fields that are not in alphabetical order."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.stacks import at_clients, at_server, elements, runs_on

local, federated = tff.tensorflow.computation, tff.federated_computation
Visit = namedtuple("Visit", "y x")
# From a name to a way to make an element of two numbers, and to get the first of them back.
# No other test may use these fields' names for another kind, since TFF remembers every type.
KINDS = {
    "mapping": (lambda one, two: OrderedDict(v=one, u=two), lambda e: e["v"]),
    "record": (Visit, lambda e: e.y),
    "nested": (
        lambda one, two: OrderedDict(w=Visit(one, two), b=two + 0),
        lambda e: e["w"].y,
    ),
}
each_kind = pytest.mark.parametrize(("make", "first"), KINDS.values(), ids=KINDS)
SCALAR = tff.TensorType(np.int64)


def type_of(make):
    return local(lambda one, two: make(one, two), SCALAR, SCALAR).type_signature.result


def dataset_of(make):
    return tf.data.Dataset.range(1, 4).map(lambda i: make(10 * i, i))


@runs_on("default", "plain")
@each_kind
def test_operators_on_arguments(make, first):
    element = type_of(make)
    add = local(lambda total, e: total + first(e), SCALAR, element)
    negate = local(lambda e: make(-first(e), tf.constant(7, tf.int64)), element, unpack=False)

    @federated(at_clients(tff.SequenceType(element)))
    def run(clients):
        zero = tff.federated_value(np.int64(0), tff.CLIENTS)
        negated = tff.sequence_map(negate, clients)
        return tff.sequence_reduce(negated, zero, add), tff.sequence_sum(clients), negated

    (total,), (sums,), (negated,) = run([dataset_of(make)])
    assert (total, first(sums)) == (-60, 60)
    assert [first(each) for each in elements(negated)] == [-10, -20, -30]


@runs_on("default")
@each_kind
def test_operators_between_graphs(make, first):
    build = local(lambda: dataset_of(make))
    same = federated(lambda e: e, type_of(make), unpack=False)
    add = local(lambda total, e: total + first(e), SCALAR, type_of(make))
    total = local(lambda given: given.reduce(np.int64(0), lambda so_far, e: so_far + first(e)))

    @federated
    def run():
        return (
            tff.sequence_reduce(build(), np.int64(0), add),
            total(tff.sequence_map(same, build())),
        )

    assert run() == (60, 60)


@runs_on("default")
@each_kind
def test_select(make, first):
    row = local(lambda value, key: make(value, tf.cast(key, tf.int64)), SCALAR, np.int32)
    read = local(lambda slices: first(slices.get_single_element()))

    @federated(at_server(SCALAR), at_clients(tff.TensorType(np.int32, [1])))
    def run(value, keys):
        slices = tff.federated_select(keys, tff.federated_value(9, tff.SERVER), value, row)
        return tff.federated_map(read, slices)

    assert run(100, [[3]]) == [100]


@runs_on("default")
def test_names_that_serve_both_kinds_are_refused():
    record = namedtuple("Both", "q p")
    build = local(lambda: dataset_of(record))
    as_mapping = tff.SequenceType(OrderedDict(q=SCALAR, p=SCALAR))
    count = local(lambda given: given.cardinality(), as_mapping)
    same = local(lambda e: e, as_mapping.element, unpack=False)
    run = federated(lambda: count(tff.sequence_map(same, build())))
    with pytest.raises(fedexec.ComputationError, match="could swap the fields q, p"):
        run()
