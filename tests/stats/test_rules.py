"""A site's `statistics` and `min_people`, and its audit log."""

import asyncio
import json
import re
import warnings
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import ArgumentError, PolicyError
from fedexec.framework import RemoteExecutor
from fedexec.graphs.site_calls import site_call
from fedexec.policy.rules import STATISTICS
from fedexec.site_stats.request import STATISTIC_SERVICE, STEPS, Request
from fedexec.site_stats.steps import Header, step_of
from fedexec.stats import Cohort
from fedexec.transport.channels.addresses import open_channel
from tests.stats.study import CLIENTS

IDS = tff.FederatedType(np.str_, tff.CLIENTS)
AGES = fedexec.client_dataset({"age": tf.float64})
ONE_BIN = {"statistic": "histogram", "step": "bins", "columns": {"age": "number"}}
ONE_BIN |= {"factors": [{"value": ["column", "age"]}]}
SIZE = step_of(Request.of(ONE_BIN)).size
LINE = {"statistic": "glm", "step": "glm", "outcome": 1, "terms": [[0]], "design": [[[0, None]]]}


def count_rows(client):
    return AGES(client).reduce(0, lambda count, _: count + 1)


def one_bin(client):
    edges = tf.constant([0, 100], tf.float64)
    (counts,) = site_call(STATISTIC_SERVICE, [json.dumps(ONE_BIN), edges, client], [tf.float64])
    return tf.ensure_shape(counts, [SIZE])


def program(work, combine=tff.federated_sum):
    each = tff.tensorflow.computation(work, np.str_)
    return tff.federated_computation(lambda ids: combine(tff.federated_map(each, ids)), IDS)


async def count_unplaced(address, client):
    count = tff.tensorflow.computation(count_rows, np.str_)
    with open_channel(address) as channel, closing(RemoteExecutor(channel)) as executor:
        executor.set_cardinalities({tff.CLIENTS: 1})
        function = await executor.create_value(count, count.type_signature)
        argument = await executor.create_value(client, tff.TensorType(np.str_))
        return await (await executor.create_call(function, argument)).compute()


def rule(sites, **rules):
    for site in sites:
        site.rule(**rules)


def test_every_statistic_runs_unapproved_where_it_is_listed(federation, sites):
    assert set(STATISTICS) == set(STEPS)
    rule(sites, statistics=STATISTICS, approved=[], aggregates_only=True, min_clients=1)
    cohort = Cohort(CLIENTS, {"months": float, "died": bool, "sex": ["female", "male"]})
    cohort.describe()
    cohort.histogram("months", [0, 10])
    cohort.glm("months ~ sex")
    cohort.cox("sex", duration="months", event="died")
    cohort.kaplan_meier("months", "died")
    cohort.log_rank("months", "died", by="sex")
    cohort.features(["sex"], "died")
    calls = [line for line in sites[1].audited() if line["event"] in ("start", "call")]
    assert list(dict.fromkeys(line["statistic"] for line in calls)) == list(STATISTICS)
    assert {tuple(c["columns"]) for c in calls if c["statistic"] == "glm"} == {("months", "sex")}


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_any_other_statistic_needs_approval(sites, rpc_mode):
    with fedexec.connect([sites[0].address], rpc_mode=rpc_mode):
        cohort = Cohort(["ada"], {"age": float, "dose": float}, where="dose > 0")
        rule(sites, statistics=["describe"], min_people=5)
        with pytest.raises(PolicyError, match="rule statistics.*histogram is not among") as refused:
            cohort.histogram("age", [0, 100])
        line = sites[0].audited()[-1]
        assert [line[key] for key in ("outcome", "statistic", "columns")] == [
            "refused",
            "histogram",
            ["age", "dose"],
        ]
        rule(sites, approved=re.findall(r"v1-\w+", str(refused.value)))
        assert cohort.histogram("age", [0, 100]).sum() == 240
        with pytest.raises(PolicyError, match="rule approved"):
            cohort.histogram("dose", [0, 100])


