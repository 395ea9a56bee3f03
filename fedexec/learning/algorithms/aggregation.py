"""A client's update: how it is made, joined with the others' in one stage, and applied."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.executors.strategies.zeros import KEEPS_GROUPS_APART
from fedexec.learning.algorithms.compression import Compression, check_aggregator
from fedexec.learning.keras.adapters import KerasAdapter
from fedexec.learning.keras.tracing import specs_of
from fedexec.policy import contributions


class UpdateRule:
    """An update is `before - after`, like a gradient, for the shared weights that training changes.

    Weights are flat lists, the trainable ones first.
    """

    def __init__(
        self,
        model: KerasAdapter,
        positions: Sequence[int],
        optimizer: tff.learning.optimizers.Optimizer | None,
    ) -> None:
        variables = tf.nest.flatten(model.variables())
        self.positions = positions
        self._optimizer = optimizer or tff.learning.optimizers.build_sgdm(1.0)
        self._trainable = [i for i in positions if i < len(model.variables().trainable)]
        self._specs = {i: update_spec(variables[i]) for i in positions}
        self.variances = [i for i in positions if "moving_variance" in variables[i].name]
        self.type = tff.types.tensorflow_to_type(tuple(self._specs.values()))

    def compression(self, form: str | None) -> Compression | None:
        return None if form is None else Compression(form, self.type, self._trainable)

    def between(self, before: Sequence[tf.Tensor], after: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.cast(before[i], spec.dtype) - tf.cast(after[i], spec.dtype)
            for i, spec in self._specs.items()
        ]

    def initial_optimizer_state(self) -> Any:
        state = self._optimizer.initialize([self._specs[i] for i in self._trainable])
        return tf.nest.map_structure(tf.convert_to_tensor, state)

    def apply(
        self, weights: Sequence[tf.Tensor], optimizer_state: Any, update: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Tensor], Any]:
        changes = dict(zip(self.positions, update))
        optimizer_state, stepped = self._optimizer.next(
            optimizer_state,
            [tf.cast(weights[i], changes[i].dtype) for i in self._trainable],
            [changes.pop(i) for i in self._trainable],
        )
        new = dict(zip(self._trainable, stepped))
        # What remains are statistics. They are averaged: a rate or momentum would distort them.
        for i, change in changes.items():
            new[i] = tf.cast(weights[i], change.dtype) - change
            if not weights[i].dtype.is_floating:
                new[i] = tf.round(new[i])
            if i in self.variances:
                # Noise or compression can take a variance below zero, and the model to NaN.
                new[i] = tf.maximum(new[i], 0)
        after = [tf.cast(new[i], w.dtype) if i in new else w for i, w in enumerate(weights)]
        return after, optimizer_state


def update_spec(variable: tf.Variable) -> tf.TensorSpec:
    # Counters cannot be averaged as integers, and half precision overflows when weighted.
    return tf.TensorSpec(variable.shape, tf.float64 if variable.dtype == tf.float64 else tf.float32)


class Tally(NamedTuple):
    """What a client reports beside its update. Each field is summed over the clients."""

    weight: Any
    clients: Any
    weighing_clients: Any  # Set by `contributions.declare`, for a site's min_clients.
    empty_clients: Any
    non_finite_clients: Any
    num_examples: Any
    totals: Any


# For a round of steps. A site's min_people goes by the last field.
StepTally = collections.namedtuple("StepTally", [*Tally._fields, contributions.ROWS_USED])  # type: ignore[misc]


class Aggregated(NamedTuple):
    """Values at the server. `Aggregation.mean` turns `update` and `tally` into the mean update."""

    update: Any
    tally: Any
    state: Any
    measurements: Any


class WeightedSum:
    """The default. Clients weigh their own updates, so one sum carries the whole round."""

    weighted = True

    def __init__(self, compression: Compression | None) -> None:
        self._compression = compression

    def initialize(self) -> Any:
        return tff.federated_value((), tff.SERVER)

    def contribution(self, update: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return update * tf.cast(weight, update.dtype)

    def aggregate(self, state: Any, reports: Any) -> Aggregated:
        add = tff.federated_sum
        if self._compression:
            add = self._compression.applied_to(
                tff.federated_computation(add, reports.type_signature)
            )
        sums = add(reports)
        return Aggregated(sums.update, sums.tally, state, tff.federated_value((), tff.SERVER))

    def mean(self, update: tf.Tensor, tally: Tally) -> tf.Tensor:
        return update / tf.cast(tally.weight, update.dtype)


class FactoryAggregation:
    """One of `tff.aggregators`."""

    def __init__(
        self, factory: Any, update_type: tff.Type, compression: Compression | None
    ) -> None:
        self.weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
        self._process = process_of(factory, update_type)
        # A client that weighs nothing sends zeros, which an unweighted mean still counts. That
        # is undone at the server, except after noise: its guarantee needs a fixed divisor.
        measured = measured_by(self._process)
        self._counts_everyone = "mean_count" in measured and "dp_query_metrics" not in measured
        self._next = self._process.next
        if compression:
            check_aggregator(self._next, adds_noise="dp_query_metrics" in measured)
            self._next = compression.applied_to(self._next)

    def initialize(self) -> Any:
        return self._process.initialize()

    def contribution(self, update: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return update

    def aggregate(self, state: Any, reports: Any) -> Aggregated:
        weight = (reports.tally.weight,) if self.weighted else ()
        output = self._next(state, reports.update, *weight)
        tally = tff.federated_sum(reports.tally)
        return Aggregated(output.result, tally, output.state, output.measurements)

    def mean(self, update: tf.Tensor, tally: Tally) -> tf.Tensor:
        if self._counts_everyone:
            return update * tf.cast(tally.clients / tally.weighing_clients, update.dtype)
        return update


def process_of(factory: Any, value_type: tff.Type) -> tff.templates.AggregationProcess:
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        return factory.create(value_type, tff.types.tensorflow_to_type(tf.float32))
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        return factory.create(value_type)
    raise ArgumentError(
        "aggregator must be an aggregation factory, such as "
        f"tff.learning.robust_aggregator(), but is {factory!r}."
    )


def measured_by(process: tff.templates.AggregationProcess) -> set[str | None]:
    """Factories nest and hide their parts, but their measurements tell what is inside."""
    return _field_names(process.next.type_signature.result.measurements.member)


def _field_names(value_type: tff.Type) -> set[str | None]:
    if not isinstance(value_type, tff.StructType):
        return set()
    fields = tff.structure.iter_elements(value_type)
    return {found for name, field in fields for found in (name, *_field_names(field))}


class Rows:
    """Any number of values of a type, kept apart along a new first axis.

    `join` is a computation from two such to one.
    """

    def __init__(self, value_type: tff.Type) -> None:
        self._specs = specs_of(value_type)
        self.type = tff.types.tensorflow_to_type(
            tf.nest.map_structure(lambda s: tf.TensorSpec([None, *s.shape], s.dtype), self._specs)
        )
        self.join = tff.tensorflow.computation(_join, self.type, self.type)

    def zeros(self, count: int) -> Any:
        """For use in a federated computation."""

        @tff.tensorflow.computation
        def zeros() -> Any:
            return tf.nest.map_structure(
                lambda s: tf.zeros([count, *s.shape], s.dtype), self._specs
            )

        return zeros()


def _join(first: Any, second: Any) -> Any:
    with tf.name_scope(KEEPS_GROUPS_APART):
        return tf.nest.map_structure(lambda *both: tf.concat(both, axis=0), first, second)
