"""What the robust aggregators have in common: no state and no measurements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.errors import ArgumentError
from fedexec.language import datasets


class StatelessFactory(tff.aggregators.WeightedAggregationFactory):
    """`aggregate` is from the clients' values and weights to a value at the server."""

    def __init__(self, name: str, aggregate: Callable[[Any, Any], Any]) -> None:
        self._name, self._aggregate = name, aggregate

    def __repr__(self) -> str:
        return self._name

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> Any:
        for leaf in datasets.leaf_types(value_type):
            is_float = isinstance(leaf, tff.TensorType) and np.issubdtype(leaf.dtype, np.floating)
            if not is_float or not tff.types.is_shape_fully_defined(leaf.shape):
                raise ArgumentError(
                    f"{self._name} needs floating-point tensors of a fixed shape, not {leaf}."
                )
        nothing = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

        @tff.federated_computation(
            nothing.type_signature.result,
            tff.FederatedType(value_type, tff.CLIENTS),
            tff.FederatedType(weight_type, tff.CLIENTS),
        )
        def next_round(state: Any, value: Any, weight: Any) -> Any:
            result = self._aggregate(value, weight)
            return tff.templates.MeasuredProcessOutput(state, result, nothing())

        return tff.templates.AggregationProcess(nothing, next_round)
