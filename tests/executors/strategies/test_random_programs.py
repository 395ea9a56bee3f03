"""Random well-typed federated programs give stock TFF's answers.

FEDEXEC_TEST_PROGRAMS sets how many are tried.
"""

import collections
import os

import hypothesis
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import strategies as st

from tests import stacks
from tests.stacks import assert_same, at_clients, at_server

local, federated = tff.tensorflow.computation, tff.federated_computation
INT, VECTOR = tff.TensorType(np.int32), tff.TensorType(np.int32, [None])
NUMBERS = tff.SequenceType(np.int32)

# None of these is commutative, so a change of order shows.
mix = local(lambda a, b: (31 * a + b) % 1009, INT, INT)
split = local(lambda x: collections.OrderedDict(low=x % 7, high=(x // 7, x + 1)), INT)
count_to = local(lambda x: tf.data.Dataset.from_tensor_slices(x + tf.range(x % 4)), INT)
fold = local(lambda numbers: numbers.reduce(1, lambda a, b: (3 * a + b) % 1009), NUMBERS)
fold_from = local(
    lambda numbers, zero: numbers.reduce(zero, lambda a, b: (31 * a + b) % 1009), NUMBERS, INT
)
five = local(lambda: tf.constant(5))
keys_of = local(lambda x: tf.stack([x % 5, x % 3]), INT)
no_items = local(lambda: tf.zeros([0], tf.int32))
append = local(lambda items, x: tf.concat([items, [x]], 0), VECTOR, INT)
concatenate = local(lambda a, b: tf.concat([a, b], 0), VECTOR, VECTOR)
checksum = local(lambda items: tf.reduce_sum(items * tf.range(tf.size(items))) % 1009, VECTOR)
to_float = local(lambda x: tf.cast(x, tf.float64), INT)
to_int = local(lambda x: tf.cast(tf.floor(x + 1e-6), tf.int32), np.float64)
twice = federated(lambda f, x: f(f(x)), tff.FunctionType(INT, INT), INT)
square = federated(lambda x: mix(x, x), INT)
fourth = federated(lambda x: twice(square, x), INT)


def capture(value, offset):
    return tff.federated_map(federated(lambda x: mix(x, offset), INT), value)


def capture_for_stock(value, offset):
    """Stock TFF cannot run a mapped lambda that captures."""
    placement = value.type_signature.placement
    return tff.federated_map(mix, (value, tff.federated_value(offset, placement)))


def unpack(value):
    parts = tff.federated_map(split, value)
    return tff.federated_map(mix, (parts.high[1], parts.low))


def rezip(a, b):
    nested = tff.federated_zip(collections.OrderedDict(y=(a, b), x=b))
    return tff.federated_map(mix, tff.federated_zip((nested.x, nested.y[0])))


def select(clients, server):
    keys, most = tff.federated_map(keys_of, clients), tff.federated_value(4, tff.SERVER)
    return tff.federated_map(fold, tff.federated_select(keys, most, server, mix))


def reduce(value, zero):
    return tff.sequence_reduce(tff.federated_map(count_to, value), zero, mix)


def reduce_for_stock(value, zero):
    """TFF's worker aborts on some uses of `sequence_reduce`."""
    return tff.federated_map(fold_from, (tff.federated_map(count_to, value), zero))


FOR_STOCK = {capture: capture_for_stock, reduce: reduce_for_stock}


def mean(clients):
    return tff.federated_map(to_int, tff.federated_mean(tff.federated_map(to_float, clients)))


def at_either(name, kinds, build):
    return {f"{name}_{at}": (kinds.replace("P", at), at, build) for at in "CS"}


# For each step, the kinds of its operands and of its result: at the Clients, at the Server,
# Unplaced, or a Dataset at the clients.
STEPS = {
    **at_either("mix", "PP", lambda a, b: tff.federated_map(mix, (a, b))),
    **at_either("lambda", "P", lambda a: tff.federated_map(fourth, a)),
    **at_either("capture", "PU", capture),
    **at_either("unpack", "P", unpack),
    **at_either("rezip", "PP", rezip),
    **at_either("reduce", "PP", reduce),
    "unplaced": ("UU", "U", mix),
    "value_C": ("U", "C", lambda a: tff.federated_value(a, tff.CLIENTS)),
    "value_S": ("U", "S", lambda a: tff.federated_value(a, tff.SERVER)),
    "eval_C": ("", "C", lambda: tff.federated_eval(five, tff.CLIENTS)),
    "eval_S": ("", "S", lambda: tff.federated_eval(five, tff.SERVER)),
    "broadcast": ("S", "C", tff.federated_broadcast),
    "sum": ("C", "S", tff.federated_sum),
    "min": ("C", "S", tff.federated_min),
    "max": ("C", "S", tff.federated_max),
    "mean": ("C", "S", mean),
    "list": (
        "C",
        "S",
        lambda a: tff.federated_aggregate(a, no_items(), append, concatenate, checksum),
    ),
    "feed_back": (
        "CC",
        "C",
        lambda a, b: tff.federated_map(mix, (a, tff.federated_broadcast(tff.federated_sum(b)))),
    ),
    "select": ("CS", "C", select),
    "dataset": ("C", "D", lambda a: tff.federated_map(count_to, a)),
    "fold": ("D", "C", lambda a: tff.federated_map(fold, a)),
}


def program(steps, results, for_stock):
    """Operands count back from the newest value of their kind."""

    @federated(INT, at_server(INT), at_clients(INT), at_clients(NUMBERS))
    def run(unplaced, server, clients, datasets):
        values = {"U": [unplaced], "S": [server], "C": [clients], "D": [datasets]}
        for name, ages in steps:
            operands, result, build = STEPS[name]
            build = FOR_STOCK.get(build, build) if for_stock else build
            chosen = [values[kind][age % len(values[kind])] for kind, age in zip(operands, ages)]
            values[result].insert(0, build(*chosen))
        chosen = [values[kind][age % len(values[kind])] for kind, age in results]
        return values["C"][0], values["S"][0], chosen

    return run


ages, numbers = st.integers(0, 3), st.integers(0, 1008)


@hypothesis.seed(20240607)
@hypothesis.settings(
    max_examples=int(os.environ.get("FEDEXEC_TEST_PROGRAMS", 10)),
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.tuples(ages, ages)), min_size=6, max_size=16
    ),
    results=st.lists(st.tuples(st.sampled_from("USC"), ages), max_size=3),
    clients=st.lists(numbers, min_size=1, max_size=7),
    shared=st.tuples(numbers, numbers),
    groups=st.integers(1, 5),
)
def test_random_programs(on, bare_cluster, steps, results, clients, shared, groups):
    datasets = [
        tf.data.Dataset.from_tensor_slices(np.arange(x % 4, dtype=np.int32)) for x in clients
    ]
    arguments = (*shared, clients, datasets)
    with on("stock"):
        expected = program(steps, results, for_stock=True)(*arguments)
    ours = program(steps, results, for_stock=False)
    for name in ("in_process", "hand_built", "one_worker", "default", "plain"):
        with on(name):
            assert_same(ours(*arguments), expected, path=name)
    grouped = stacks.context_of(stacks.in_groups, bare_cluster.addresses, groups)
    with tff.framework.get_context_stack().install(grouped):
        assert_same(ours(*arguments), expected, path="groups")
