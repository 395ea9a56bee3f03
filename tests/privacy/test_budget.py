"""What a site with a budget lets out, and what it refuses."""

import re
import shlex
import urllib.request

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import Privacy
from fedexec.cli.main import main
from fedexec.policy.ledger import Ledger
from tests.privacy.site import AMPLE, IDS, WARDS, private_sum, total_of_a, ward_rows

EDGES = [-9, 0, 9]
NOISY = Privacy(1, 5)


def mapped(function):
    each = tff.tensorflow.computation(function, np.str_)
    return tff.federated_computation(
        lambda ids: tff.federated_sum(tff.federated_map(each, ids)), IDS
    )


def plain_sum():
    examples = fedexec.client_dataset({"a": tf.float32})
    return mapped(lambda name: total_of_a(examples(name)))(WARDS)


def dataset_argument():
    count = tff.tensorflow.computation(
        lambda d: d.reduce(0, lambda n, _: n + 1), tff.SequenceType(np.str_)
    )
    lines = tff.FederatedType(tff.SequenceType(np.str_), tff.CLIENTS)
    summed = tff.federated_computation(
        lambda d: tff.federated_sum(tff.federated_map(count, d)), lines
    )
    return summed([tf.data.TextLineDataset("east.csv")])


def in_accumulate():
    examples = fedexec.client_dataset({"a": tf.float32})
    add = tff.tensorflow.computation(
        lambda t, name: t + total_of_a(examples(name)), np.float32, np.str_
    )
    merge = tff.tensorflow.computation(lambda a, b: a + b, np.float32, np.float32)
    report = tff.tensorflow.computation(lambda total: total, np.float32)
    return tff.federated_computation(
        lambda i: tff.federated_aggregate(i, 0.0, add, merge, report), IDS
    )(WARDS)


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
@pytest.mark.parametrize(
    "call",
    [
        plain_sum,
        dataset_argument,
        in_accumulate,
        lambda: mapped(lambda name: tf.size(tf.io.matching_files(name)))(WARDS),
        lambda: fedexec.stats.Cohort(WARDS, {"a": float}).histogram("a", EDGES),
        lambda: fedexec.stats.Cohort(WARDS, {"a": float}).describe(),
    ],
)
def test_nothing_but_a_private_sum_may_read(site, call, rpc_mode):
    site.rule(budget=AMPLE)
    with fedexec.connect([site.worker.address], rpc_mode=rpc_mode):
        with pytest.raises(
            fedexec.PolicyError, match="rule budget refuses this: it reads the site"
        ):
            call()
        assert site.last_line()["rule"] == "budget"


def test_what_reads_nothing_runs_and_is_free(site):
    site.rule(budget=AMPLE)
    assert mapped(lambda name: tf.strings.length(name))(WARDS) == 8
    assert "epsilon_spent" not in site.last_line()


def test_no_graph_may_return_memory_that_it_has_not_written(site):
    site.rule(budget=AMPLE)
    with pytest.raises(fedexec.PolicyError, match="DynamicStitch"):
        mapped(lambda name: tf.dynamic_stitch([[0, 99]], [[1, tf.strings.length(name)]]))(WARDS)


def test_tffs_own_protocol_is_charged_too(site):
    site.rule(budget=AMPLE)
    before = Ledger(site.state).read().sums
    with fedexec.connect([site.worker.address], rpc_mode="REQUEST_REPLY") as federation:
        assert private_sum(Privacy(1, 0.01))(WARDS) == pytest.approx(
            ward_rows().groupby("who").a.sum().clip(-1, 1).sum(), abs=0.1
        )
        with pytest.warns(RuntimeWarning, match="left out"):
            assert federation.budgets().empty
    assert Ledger(site.state).read().sums == before + 1


def test_no_refusal_depends_on_the_people(site):
    summed = private_sum(NOISY)
    site.rule(min_people=1000)
    with pytest.raises(fedexec.PolicyError, match="min_people"):
        summed(WARDS)
    site.rule(min_people=1000, min_clients=2, aggregates_only=True, budget=AMPLE)
    assert np.isfinite(summed(WARDS))
    with pytest.raises(fedexec.PolicyError, match="min_clients"):
        summed(["east", "east"])


