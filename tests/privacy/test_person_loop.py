"""People who share a call of the graph give what each gives in a call of their own."""

import os
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import Privacy
from fedexec.graphs.speed import speedups
from fedexec.privacy import mechanism
from harness import workers
from tests.privacy.site import Site, private_sum, total_of_a

# More people than one call takes, of whom about half have one row.
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"who": RANDOM.integers(200, size=260)})
ROWS["a"], ROWS["b"] = RANDOM.integers(-64, 65, size=(2, len(ROWS))) / 64
ROWS["y"] = (ROWS.a > 0).astype(int)
PEOPLE = ROWS.groupby("who")
TOTALS, SIZES = PEOPLE.a.sum(), PEOPLE.size()
ALONE = "A person runs alone."


def serve(argv, together):
    if not together:
        os.environ[speedups.VARIABLE] = "1"
    alone = mechanism._PersonRuns._alone
    mechanism._PersonRuns._alone = lambda *given: print(ALONE, flush=True) or alone(*given)
    return workers.serve(argv, {})


@pytest.fixture(scope="module")
def sites(launcher, tmp_path_factory):
    """One with the speed-ups, and one without."""

    def site(together):
        def start(function, argv, constants, log):
            return launcher.start(f"{__name__}:serve", argv, together, log=log)

        folder = tmp_path_factory.mktemp("people")
        return Site(types.SimpleNamespace(start=start), folder, {"all": ROWS}).worker

    started = [site(True), site(False)]
    yield started
    for worker in started:
        worker.process.kill()


def both_ways(sites, call, alone=0):
    """Returns both results. With the speed-ups, just `alone` people get a call to themselves."""
    results = []
    for worker, wanted in zip(sites, (alone, len(TOTALS))):
        before = worker.process.output.count(ALONE)
        with fedexec.connect([worker.address]):
            results.append(call(["all"]))
        assert worker.process.output.count(ALONE) == before + wanted
    return results


def check(sites, function, of_each, alone=0):
    together, apart = both_ways(sites, private_sum(Privacy(2, 0), function), alone)
    np.testing.assert_array_equal(together, apart)
    assert together == pytest.approx(np.clip(of_each, -2, 2).sum(), abs=1e-3)


def in_batches(rows, **options):
    batches = rows.batch(2, **options).repeat(2)
    return batches.reduce(0.0, lambda total, batch: total + tf.reduce_mean(batch["a"]))


def batch_means(a):
    return sum(a[start : start + 2].mean() for start in range(0, len(a), 2))


def shuffled(rows, start=0.0):
    batches = rows.shuffle(9, seed=1).batch(2)
    return batches.reduce(start, lambda total, batch: total + tf.reduce_sum(batch["a"]))


def twice(rows):
    return shuffled(rows, in_batches(rows))


def branching(rows):
    total = total_of_a(rows)
    doubled = tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, 2 * x), (0, total))[1]
    return tf.cond(total > 0, lambda: doubled, lambda: total)


def skipping_errors(rows):
    """A failure that its own graph gets over must not end the call for the next person."""
    checked = rows.map(
        lambda row: {"a": tf.debugging.check_numerics(tf.sqrt(row["a"]), "") * 0 + 1}
    )
    return total_of_a(checked.ignore_errors().prefetch(1))


