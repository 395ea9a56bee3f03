"""Finds what a study's calls would send to a worker, without running them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from fedexec._tff import Executor, RemoteValue, executor_pb2, tff
from fedexec.coordinator.recording import Recording
from fedexec.errors import ArgumentError
from fedexec.executors.base import Traits
from fedexec.executors.lowering import lower
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.strategies import plan, secure_sums
from fedexec.executors.strategies.composing import FederatedComposingStrategy
from fedexec.executors.strategies.strategy import Stage
from fedexec.language import values
from fedexec.language.arguments import conform
from fedexec.language.bound import Bound
from fedexec.policy.consent.dry_run import DryExecutor, DryStrategy, blank, dry_stack
from fedexec.policy.consent.scope import Scope, methods
from fedexec.policy.rules import STATISTICS
from fedexec.site_stats.request import FEATURES_SERVICE
from fedexec.transport.connection import ComputeRequest, ValueRequest
from fedexec.transport.streaming import encoding
from fedexec.transport.streaming.client import QueueingStub
from fedexec.transport.streaming.protocol_pb2 import Batch, Proposal

_HANDS_OUT_DATASETS = (
    "{} hands datasets to the sites, and their fingerprints depend on how each is made, so it "
    "cannot be proposed. Have it take clients' IDs and read fedexec.client_dataset, as with "
    "tff.simulation.compose_dataset_computation_with_learning_process. Or call it: a site keeps "
    "a refused call for review."
)


@runtime_checkable
class Cohort(Protocol):
    """`fedexec.stats.Cohort`, which this package may not import."""

    def _asks_for(self) -> tuple[dict[str, Any], Any, str | None]:
        """Its columns, its `where` and its table, as a request has them."""


async def add_programs(proposal: Proposal, programs: Any, statistics: Any) -> list[Any]:
    """Returns the blobs that go with the message. Raises `ArgumentError`."""
    encoder, asked = encoding.Encoder(), methods(STATISTICS if statistics is None else statistics)
    found = list(_computations(programs, ()))
    _check_deliveries([program for _, program in found if not isinstance(program, Cohort)])
    for name, program in found:
        if isinstance(program, Cohort):
            columns, where, table = program._asks_for()
            proposal.cohorts.add(name=name, scope=Scope(columns, where, asked, table).to_json())
        elif stages := await _stages(program, name or "This program", encoder):
            proposal.calls.add(name=name, stages=stages)
    if statistics is not None and not proposal.cohorts:
        raise ArgumentError(
            "statistics says which of a cohort's methods to ask for, but there is no Cohort among "
            "the programs. Add one, as in propose([cohort, process], ...)."
        )
    if not proposal.calls and not proposal.cohorts:
        raise ArgumentError(
            "None of the programs does any work at the clients, so there is nothing to approve."
        )
    return encoder.blobs


def _check_deliveries(computations: Sequence[Any]) -> None:
    """A site would feed such a model its own values, and get nonsense without an error."""
    if not any(getattr(each, "delivers_unscaled", False) for each in computations):
        return
    protos = map(tff.framework.ConcreteComputation.get_proto, computations)
    if any(FEATURES_SERVICE.encode() in proto.SerializeToString() for proto in protos):
        raise ArgumentError(
            "This study trains on Cohort.features, whose numbers are scaled, but would deliver its "
            "model without that scaling. Pass deliver(..., features=features). If the model has "
            "other inputs, propose its delivery by itself."
        )


def _computations(programs: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each has the name of the keys that lead to it."""
    if isinstance(programs, Bound):
        yield ", ".join(path), programs.function
    elif isinstance(programs, (tff.framework.ConcreteComputation, Cohort)):
        yield ", ".join(path), programs
    elif isinstance(programs, tff.templates.IterativeProcess):
        yield from _computations([programs.initialize, programs.next], path)
    elif isinstance(programs, Mapping):
        for key, program in programs.items():
            yield from _computations(program, (*path, str(key)))
    elif isinstance(programs, (list, tuple)):
        for program in programs:
            yield from _computations(program, path)
    else:
        raise ArgumentError(
            "programs must be cohorts, TFF computations or processes, such as build_fed_avg and "
            f"build_evaluation return, alone or in a list or dict, not a {type(programs).__name__}."
        )


async def _stages(computation: Any, name: str, encoder: encoding.Encoder) -> list[Batch]:
    """Takes the steps of a real call, since which values a stage keeps depends on each of them."""
    type_ = computation.type_signature
    function = plan.Source(lower(conform(computation, type_), type_), type_)
    argument = None
    if (parameter := type_.parameter) is not None:
        if values.contains(parameter, tff.FunctionType):
            raise ArgumentError(
                f"{name} takes a function, so what it runs is not known yet. Propose a "
                "computation that calls it with that function."
            )
        argument = plan.Source(blank(parameter), parameter)
    recording, stages = Recording(plan.Call(function, argument), 1), _Stages(encoder)
    if recording.uses_clients:
        group = ReferenceResolvingExecutor(_Worker(name, stages))
        await recording.run(dry_stack(_OneGroup(DryExecutor(), DryExecutor(), [group], [[0]])))
    return stages.batches


class _OneGroup(DryStrategy, FederatedComposingStrategy):
    """Every group is sent the same stages, however many groups and clients there are."""

    async def _exchange_keys(self, stage: Stage, children: Sequence[Executor]) -> None:
        for node in stage.aggregates:
            if isinstance(node, secure_sums.SecureSum):
                node.offers = plan.Source(None, secure_sums.OFFERS_TYPE)


class _Worker(tff.framework.RemoteExecutor):
    """Takes blank values, for a stub that sends nothing."""

    _traits = Traits(runs_lambdas=True)

    def __init__(self, name: str, stub: _Stages) -> None:
        super().__init__(stub)
        self._name = name
        self.set_cardinalities({tff.CLIENTS: 1})

    async def create_value(self, value: object, type_spec: Any = None) -> RemoteValue:
        values.map_parts(value, type_spec, tff.SequenceType, self._check_dataset)
        reply = self._stub.create_value(ValueRequest(value, type_spec))
        return RemoteValue(reply.value_ref, type_spec, self, dispose_at_exit=False)

    async def _compute(self, value_ref: executor_pb2.ValueRef, type_spec: tff.Type) -> Any:
        return self._stub.compute(ComputeRequest(value_ref.id, type_spec))

    def _check_dataset(self, dataset: Any, _: tff.Type) -> None:
        if dataset is None:
            raise ArgumentError(_HANDS_OUT_DATASETS.format(self._name))


class _Stages(QueueingStub):
    """Keeps the batches that a worker would get, with no values but the computations."""

    def __init__(self, encoder: encoding.Encoder) -> None:
        super().__init__()
        self.batches: list[Batch] = []
        self._encoder = encoder

    def get_executor(self, request: Any) -> executor_pb2.GetExecutorResponse:
        return executor_pb2.GetExecutorResponse()

    def compute(self, request: ComputeRequest) -> Any:
        queued, self._queued = self._queued, []
        for operation, given in queued:
            if given is not None and isinstance(given.type, tff.FunctionType):
                self._encoder.write(given.value, given.type, operation.value)
        self.batches.append(Batch(operations=[each for each, _ in queued], compute=request.name))
        return blank(request.type)

    def dispose_executor(self, request: Any) -> None:
        """Does nothing: no worker holds anything."""
