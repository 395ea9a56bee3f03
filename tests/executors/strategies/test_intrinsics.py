"""Conformance: the intrinsics and the structure of the language, on every stack."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.stacks import (
    OURS,
    against_stock,
    at_clients,
    at_server,
    beyond_stock,
    elements,
    everywhere,
    runs_on,
)

local, federated = tff.tensorflow.computation, tff.federated_computation
INTS, FLOATS = at_clients(np.int32), at_clients(np.float32)
UNARY = tff.FunctionType(np.int32, np.int32)
VECTOR = tff.TensorType(np.int32, [None])

double = local(lambda x: 2 * x, np.int32)
add = local(lambda a, b: a + b, np.int32, np.int32)
subtract = local(lambda a, b: a - b, np.int32, np.int32)
seven = local(lambda: tf.constant(7))
noise = local(lambda: tf.random.uniform([], dtype=tf.float64))
no_items = local(lambda: tf.zeros([0], tf.int32))
append = local(lambda items, x: tf.concat([items, [x]], 0), VECTOR, np.int32)
concatenate = local(lambda a, b: tf.concat([a, b], 0), VECTOR, VECTOR)
reverse = local(lambda items: items[::-1], VECTOR)
row = local(lambda table, key: table[key], tff.TensorType(np.float32, [None, 2]), np.int32)


@federated(FLOATS, FLOATS)
def statistics(values, weights):
    return OrderedDict(
        sum=tff.federated_sum(values),
        mean=tff.federated_mean(values),
        weighted=tff.federated_mean(values, weights),
        min=tff.federated_min(values),
        max=tff.federated_max(values),
    )


@everywhere
@pytest.mark.parametrize("values", [[3.0], [3.0, -1.0, 4.0, 1.0, 8.0]], ids=["one", "five"])
def test_aggregations(values):
    weights = [float(i + 1) for i in range(len(values))]
    assert statistics(values, weights) == pytest.approx(
        {
            "sum": np.sum(values),
            "mean": np.mean(values),
            "weighted": np.average(values, weights=weights),
            "min": np.min(values),
            "max": np.max(values),
        }
    )


@beyond_stock
def test_zero_clients():
    result = statistics([], [])
    assert result["sum"] == 0 and np.isnan(result["mean"])
    assert centre([]) == ([], 0)


@everywhere
def test_no_clients_when_no_argument_gives_their_number():
    assert federated(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))() == 0


@everywhere
def test_aggregate_folds_clients_in_order_and_then_reports():
    @federated(INTS)
    def backwards(values):
        return tff.federated_aggregate(values, no_items(), append, concatenate, reverse)

    assert backwards([5, 1, 4, 2, 3]).tolist() == [3, 2, 4, 1, 5]


@everywhere
def test_broadcast_value_eval_and_map():
    @federated(at_server(np.int32), INTS)
    def placements(server, clients):
        shared = tff.federated_broadcast(server)
        return (
            tff.federated_map(double, server),
            tff.federated_map(subtract, (clients, shared)),
            tff.federated_map(double, shared),
            shared,
            tff.federated_value(1, tff.SERVER),
            tff.federated_value(2, tff.CLIENTS),
            tff.federated_sum(shared),
            tff.federated_eval(seven, tff.SERVER),
            tff.federated_eval(seven, tff.CLIENTS),
            clients,
        )

    expected = (20, [-9, -8, -7], [20, 20, 20], 10, 1, 2, 30, 7, [7, 7, 7], [1, 2, 3])
    assert placements(10, [1, 2, 3]) == expected


@everywhere
def test_all_equal_argument_and_selection_from_it():
    @federated(tff.FederatedType([np.int32, np.int32], tff.CLIENTS, all_equal=True), INTS)
    def shifted(pair, values):
        return tff.federated_map(add, (pair[1], values))

    assert shifted((1, 100), [1, 2, 3]) == [101, 102, 103]


@everywhere
def test_nested_zip_and_selection():
    @federated(at_server(np.int32), INTS, FLOATS)
    def zipped(server, a, b):
        nested = tff.federated_zip(OrderedDict(z=a, y=(b, tff.federated_broadcast(server))))
        return nested, nested.y[0], tff.federated_zip((server, OrderedDict(k=server)))

    assert zipped(9, [1, 2], [0.5, 1.5]) == (
        [{"z": 1, "y": (0.5, 9)}, {"z": 2, "y": (1.5, 9)}],
        [0.5, 1.5],
        (9, {"k": 9}),
    )


@federated(INTS)
def centre(values):
    doubled = tff.federated_map(double, values)
    first = tff.federated_map(
        subtract, (doubled, tff.federated_broadcast(tff.federated_sum(doubled)))
    )
    second = tff.federated_map(add, (first, tff.federated_broadcast(tff.federated_sum(first))))
    return tff.federated_map(subtract, (second, doubled)), tff.federated_sum(second)


@everywhere
def test_dependent_stages():
    doubled = 2 * np.array([1, 2, 3, 4, 5])
    first = doubled - doubled.sum()
    second = first + first.sum()
    assert centre([1, 2, 3, 4, 5]) == ((second - doubled).tolist(), second.sum())


@everywhere
def test_a_random_value_is_drawn_once_for_each_client_however_many_stages_use_it():
    same = local(lambda value, _: value, np.float64, np.float64)

    @federated(INTS)
    def draws(_):
        values = tff.federated_eval(noise, tff.CLIENTS)
        total = tff.federated_sum(values)
        return total, tff.federated_map(same, (values, tff.federated_broadcast(total)))

    total, values = draws([0] * 4)
    assert len(set(values)) == 4
    assert total == pytest.approx(sum(values), abs=1e-12)


@everywhere
def test_a_random_value_at_the_server_is_the_same_for_everyone():
    same = local(lambda value: value, np.float64)

    @federated(INTS)
    def draws(_):
        value = tff.federated_eval(noise, tff.SERVER)
        return value, tff.federated_map(same, tff.federated_broadcast(value))

    value, copies = draws([0] * 4)
    assert copies == [value] * 4


@federated(at_server(row.type_signature.parameter[0]), at_clients(tff.TensorType(np.int32, [3])))
def select_rows(table, keys):
    return tff.federated_select(keys, tff.federated_value(3, tff.SERVER), table, row)


@everywhere
def test_select_gives_each_client_its_slices_in_the_order_of_its_keys():
    table, keys = np.arange(8, dtype=np.float32).reshape(4, 2), [[3, 0, 3], [1, 2, 0], [2, 2, 2]]
    slices = [np.stack(elements(dataset)) for dataset in select_rows(table, keys)]
    np.testing.assert_array_equal(slices, table[keys])


@against_stock
def test_select_of_named_slices_with_keys_that_clients_compute():
    named = local(lambda value, key: OrderedDict(a=key, z=value * key), np.int32, np.int32)
    keys_of = local(lambda x: tf.stack([x, x + 1]), np.int32)
    digits = local(
        lambda slices: slices.reduce(0, lambda total, s: 100 * total + s["z"] - s["a"]),
        tff.SequenceType(named.type_signature.result),
    )

    @federated(at_server(np.int32), INTS)
    def run(value, starts):
        keys = tff.federated_map(keys_of, starts)
        slices = tff.federated_select(keys, tff.federated_value(9, tff.SERVER), value, named)
        return tff.federated_map(digits, slices)

    assert run(11, [1, 3, 5]) == [1020, 3040, 5060]


@everywhere
def test_empty_structures():
    nothing = local(lambda x: (), np.int32)
    from_nothing = local(lambda empty: 1, ())

    @federated(at_server(()), INTS)
    def run(state, values):
        empties = tff.federated_map(nothing, values)
        ones = tff.federated_map(from_nothing, empties)
        return state, empties, tff.federated_sum(ones), tff.federated_broadcast(state), ()

    assert run((), [1, 2, 3]) == ((), [(), (), ()], 3, (), ())


@everywhere
def test_unplaced_computations():
    assert seven() == 7
    assert subtract(b=1, a=5) == 4
    assert federated(lambda x: add(double(x), seven()), np.int32)(3) == 13
    assert federated(lambda: 5)() == 5


@against_stock
def test_polymorphic_computations():
    square = local(lambda x: x * x)
    total_of_squares = federated(
        lambda values: tff.federated_sum(tff.federated_map(square, values))
    )
    both = federated(lambda a, b: (total_of_squares(a), total_of_squares(b)), INTS, FLOATS)
    assert (square(3), square(0.5)) == (9, 0.25)
    assert both([1, 2], [0.5, 1.5]) == (5, 2.5)


@federated(UNARY, np.int32)
def twice(function, x):
    return function(function(x))


@everywhere
def test_mapped_lambdas_and_higher_order_functions():
    quadruple = federated(lambda x: twice(double, x), np.int32)
    assert federated(lambda values: tff.federated_map(quadruple, values), INTS)([1, 2]) == [4, 8]


@runs_on(*OURS, "worker_binary")
def test_computations_as_arguments():
    map_with = federated(lambda function, values: tff.federated_map(function, values), UNARY, INTS)
    total = federated(tff.federated_sum, INTS)
    apply = federated(lambda function, values: function(values), total.type_signature, INTS)
    assert twice(double, 3) == 12
    assert map_with(double, [1, 2, 3]) == [2, 4, 6]
    assert apply(total, [1, 2, 3]) == 6


@beyond_stock
def test_lambdas_that_capture():
    @federated(OrderedDict(step=np.int32, unused=INTS), UNARY, INTS)
    def run(settings, function, values):
        offset = double(settings.step)

        @federated(np.int32)
        def shift(x):
            inner = federated(lambda y: add(add(x, y), offset), np.int32)
            return twice(inner, function(settings.step))

        fold = federated(lambda total, x: add(add(total, x), offset), np.int32, np.int32)
        report = federated(lambda total: subtract(total, settings.step), np.int32)
        shifted = tff.federated_map(shift, values)
        return shifted, tff.federated_aggregate(shifted, 0, fold, add, report)

    shifted = [2 * (x + 10) + 10 for x in (1, 2, 3)]
    assert run({"step": 5, "unused": [0] * 3}, double, [1, 2, 3]) == (shifted, sum(shifted) + 25)


@beyond_stock
def test_a_function_that_returns_a_function():
    @federated(np.int32)
    def adder(a):
        return federated(lambda b: add(a, b), np.int32)

    run = federated(lambda a, values: tff.federated_map(adder(a), values), np.int32, INTS)
    assert run(10, [1, 2, 3]) == [11, 12, 13]


@everywhere
def test_data_descriptors():
    doubled = federated(lambda values: tff.federated_map(double, values), INTS)
    described = tff.framework.DataDescriptor(doubled, [1, 2, 3], INTS, 3)
    dot = federated(lambda a, b: tff.federated_map(add, (a, b)), INTS, INTS)
    assert doubled(described) == [4, 8, 12]
    assert double(tff.framework.DataDescriptor(double, 5, tff.TensorType(np.int32))) == 20
    assert dot(described, [10, 20, 30]) == [12, 24, 36]
