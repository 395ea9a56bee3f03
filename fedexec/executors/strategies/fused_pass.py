"""A pass over the clients that runs one graph for each, where the stage has several.

Condition: the clients and the server have one executor, which can fuse the stage's operations.
Whenever it declines, they run one by one. The results are the same to the bit.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fedexec._tff import Executor, tff
from fedexec.errors import FedexecError
from fedexec.executors.base import traits_of
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.client_pass import ClientPass, working_for
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.running.joined import Declined
from fedexec.graphs.safety import reads

_Operations = Callable[[Executor, Sequence[Any]], Awaitable[Sequence[Any]]]

# How far the reading of clients may be ahead of their work.
_CLIENTS_AHEAD, _BYTES_AHEAD = 64, 2**23


class FusedPass(ClientPass):
    """With `one_at_a_time`, each client's graph also adds to the totals.

    Otherwise that has to wait for the client's turn, and is a second graph.
    """

    def __init__(
        self, stage: Stage, server: Executor, clients: Sequence[Executor], *, one_at_a_time: bool
    ) -> None:
        super().__init__(stage, server, clients)
        # What an accumulate function reads from the site is not a client's own work.
        reads_site = any(f.reads_site for a in stage.aggregates for f in a.inputs[2].functions)
        self._adds_too = one_at_a_time and not reads_site and stage.watch is None
        self._fused_work: _Fused | None = None
        self._fused_add: _Fused | None = None
        # The number of clients that have run together with an earlier one, where they may.
        self._added: int | None = None

    async def prepare(self) -> None:
        await super().prepare()
        if list(self._shared) != [self._server]:
            return
        count, aggregates = len(self._totals), self._stage.aggregates
        given, totals = [node.type for node in self._given], [node.type for node in aggregates]
        # A cycle would keep this round's model, and its totals, until the next collection.
        this = weakref.proxy(self)

        async def work(executor: Executor, values: Sequence[Any]) -> Sequence[Any]:
            return await this._run_steps(executor, this._shared[this._server], values)

        async def add(executor: Executor, values: Sequence[Any]) -> Sequence[Any]:
            return await this._run_accumulate(executor, values[:count], values[count:])

        async def both(executor: Executor, values: Sequence[Any]) -> Sequence[Any]:
            outputs = await work(executor, values[count:])
            return [*await add(executor, [*values[:count], *outputs[:count]]), *outputs[count:]]

        if self._adds_too:
            self._fused_work = await _fuse(self._server, both, [*totals, *given])
        self._adds_too = self._fused_work is not None
        if not self._adds_too:
            members = [node.inputs[0].type for node in aggregates]
            self._fused_work = await _fuse(self._server, work, given)
            self._fused_add = await _fuse(self._server, add, [*totals, *members])
        elif self._fused_work and self._fused_work.function.can_fold and not self._lists:
            self._added = 0 if all(map(_has_known_size, given)) else None

    async def run_client(self, index: int) -> dict[plan.Node, Any]:
        if self._added is None or self._fused_work is None:
            return await super().run_client(index)
        if index == self._added:
            self._added += await self._run_several(self._fused_work, index)
        return {}

    async def fold_client(self, index: int, results: dict[plan.Node, Any]) -> None:
        if self._added is None:
            await super().fold_client(index, results)
        else:
            reads.position.set(reads.NO_CLIENT)

    async def _run_several(self, work: _Fused, start: int) -> int:
        """Reads some clients, and then runs them. Returns how many.

        A graph drives Python out of the processor's caches, so to take turns with it is slow.
        """
        given, runs, nbytes = [], collections.deque[Any](), 0
        for index in range(start, min(start + _CLIENTS_AHEAD, len(self._clients))):
            with working_for(index):
                given.append([await self._own_value(node, index) for node in self._given])
                runs.append(work.function.prepare([*self._totals, *given[-1]]))
            if (nbytes := nbytes + runs[-1].nbytes) > _BYTES_AHEAD:
                break
        while runs:
            self._totals, declined = work.function.fold(self._totals, runs)
            if declined is not None:
                place = len(given) - len(runs)
                runs.popleft()
                with working_for(start + place):
                    self._totals = await work.one_by_one([*self._totals, *given[place]], declined)
        return len(given)

    async def _work(self, executor: Executor, given: Sequence[Any]) -> Sequence[Any]:
        if self._fused_work is None:
            return await super()._work(executor, given)
        return await self._fused_work([*self._totals, *given] if self._adds_too else given)

    async def _add(self, members: Sequence[Any]) -> list[Any]:
        if self._fused_add is not None:
            return await self._fused_add([*self._totals, *members])
        if self._fused_work is not None and self._adds_too:
            return list(members)
        return await super()._add(members)


def _has_known_size(type_: tff.Type) -> bool:
    """A run counts the bytes of its datasets."""
    is_scalar = isinstance(type_, tff.TensorType) and type_.shape == ()
    return is_scalar or isinstance(type_, tff.SequenceType)


class _Fused:
    """Some operations, and the function that an executor has made of them."""

    def __init__(self, executor: Executor, operations: _Operations, function: Any) -> None:
        self._executor, self._operations, self.function = executor, operations, function

    async def __call__(self, values: Sequence[Any]) -> list[Any]:
        try:
            return self.function(values)
        except Declined as declined:
            return await self.one_by_one(values, declined)

    async def one_by_one(self, values: Sequence[Any], declined: Declined) -> list[Any]:
        results = await self._operations(self._executor, values)
        if declined.failure is not None:  # It failed by chance, which a second try must not hide.
            raise declined.failure
        return list(results)


async def _fuse(executor: Any, operations: _Operations, types: Sequence[tff.Type]) -> _Fused | None:
    if fuse := traits_of(executor).fuse:
        # An error will come again from the first client, and name it.
        with contextlib.suppress(Declined, FedexecError):
            return _Fused(executor, operations, await fuse(operations, types))
    return None
