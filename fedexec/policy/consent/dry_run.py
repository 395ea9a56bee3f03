"""The parts of a stack that plans as a real one does, but has no values and runs nothing."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.executors.base import LayerValue, Traits, named_elements, struct_type, type_of
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Strategy
from fedexec.language import datasets


def blank(type_: tff.Type, dataset: Any = None) -> Any:
    """A value of a type, for one client, with None for each tensor and `dataset` for each one."""
    if isinstance(type_, tff.StructType):
        return tuple([blank(field, dataset) for field in type_])
    if isinstance(type_, tff.FederatedType):
        member = blank(type_.member, dataset)
        return member if type_.all_equal else [member]
    return dataset if isinstance(type_, tff.SequenceType) else None


@functools.cache
def slices() -> datasets.SerializedDataset:
    """Has the ops, and so the fingerprint, of every dataset that `federated_select` hands out."""
    element = tff.TensorType(np.int32)
    return datasets.serialize(datasets.LiveDataset(datasets.from_elements([[0]], element), element))


class DryExecutor(Executor):
    """Keeps track of types alone. Every result is blank."""

    _traits = Traits(runs_lambdas=True)

    async def create_value(self, value: object, type_spec: Any = None) -> LayerValue:
        return self._new(type_of(value, type_spec))

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> LayerValue:
        return self._new(comp.type_signature.result)

    async def create_struct(self, elements: Any) -> LayerValue:
        return self._new(struct_type(*named_elements(elements)))

    async def create_selection(self, source: LayerValue, index: int) -> LayerValue:
        return self._new(source.type_signature[index])

    def close(self) -> None:
        """Does nothing: it holds nothing."""

    async def _compute(self, value: LayerValue) -> Any:
        return blank(value.type_signature)

    def _new(self, type_: Any) -> LayerValue:
        return LayerValue(self, None, type_)


class DryStrategy(Strategy):
    """Has one client. A subclass says what becomes of a stage."""

    async def count_clients(self) -> int:
        return 1

    async def _slices(self, node: plan.Slices) -> list[Any]:
        return [slices()]


class _Unchecked(FederatingExecutor):
    """Takes blank values, which would not pass for their types."""

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        type_ = type_of(value, type_spec)
        return self._handle(await self._source(value, type_), type_)


def dry_stack(strategy: DryStrategy) -> Executor:
    return ReferenceResolvingExecutor(_Unchecked(lambda _: strategy, DryExecutor()))
