"""The strategy with an executor for each client."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import ArgumentError, FedexecError
from fedexec.executors import plan
from fedexec.executors.ordered_fold import OrderedFold
from fedexec.executors.strategy import Stage, Strategy
from fedexec.graphs import reads

# Distinct executors are mostly remote ones, whose threads only wait.
_MOST_THREADS = 32


class FederatedResolvingStrategy(Strategy):
    """Runs each client's work on its own executor, and folds aggregates on the server's.

    Raises:
        ComputationError: From `compute` on a secure sum, which needs a composing strategy.
    """

    # Whether the event loop that awaits this strategy has nothing else to do.
    _may_block = False

    @classmethod
    def factory(cls, target_executors: Mapping[Any, Any]) -> Callable[[Executor], Strategy]:
        """Returns the `strategy_factory` for a `FederatingExecutor`.

        Args:
            target_executors: `{tff.SERVER: executor, tff.CLIENTS: [one for each client]}`.

        Raises:
            ArgumentError: If there is not exactly one executor for the server.
        """
        servers = _as_list(target_executors.get(tff.SERVER, []))
        if len(servers) != 1 or not set(target_executors) <= {tff.SERVER, tff.CLIENTS}:
            raise ArgumentError("Pass {tff.SERVER: executor, tff.CLIENTS: [one for each client]}.")
        clients = _as_list(target_executors.get(tff.CLIENTS, []))
        return functools.partial(cls, server=servers[0], clients=clients)

    def __init__(
        self,
        unplaced: Executor,
        server: Executor,
        clients: Sequence[Executor],
        cores: int | None = None,
    ) -> None:
        super().__init__(unplaced, server, clients)
        self._cores = cores

    async def count_clients(self) -> int:
        return len(self._children)

    async def _run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        await self._settle(stage.sinks)
        client_pass = _Pass(stage, self._server, self._children)
        await client_pass.prepare()
        cores = self._cores or len(os.sched_getaffinity(0))
        distinct = min(len(set(self._children)), _MOST_THREADS)
        threads = min(len(self._children), max(cores, distinct))
        fold = OrderedFold(len(self._children), client_pass.run_client, client_pass.fold_client)
        await fold.run(threads, max(1, cores // max(1, threads)), may_block=self._may_block)
        return await client_pass.results()


class _Pass:
    """The state of one stage while it runs."""

    def __init__(self, stage: Stage, server: Executor, clients: Sequence[Executor]) -> None:
        self._stage, self._server, self._clients = stage, server, clients
        self._outputs = [*(s.inputs[0] for s in (*stage.aggregates, *stage.gathers)), *stage.kept]
        self._lists: dict[plan.Node, list[Any]] = {n: [] for n in (*stage.gathers, *stage.kept)}
        self._shared: dict[Executor, dict[plan.Node, ExecutorValue]] = {c: {} for c in clients}
        self._totals: dict[plan.Node, ExecutorValue] = {}
        self._accumulate: dict[plan.Node, ExecutorValue] = {}
        # A client's intermediate values can each be as large as the model.
        last_user = {source: step for step in stage.steps for source in step.inputs}
        self._finished_with: dict[plan.Node, list[plan.Node]] = {step: [] for step in stage.steps}
        for source, step in last_user.items():
            if source not in self._outputs:
                self._finished_with[step].append(source)

    async def prepare(self) -> None:
        steps = [step for step in self._stage.steps if not isinstance(step, plan.Scatter)]
        needed = [*(source for step in steps for source in step.inputs), *self._outputs]

        async def place(executor: Executor) -> None:
            for node in needed:
                if not node.per_client:
                    await plan.embed(executor, node, self._shared[executor])

        await asyncio.gather(*map(place, self._shared))
        for aggregate in self._stage.aggregates:
            self._totals[aggregate] = await plan.embed(self._server, aggregate.inputs[1], {})
            self._accumulate[aggregate] = await plan.embed(self._server, aggregate.inputs[2], {})

    async def run_client(self, index: int) -> dict[plan.Node, Any]:
        reads.position.set(index)
        try:
            return await self._run_client(index)
        except FedexecError as error:
            error._position = index
            raise

    async def _run_client(self, index: int) -> dict[plan.Node, Any]:
        executor, stage = self._clients[index], self._stage
        shared = self._shared[executor]
        own: dict[plan.Node, ExecutorValue] = {}

        def held(node: plan.Node) -> ExecutorValue:
            if not node.per_client:
                return shared[node]
            return node.value[index] if node.done else own[node]

        for step in stage.steps:
            if isinstance(step, plan.Scatter):
                own[step] = await executor.create_value(step.inputs[0].value[index], step.type)
            else:
                own[step] = await plan.apply(executor, step, [held(n) for n in step.inputs])
            for node in self._finished_with[step]:
                own.pop(node, None)

        results: dict[plan.Node, Any] = {node: own[node] for node in stage.kept}
        for sink in stage.sinks:
            if isinstance(sink, plan.Gather):
                results[sink] = await held(sink.inputs[0]).compute()
            elif isinstance(sink, plan.Aggregate):
                results[sink] = await self._at_server(held(sink.inputs[0]), executor)
            elif executor is not self._server:
                # A remote executor runs and prints nothing until it is asked for a value.
                await (await executor.create_value((), tff.StructType([]))).compute()
        return results

    async def _at_server(self, value: ExecutorValue, executor: Executor) -> ExecutorValue:
        if executor is self._server:
            return value
        return await self._server.create_value(await value.compute(), value.type_signature)

    async def fold_client(self, index: int, results: dict[plan.Node, Any]) -> None:
        for node, members in self._lists.items():
            members.append(results[node])
        for node, accumulate in self._accumulate.items():
            pair = await self._server.create_struct([self._totals[node], results.pop(node)])
            self._totals[node] = await self._server.create_call(accumulate, pair)

    async def results(self) -> dict[plan.Node, Any]:
        return {**self._lists, **{node: await t.compute() for node, t in self._totals.items()}}


def _as_list(executors: Any) -> list[Executor]:
    return list(executors) if isinstance(executors, (list, tuple)) else [executors]
