"""Aggregators that a minority of wrong updates cannot lead far astray."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language import datasets
from fedexec.learning.algorithms.aggregation import Rows
from fedexec.validation import Count, Model, Number, must_be

_SMOOTHING = 1e-6


class _MedianOptions(Model):
    iterations: Count


class _TrimOptions(Model):
    fraction: Annotated[
        Number,
        Field(ge=0, lt=0.5),
        must_be("at least 0 and below 0.5, since it is cut from each end"),
    ]


def geometric_median(iterations: int = 3) -> tff.aggregators.WeightedAggregationFactory:
    """Returns an aggregator for the point whose weighted distance to the updates is least.

    It runs the smoothed Weiszfeld algorithm (Pillutla et al., 2022), from an estimate of zero.
    Each iteration is a mean in which a client weighs its weight over its distance from the
    estimate, so a wrong update gains nothing by being large. Only sums leave a site, one for each
    iteration, and workers hold their clients' updates meanwhile.

    Raises:
        ArgumentError: If `iterations` is not a whole number from 1.
    """
    iterations = _MedianOptions(iterations=iterations).iterations

    def aggregate(value: Any, weight: Any) -> Any:
        value_type, weight_type = value.type_signature.member, weight.type_signature.member
        first = tff.tensorflow.computation(_from_zero, value_type, weight_type)
        later = tff.tensorflow.computation(_from_estimate, value_type, weight_type, value_type)
        divide = tff.tensorflow.computation(_divide, *first.type_signature.result)
        shares = tff.federated_map(first, (value, weight))
        for _ in range(iterations - 1):
            estimate = tff.federated_map(divide, tff.federated_sum(shares))
            shares = tff.federated_map(later, (value, weight, tff.federated_broadcast(estimate)))
        return tff.federated_map(divide, tff.federated_sum(shares))

    return StatelessFactory(f"geometric_median({iterations})", aggregate)


def _from_zero(value: Any, weight: tf.Tensor) -> Any:
    # An update of zeros sits this iteration out, or it would hold the estimate where it began.
    distance = _norm(tf.nest.flatten(value))
    return _share(value, tf.where(distance > 0, weight, tf.zeros_like(weight)), distance)


def _from_estimate(value: Any, weight: tf.Tensor, estimate: Any) -> Any:
    pairs = zip(tf.nest.flatten(value), tf.nest.flatten(estimate))
    return _share(value, weight, _norm([own - other for own, other in pairs]))


def _norm(tensors: list[tf.Tensor]) -> tf.Tensor:
    # In single precision, the squares of a huge update would overflow.
    return tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(tf.cast(t, tf.float64))) for t in tensors]))


def _share(value: Any, weight: tf.Tensor, distance: tf.Tensor) -> Any:
    factor = tf.cast(weight, tf.float64) / tf.maximum(distance, _SMOOTHING)
    factor = tf.where(tf.math.is_finite(distance), factor, tf.zeros_like(factor))

    def scaled(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.math.multiply_no_nan(tf.cast(tensor, tf.float64), factor), tensor.dtype)

    return tf.nest.map_structure(scaled, value), factor


def _divide(total: Any, factors: tf.Tensor) -> Any:
    return tf.nest.map_structure(
        lambda tensor: tf.math.divide_no_nan(tensor, tf.cast(factors, tensor.dtype)), total
    )


def trimmed_mean(fraction: float) -> tff.aggregators.WeightedAggregationFactory:
    """Returns an aggregator that averages each coordinate without its extreme values.

    This is the trimmed mean of Yin et al. (2018). Clients count equally, except that one which
    weighs nothing is left out. Every update goes to the coordinator, so a site with the rule
    `aggregates_only` refuses it.

    Args:
        fraction: The share of the clients to cut from each end, rounded down to whole clients.

    Raises:
        ArgumentError: Unless `fraction` is at least 0 and below 0.5.
    """
    fraction = _TrimOptions(fraction=fraction).fraction
    return StatelessFactory(f"trimmed_mean({fraction})", functools.partial(_aggregate, fraction))


def _aggregate(fraction: float, value: Any, weight: Any) -> Any:
    value_type = value.type_signature.member
    rows = Rows(value_type)

    @tff.tensorflow.computation(value_type, weight.type_signature.member)
    def row_if_it_counts(update: Any, own_weight: tf.Tensor) -> Any:
        finite = [tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tf.nest.flatten(update)]
        count = tf.cast(tf.reduce_all([own_weight > 0, *finite]), tf.int32)
        return tf.nest.map_structure(lambda tensor: tf.expand_dims(tensor, 0)[:count], update)

    @tff.tensorflow.computation(rows.type)
    def report(updates: Any) -> Any:
        return tf.nest.map_structure(functools.partial(_trim, fraction), updates)

    own = tff.federated_map(row_if_it_counts, (value, weight))
    return tff.federated_aggregate(own, rows.zeros(0), rows.join, rows.join, report)


def _trim(fraction: float, rows: tf.Tensor) -> tf.Tensor:
    count = tf.shape(rows)[0]
    cut = tf.cast(tf.cast(count, tf.float64) * fraction, tf.int32)
    total = tf.reduce_sum(tf.sort(rows, axis=0)[cut : count - cut], axis=0)
    mean = tf.math.divide_no_nan(total, tf.cast(count - 2 * cut, rows.dtype))
    return tf.ensure_shape(mean, rows.shape[1:])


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
