"""The layer that knows TFF's federated intrinsics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import ArgumentError, ComputationError
from fedexec.executors.base import LayerValue, named_elements, struct_type, type_of
from fedexec.executors.strategies import intrinsics, plan
from fedexec.executors.strategies.strategy import Strategy
from fedexec.language import syntax, values
from fedexec.language.arguments import conform


class FederatingExecutor(Executor):
    """Records federated operations, and has a strategy run them when a value is computed.

    Nothing runs before `compute`, so all the aggregates that can share a pass over the clients do.
    One executor serves one call at a time.

    Args:
        strategy_factory: From `FederatedResolvingStrategy.factory` or
            `FederatedComposingStrategy.factory`.
        unplaced_executor: Runs the computations that have no placement.

    Raises:
        ArgumentError: From `create_value`, for a value that does not fit its type or the clients.
        ComputationError: From `create_call` on a federated lambda, and from a failed `compute`.
    """

    def __init__(
        self, strategy_factory: Callable[[Executor], Strategy], unplaced_executor: Executor
    ) -> None:
        self._strategy = strategy_factory(unplaced_executor)
        self._printing: list[plan.Node] = []

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        type_ = type_of(value, type_spec)
        return self._handle(await self._source(conform(value, type_), type_), type_)

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        function, argument = comp.content, None if arg is None else arg.content
        type_ = comp.type_signature
        if isinstance(function.value, syntax.Intrinsic) and intrinsics.is_placed(
            function.value.uri
        ):
            node = intrinsics.placed_call(function.value.uri, argument, type_.result)
        elif values.contains(type_.result, tff.FederatedType):
            intrinsics.check_supported(function.value)
            raise ComputationError(
                "A FederatingExecutor cannot call a federated lambda by itself. Wrap it in a "
                "ReferenceResolvingExecutor."
            )
        else:
            node = intrinsics.unplaced_call(function, argument)
        if not node.functions and _prints(argument, function):
            self._printing.append(node)
        return self._handle(node, type_.result)

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, parts = named_elements(elements)
        node = plan.Pack(names, [part.content for part in parts])
        return self._handle(node, struct_type(names, parts))

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        return self._handle(plan.pick(source.content, index), source.type_signature[index])

    def close(self) -> None:
        self._printing = []
        self._strategy.close()

    async def _compute(self, value: LayerValue) -> Any:
        if values.contains(value.type_signature, tff.FunctionType):
            raise ComputationError("A function cannot be a call's result.")
        result = _gathered(value.content, value.type_signature)
        effects = [plan.Drain(node) if node.per_client else node for node in self._printing]
        self._printing = []
        await self._strategy.run([result, *effects])
        return values.with_names(plan.value_of(result), value.type_signature)

    def _handle(self, node: plan.Node, type_: Any) -> LayerValue:
        handle = LayerValue(self, node, type_)
        node.add_user(handle)
        return handle

    async def _source(self, value: Any, type_: tff.Type) -> plan.Node:
        if values.is_per_client(type_):
            if len(value) != (clients := await self._strategy.count_clients()):
                raise ArgumentError(
                    f"Got a value for {len(value)} clients, but this executor has {clients}."
                )
            return plan.Scatter(plan.Source(value, type_), type_.member)
        if isinstance(type_, tff.FederatedType):
            return plan.Source(value, type_.member)
        if isinstance(type_, tff.StructType) and values.contains(
            type_, (tff.FederatedType, tff.FunctionType)
        ):
            parts = [await self._source(part, field) for part, field in zip(value, type_)]
            return plan.Pack(tff.structure.name_list_with_nones(type_), parts)
        return plan.Source(value, type_)


def _prints(*nodes: plan.Node | None) -> bool:
    return any(function.prints for node in nodes if node for function in node.functions)


def _gathered(node: plan.Node, type_: tff.Type) -> plan.Node:
    """A shared node for the same value, with a list wherever clients differ."""
    if values.is_per_client(type_):
        return plan.Gather(node)
    if isinstance(type_, tff.StructType) and values.contains(type_, tff.FederatedType):
        parts = [_gathered(plan.pick(node, index), field) for index, field in enumerate(type_)]
        return plan.Pack([None] * len(parts), parts)
    if node.per_client:
        raise ComputationError(
            f"A value that differs between clients cannot have the type {type_}."
        )
    return node
