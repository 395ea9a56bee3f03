"""A site's policy holds at the worker, whatever a coordinator sends."""

import asyncio
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec import PolicyError, framework
from fedexec.pki.folders import Credentials
from fedexec.policy.rules import Budget, Policy
from fedexec.transport.channels import tls
from fedexec.transport.channels.addresses import open_channel
from harness.stock import stock_context
from tests.security.sites import IDS, client_total, summed, total, totals


@pytest.fixture(params=["STREAMING", "REQUEST_REPLY"])
def federation(request, connect, north):
    return connect(north, rpc_mode=request.param)


@pytest.fixture
def channel(north, certs):
    credentials = tls.for_channel(Credentials.load(certs, "coordinator"))
    with open_channel(north.address, credentials) as opened:
        yield opened


@pytest.fixture
def executor(channel):
    """The worker's own operations, without the stack that would keep a program tidy."""
    remote = framework.RemoteExecutor(channel)
    remote.set_cardinalities({tff.CLIENTS: 3})
    yield remote
    remote.close()


async def call(executor, computation, argument):
    function = await executor.create_value(computation, computation.type_signature)
    if not isinstance(argument, framework.ExecutorValue):
        argument = await executor.create_value(argument, computation.type_signature.parameter)
    return await executor.create_call(function, argument)


def computed(executor, computation, argument):
    return asyncio.run(asyncio.run(call(executor, computation, argument)).compute())


def fingerprint_in(refused):
    return re.search(r"v1-[0-9a-f]{64}", str(refused.value))[0]


def test_coordinators_are_checked_on_every_call(federation, north):
    north.rule(coordinators=["lab"])
    assert total(["ada"]) == 3
    north.rule(coordinators=["another-lab"])
    with pytest.raises(PolicyError, match="rule coordinators.*'lab'") as refused:
        total(["ada"])
    assert refused.value.worker in ("north", north.address)


def test_a_stranger_is_refused_at_the_door(connect, north):
    north.rule(coordinators=[])
    with pytest.raises(PolicyError, match="rule coordinators"):
        connect(north)
    assert north.audited("connect")[0]["rule"] == "coordinators"
    assert north.audited("catalogue") == []


def test_only_aggregates_leave(federation, north):
    north.rule(aggregates_only=True)
    assert total(["ada", "bo"]) == 33
    with pytest.raises(PolicyError, match="rule aggregates_only.*fingerprint is v1-"):
        totals(["ada", "bo"])


@tff.tensorflow.computation(np.int32, np.int32)
def add_adas(so_far, _):
    return so_far + client_total(tf.constant("ada"))


@tff.federated_computation(IDS)
def read_while_accumulating(ids):
    same = tff.tensorflow.computation(lambda x: x, np.int32)
    return tff.federated_aggregate(totals(ids), 0, add_adas, add_adas, same)


@pytest.mark.parametrize(
    ("computation", "argument"),
    [
        (client_total, "ada"),
        (
            tff.federated_computation(
                lambda one: tff.federated_map(client_total, one),
                tff.FederatedType(np.str_, tff.SERVER),
            ),
            "ada",
        ),
        (read_while_accumulating, ["ada", "bo", "cy"]),
    ],
)
def test_data_cannot_be_read_outside_the_clients_work(executor, north, computation, argument):
    assert computed(executor, computation, argument) in (3, 9)
    north.rule(aggregates_only=True)
    with pytest.raises(PolicyError, match="aggregates_only.*outside a client's own work"):
        computed(executor, computation, argument)


def test_a_dataset_cannot_smuggle_a_read(executor, north):
    @tff.tensorflow.computation(tff.SequenceType(np.str_))
    def last(lines):
        return lines.reduce("", lambda _, line: line)

    assert computed(executor, last, tf.data.TextLineDataset("bo.csv")) == b"30"
    north.rule(aggregates_only=True)
    with pytest.raises(PolicyError, match="aggregates_only"):
        computed(executor, last, tf.data.TextLineDataset("bo.csv"))


def test_the_rules_bind_stock_tff_too(channel, north):
    north.rule(aggregates_only=True, min_clients=2)
    with tff.framework.get_context_stack().install(stock_context(channel)):
        assert total(["ada", "bo"]) == 33
        for computation, clients, rule in [
            (totals, ["ada", "bo"], "aggregates_only"),
            (total, ["ada", "ada"], "min_clients"),
        ]:
            with pytest.raises(Exception, match=f"rule {rule}"):
                computation(clients)


def test_min_clients_counts_distinct_clients(federation, north):
    north.rule(min_clients=3)
    assert total(["ada", "bo", "cy", "ada"]) == 5436
    for clients in (["ada", "bo"], ["ada", "bo", "ada"]):
        with pytest.raises(PolicyError, match="rule min_clients.*needs 3 .* has 2"):
            total(clients)


