"""A cohort and a model that learns from it take one proposal, and one approval for all folds."""

import asyncio

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.coordinator import late_constants
from fedexec.stats import Cohort
from tests.consent.sites import COLUMNS, PATIENTS, listed, patients, refusal, shown
from tests.security.sites import IDS, summed


def training(features, units=1):
    def model():
        dense = tf.keras.layers.Dense(units, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input([len(features.names)]), dense])

    loss = tf.keras.losses.MeanSquaredError()
    return fedexec.learning.build_fed_avg(model, data=features.train, loss=loss)


def one_round(process):
    return process.next(process.initialize(), ["ward"]).state.global_model_weights.trainable[0]


def moments(features):
    """A program that sums 1, x and its square."""

    def work(name):
        x = features.train(name).batch(1000).get_single_element()[0][:, 0]
        return tf.reduce_sum([x * 0 + 1, x, x * x], 1)

    return summed(work)


def test_what_is_built_before_the_approval_runs_after_it(clinic, federation, cohort):
    features = cohort.features(["chol", "sex"], "died")
    assert features.names == ["chol", "sex=f", "sex=m"]
    process, sums = training(features), moments(features)
    assert "federation.propose([cohort, process]" in refusal(one_round, process)
    assert "has not approved" in refusal(features.transform, PATIENTS)
    assert not listed(clinic)
    (row,) = [row for row in clinic.review("audit").out.splitlines() if "features" in row]
    assert row.startswith("(none)")
    assert row.endswith("(the method features, without a study)")

    proposal = federation.propose([cohort, process, sums], title="Risk")
    assert listed(clinic) == {proposal.id: "pending"}
    text = shown(clinic, proposal.id)
    assert "the inputs chol, sex and the label died" in text
    assert "refuses a sum that has read fewer than 5 people" in text
    assert "Who is held out for testing (any share, and any seed)" in text
    clinic.review("approve", proposal.id)

    with tff.framework.get_context_stack().install(federation.async_context):
        count, total, squares = asyncio.run(sums(["ward"]))
    assert (total / count, squares / count) == pytest.approx((0, 1), abs=1e-5)
    afterwards = cohort.features(["chol", "sex"], "died")
    assert np.array_equal(features.transform(PATIENTS), afterwards.transform(PATIENTS))
    assert one_round(process).all()
    assert np.array_equal(one_round(process), one_round(training(afterwards)))

    clinic.review("revoke", proposal.id)
    assert "revoked its approval" in refusal(one_round, process)


def test_new_data_and_other_folds_need_no_new_approval(clinic, federation, cohort, cleanup):
    first = cohort.features(["chol"], "died")
    proposal = federation.propose([cohort, training(first)], title="Risk")
    clinic.review("approve", proposal.id)
    before = first.transform(PATIENTS)
    cleanup.callback(clinic.hold, PATIENTS)
    clinic.hold(patients(600, seed=1).eval("chol = chol + 50"))
    refreshed = cohort.features(["chol"], "died", holdout=0.4, seed=9)
    assert (refreshed.transform(PATIENTS) < before - 0.5).all()
    assert one_round(training(refreshed)).all()

    for other in (
        training(cohort.features(["age"], "died")),
        training(cohort.features(["chol"], "days")),
        training(cohort.subset("sex == 'f'").features(["chol"], "died")),
        training(refreshed, units=2),
    ):
        assert "has not approved" in refusal(one_round, other)


def test_a_placeholder_never_reaches_a_model(clinic, federation, monkeypatch):
    sums = moments(Cohort(["ward"], COLUMNS).features(["chol"], "died"))
    clinic.review("approve", federation.propose(sums, title="No cohort").id)
    assert "federation.propose([cohort, process]" in refusal(sums, ["ward"])
    # As in another process, to which the computation was handed.
    monkeypatch.setattr(late_constants, "_fetchers", {})
    with pytest.raises(fedexec.FedexecError, match="lack their means and scales"):
        tff.federated_computation(lambda ids: sums(ids), IDS)(["ward"])
