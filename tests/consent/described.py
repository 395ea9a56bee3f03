"""Takes a call as far as a worker's plan, and describes that where a worker would run it."""

import contextlib
import json
import secrets
from typing import NamedTuple

import numpy as np
import tensorflow_federated as tff

from fedexec import DataError
from fedexec import framework as fw
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Strategy
from fedexec.language import datasets, values
from fedexec.policy.analysis import Analysis
from fedexec.policy.consent.description import describe
from fedexec.policy.fingerprints import Fingerprints


class Seen(NamedTuple):
    fingerprint: str
    description: dict


def analysed(roots):
    """Under a fingerprint of its own, so that no finding comes from the cache."""
    return Analysis(roots, f"v1-{secrets.token_hex(32)}")


def zeros(type_, clients):
    if isinstance(type_, tff.FederatedType):
        return [zeros(type_.member, clients)] * clients
    leaves = (
        np.full([size or 0 for size in leaf.shape or ()], b"", object)
        if leaf.dtype.kind in "SU"
        else np.zeros([size or 0 for size in leaf.shape or ()], leaf.dtype)
        for leaf in datasets.leaf_types(type_)
    )
    return values.unflatten(leaves, type_)


class Describing(Strategy):
    """Has no data, and answers with zeros."""

    def __init__(self, clients, seen):
        super().__init__(fw.EagerTFExecutor(), fw.EagerTFExecutor(), [])
        self._clients, self._seen, self._fingerprints = clients, seen, Fingerprints()

    async def count_clients(self):
        return self._clients

    async def run_stage(self, stage):
        raise AssertionError("Nothing is to run.")

    async def run(self, roots):
        description = describe(analysed(roots))
        assert json.loads(json.dumps(description)) == description
        # Not the offers of keys before a secure sum, which need no approval.
        if description["inputs"] or description["reads"] or description["facts"]:
            self._seen.append(Seen(self._fingerprints.of(roots), description))
        for node in plan.pending(roots):
            if node.per_client or isinstance(node, plan.Drain):
                node.finish(None)
            elif not node.functions and not isinstance(node, plan.Pack):
                node.finish(zeros(node.type, self._clients))


def layers(strategy):
    return fw.ReferenceResolvingExecutor(fw.FederatingExecutor(strategy, fw.EagerTFExecutor()))


def stages(call, *arguments, direct=False):
    """With `direct`, the worker gets the whole computation, as from stock TFF's coordinator."""
    seen = []

    def stack(cardinalities):
        clients = cardinalities.get(tff.CLIENTS, 0)
        worker = layers(lambda _: Describing(clients, seen))
        if direct:
            return worker
        server = fw.EagerTFExecutor()
        return layers(
            lambda unplaced: fw.FederatedComposingStrategy(
                unplaced, server, [worker], [range(clients)]
            )
        )

    context = fw.ExecutionContext(fw.create_executor_factory(stack))
    # A statistic stops at an answer of zeros, which is an empty cohort.
    with tff.framework.get_context_stack().install(context), contextlib.suppress(DataError):
        call(*arguments)
    return seen