def test_a_budget_does_not_replace_approval(site):
    cohort = fedexec.stats.Cohort(WARDS)
    site.rule(budget=AMPLE, approved=[], statistics=["histogram"])
    assert len(cohort.histogram("a", EDGES, privacy=NOISY)) == 2
    assert site.last_line()["statistic"] == "histogram"
    with pytest.raises(fedexec.PolicyError, match="rule approved") as refusal:
        private_sum(NOISY)(WARDS)
    site.rule(budget=AMPLE, approved=re.findall(r"v1-\w+", str(refusal.value)))
    assert np.isfinite(private_sum(NOISY)(WARDS))
    with pytest.raises(fedexec.PolicyError, match="rule approved"):
        private_sum(Privacy(1, 0.1))(WARDS)
    # Without a budget the noise could be none, and the bins would go unchecked.
    site.rule(approved=[], statistics=["histogram"])
    with pytest.raises(fedexec.PolicyError, match="rule approved"):
        cohort.histogram("a", EDGES, privacy=NOISY)


@pytest.mark.parametrize("privacy", [Privacy(1, 0), NOISY])
def test_without_a_budget_a_private_histogram_is_no_way_round_min_people(site, privacy):
    site.rule(min_people=5)
    with pytest.raises(fedexec.PolicyError, match="rule min_people.*Leave out privacy="):
        fedexec.stats.Cohort(WARDS).histogram("a", EDGES, privacy=privacy)
    assert np.isfinite(private_sum(privacy)(WARDS))


def test_a_budget_is_spent_once_and_for_all(start_site):
    site = start_site({"east": ward_rows()}, "--metrics-port", 0)
    summed, limit = private_sum(NOISY), NOISY.epsilon(3, 1e-6)
    assert site.federation.budgets().drop(columns="worker").isna().all(axis=None)
    summed(["east"])
    site.rule(budget={"epsilon": limit, "delta": 1e-6})
    assert len({summed(["east"]), summed(["east"])}) == 2
    assert site.last_line()["epsilon_spent"] == NOISY.epsilon(2, 1e-6)

    site.worker.restart()
    with fedexec.connect([site.worker.address]) as other:
        summed(["east"])
        with pytest.raises(fedexec.PolicyError, match=f"has spent epsilon {limit:.4g} of its"):
            summed(["east"])
        assert other.budgets().values.tolist() == [["site", limit, 1e-6, limit]]
        (url,) = re.findall(r"http://\S+/metrics", site.worker.process.output)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            assert f"fedexec_budget_spent {limit}" in page.read().decode()

        site.rule(budget=AMPLE)
        summed(["east"])
        assert limit < other.budgets().spent[0] < 4 / 3 * limit
        Ledger(site.state).path.write_text("{}")
        with pytest.raises(fedexec.PolicyError, match="ledger .* cannot be used"):
            summed(["east"])


@pytest.mark.parametrize(
    "replica, advice", [(False, "needs a --state-dir"), (True, "without --shared")]
)
def test_a_worker_that_cannot_keep_a_budget_does_not_start(site, run_worker, replica, advice):
    site.rule(budget=AMPLE)
    flags = ["--shared", "--state-dir", site.state] * replica
    flags += ["--unrestricted", "--person", "row"]
    run_worker("--port", 0, "--data", site.data, "--policy", site.policy, *flags).wait_for_output(
        advice
    )


def test_a_closed_worker_answers_nothing_until_its_ledger_is_started(start_site):
    site = start_site({"east": ward_rows()}, closed=True)
    site.rule(budget=AMPLE, statistics=["histogram"])
    histogram = fedexec.stats.Cohort(["east"], {"a": float}).histogram
    with pytest.raises(fedexec.PolicyError, match="has run `fedexec review budget --start`"):
        histogram("a", EDGES, privacy=NOISY)
    site.worker.restart()
    (command,) = re.findall(r"run: fedexec (.*)", site.worker.process.output)
    assert main(shlex.split(command)) == 0
    with fedexec.connect([site.worker.address]) as federation:
        histogram("a", EDGES, privacy=NOISY)
        assert federation.budgets().spent[0] == NOISY.epsilon(1, 1e-6)
