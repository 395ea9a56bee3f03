"""The strategy with an executor for each client."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.errors import ArgumentError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.fused_pass import FusedPass
from fedexec.executors.strategies.ordered_fold import OrderedFold
from fedexec.executors.strategies.strategy import Stage, Strategy
from fedexec.language import datasets
from fedexec.machine import usable_cores

# Distinct executors are mostly remote ones, whose threads only wait.
_MOST_THREADS = 32


class FederatedResolvingStrategy(Strategy):
    """Runs each client's work on its own executor, and folds aggregates on the server's.

    Raises:
        ComputationError: From `compute` on a secure sum, which needs a composing strategy.
    """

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
        may_block: bool = False,
    ) -> None:
        """With `may_block`, the event loop that awaits this strategy has nothing else to do."""
        super().__init__(unplaced, server, clients)
        self._cores, self._may_block = cores, may_block

    async def count_clients(self) -> int:
        return len(self._children)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        await self._settle(stage.sinks)
        cores = self._cores or usable_cores()
        client_pass = FusedPass(stage, self._server, self._children, one_at_a_time=cores == 1)
        await client_pass.prepare()
        distinct = min(len(set(self._children)), _MOST_THREADS)
        threads = min(len(self._children), max(cores, distinct))
        fold = OrderedFold(
            len(self._children),
            client_pass.run_client,
            client_pass.fold_client,
            _bytes_to_fold(stage),
        )
        await fold.run(threads, max(1, cores // max(1, threads)), may_block=self._may_block)
        return await client_pass.results()


def _bytes_to_fold(stage: Stage) -> int | None:
    """The size of a client's values for the aggregates, if their types fix it."""
    total = 0
    for leaf in (t for node in stage.aggregates for t in datasets.leaf_types(node.inputs[0].type)):
        is_numbers = isinstance(leaf, tff.TensorType) and leaf.dtype.kind not in "OSU"
        if not is_numbers or not tff.types.is_shape_fully_defined(leaf.shape):
            return None
        total += leaf.dtype.itemsize * math.prod(leaf.shape)
    return total


def _as_list(executors: Any) -> list[Executor]:
    return list(executors) if isinstance(executors, (list, tuple)) else [executors]
