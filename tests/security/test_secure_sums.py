"""Secure sums are exact, and hide each worker's part."""

import base64
import collections
import json
import signal

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import ComputationError, PolicyError, framework
from fedexec.executors.strategies import secure_sums
from fedexec.executors.strategies.composing import FederatedComposingStrategy
from fedexec.pki.folders import MemberFolder
from fedexec.transport.streaming.client import StreamingStub
from fedexec.worker.masks import Masker
from tests.security.sites import secure_total

modular_sum = tff.backends.mapreduce.federated_secure_modular_sum


def summing(intrinsic, member, bound):
    type_ = tff.FederatedType(member, tff.CLIENTS)
    return tff.federated_computation(lambda values: intrinsic(values, bound), type_)


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_sums_are_exact(connect, sites, rpc_mode):
    connect(*sites, rpc_mode=rpc_mode)
    random = np.random.default_rng(0)
    wide, narrow = random.integers(0, 2**59, (7, 2, 3)), random.integers(0, 256, 7, np.int32)
    member = collections.OrderedDict(wide=tff.TensorType(np.int64, [2, 3]), narrow=np.int32)
    clients = [{"wide": a, "narrow": b} for a, b in zip(wide, narrow)]
    for intrinsic, bound in [
        (tff.federated_secure_sum, np.int64(2**59)),
        (tff.federated_secure_sum_bitwidth, collections.OrderedDict(wide=59, narrow=8)),
    ]:
        result = summing(intrinsic, member, bound)(clients)
        np.testing.assert_array_equal(result["wide"], wide.sum(0))
        assert (result["narrow"], result["narrow"].dtype) == (narrow.sum(), np.int32)

    signed = random.integers(-(2**63), 2**63, (7, 50))
    for modulus in (1, 97, 2**62 + 12345, 2**63 - 1):
        result = summing(modular_sum, tff.TensorType(np.int64, [50]), np.int64(modulus))(
            list(signed)
        )
        assert result.tolist() == (signed.astype(object).sum(0) % modulus).tolist()


def test_site_data_is_summed_in_two_round_trips(connect, sites):
    federation = connect(*sites)
    assert secure_total(federation.client_ids) == 6420
    assert federation.last_call.round_trips == 2


def test_workers_without_data_sum_any_number_of_clients(bare_federation):
    add_up = summing(tff.federated_secure_sum, np.int32, 10)
    assert [add_up(values) for values in ([], [4], [1, 2, 3])] == [0, 4, 6]


@pytest.mark.parametrize(
    ("intrinsic", "dtype", "bound", "values", "message"),
    [
        (tff.federated_secure_sum, np.int32, 10, [1, 11, 2], "position 1.*from 0 to 10"),
        (tff.federated_secure_sum, np.int32, 10, [1, 2, -1], "position 2.*from 0 to 10"),
        (tff.federated_secure_sum_bitwidth, np.int32, 3, [7, 8], "from 0 to 7"),
        (tff.federated_secure_sum_bitwidth, np.int32, 31, [2**31 - 1, 1], "too large for int32"),
        (tff.federated_secure_sum_bitwidth, np.int64, 63, [2**62] * 2, "too large for int64"),
        (tff.federated_secure_sum_bitwidth, np.int64, 63, [2**62] * 8, "too large for int64"),
        (tff.federated_secure_sum_bitwidth, np.int32, 0, [0], "bitwidth of 0"),
    ],
)
def test_out_of_range_is_an_error(bare_federation, intrinsic, dtype, bound, values, message):
    with pytest.raises(ComputationError, match=message):
        summing(intrinsic, dtype, bound)(values)


@pytest.mark.parametrize(
    ("intrinsic", "bound", "span"),
    [(tff.federated_secure_sum, 1, 2**64), (modular_sum, np.int64(3 * 2**61), 3 * 2**61)],
)
def test_what_a_worker_sends_looks_uniform_and_never_repeats(
    connect, sites, monkeypatch, intrinsic, bound, span
):
    connect(*sites)
    sent, compute = [], StreamingStub.compute

    def overheard(stub, request):
        reply = compute(stub, request)
        sent.extend(part for part in tf.nest.flatten(reply) if part.shape == (4000,))
        return reply

    monkeypatch.setattr(StreamingStub, "compute", overheard)
    type_ = tff.FederatedType(tff.TensorType(np.int64, [4000]), tff.CLIENTS)
    twice = tff.federated_computation(lambda x: (intrinsic(x, bound), intrinsic(x, bound)), type_)
    for _ in range(2):
        np.testing.assert_array_equal(twice([np.ones(4000, np.int64)] * 3), 3)
    assert len(sent) == 3 * 2 * 2
    assert len(np.unique(sent)) == 12 * 4000
    for part in sent:
        assert scipy.stats.kstest(part.view(np.uint64) / float(span), "uniform").pvalue > 1e-8


