"""One coordinator's executor at a worker, and the values in it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import ComputationError, PolicyError
from fedexec.executors.strategies import secure_sums
from fedexec.language import values
from fedexec.language.values import struct_of
from fedexec.policy.audit import Entry
from fedexec.policy.rules import Policy
from fedexec.worker.guarded_strategy import GuardedStrategy


class Session:
    """Both protocols come down to these operations. Callers hold `lock` around them."""

    def __init__(
        self,
        executor: Executor,
        strategy: GuardedStrategy,
        masker: secure_sums.Masker,
        *,
        exports_datasets: bool,
    ) -> None:
        self.lock = threading.Lock()
        self.last_used = time.monotonic()
        self._executor, self._strategy, self._masker = executor, strategy, masker
        self._exports_datasets = exports_datasets
        self._values: dict[str, ExecutorValue] = {}

    async def create_value(self, name: str, value: Any, type_: tff.Type) -> None:
        self._values[name] = await self._executor.create_value(value, type_)

    async def create_call(self, name: str, operands: Sequence[str]) -> None:
        self._values[name] = await self._executor.create_call(*map(self._get, operands))

    async def create_struct(self, name: str, names: Sequence[str], parts: Sequence[str]) -> None:
        elements = struct_of(
            [field or None for field in names], [self._get(part) for part in parts]
        )
        self._values[name] = await self._executor.create_struct(elements)

    async def create_selection(self, name: str, source: str, index: int) -> None:
        self._values[name] = await self._executor.create_selection(self._get(source), index)

    async def compute(
        self, name: str, policy: Policy, entry: Entry, disposed: Iterable[str] = ()
    ) -> tuple[Any, tff.Type]:
        """`disposed` go first: a value that is still held would be kept for every client."""
        value = self._get(name)
        self.dispose(disposed)
        entry.type, entry.clients = str(value.type_signature), await self._strategy.count_clients()
        self._strategy.policy, self._strategy.entry = policy, entry
        secure_sums.masker.set(self._masker)  # For this task only.
        if not self._exports_datasets and values.contains(value.type_signature, tff.SequenceType):
            raise PolicyError(
                "The result holds a dataset, and this worker keeps its data at its site. Return an "
                "aggregate, or have the site start the worker with --allow-dataset-export."
            )
        return await value.compute(), value.type_signature

    def dispose(self, names: Iterable[str]) -> None:
        for name in names:
            self._values.pop(name, None)

    def _get(self, name: str) -> ExecutorValue:
        if name not in self._values:
            raise ComputationError(
                f"The worker has no value {name[:40]!r}: it failed, or was freed."
            )
        return self._values[name]
