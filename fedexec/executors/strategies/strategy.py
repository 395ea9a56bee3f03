"""Runs a plan in stages, each of which is one pass over the clients."""

from __future__ import annotations

import abc
import collections
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fedexec._tff import Executor, tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import plan, secure_sums
from fedexec.language import datasets, values


class Stage:
    """The sinks that are ready, and the clients' work that they need.

    Attributes:
        steps: The per-client nodes to run, each after its inputs.
        retained: The steps whose values a later stage or a live handle may still need.
        watch: If it is set, it gets each client's position and its values for the `aggregates`.
    """

    def __init__(self, sinks: Sequence[plan.Sink]) -> None:
        self.sinks = sinks
        self.steps = [node for node in plan.pending(sinks) if node.per_client]
        inside = {*sinks, *self.steps}
        self.retained = [
            node
            for node in self.steps
            # Handing a list out again is cheaper than keeping each entry.
            if not isinstance(node, plan.Scatter) and not inside.issuperset(node.users())
        ]
        self.aggregates = [sink for sink in sinks if isinstance(sink, plan.Aggregate)]
        self.gathers = [sink for sink in sinks if isinstance(sink, plan.Gather)]
        self.watch: Callable[[int, list[Any]], None] | None = None

    def without_sums(self) -> Stage:
        """The same work, whose values are kept in place of being aggregated."""
        stage = copy.copy(self)
        stage.aggregates, stage.retained = [], [sink.inputs[0] for sink in self.aggregates]
        return stage


class Strategy(abc.ABC):
    """Does the shared work itself, and leaves each stage to a subclass."""

    masks_secure_sums = False

    def __init__(self, unplaced: Executor, server: Executor, children: Sequence[Executor]) -> None:
        self._unplaced, self._server, self._children = unplaced, server, children

    @abc.abstractmethod
    async def count_clients(self) -> int: ...

    @abc.abstractmethod
    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        """Returns the values of the aggregates, the gathers and the kept steps."""

    def executors(self) -> tuple[Executor, Executor, Sequence[Executor]]:
        return self._unplaced, self._server, self._children

    def close(self) -> None:
        for executor in dict.fromkeys([self._unplaced, self._server, *self._children]):
            executor.close()

    async def run(self, roots: Sequence[plan.Node]) -> None:
        if not self.masks_secure_sums and any(
            isinstance(node, secure_sums.SecureSum) for node in plan.pending(roots)
        ):
            raise ComputationError(secure_sums.NEEDS_WORKERS)
        while sinks := _ready_sinks(roots):
            stage = Stage(sinks)
            results = await self.run_stage(stage)
            for node in (*stage.sinks, *stage.retained):
                node.finish(results.pop(node, None))
            del stage, sinks, node
        await self._settle(roots)

    async def _settle(self, roots: Iterable[plan.Node]) -> None:
        """Computes the shared values that `roots` need. Structs and functions stay as they are."""
        queue = collections.deque(plan.pending(roots))
        while queue:
            node = queue.popleft()  # Letting go as we pass frees large values early.
            if node.per_client or node.functions or isinstance(node, (plan.Pack, plan.Sink)):
                continue
            if isinstance(node, plan.Pick):
                node.finish(node.inputs[0].value[node.index])
            elif isinstance(node, plan.Slices):
                node.finish(await self._slices(node))
            else:
                at_server = isinstance(node, plan.Call) and node.placement is tff.SERVER
                executor = self._server if at_server else self._unplaced
                node.finish(await plan.compute(executor, node))

    async def _slices(self, node: plan.Slices) -> list[datasets.LiveDataset]:
        keys, server = [np.ravel(client).tolist() for client in node.inputs[0].value], self._server
        value, function = [await plan.embed(server, source, {}) for source in node.inputs[1:]]
        slices = {}
        for key in sorted({key for client in keys for key in client}):
            embedded = await server.create_value(key, tff.TensorType(np.int32))
            result = await server.create_call(
                function, await server.create_struct([value, embedded])
            )
            slices[key] = values.flatten(await result.compute())
        element = node.type.member.element
        return [
            datasets.LiveDataset(
                datasets.from_elements([slices[k] for k in client], element), element
            )
            for client in keys
        ]


def _ready_sinks(roots: Sequence[plan.Node]) -> list[plan.Sink]:
    """The sinks that wait for no other sink."""
    ready = []
    waiting: set[plan.Node] = set()
    for node in plan.pending(roots):
        blocked = not waiting.isdisjoint(node.inputs)
        if isinstance(node, plan.Sink) and not blocked:
            ready.append(node)
        if isinstance(node, plan.Sink) or blocked:
            waiting.add(node)
    return ready
