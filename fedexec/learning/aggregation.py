"""How the clients' updates and metrics are brought together, in one stage."""

from __future__ import annotations

from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError


class Tally(NamedTuple):
    """What a client reports beside its update. Each field is summed over the clients."""

    weight: Any
    clients: Any
    weighing_clients: Any
    empty_clients: Any
    non_finite_clients: Any
    num_examples: Any
    totals: Any


class Aggregated(NamedTuple):
    """Values at the server. `Aggregation.mean` turns `update` and `tally` into the mean update."""

    update: Any
    tally: Any
    state: Any
    measurements: Any


def build_aggregation(aggregator: Any, update_type: tff.Type) -> WeightedSum | FactoryAggregation:
    return WeightedSum() if aggregator is None else FactoryAggregation(aggregator, update_type)


class WeightedSum:
    """The default. Clients weigh their own updates, so one sum carries the whole round."""

    weighted = True

    def initialize(self) -> Any:
        return tff.federated_value((), tff.SERVER)

    def contribution(self, update: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return update * tf.cast(weight, update.dtype)

    def aggregate(self, state: Any, reports: Any) -> Aggregated:
        sums = tff.federated_sum(reports)
        return Aggregated(sums.update, sums.tally, state, tff.federated_value((), tff.SERVER))

    def mean(self, update: tf.Tensor, tally: Tally) -> tf.Tensor:
        return update / tf.cast(tally.weight, update.dtype)


class FactoryAggregation:
    """One of `tff.aggregators`."""

    def __init__(self, factory: Any, update_type: tff.Type) -> None:
        self.weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
        if self.weighted:
            self._process = factory.create(update_type, tff.types.tensorflow_to_type(tf.float32))
        elif isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
            self._process = factory.create(update_type)
        else:
            raise ArgumentError(
                "aggregator must be an aggregation factory, such as "
                f"tff.learning.robust_aggregator(), but is {factory!r}."
            )
        # A client that weighs nothing sends zeros, which an unweighted mean still counts. That
        # is undone at the server, except after noise: its guarantee needs a fixed divisor.
        # Factories nest and hide their parts, but their measurements tell what is inside.
        measured = _field_names(self._process.next.type_signature.result.measurements.member)
        self._counts_everyone = "mean_count" in measured and "dp_query_metrics" not in measured

    def initialize(self) -> Any:
        return self._process.initialize()

    def contribution(self, update: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return update

    def aggregate(self, state: Any, reports: Any) -> Aggregated:
        weight = (reports.tally.weight,) if self.weighted else ()
        output = self._process.next(state, reports.update, *weight)
        tally = tff.federated_sum(reports.tally)
        return Aggregated(output.result, tally, output.state, output.measurements)

    def mean(self, update: tf.Tensor, tally: Tally) -> tf.Tensor:
        if self._counts_everyone:
            return update * tf.cast(tally.clients / tally.weighing_clients, update.dtype)
        return update


def _field_names(value_type: tff.Type) -> set[str | None]:
    if not isinstance(value_type, tff.StructType):
        return set()
    fields = tff.structure.iter_elements(value_type)
    return {found for name, field in fields for found in (name, *_field_names(field))}