def test_min_clients_counts_what_was_read_not_what_was_listed(connect, north):
    connect(north)
    north.rule(min_clients=3)
    everyone = ["ada", "bo", "cy"]

    def size(path):
        return tf.strings.length(tf.io.read_file(path))

    assert summed(lambda name: size(name + ".csv"))(everyone) == 10 + 9 + 15
    for read in (
        lambda _: client_total(tf.constant("ada")),
        lambda name: size(tf.strings.regex_replace(name, ".", "./") + "ada.csv"),
    ):
        with pytest.raises(PolicyError, match="rule min_clients.*has 1"):
            summed(read)(everyone)
    with pytest.raises(PolicyError, match="reads several clients' data"):
        summed(lambda name: 0 * client_total(name) + size("ada.csv"))(everyone)


def test_only_approved_computations_run(federation, north):
    north.rule(approved=[])
    with pytest.raises(PolicyError, match="rule approved") as refused:
        total(["ada"])
    north.rule(approved=[fingerprint_in(refused)])
    assert total(["ada", "cy"]) == 5403
    for other in (totals, summed(lambda name: client_total(name) * 2)):
        with pytest.raises(PolicyError, match="rule approved"):
            other(["ada"])


def test_approval_does_not_extend_to_a_computations_parts(executor, north):
    per_client = asyncio.run(call(executor, totals, ["ada", "bo", "cy"]))
    add = tff.federated_computation(tff.federated_sum, totals.type_signature.result)
    aggregate = asyncio.run(call(executor, add, per_client))
    north.rule(approved=[])
    with pytest.raises(PolicyError) as refused:
        asyncio.run(aggregate.compute())
    north.rule(approved=[fingerprint_in(refused)])
    assert asyncio.run(aggregate.compute()) == 5433
    with pytest.raises(PolicyError, match="rule approved"):
        asyncio.run(per_client.compute())


def test_a_broken_policy_shuts_the_door_until_it_is_mended(federation, north):
    for damage in (lambda: north.rule(aggregate_only=True), north.policy_path.unlink):
        damage()
        with pytest.raises(PolicyError, match="policy file is wrong"):
            total(["ada"])
    assert "no rule 'aggregate_only': write aggregates_only" in north.process.output
    north.rule()
    assert total(["ada"]) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[]", "must be an object"),
        ('{"aggregates_only": true}', "version"),
        ('{"version": 2}', "version is 2"),
        ('{"version": true}', "version is True"),
        ('{"version": 1, "min_clients": 5, "min_clients": 1}', "twice"),
        ('{"version": 1, "aggregates_only": "true"}', "true or false"),
        ('{"version": 1, "min_clients": 0}', "whole number"),
        ('{"version": 1, "approved": null}', "list of strings"),
        ('{"version": 1, "coordinators": "lab"}', "list of strings"),
        ('{"version": 1, "approved": ["v1-abc"]}', "not a fingerprint"),
        ('{"version": 1, "min_people": 2.5}', "whole number"),
        ('{"version": 1, "statistics": ["mean"]}', "no statistic 'mean': choose from describe"),
    ],
)
def test_a_typo_is_an_error(text, message):
    with pytest.raises(ValueError, match=message):
        Policy.parse(text.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_policy_of_the_first_format_keeps_its_meaning(encoding):
    text = """{"version": 1, "coordinators": ["lab"], "aggregates_only": true, "min_clients": 5,
               "approved": [], "min_secure_workers": 2}"""
    assert Policy.parse(text.encode(encoding)) == Policy(
        coordinators={"lab"},
        aggregates_only=True,
        min_clients=5,
        approved=set(),
        min_secure_workers=2,
    )


def test_a_comment_is_no_rule():
    text = '{"version": 1, "comment": ["Agreed in May"], "min_people": 5, "statistics": ["glm"]}'
    assert Policy.parse(text.encode()) == Policy(min_people=5, statistics={"glm"})


def test_naming_coordinators_needs_certificates(run_worker, tmp_path):
    (tmp_path / "policy.json").write_text('{"version": 1, "coordinators": ["lab"]}')
    process = run_worker("--port", 0, "--policy", tmp_path / "policy.json")
    assert process.wait() == 1
    assert "coordinators needs --certs" in process.output


def test_the_kept_policy_with_a_budget_opens():
    kept = Path(__file__).with_name("kept") / "policy-v1-budget.json"
    expected = Policy(
        min_people=10, statistics={"describe", "glm"}, budget=Budget(epsilon=8, delta=1e-6)
    )
    assert Policy.parse(kept.read_bytes()) == expected
