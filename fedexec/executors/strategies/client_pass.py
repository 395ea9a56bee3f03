"""One pass over the clients, in which each operation is a call of an executor."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import FedexecError, facts
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.safety import reads


@contextlib.contextmanager
def working_for(index: int) -> Iterator[None]:
    """The reads and the errors of the block are those of the client at this position."""
    reads.position.set(index)
    try:
        yield
    except FedexecError as error:
        facts(error).position = index
        raise


class ClientPass:
    """The state of one stage while it runs."""

    def __init__(self, stage: Stage, server: Executor, clients: Sequence[Executor]) -> None:
        self._stage, self._server, self._clients = stage, server, clients
        self._outputs = [
            *(s.inputs[0] for s in (*stage.aggregates, *stage.gathers)),
            *stage.retained,
        ]
        self._steps = [step for step in stage.steps if not isinstance(step, plan.Scatter)]
        self._needed = [*(source for step in self._steps for source in step.inputs), *self._outputs]
        # What each client starts with: its entries of lists, and what earlier stages kept.
        dealt = [step for step in stage.steps if isinstance(step, plan.Scatter)]
        kept = [node for node in self._needed if node.per_client and node.done]
        self._given = list(dict.fromkeys([*dealt, *kept]))
        self._lists: dict[plan.Node, list[Any]] = {n: [] for n in (*stage.gathers, *stage.retained)}
        self._shared: dict[Executor, dict[plan.Node, ExecutorValue]] = {c: {} for c in clients}
        self._totals: list[ExecutorValue] = []
        self._accumulate: list[ExecutorValue] = []
        # A client's intermediate values can each be as large as the model.
        last_user = {source: step for step in self._steps for source in step.inputs}
        self._finished_with: dict[plan.Node, list[plan.Node]] = {step: [] for step in self._steps}
        for source, step in last_user.items():
            if source not in self._outputs:
                self._finished_with[step].append(source)

    async def prepare(self) -> None:
        async def place(executor: Executor) -> None:
            for node in self._needed:
                if not node.per_client:
                    await plan.embed(executor, node, self._shared[executor])

        await asyncio.gather(*map(place, self._shared))
        for aggregate in self._stage.aggregates:
            self._totals.append(await plan.embed(self._server, aggregate.inputs[1], {}))
            self._accumulate.append(await plan.embed(self._server, aggregate.inputs[2], {}))

    async def run_client(self, index: int) -> dict[plan.Node, Any]:
        executor = self._clients[index]
        with working_for(index):
            given = [await self._own_value(node, index) for node in self._given]
            return await self._hand_over(executor, await self._work(executor, given))

    async def _own_value(self, node: plan.Node, index: int) -> ExecutorValue:
        if node.done:
            return node.value[index]
        return await self._clients[index].create_value(node.inputs[0].value[index], node.type)

    async def _work(self, executor: Executor, given: Sequence[Any]) -> Sequence[Any]:
        return await self._run_steps(executor, self._shared[executor], given)

    async def _run_steps(
        self, executor: Executor, shared: dict[plan.Node, ExecutorValue], given: Sequence[Any]
    ) -> list[ExecutorValue]:
        """From a client's value for each node of `_given`, to one for each of `_outputs`."""
        own = dict(zip(self._given, given))

        def held(node: plan.Node) -> ExecutorValue:
            return own[node] if node.per_client else shared[node]

        for step in self._steps:
            own[step] = await plan.apply(executor, step, [held(node) for node in step.inputs])
            for node in self._finished_with[step]:
                own.pop(node, None)
        return [held(node) for node in self._outputs]

    async def _hand_over(self, executor: Executor, outputs: Sequence[Any]) -> dict[plan.Node, Any]:
        stage = self._stage
        results = dict(zip((*stage.aggregates, *stage.gathers, *stage.retained), outputs))
        for sink in stage.sinks:
            if isinstance(sink, plan.Gather):
                results[sink] = await results[sink].compute()
            elif executor is self._server:
                continue
            elif isinstance(sink, plan.Aggregate):
                value = results[sink]
                results[sink] = await self._server.create_value(
                    await value.compute(), value.type_signature
                )
            else:  # A remote executor runs and prints nothing until it is asked for a value.
                await (await executor.create_value((), tff.StructType([]))).compute()
        return results

    async def fold_client(self, index: int, results: dict[plan.Node, Any]) -> None:
        reads.position.set(reads.NO_CLIENT)
        for node, members in self._lists.items():
            members.append(results[node])
        if self._stage.watch is not None:
            self._stage.watch(index, [await results[n].compute() for n in self._stage.aggregates])
        self._totals = await self._add([results.pop(node) for node in self._stage.aggregates])

    async def _add(self, members: Sequence[Any]) -> list[ExecutorValue]:
        return await self._run_accumulate(self._server, self._totals, members)

    async def _run_accumulate(
        self, executor: Executor, totals: Sequence[Any], members: Sequence[Any]
    ) -> list[ExecutorValue]:
        return [
            await executor.create_call(accumulate, await executor.create_struct([total, member]))
            for accumulate, total, member in zip(self._accumulate, totals, members)
        ]

    async def results(self) -> dict[plan.Node, Any]:
        totals = [await total.compute() for total in self._totals]
        return {**self._lists, **dict(zip(self._stage.aggregates, totals))}
