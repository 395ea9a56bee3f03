"""Holds everything that a worker runs to the site's policy.

The checks look at the plan that is about to run, so they hold on both protocols, and however a
coordinator has cut its program into operations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedexec._tff import tff
from fedexec.concurrency import cancellation
from fedexec.executors.strategies import plan, secure_sums
from fedexec.executors.strategies.strategy import Stage, Strategy
from fedexec.graphs.safety import check, reads
from fedexec.language import syntax
from fedexec.policy import disclosure
from fedexec.policy.analysis import NOT_PRIVATE, reads_plainly, statistic_in
from fedexec.policy.audit import Entry
from fedexec.policy.consent.description.sizes import DescribedSizes
from fedexec.policy.counting import PeopleCount
from fedexec.policy.fingerprints import Fingerprints, dataset_graphs
from fedexec.policy.graph_flow import lists_values
from fedexec.policy.rules import Policy, refusal
from fedexec.site_stats.request import Request

if TYPE_CHECKING:
    from fedexec.worker.proposals.keeping import Proposals

_OUTSIDE_CLIENTS = "it reads the site's data outside a client's own work. Use tff.federated_map"


class GuardedStrategy(Strategy):
    """Wraps another. `policy` and `entry` are those of the request that is being served."""

    policy: Policy
    entry: Entry

    def __init__(
        self,
        inner: Strategy,
        proposals: Proposals,
        *,
        fingerprinted: bool,
        on_start: Callable[[Entry], None],
    ) -> None:
        super().__init__(*inner.executors())
        self._inner, self._proposals = inner, proposals
        self._fingerprints = Fingerprints() if fingerprinted else None
        self._on_start, self._observer = on_start, reads.Observer()
        self._people = PeopleCount()
        self._statistic: Request | None = None
        self._sizes: DescribedSizes | None = None

    async def count_clients(self) -> int:
        return await self._inner.count_clients()

    async def run(self, roots: Sequence[plan.Node]) -> None:
        self._check(roots)
        if self.entry.event == "call":
            self._on_start(self.entry)
        self._observer.stop = cancellation.current()
        reads.observer.set(self._observer.number)  # For this task only.
        await super().run(roots)
        sizes, self._sizes = self._sizes, None  # It holds the result.
        if sizes is not None:
            sizes.check()

    def _check(self, roots: Sequence[plan.Node]) -> None:
        policy, entry, self._sizes = self.policy, self.entry, None
        if self._fingerprints is None:
            return
        entry.fingerprint = self._fingerprints.of(roots)
        nodes = plan.pending(roots)
        statistic = self._statistic = self._statistic_in(roots)
        self._observer.refuses_statistics = statistic is None
        if statistic is not None:
            entry.statistic, entry.columns = statistic.statistic, sorted(statistic.columns)
        if _only_offers_keys(roots, nodes):
            entry.event, entry.clients = "keys", 0
            return
        if policy.aggregates_only and (reason := _what_else_leaves(nodes)):
            raise refusal("aggregates_only", reason, entry.fingerprint)
        if policy.min_people is not None and _reads_outside_clients(nodes):
            raise refusal("min_people", _OUTSIDE_CLIENTS, entry.fingerprint)
        if self._proposals.approves(entry) or entry.fingerprint in (policy.approved or ()):
            self._sizes = DescribedSizes(entry.fingerprint, roots)
            return
        if statistic is not None and policy.statistics is not None:
            if statistic.statistic not in policy.statistics:
                reason = (
                    f"{statistic.statistic} is not among the statistics that it allows, and the "
                    "site has not approved it. Ask the site to add it"
                )
                kept = self._proposals.keep_refused(roots, entry)
                raise refusal("statistics", reason, entry.fingerprint, kept)
        elif policy.approved is not None:
            kept = self._proposals.keep_refused(roots, entry)
            reason = "the site has not approved it"
            reason += "" if kept else ". Ask the site to add its fingerprint"
            raise refusal("approved", reason, entry.fingerprint, kept)

    def _statistic_in(self, roots: Sequence[plan.Node]) -> Request | None:
        return statistic_in(roots)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        least, observer = self.policy.min_people, self._observer
        if least is None:
            return await self._run_counting_clients(stage)
        found: list[Any] = []
        reads_site = _reads_site(stage.steps)
        if self._statistic is None:
            observer.people = found
        else:
            observer.answers = found
        try:
            results = await self._run_counting_clients(stage)
        finally:
            observer.people = observer.answers = None
        if self._statistic is None:
            clients = len(self._children) if reads_site or found else 0
            if reason := self._people.objection(stage, found, clients, least):
                raise refusal("min_people", reason, self.entry.fingerprint)
        elif found:
            (total,) = stage.aggregates
            results[total] = disclosure.release(self._statistic, found, results[total], least)
        return results

    async def _run_counting_clients(self, stage: Stage) -> dict[plan.Node, Any]:
        least = self.policy.min_clients
        # What is kept may be aggregated later, when nothing is read any more.
        if least is None or not (stage.aggregates or stage.retained):
            return await self._inner.run_stage(stage)
        self._require(len(self._children), least)
        # The coordinator's list proves nothing: what counts is whose data the graphs have read.
        seen = self._observer.seen = set()
        reads_site = _reads_site(stage.steps)
        try:
            results = await self._inner.run_stage(stage)
        finally:
            self._observer.seen = None
        giving = self._clients_with_data(seen) if seen or reads_site else range(len(self._children))
        distinct = len(set(giving))
        self._require(distinct, least)
        for aggregate in stage.aggregates:
            for weighing in _weighing_clients(results[aggregate]):
                self._require(max(0, weighing - (len(giving) - distinct)), least)
        return results

    def _clients_with_data(self, seen: set[tuple[int, str, bool | None]]) -> Sequence[object]:
        """An ID for each position whose work got data. One that was listed twice is here twice."""
        read = {(position, client_id) for position, client_id, _ in seen}
        positions = {position for position, _ in read}
        if reads.NO_CLIENT in positions:
            reason = "it reads a client's data outside a client's own work. Use tff.federated_map"
            raise refusal("min_clients", reason, self.entry.fingerprint)
        if len(positions) < len(read):
            reason = "one client's work reads several clients' data, so they cannot be counted"
            raise refusal("min_clients", reason, self.entry.fingerprint)
        return [pair[1] for pair in read if (*pair, True) in seen and (*pair, False) not in seen]

    def _require(self, count: int, least: int) -> None:
        if count < least:
            reason = (
                f"an aggregate needs {least} distinct clients of this site, and has {count}. One "
                "that has no examples, or is left out of the round, does not count"
            )
            raise refusal("min_clients", reason, self.entry.fingerprint)


def objections(roots: Sequence[plan.Node]) -> dict[str, str]:
    """From each rule that would refuse a plan, even an approved one, to its reason."""
    nodes = plan.pending(roots)
    reasons = {
        "aggregates_only": _what_else_leaves(nodes),
        "min_people": _OUTSIDE_CLIENTS if _reads_outside_clients(nodes) else None,
        "budget": NOT_PRIVATE if reads_plainly(roots) else None,
    }
    return {rule: reason for rule, reason in reasons.items() if reason}


def _weighing_clients(total: Any) -> Iterator[int]:
    """`build_fed_avg` counts the clients that it has not left out, as for an update of NaN."""
    if isinstance(total, tff.structure.Struct):
        for name, part in tff.structure.iter_elements(total):
            if name == "weighing_clients":
                yield int(part)
            yield from _weighing_clients(part)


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
    if _reads_outside_clients(nodes):
        return _OUTSIDE_CLIENTS
    if any(isinstance(node, plan.Aggregate) and lists_values(node) for node in nodes):
        return (
            "its aggregate lists or picks clients' values, as a sample does. Combine them, as with "
            "tff.federated_sum or tff.federated_max"
        )
    return None


def _reads_outside_clients(nodes: Sequence[plan.Node]) -> bool:
    # A function that is only passed along counts where it is called.
    shared = [node for node in nodes if not node.per_client and not node.functions]
    datasets = [source for node in nodes for source in node.inputs if type(source) is plan.Source]
    return _calls_reader(shared) or any(map(_is_reading_dataset, datasets))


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
