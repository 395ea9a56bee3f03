"""Plans a proposal's stages as the worker would plan the real calls, and runs none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.concurrency import cancellation
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.language.values import struct_of
from fedexec.policy.consent.dry_run import DryExecutor, DryStrategy, blank, dry_stack, slices
from fedexec.policy.fingerprints import Fingerprints
from fedexec.transport.streaming import encoding
from fedexec.transport.streaming.framing import ProtocolError
from fedexec.transport.streaming.protocol_pb2 import Batch, Operation

# Is given each plan's fingerprint and its roots, at the moment when the policy would see them.
OnPlan = Callable[[str, Sequence[plan.Node]], None]


async def plan_call(stages: Iterable[Batch], decoder: encoding.Decoder, on_plan: OnPlan) -> None:
    executor, known = dry_stack(_Watched(on_plan)), _Values()
    for batch in stages:
        for operation in batch.operations:
            cancellation.current().check()
            known[operation.name] = await _apply(executor, operation, known, decoder)
        await known[batch.compute].compute()


async def _apply(
    executor: Executor, operation: Operation, known: _Values, decoder: encoding.Decoder
) -> Any:
    if (kind := operation.WhichOneof("kind")) is None:
        raise ProtocolError("an operation of a kind that it does not know")
    if kind == "value":
        type_ = encoding.decode_type(operation.value.type)
        if isinstance(type_, tff.FunctionType):
            return await executor.create_value(decoder.read(operation.value, type_), type_)
        return await executor.create_value(blank(type_, slices()), type_)
    operands = [known[name] for name in getattr(operation, kind).values]
    if kind == "call":
        return await executor.create_call(*operands)
    if kind == "struct":
        names = [name or None for name in operation.struct.names]
        return await executor.create_struct(struct_of(names, operands))
    return await executor.create_selection(*operands, operation.selection.index)


class _Values(dict):
    def __missing__(self, name: str) -> None:
        raise ProtocolError("a proposal that uses a value which it has not made")


class _Watched(DryStrategy):
    def __init__(self, on_plan: OnPlan) -> None:
        super().__init__(DryExecutor(), DryExecutor(), ())
        self._fingerprints, self._on_plan = Fingerprints(), on_plan

    async def run(self, roots: Sequence[plan.Node]) -> None:
        self._on_plan(self._fingerprints.of(roots), roots)
        await super().run(roots)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        return {sink: blank(sink.type) for sink in (*stage.aggregates, *stage.gathers)}
