"""Slices of a client's columns are the batches that tf.data gives, in the same order."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.executors.strategies.one_site import IDS, SIZES, OneSite, write_clients
from tests.executors.strategies.test_fused_pass import computation, examples
from tests.stacks import mapped


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_clients(tmp_path_factory.mktemp("site"))


def spelled(batches):
    """Every element, and where each batch ends."""

    def step(text, batch):
        parts = [tf.strings.reduce_join(tf.as_string(batch[key]), separator=",") for key in "xy"]
        return tf.strings.join([text, *parts, "|"], " ")

    return batches.reduce(tf.constant(""), step)


def by_tf_data(folder, pipeline, ids=SIZES):
    clients = [dict(np.load(folder / f"{name}.npz")) for name in ids]
    return [spelled(pipeline(tf.data.Dataset.from_tensor_slices(c))).numpy() for c in clients]


def in_two_graphs(pipeline):
    batches = computation(lambda client_id: pipeline(examples(client_id)), np.str_)
    spell = computation(spelled, batches.type_signature.result)
    return tff.federated_computation(
        lambda ids: tff.federated_map(spell, tff.federated_map(batches, ids)), IDS
    )


SLICED = {
    "batch": lambda rows: rows.batch(3),
    "whole": lambda rows: rows.batch(4, drop_remainder=True).repeat(2),
    "never": lambda rows: rows.batch(3).repeat(0),
    "shuffle": lambda rows: rows.shuffle(5, seed=3).batch(5),
    "epochs": lambda rows: rows.shuffle(100, seed=0).batch(5, drop_remainder=True).repeat(3),
    "same_order": lambda rows: (
        rows.shuffle(9, 1, reshuffle_each_iteration=False).batch(2).repeat(2)
    ),
}
NOT_SLICED = {
    "repeat_first": lambda rows: rows.repeat(2).batch(5),
    "shuffled_batches": lambda rows: rows.batch(2).shuffle(9, seed=1),
    "skip": lambda rows: rows.skip(1).batch(2),
    "computed_elsewhere": lambda rows: rows.batch(rows.cardinality() // 2 + 1),
}


@pytest.mark.parametrize("name", [*SLICED, *NOT_SLICED])
def test_same_batches(folder, name):
    site, pipeline = OneSite(folder), {**SLICED, **NOT_SLICED}[name]
    assert site.fused(in_two_graphs(pipeline), SIZES) == by_tf_data(folder, pipeline)
    assert len(site.ran) == len(SIZES)
    assert site.runs_with("MakeIterator") == (0 if name in SLICED else len(SIZES))


ARGUMENTS = {
    "batches": (lambda rows: rows.batch(3), lambda given: given, True),
    "whole_batches": (lambda rows: rows.batch(4, True), lambda given: given.repeat(2), True),
    "rows": (lambda rows: rows, SLICED["epochs"], True),
    "single_rows": (lambda rows: rows, lambda given: given, False),
    "batches_of_batches": (lambda rows: rows.batch(2, True), lambda given: given.batch(2), False),
    "shuffled_batches": (lambda rows: rows.batch(2), lambda given: given.shuffle(9, 1), False),
    "more_steps": (lambda rows: rows.batch(3).skip(1), lambda given: given, False),
}


@pytest.mark.parametrize(("here", "there", "is_sliced"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_datasets_that_are_arguments(folder, here, there, is_sliced):
    site, clients = OneSite(folder), [dict(np.load(folder / f"{name}.npz")) for name in SIZES]
    given = [here(tf.data.Dataset.from_tensor_slices(client)) for client in clients]
    type_ = tff.SequenceType(tff.types.tensorflow_to_type(given[0].element_spec))
    spell = computation(lambda dataset: spelled(there(dataset)), type_)
    program = tff.federated_computation(
        lambda each: tff.federated_map(spell, each), tff.FederatedType(type_, tff.CLIENTS)
    )
    assert site.compare(program, given) == by_tf_data(folder, lambda rows: there(here(rows)))
    assert site.runs_with("MakeIterator") == (0 if is_sliced else len(SIZES))


@pytest.mark.parametrize("shuffle", [False, True])
def test_settings_may_be_inputs(folder, shuffle):
    def pipeline(rows, size, passes, seed):
        return (rows.shuffle(8, seed) if shuffle else rows).batch(size).repeat(passes)

    @computation(tff.StructType([np.int64] * 3), np.str_)
    def spell(settings, client_id):
        return tf.function(lambda r, s: spelled(pipeline(r, *s)))(examples(client_id), [*settings])

    @tff.federated_computation(spell.type_signature.parameter[0], IDS)
    def program(settings, ids):
        return tff.federated_map(spell, (tff.federated_value(settings, tff.CLIENTS), ids))

    site = OneSite(folder)
    for size, passes, seed in [(1, 1, 5), (5, 3, 6), (2**62, 2, 7)]:
        expected = by_tf_data(folder, lambda r: pipeline(r, min(size, 99), passes, seed))  # noqa: B023
        assert site.fused(program, (size, passes, seed), SIZES) == expected
        assert site.loads == 1 and not site.runs_with("MakeIterator")
    with pytest.raises(fedexec.ComputationError, match="BatchDataset"):
        site.fused(program, (0, 1, 1), SIZES)


def test_a_shuffle_that_is_passed_over_twice_changes_in_between(folder):
    @computation(np.str_)
    @tf.function
    def twice(client_id):
        batches = examples(client_id).shuffle(20, seed=1).batch(4)
        first = spelled(batches)
        with tf.control_dependencies([first]):
            return first, spelled(batches)

    first, second = OneSite(folder).compare(mapped(twice), ["12"])
    assert first != second


def test_an_endless_dataset_is_left_to_tf_data(folder):
    @computation(np.str_)
    def until_it_fails(client_id):
        batches = examples(client_id).batch(5).repeat()
        return batches.reduce(0, lambda n, _: tf.gather(tf.range(1, 9), n))

    with pytest.raises(fedexec.ComputationError, match="Gather"):
        OneSite(folder).fused(mapped(until_it_fails), ["7"])


def test_a_client_too_large_for_memory_keeps_its_iterator(folder):
    site, pipeline = OneSite(folder, cache_bytes=3 * 100), SLICED["epochs"]
    assert site.fused(in_two_graphs(pipeline), SIZES) == by_tf_data(folder, pipeline)
    assert site.runs_with("MakeIterator") == 2 and len(site.ran) == len(SIZES)