@pytest.mark.parametrize(
    "function, of_each",
    [
        (total_of_a, TOTALS),
        (in_batches, 2 * PEOPLE.a.agg(batch_means)),
        (
            lambda rows: in_batches(rows, drop_remainder=True),
            PEOPLE.a.agg(lambda a: a[: len(a) // 2 * 2].sum()),
        ),
        (twice, TOTALS + 2 * PEOPLE.a.agg(batch_means)),
        (branching, TOTALS.where(TOTALS <= 0, 4 * TOTALS)),
        (skipping_errors, PEOPLE.a.agg(lambda a: (a >= 0).sum())),
        (lambda rows: tf.cast(total_of_a(rows), tf.float64) * 1e300, 2 * np.sign(TOTALS)),
    ],
)
def test_the_sum_is_the_same(sites, function, of_each):
    check(sites, function, of_each)


def test_a_graph_that_cannot_run_op_by_op_gets_a_call_for_each_person(sites):
    of_each = TOTALS + 2 * PEOPLE.a.agg(batch_means)
    check(sites, lambda rows: shuffled(rows) + in_batches(rows), of_each, len(TOTALS))


def test_a_person_whose_rows_are_too_large_for_a_speed_up_still_counts(sites):
    def step(total, batch):
        x = tf.where(batch["a"] > 0.9, 2.0**40, 1.0)[:, None]
        return total + 0.5 * tf.matmul(x, tf.ones_like(x), transpose_a=True)

    large = PEOPLE.a.max() > 0.9
    of_each = (SIZES / 2).mask(large, 2)
    check(sites, lambda rows: rows.batch(2).reduce(tf.zeros([1, 1]), step), of_each, large.sum())


def in_a_variable(rows):
    return tf.Variable(0.0).assign_add(total_of_a(rows))


def in_a_table(rows):
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 0.0)
    with tf.control_dependencies([table.insert(0, table.lookup(0) + total_of_a(rows))]):
        return tf.reshape(table.lookup(0), [])


def in_a_constant(rows):
    return tf.raw_ops.InplaceAdd(x=[0.0], i=[0], v=[total_of_a(rows)])[0]


def in_an_iterator(rows):
    return tf.cast(iter(tf.data.Dataset.range(999)).get_next(), tf.float32) + total_of_a(rows)


def in_a_cache(rows):
    return total_of_a(rows.cache())


@pytest.mark.parametrize(
    "function", [in_a_variable, in_a_table, in_a_constant, in_a_cache, tf.function(in_an_iterator)]
)
def test_nothing_is_kept_for_the_next_person(sites, function):
    check(sites, function, TOTALS)


def test_a_seeded_stream_starts_anew_for_each_person(sites):
    def draws(rows):
        generator = tf.random.Generator.from_seed(1)
        order = tf.data.Dataset.range(8).shuffle(8, seed=1).take(1).get_single_element()
        drawn = tf.stack([generator.uniform([], 0, 8, tf.int64), order])
        return tf.one_hot(drawn, 8) + 0 * total_of_a(rows)

    for counts in both_ways(sites, private_sum(Privacy(2, 0), draws)):
        assert counts.max(axis=1).round().tolist() == [len(TOTALS)] * 2


def test_each_person_has_a_token_of_their_own_for_an_id(sites):
    examples = fedexec.client_dataset({"a": tf.float32})

    def bucket(client_id):
        return tf.one_hot(tf.strings.to_hash_bucket_fast(client_id, 4), 4), examples(client_id)

    summed = private_sum(Privacy(2, 0), lambda pair: pair[0] + 0 * total_of_a(pair[1]), bucket)
    for counts in both_ways(sites, summed):
        assert counts.min() > len(TOTALS) / 20


def asserting(total):
    with tf.control_dependencies([tf.debugging.Assert(total < 0, [total])]):
        return tf.identity(total)


def failing_beside_the_result(total):
    late = tf.debugging.check_numerics(tf.math.log(-total), "")
    return tf.tuple([total], control_inputs=[late])[0]


def of_another_shape(total):
    result = tf.fill([tf.where(total < 0, 1, 2)], total)
    result.set_shape([1])
    return result


def with_bytes_in_the_error(total):
    return total + tf.strings.to_number(tf.where(total < 0, b"0", b"\xff\xfe"))


@pytest.mark.parametrize(
    "spoil", [asserting, failing_beside_the_result, of_another_shape, with_bytes_in_the_error]
)
def test_a_failure_costs_only_its_own_person(sites, spoil):
    check(sites, lambda rows: spoil(total_of_a(rows)), TOTALS[TOTALS < 0], (TOTALS >= 0).sum())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_result_that_is_not_finite_costs_only_its_own_person(sites, bad):
    def spoilt(rows):
        return tf.where((total := total_of_a(rows)) < 0, total, bad)

    check(sites, spoilt, TOTALS[TOTALS < 0])


@pytest.mark.parametrize("size", [0, 3, 2**14])
def test_results_of_any_size_and_of_both_precisions_keep_their_places(sites, size):
    def parts(rows):
        total = total_of_a(rows)
        return tf.fill([size], total), tf.fill([min(size, 2), 2], tf.cast(total, tf.float64) + 1)

    together, apart = both_ways(sites, private_sum(Privacy(1000, 0), parts))
    for one, other, wanted in zip(together, apart, (TOTALS.sum(), (TOTALS + 1).sum())):
        np.testing.assert_array_equal(one, other)
        np.testing.assert_allclose(one, wanted, atol=1e-3)


def test_a_deadline_stops_the_loop_and_is_no_failure_of_a_person(sites):
    def endless(rows):
        return tf.while_loop(lambda x: x < 99, lambda x: [x * 0], [total_of_a(rows)])[0]

    before = sites[0].process.output.count(ALONE)
    with (
        fedexec.connect([sites[0].address], deadline=2),
        pytest.raises(fedexec.DeadlineExceededError),
    ):
        private_sum(Privacy(1, 0), endless)(["all"])
    sites[0].wait_until(calls=0)
    assert sites[0].process.output.count(ALONE) == before


def test_training_is_the_same(sites):
    def model_fn():
        dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.Input([2]), dense])

    process = fedexec.learning.build_fed_avg(
        model_fn,
        data=fedexec.client_dataset((tf.TensorSpec([2]), tf.int32), columns=(["a", "b"], "y")),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        client_optimizer=tff.learning.optimizers.build_sgdm(1.0),
        privacy=Privacy(0.3, 0),
    )
    updates = []
    for _, rows in PEOPLE:
        update = rows[["a", "b"]].to_numpy().T @ (np.eye(2)[rows.y] - 0.5) / len(rows)
        updates.append(update / max(1, np.linalg.norm(update) / 0.3))
    for state, _ in both_ways(sites, lambda ids: process.next(process.initialize(), ids)):
        (kernel,) = state.global_model_weights.trainable
        np.testing.assert_allclose(kernel, np.mean(updates, axis=0), atol=1e-5)
