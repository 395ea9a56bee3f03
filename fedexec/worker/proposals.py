"""Plans a proposal's stages as the worker would plan the real calls, and answers for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from fedexec._tff import tff
from fedexec.concurrency.threads import finish
from fedexec.data.request import table_meant
from fedexec.errors import PolicyError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.language import syntax
from fedexec.limits import Limits
from fedexec.policy import plan_rules
from fedexec.policy.audit import Entry
from fedexec.policy.consent import precedence
from fedexec.policy.consent import study as states
from fedexec.policy.consent.approvals import Approvals, note_for_researcher
from fedexec.policy.consent.description import analyse, describe, describe_cohort
from fedexec.policy.consent.dry_run import DryExecutor, DryStrategy, blank, dry_stack, slices
from fedexec.policy.consent.lacking import lacking
from fedexec.policy.consent.scope import Scope
from fedexec.policy.consent.study import Part, Study
from fedexec.policy.fingerprints import Fingerprints
from fedexec.policy.rules import Policy
from fedexec.transport.streaming import encoding
from fedexec.transport.streaming.framing import ProtocolError, Received
from fedexec.transport.streaming.protocol_pb2 import Batch, Decision, Operation
from fedexec.worker.session import NamedValues

MOST_STAGES = 1000
# A site's decision is one of three to a coordinator. What is not here is pending.
_TOLD = {
    states.APPROVED: states.APPROVED,
    states.REJECTED: states.REJECTED,
    states.REVOKED: states.REJECTED,
}

Load = Callable[[bytes, bytes], syntax.Function]
# Takes a plan's roots and its fingerprint.
_OnPlan = Callable[[Sequence[plan.Node], str], None]


class Proposals:
    def __init__(
        self, approvals: Approvals, limits: Limits, load: Load, tables: Collection[str | None]
    ) -> None:
        self._approvals, self._limits, self._load, self._tables = approvals, limits, load, tables

    def receive(self, received: Received, policy: Policy, entry: Entry) -> Decision:
        """Keeps a proposal, unless it is there already. No fingerprint is taken on trust."""
        self._approvals.store()  # Before any work is spent on it.
        proposal = received.message.proposal
        self._limits.check("proposal_bytes", received.size, "The size of a proposal in bytes")
        stages = sum(len(call.stages) for call in proposal.calls) + len(proposal.cohorts)
        if not 0 < stages <= MOST_STAGES:
            raise PolicyError(f"A study must have from 1 to {MOST_STAGES:,} stages. Split it.")
        names = [call.name for call in proposal.calls] + [each.name for each in proposal.cohorts]
        states.check_claims(proposal.title, proposal.purpose, names)
        found: dict[str, tuple[Part, dict[str, Any]]] = {}

        def note(name: str, roots: Sequence[plan.Node], fingerprint: str) -> None:
            if fingerprint not in found:
                analysis = analyse(roots, fingerprint, self._tables)
                found[fingerprint] = plan_rules.as_part(analysis, name), describe(analysis)

        decoder = encoding.Decoder(received.blobs, self._limits, _Functions(self._load).get)
        for call in proposal.calls:
            finish(_plan_call(call.stages, decoder, functools.partial(note, call.name)))
        for cohort in proposal.cohorts:
            scope = Scope.from_json(cohort.scope.encode())
            table = scope.table or table_meant(None, self._tables)
            part = plan_rules.cohort_part(scope, cohort.name, table)
            description = describe_cohort(part.scope or scope)
            found.setdefault(part.as_asked or part.fingerprint, (part, description))
        parts, descriptions = zip(*found.values())
        study = self._approvals.keep(entry, proposal.title, proposal.purpose, parts, descriptions)
        entry.study = study.id
        return self._answer(study, policy)

    def decision(self, study_id: str, coordinator: str | None, policy: Policy) -> Decision:
        """An empty one, unless this coordinator has such a study here."""
        study = self._approvals.find(study_id)
        is_own = study is not None and study.coordinator == coordinator
        return self._answer(study, policy) if study and is_own else Decision()

    def _answer(self, study: Study, policy: Policy) -> Decision:
        near = self._approvals.studies(study.coordinator, lambda s: bool(s.shared_with(study)))
        holding = filter(None, (precedence.deciding(near, part) for part in study.parts))
        stop = next((other for other in holding if other.status != states.APPROVED), None)
        status, notes = _TOLD.get(study.status, states.PENDING), [note_for_researcher(study)]
        needs_decision = any(plan_rules.approval_needed(policy, part) for part in study.parts)
        if stop is not None and status == states.APPROVED:
            status = _TOLD.get(stop.status, states.PENDING)
        elif stop is None and status == states.PENDING and not needs_decision:
            # No decision may ever come, so nobody should wait for one.
            status, notes = states.APPROVED, ["The site's policy asks for no approval."]
        notes += precedence.exceptions(study, near)
        notes += lacking(self._approvals.store(), study)
        note = " ".join(filter(None, (*notes, *plan_rules.objections_to(policy, study))))
        return Decision(id=study.id, status=status, note=note, fingerprints=study.fingerprints)


async def _plan_call(stages: Iterable[Batch], decoder: encoding.Decoder, on_plan: _OnPlan) -> None:
    def read(operation: Operation) -> tuple[Any, tff.Type]:
        type_ = encoding.decode_type(operation.value.type)
        if isinstance(type_, tff.FunctionType):
            return decoder.read(operation.value, type_), type_
        return blank(type_, slices()), type_

    known = NamedValues(dry_stack(_Watched(on_plan)))
    for batch in stages:
        await known.replay(batch, read)
        await known.get(batch.compute).compute()


class _Watched(DryStrategy):
    """Calls `on_plan` at the moment when the guard would see each plan."""

    def __init__(self, on_plan: _OnPlan) -> None:
        super().__init__(DryExecutor(), DryExecutor(), ())
        self._fingerprints, self._on_plan = Fingerprints(), on_plan

    async def run(self, roots: Sequence[plan.Node]) -> None:
        self._on_plan(roots, self._fingerprints.of(roots))
        await super().run(roots)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        return {sink: blank(sink.type) for sink in (*stage.aggregates, *stage.gathers)}


class _Functions:
    """A proposal holds each of its computations once, whatever the worker has seen before."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._loaded: dict[bytes, syntax.Function] = {}

    def get(self, digest: bytes, serialized: bytes | None) -> syntax.Function:
        if digest not in self._loaded:
            if serialized is None:
                raise ProtocolError("a proposal that lacks one of its computations")
            self._loaded[digest] = self._load(digest, serialized)
        return self._loaded[digest]
