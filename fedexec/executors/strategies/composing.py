"""The strategy with an executor for each group of clients."""

from __future__ import annotations

import asyncio
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import ComputationError, FedexecError, facts
from fedexec.executors.strategies import plan, secure_sums, zeros
from fedexec.executors.strategies.latecomers import Latecomers
from fedexec.executors.strategies.stage_program import StageProgram
from fedexec.executors.strategies.strategy import Stage, Strategy
from fedexec.language import builders, syntax, values


class FederatedComposingStrategy(Strategy):
    """Sends each stage to every group as one computation, and merges the partial aggregates.

    Raises:
        ComputationError: From `compute`, if a group answers for another number of clients, or if
            an aggregate's zero, from which every group starts, is not neutral under its `merge`.
    """

    masks_secure_sums = True

    @classmethod
    def factory(
        cls, server_executor: Executor, target_executors: Sequence[Executor]
    ) -> Callable[[Executor], Strategy]:
        """Returns the `strategy_factory` for a `FederatingExecutor`.

        Args:
            server_executor: Runs what is placed at the server.
            target_executors: A federated stack for each group. Clients fill them in order.
        """
        return functools.partial(cls, server=server_executor, children=list(target_executors))

    def __init__(
        self,
        unplaced: Executor,
        server: Executor,
        children: Sequence[Executor],
        positions: Sequence[Sequence[int]] | None = None,
        on_merged: Callable[[int], object] = bool,
        latecomers: Latecomers | None = None,
    ) -> None:
        """`positions` says which clients each child has. Without it, the children are asked.

        `on_merged` is told how many children the current stage's merge has passed.
        """
        super().__init__(unplaced, server, children)
        self._positions, self._on_merged = positions, on_merged
        self._latecomers = latecomers or Latecomers()
        # So that a value which several stages need travels once.
        self._sent: weakref.WeakKeyDictionary[plan.Node, dict[int, ExecutorValue]]
        self._sent = weakref.WeakKeyDictionary()

    async def count_clients(self) -> int:
        return sum(map(len, await self._groups()))

    async def _groups(self) -> Sequence[Sequence[int]]:
        if self._positions is None:
            sizes = await asyncio.gather(*map(_count_clients, self._children))
            ends = itertools.accumulate(sizes)
            self._positions = [range(end - size, end) for size, end in zip(sizes, ends)]
        return self._positions

    async def run(self, roots: Sequence[plan.Node]) -> None:
        self._latecomers.consider(roots)
        await super().run(roots)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        late = self._latecomers.left_behind
        groups = {
            c: group for c, group in enumerate(await self._groups()) if group and c not in late
        }
        await self._exchange_keys(stage, [self._children[child] for child in groups])
        program = StageProgram(stage)
        merges = [aggregate.inputs[3] for aggregate in stage.aggregates]
        await self._settle([*program.parameters, *merges] if groups else stage.sinks)
        clients = await self.count_clients()
        results: dict[plan.Node, Any] = {node: [None] * clients for node in stage.gathers}
        results.update({node: {} for node in stage.retained})
        if not groups:
            return results | {node: plan.value_of(node.inputs[1]) for node in stage.aggregates}

        self._on_merged(0 if stage.aggregates else len(self._children))
        work = {c: functools.partial(self._run_child, c, groups[c], program) for c in groups}
        tasks = {c: asyncio.ensure_future(self._latecomers.run(c, work[c])) for c in groups}
        try:
            # In a fixed order, so that the result does not depend on who replies first.
            for child, group in groups.items():
                if stage.aggregates:
                    self._on_merged(child)
                if (answer := await _result_or_any_failure(tasks, child)) is None:
                    continue
                fetched, kept = answer
                for node, partial in zip(stage.aggregates, fetched):
                    results[node] = await self._merge(node, results, partial)
                for gather, members in zip(stage.gathers, list(fetched)[len(stage.aggregates) :]):
                    if len(members) != len(group):
                        raise ComputationError(
                            f"A worker answered for {len(members)} of its {len(group)} clients."
                        )
                    for position, member in zip(group, members):
                        results[gather][position] = member
                for index, step in enumerate(stage.retained):
                    results[step][child] = (kept, index)
        finally:
            self._latecomers.is_open = False
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
        for node in stage.aggregates if len(groups.keys() - late) > 1 else ():
            await zeros.check_neutral(self._server, node, results[node])
        return results

    async def _exchange_keys(self, stage: Stage, children: Sequence[Executor]) -> None:
        sums = [node for node in stage.aggregates if isinstance(node, secure_sums.SecureSum)]
        if sums:
            offers = await asyncio.gather(*[_offers(child, len(sums)) for child in children])
            for index, node in enumerate(sums):
                column = np.array([each[index] for each in offers], dtype=object)
                node.offers = plan.Source(column, secure_sums.OFFERS_TYPE)

    async def _run_child(
        self, child: int, group: Sequence[int], program: StageProgram
    ) -> tuple[Any, ExecutorValue]:
        executor = self._children[child]
        try:
            inputs = [await self._input(child, group, node) for node in program.parameters]
            function = await executor.create_value(
                program.function, program.function.type_signature
            )
            result = await executor.create_call(function, await executor.create_struct(inputs))
            kept = await executor.create_selection(result, 1)
            return await (await executor.create_selection(result, 0)).compute(), kept
        except FedexecError as error:
            if (position := facts(error).position) is not None:
                facts(error).position = group[position] if position < len(group) else None
            raise

    async def _input(self, child: int, group: Sequence[int], node: plan.Node) -> ExecutorValue:
        executor = self._children[child]
        if node.per_client and node.done:
            return await executor.create_selection(*node.value[child])
        sent = self._sent.setdefault(node, {})
        if child not in sent:
            source = node.inputs[0] if node.per_client else node
            value = source.value
            if node.per_client:
                value = values.CheckedClients(value[position] for position in group)
            sent[child] = await executor.create_value(value, source.type)
        return sent[child]

    async def _merge(self, node: plan.Aggregate, totals: dict[plan.Node, Any], partial: Any) -> Any:
        if (restore := node.restore) is not None:
            shrunk = plan.Source(partial, restore.type.parameter)
            partial = await plan.compute_call(self._server, restore, shrunk)
        if node not in totals:
            return partial
        pair = [plan.Source(value, node.type) for value in (totals[node], partial)]
        return await plan.compute_call(self._server, node.merge_parts or node.inputs[3], *pair)