def test_a_statistic_opens_no_door_for_other_work(federation, sites):
    def beside_rows(ids):
        return program(one_bin)(ids), program(count_rows)(ids)

    others = [
        program(one_bin, combine=lambda each: each),
        program(lambda client: one_bin(client) * 2),
        program(lambda client: one_bin(client) + tf.cast(count_rows(client), tf.float64)),
        program(one_bin, combine=tff.federated_max),
        tff.federated_computation(beside_rows, IDS),
    ]
    rule(sites, statistics=["histogram"], approved=[])
    assert program(one_bin)(["ada", "bo"])[len(Header._fields)] == 300
    for other in others:
        with pytest.raises(PolicyError, match="rule approved"):
            other(["ada", "bo"])
    rule(sites, min_people=5)
    with pytest.raises(PolicyError, match="does more with a statistic's site call"):
        others[1](["ada", "bo"])
    with pytest.raises(PolicyError, match="each client once"):
        program(one_bin)(["ada", "bo", "bo"])


def test_clients_answers_cannot_be_kept_for_later(sites):
    each = program(one_bin, combine=lambda answers: answers)
    add = tff.federated_computation(tff.federated_sum, each.type_signature.result)

    async def sum_while_holding(executor):
        executor.set_cardinalities({tff.CLIENTS: 2})
        first, second = [await executor.create_value(c, c.type_signature) for c in (each, add)]
        held = await executor.create_call(first, await executor.create_value(["ada", "bo"], IDS))
        return await (await executor.create_call(second, held)).compute()

    with open_channel(sites[0].address) as channel, closing(RemoteExecutor(channel)) as executor:
        rule(sites, min_people=5)
        with pytest.raises(PolicyError, match="does more with a statistic's site call"):
            asyncio.run(sum_while_holding(executor))


def test_people_are_counted_and_not_rows_or_clients(federation, sites):
    north = sites[0]
    for client, people in (("first", [1, 2, 3]), ("second", [3, 4])):
        north.hold(client, pd.DataFrame({"id": people * 10, "age": 50}))
    both = ["first", "second"]
    cohort, total = Cohort(both, {"age": float}), program(count_rows)
    north.rule(min_people=4)
    assert cohort.histogram("age", [0, 100]).sum() == total(both) == 50
    with pytest.raises(PolicyError, match="rule min_people.*a value for each client"):
        program(count_rows, combine=lambda each: each)(both)
    with pytest.raises(PolicyError, match="rule min_people"):
        cohort.describe(by="client")
    with pytest.raises(PolicyError, match="rule min_people.*outside a client's own work"):
        asyncio.run(count_unplaced(north.address, "first"))
    north.rule(min_people=5)
    for call in (lambda: cohort.histogram("age", [0, 100]), lambda: total(both)):
        with pytest.raises(PolicyError, match="rule min_people"):
            call()
    assert north.audited()[-1]["rule"] == "min_people"


def test_min_clients_counts_a_statistics_clients(federation, sites):
    sites[0].rule(min_clients=2)
    assert Cohort(["ada", "bo"]).histogram("age", [0, 100]).sum() == 300
    for rules in ({}, {"min_people": 5}):
        sites[0].rule(min_clients=2, **rules)
        with pytest.raises(PolicyError, match="rule min_clients"):
            Cohort(["ada", "bo"], {"age": float}).describe(by="client")


def test_under_min_clients_no_figure_is_about_one_client(federation, sites):
    sites[0].rule(min_clients=2)
    cohort = Cohort(["ada", "bo"], {"age": float, "dose": float})
    fit = cohort.glm("dose ~ age", random="client")
    assert fit.nobs == 300
    with pytest.raises(fedexec.DataError, match="no answer at any one client.*rule min_clients"):
        fit.by_client()
    for ask in (
        lambda: len(cohort.subset("client == 'bo'")),
        lambda: cohort.glm("dose ~ client"),
        lambda: cohort.glm("dose ~ 1", weights="client == 'bo'"),
        lambda: cohort.flow(["client == 'bo'"]),
    ):
        with pytest.raises(PolicyError, match="rule min_clients"):
            ask()


