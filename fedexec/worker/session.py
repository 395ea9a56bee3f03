"""One coordinator's executor at a worker: the values in it, and its strategy under the guard."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.concurrency import cancellation
from fedexec.errors import ComputationError, DataError
from fedexec.executors.strategies import plan, secure_sums
from fedexec.executors.strategies.strategy import Stage, Strategy
from fedexec.language import values
from fedexec.language.values import struct_of
from fedexec.policy.audit import Entry
from fedexec.policy.consent.description import analyse
from fedexec.policy.counting import Counter
from fedexec.policy.fingerprints import Fingerprints
from fedexec.policy.guard import CallGuard
from fedexec.policy.rules import Policy
from fedexec.privacy.mechanism import Mechanism, PrivateSum, private_sums
from fedexec.transport.streaming.framing import ProtocolError
from fedexec.transport.streaming.protocol_pb2 import Batch, Operation


class NamedValues:
    """The values in an executor. Both protocols, and proposals, come down to these operations."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._values: dict[str, ExecutorValue] = {}

    async def create_value(self, name: str, value: Any, type_: tff.Type) -> None:
        self._values[name] = await self._executor.create_value(value, type_)

    async def create_call(self, name: str, operands: Sequence[str]) -> None:
        self._values[name] = await self._executor.create_call(*map(self.get, operands))

    async def create_struct(self, name: str, names: Sequence[str], parts: Sequence[str]) -> None:
        elements = struct_of([field or None for field in names], [self.get(part) for part in parts])
        self._values[name] = await self._executor.create_struct(elements)

    async def create_selection(self, name: str, source: str, index: int) -> None:
        self._values[name] = await self._executor.create_selection(self.get(source), index)

    async def replay(self, batch: Batch, read: Callable[[Operation], tuple[Any, tff.Type]]) -> None:
        """Does a batch's operations. `read` gives the value that one brings, and its type."""
        for operation in batch.operations:
            cancellation.current().check()
            name, kind = operation.name, operation.WhichOneof("kind")
            if kind == "value":
                await self.create_value(name, *read(operation))
            elif kind == "call":
                await self.create_call(name, operation.call.values)
            elif kind == "struct":
                await self.create_struct(name, operation.struct.names, operation.struct.values)
            elif kind == "selection":
                (source,) = operation.selection.values
                await self.create_selection(name, source, operation.selection.index)
            else:
                raise ProtocolError("an operation of a kind that it does not know")

    def dispose(self, names: Iterable[str]) -> None:
        for name in names:
            self._values.pop(name, None)

    def get(self, name: str) -> ExecutorValue:
        if name not in self._values:
            raise ComputationError(
                f"The worker has no value {name[:40]!r}: it failed, or was freed."
            )
        return self._values[name]


class Session(NamedValues):
    """Callers hold `lock` around its operations."""

    def __init__(
        self, executor: Executor, guard: CallGuard, masker: secure_sums.Masker, counter: Counter
    ) -> None:
        super().__init__(executor)
        self.lock = threading.Lock()
        self.last_used = time.monotonic()
        self._guard, self._masker, self._counter = guard, masker, counter
        self.dated = counter.dated

    async def compute(
        self,
        name: str,
        policy: Policy,
        entry: Entry,
        disposed: Iterable[str] = (),
        one_call: bool = False,
    ) -> tuple[Any, tff.Type]:
        """`disposed` go first: a value that is still held would be kept for every client."""
        self._counter.begin(entry.coordinator or entry.address, one_call=one_call)
        value = self.get(name)
        self.dispose(disposed)
        type_ = value.type_signature
        entry.type, entry.clients = str(type_), self._counter.listed
        self._guard.begin(policy, entry, returns_dataset=values.contains(type_, tff.SequenceType))
        secure_sums.masker.set(self._masker)  # For this task only.
        return await value.compute(), type_


class GuardedStrategy(Strategy):
    """Wraps another, and asks the guard at each step. Private sums run by the worker's own code.

    Args:
        mechanism: None on a worker without data.
        tables: The names of the site's.
        analysed: False while a worker has no rules, audit log or decisions. It is spared the work.
    """

    def __init__(
        self,
        inner: Strategy,
        guard: CallGuard,
        counter: Counter,
        mechanism: Mechanism | None,
        *,
        tables: Collection[str | None],
        analysed: Callable[[], bool],
        on_start: Callable[[Entry], None],
    ) -> None:
        super().__init__(*inner.executors())
        self._inner, self._guard, self._counter, self._mechanism = inner, guard, counter, mechanism
        self._fingerprints: Fingerprints | None = None
        self._tables, self._analysed, self._on_start = tables, analysed, on_start

    async def count_clients(self) -> int:
        return await self._inner.count_clients()

    async def run(self, roots: Sequence[plan.Node]) -> None:
        if self._fingerprints is None and (self._analysed() or _asks_statistic(roots)):
            self._fingerprints = Fingerprints()
        if self._fingerprints is not None:
            self._guard.check_plan(analyse(roots, self._fingerprints.of(roots), self._tables))
        if self._guard.entry.event == "call":
            self._on_start(self._guard.entry)
        self._counter.watch()
        await super().run(roots)
        self._guard.check_result(plan.value_of(roots[0]))

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        if not (sums := private_sums(stage)):
            return await self._guard.run_stage(stage, self._inner.run_stage)
        await self._settle(stage.sinks)
        return {asked.sink: await self._run_private(asked) for asked in sums}

    async def _run_private(self, asked: PrivateSum) -> Any:
        guard, mechanism = self._guard, self._mechanism
        if mechanism is None:
            raise DataError("A private sum needs a worker that was started with --data.")
        guard.check_private_sum(asked, mechanism)
        with guard.reading_privately():
            total = await mechanism.run(asked, functools.partial(guard.charge, asked))
        # The program's own aggregate is given the noised total as if it were one client's value.
        value, zero, accumulate, _ = asked.sink.inputs
        return await plan.compute_call(
            self._server, accumulate, zero, plan.Source(total, value.type)
        )


def _asks_statistic(roots: Sequence[plan.Node]) -> bool:
    """The guard has every statistic worked out, also at a site without rules."""
    sources = (source for node in plan.pending(roots) for source in node.inputs)
    return any(function.asks_statistic for source in sources for function in source.functions)