async def _result_or_any_failure(tasks: dict[int, asyncio.Task], wanted: int) -> Any:
    """Takes out one task's result, but does not wait for it once another has failed."""
    while not tasks[wanted].done():
        for task in tasks.values():
            if task.done() and (error := task.exception()) is not None:
                raise error
        running = [task for task in tasks.values() if not task.done()]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    return tasks.pop(wanted).result()


async def _offers(executor: Executor, count: int) -> Any:
    """A new key for each of a stage's secure sums."""
    offer = secure_sums.intrinsic(secure_sums.OFFER, None, secure_sums.OFFER_TYPE)
    function = await executor.create_value(offer, offer.type_signature)
    calls = [await executor.create_call(function) for _ in range(count)]
    return await (await executor.create_struct(calls)).compute()


async def _count_clients(executor: Executor) -> int:
    function = _one_for_each_client()
    embedded = await executor.create_value(function, function.type_signature)
    one = await executor.create_value(1, tff.TensorType(np.int32))
    return len(await (await executor.create_call(embedded, one)).compute())


@functools.cache
def _one_for_each_client() -> syntax.Lambda:
    one = builders.reference("one", tff.TensorType(np.int32))
    everywhere = tff.FederatedType(np.int32, tff.CLIENTS, all_equal=True)
    placed = builders.intrinsic("federated_value_at_clients", one, everywhere)
    argument = builders.struct([builders.identity(one.type), placed])
    listed = builders.intrinsic("federated_map", argument, tff.FederatedType(np.int32, tff.CLIENTS))
    return syntax.Lambda(builders.function(one, listed).proto)