@pytest.mark.parametrize(
    "change",
    [
        {"step": "glm"},
        {"factors": [{"value": ["eval", "1"]}]},
        {"factors": [{"value": ["column", "id"]}]},
        {"factors": [{"value": ["log", 1, 2]}]},
        {"where": json.loads('["not", ' * 60 + "1" + "]" * 60)},
        {"columns": {"age": "text"}},
        {"length": 10**12},
        {"statistic": "describe", "step": "ranks", "factors": [], "length": 10**9},
        {"length": "1"},
        {"code": "1"},
        {"holdout": 0.5, "held_out": [True, False]},
        {"holdout": [0.5]},
        {"seed": [1, 2]},
        {"step": "sums", "statistic": "describe", "factors": {}},
        {"group": ["age"]},
        {"strata": "age"},
        {**LINE, "step": "scores"},
        {**LINE, "step": "scores", "robust": True, "design": []},
        {"factors": [{"value": ["if", 1, 2]}]},
        {"offset": 1},
        {**LINE, "terms": []},
        {**LINE, "design": [[[0, 50]]]},
        {**LINE, "design": [[[0, None], [0, None]]]},
        {**LINE, "design": [[[1, None]]]},
        {"family": ["gaussian"]},
        {"columns": ["age"]},
        {"factors": [{"value": None}]},
        {"factors": [{"value": ["cr", 1, 0, 3, 2, 1]}]},
        {"factors": [{"value": ["cr", 1, 3, 1, 2, 3]}]},
        {"factors": [{"value": ["cr", 1, 0, *range(21)]}]},
        {"factors": [{"value": ["linear", 1, 2]}]},
        {"factors": [{"value": ["bin", 1, ["column", "age"]]}]},
        {"columns": {"age": "number", "<client>": "number"}},
        {"weights": 1},
        {"entry": 1},
        {"clients": 2},
        {"trend": "own"},
        {"random": True},
        {**LINE, "offset": None},
        {**LINE, "step": "laplace"},
        {**LINE, "step": "own_pairs", "random": True},
        {**LINE, "step": "versions", "clients": 10**9},
        {**LINE, "step": "event_scores", "times": 10**9},
        {"where": ["and", *[1] * 400_000]},
    ],
)
def test_a_malformed_or_oversized_request_is_refused(change):
    assert step_of(Request.from_json(json.dumps(ONE_BIN).encode())).shape == (1,)
    assert step_of(Request.of({**ONE_BIN, **LINE})).shape == (6,)
    with pytest.raises(ArgumentError):
        step_of(Request.from_json(json.dumps({**ONE_BIN, **change}).encode()))


@pytest.mark.parametrize("builder", ["ours", "ours with an aggregator", "TFF's"])
def test_people_count_only_in_clients_that_weigh(federation, sites, builder):
    ages = {"alone": [5.0], "infinite": [1.0] * 9 + [3e38], "sound": [1.0, 2.0] * 5, "vast": [3e38]}
    for start, (client, values) in enumerate(ages.items()):
        ids = 100 * start + np.arange(len(values))
        sites[0].hold(client, pd.DataFrame({"id": ids, "age": values}))
    spec = {"x": tf.TensorSpec([1]), "y": tf.TensorSpec([1])}
    data = fedexec.client_dataset(spec, columns={"x": ["age"], "y": ["age"]})

    def model():
        dense = tf.keras.layers.Dense(1, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input([1]), dense])

    if builder == "TFF's":
        batches = tff.tensorflow.computation(lambda name: data(name).batch(20), np.str_)
        batched = {name: tf.TensorSpec([None, 1]) for name in spec}
        process = tff.learning.algorithms.build_weighted_fed_avg(
            lambda: tff.learning.models.from_keras_model(
                model(), tf.keras.losses.MeanSquaredError(), batched
            ),
            client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.01),
        )
        process = tff.simulation.compose_dataset_computation_with_learning_process(batches, process)
    else:
        aggregator = None if builder == "ours" else tff.aggregators.MeanFactory()
        process = fedexec.learning.build_fed_avg(
            model, data=data, loss="mse", aggregator=aggregator
        )
    sites[0].rule(min_people=5)
    state = process.initialize()
    with pytest.raises(PolicyError, match="rule min_people.*left out of the round"):
        process.next(state, ["alone", "infinite"])
    with warnings.catch_warnings(action="ignore"):
        stepped = process.next(state, ["vast", "sound"]).state
    assert process.get_model_weights(stepped).trainable[0].all()
