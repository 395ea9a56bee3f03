"""Measures a lower bound on epsilon, by trying to tell whether one planted person took part.

The method is that of Jagielski et al. (2020): guess from each result, and bound the rates of right
and wrong guesses with Clopper and Pearson's intervals.
"""

import types

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy import stats

import fedexec
from fedexec.privacy import noise
from fedexec.privacy.person_graph import for_each_person
from harness import workers
from tests.privacy.site import AMPLE, IDS, Site

pytestmark = pytest.mark.slow

PRIVACY, DELTA = fedexec.Privacy(clip_norm=1, noise_multiplier=2.5), 1e-5
CLAIMED = PRIVACY.epsilon(1, DELTA)
PLANTED, HUGE, RUNS_IN_A_CALL = 777, 1e6, 20
# With several rows each, they share a call of the graph with the planted person.
OTHERS = pd.DataFrame({"who": [1, 2, 3] * 2, "a": [1, 2, 3] * 2, "b": 0, "y": 0})
# The planted person has many rows, and some in each of two clients.
OWN = pd.DataFrame({"who": 4, "a": [PLANTED] * 5, "b": 0, "y": 0})
CLIENTS = {"others": OTHERS, "mixed": pd.concat([OWN, OTHERS]), "own": OWN}
WITHOUT, WITH = ["others"], ["mixed", "own", "own"]
THRESHOLDS = np.arange(-10.5, 14)


def sees_planted(rows):
    return rows.reduce(False, lambda seen, row: seen | tf.equal(row["a"], PLANTED))


def huge_values(rows):
    return tf.where(sees_planted(rows), HUGE, 0.0)


def nan(rows):
    return tf.where(sees_planted(rows), np.nan, 1.0)


def failing(rows):
    with tf.control_dependencies([tf.debugging.Assert(~sees_planted(rows), ["planted"])]):
        return tf.constant(1.0)


def reading_others(rows):
    """Everyone looks for the planted rows, in the dataset and in a table that has a shared name."""
    table = tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.float32, shared_name="all"
    )
    key = tf.constant(0, tf.int64)
    known = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=key, default_value=0.0)
    seen = tf.maximum(tf.reshape(known, []), huge_values(rows))
    with tf.control_dependencies(
        [tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=seen)]
    ):
        return tf.identity(seen)


def lower_bound(trick, runs):
    examples = fedexec.client_dataset({"a": tf.float32})

    @tff.tensorflow.computation(np.int32, np.str_)
    def each(unused, client_id):
        return for_each_person(trick(examples(client_id)), PRIVACY)

    @tff.federated_computation(IDS)
    def several(ids):
        arguments = [(tff.federated_value(n, tff.CLIENTS), ids) for n in range(RUNS_IN_A_CALL)]
        return [tff.federated_sum(tff.federated_map(each, pair)) for pair in arguments]

    def rates(clients):
        """How often each guess is made: at least, and at most."""
        results = np.concatenate([several(clients) for _ in range(runs // RUNS_IN_A_CALL)])
        assert np.isfinite(results).all()
        above = (results[:, None] > THRESHOLDS).sum(axis=0)
        tests = [stats.binomtest(int(count), runs) for count in (*above, *(runs - above))]
        return np.array([test.proportion_ci(1 - 1e-9) for test in tests]).T

    one, other = rates(WITHOUT), rates(WITH)
    ratios = [(a[0] - DELTA) / b[1] for a, b in ((one, other), (other, one))]
    return np.log(np.max(ratios, initial=1))


def serve_without(argv, part):
    if part == "noise":
        noise.floored_gaussian = lambda count, bits: 0
    if part == "clipping":
        noise._MARGIN = HUGE
    return workers.serve(argv, {})


@pytest.fixture
def connect_without(launcher, tmp_path, cleanup):
    def connect(part):
        def start(function, argv, constants, log):
            return launcher.start("tests.privacy.test_audit:serve_without", argv, part, log=log)

        site = Site(types.SimpleNamespace(start=start), tmp_path, CLIENTS)
        cleanup.callback(site.worker.process.kill)
        site.rule(budget=AMPLE)
        return fedexec.connect([site.worker.address])

    return connect


def test_no_trick_shows_more_than_is_claimed(connect_without):
    with connect_without(None):
        for trick in (huge_values, nan, failing, reading_others):
            assert lower_bound(trick, runs=260) < CLAIMED, trick.__name__


@pytest.mark.parametrize("part", ["clipping", "noise"])
def test_the_audit_catches_a_build_that_lacks_a_part(connect_without, part):
    with connect_without(part):
        assert lower_bound(huge_values, runs=200) > CLAIMED
