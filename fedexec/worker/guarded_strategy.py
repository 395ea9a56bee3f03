"""Holds everything that a worker runs to the site's policy.

The checks look at the plan that is about to run, so they hold on both protocols, and however a
coordinator has cut its program into operations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedexec.executors import plan, secure_sums, syntax
from fedexec.executors.resolving_strategy import FederatedResolvingStrategy
from fedexec.executors.strategy import Stage
from fedexec.graphs import check, reads
from fedexec.security.audit import Entry
from fedexec.security.fingerprints import Fingerprints, dataset_graphs
from fedexec.security.policy import Policy, refusal


class GuardedStrategy(FederatedResolvingStrategy):
    """`policy` and `entry` are those of the request that is being served."""

    policy: Policy
    entry: Entry
    _may_block = True

    def __init__(self, *arguments: Any, fingerprinted: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fingerprints = Fingerprints() if fingerprinted else None

    async def run(self, roots: Sequence[plan.Node]) -> None:
        self._check(roots)
        await super().run(roots)

    def _check(self, roots: Sequence[plan.Node]) -> None:
        policy, entry = self.policy, self.entry
        if self._fingerprints is None:
            return
        entry.fingerprint = self._fingerprints.of(roots)
        nodes = plan.pending(roots)
        if _only_offers_keys(roots, nodes):
            entry.event, entry.clients = "keys", 0
            return
        if policy.aggregates_only and (reason := _what_else_leaves(nodes)):
            raise refusal("aggregates_only", reason, entry.fingerprint)
        if policy.approved is not None and entry.fingerprint not in policy.approved:
            reason = "the site has not approved it. Ask the site to add its fingerprint"
            raise refusal("approved", reason, entry.fingerprint)

    async def _run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        least = self.policy.min_clients
        # What is kept may be aggregated later, when nothing is read any more.
        if least is None or not (stage.aggregates or stage.kept):
            return await super()._run_stage(stage)
        self._require(len(self._children), least)
        if not _reads_site(stage.steps):
            return await super()._run_stage(stage)
        # The coordinator's list proves nothing: what counts is whose data the graphs have read.
        read: set[tuple[int, str]] = set()
        token = reads.observer.set(lambda position, client_id: read.add((position, client_id)))
        try:
            results = await super()._run_stage(stage)
        finally:
            reads.observer.reset(token)
        if len({position for position, _ in read}) < len(read):
            reason = "one client's work reads several clients' data, so they cannot be counted"
            raise refusal("min_clients", reason, self.entry.fingerprint)
        self._require(len({client_id for _, client_id in read}), least)
        return results

    def _require(self, count: int, least: int) -> None:
        if count < least:
            reason = f"an aggregate needs {least} distinct clients of this site, and has {count}"
            raise refusal("min_clients", reason, self.entry.fingerprint)


def _only_offers_keys(roots: Sequence[plan.Node], nodes: Sequence[plan.Node]) -> bool:
    def offers(node: plan.Node) -> bool:
        function = node.inputs[0].value if type(node) is plan.Call else None
        is_offer = isinstance(function, syntax.Intrinsic) and function.uri == secure_sums.OFFER
        return is_offer and len(node.inputs) == 1 and not node.per_client

    packs = [node for node in nodes if isinstance(node, plan.Pack)]
    parts = [*roots, *(part for pack in packs for part in pack.inputs)]
    all_new = not any(part.done for part in parts)
    return all_new and len(packs) < len(nodes) and all(n in packs or offers(n) for n in nodes)


def _what_else_leaves(nodes: Sequence[plan.Node]) -> str | None:
    if any(isinstance(node, plan.Gather) for node in nodes):
        return "it asks for a value for each client. Aggregate them, as with tff.federated_sum"
    # A function that is only passed along counts where it is called.
    shared = [node for node in nodes if not node.per_client and not node.functions]
    datasets = [source for node in nodes for source in node.inputs if type(source) is plan.Source]
    if _calls_reader(shared) or any(map(_is_reading_dataset, datasets)):
        return "it reads the site's data outside a client's own work. Use tff.federated_map"
    return None


def _reads_site(steps: Sequence[plan.Node]) -> bool:
    inputs = [source for step in steps for source in step.inputs]
    sources = [*inputs, *(source for node in plan.pending(inputs) for source in node.inputs)]
    return _calls_reader(steps) or any(
        _is_reading_dataset(source) for source in sources if type(source) is plan.Source
    )


def _calls_reader(nodes: Sequence[plan.Node]) -> bool:
    return any(f.reads_site for node in nodes for source in node.inputs for f in source.functions)


def _is_reading_dataset(source: plan.Source) -> bool:
    return any(check.reads_site(check.parse(graph)) for graph in dataset_graphs(source))