def test_a_site_wants_three_workers_unless_its_policy_says_less(connect, sites):
    connect(*sites)
    with pytest.raises(PolicyError, match="min_secure_workers.*needs 3 .* has 2"):
        secure_total(["ada", "di"])
    for site in sites:
        site.rule(min_secure_workers=2, aggregates_only=True)
    assert secure_total(["ada", "di"]) == 10


def test_an_approved_secure_sum_runs(connect, sites, north):
    connect(*sites)
    secure_total(["ada", "di", "flo"])
    north.rule(approved=[north.audited()[-1]["fingerprint"]])
    assert secure_total(["bo", "ed", "flo"]) == 1010


def test_a_lost_worker_means_a_rerun_among_the_rest(connect, sites, monkeypatch):
    federation = connect(*sites, min_clients=2, timeout=3)
    for site in sites:
        site.rule(min_secure_workers=2)
    exchange, west = FederatedComposingStrategy._exchange_keys, sites[2]

    async def exchange_then_lose_west(*arguments):
        await exchange(*arguments)
        west.process.signal(signal.SIGKILL)
        west.process.wait()

    monkeypatch.setattr(FederatedComposingStrategy, "_exchange_keys", exchange_then_lose_west)
    with pytest.warns(RuntimeWarning, match="without west"):
        assert secure_total(["ada", "di", "flo"]) == 10
    assert federation.last_call.dropped == ["flo"]


def test_a_stack_without_workers_refuses():
    def stack(cardinalities):
        eager = framework.EagerTFExecutor()
        targets = {tff.SERVER: eager, tff.CLIENTS: [eager] * cardinalities[tff.CLIENTS]}
        strategy = framework.FederatedResolvingStrategy.factory(targets)
        return framework.ReferenceResolvingExecutor(framework.FederatingExecutor(strategy, eager))

    context = framework.ExecutionContext(framework.create_executor_factory(stack))
    with tff.framework.get_context_stack().install(context):  # noqa: SIM117
        with pytest.raises(ComputationError, match="never imitated"):
            summing(tff.federated_secure_sum, np.int32, 10)([1, 2])


def test_tffs_own_worker_refuses(stock_address):
    with fedexec.connect([stock_address], rpc_mode="REQUEST_REPLY"):  # noqa: SIM117
        with pytest.raises(ComputationError, match="secure"):
            summing(tff.federated_secure_sum, np.int32, 10)([1, 2])


class TestKeys:
    """What a worker makes of the keys that a coordinator lists."""

    @pytest.fixture
    def masker(self, issue):
        self.peers = []
        return lambda name, role="worker", **options: Masker(
            MemberFolder(issue(name, role, **options), role), self.peers.extend
        )

    def mask(self, masker, offers):
        return masker.mask([np.zeros(3, np.int64)], [0], offers)[0]

    def test_a_key_serves_once(self, masker):
        own, other = masker("a"), masker("b")
        offers = [own.offer(), other.offer()]
        parts = [self.mask(each, offers) for each in (own, other)]
        assert parts[0].all() and not secure_sums.add(*parts, 0).any()
        assert self.peers == ["a", "b"] * 2
        with pytest.raises(PolicyError, match="unused key"):
            self.mask(own, offers)

    def test_a_coordinator_cannot_stand_in_for_a_worker(self, masker):
        own, genuine = masker("a"), json.loads(masker("b").offer())
        swapped = {**genuine, "key": base64.b64encode(bytes(range(32))).decode()}
        for offer, message in [
            (masker("lab", "coordinator").offer(), "role 'coordinator'"),
            (masker("b", by="foreign").offer(), "foreign"),
            (json.dumps(swapped).encode(), "no worker has signed"),
            (Masker(None, print).offer(), "no worker has signed"),
            (b'{"version": 2}', "version 2 of secure sums, and this one has 1"),
            (b"[]", "no worker has signed"),
        ]:
            with pytest.raises(PolicyError, match=message):
                self.mask(own, [own.offer(), offer])


def test_workers_that_share_a_certificate_count_once(connect, north, start_worker, issue):
    shared = issue("twin", "worker")
    connect(north, *(start_worker(name, "--certs", shared) for name in ("one", "two")))
    with pytest.raises(PolicyError, match="needs 3 .* has 2"):
        summing(tff.federated_secure_sum, np.int32, 10)([1, 2, 3])
