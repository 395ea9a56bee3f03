"""A model's loss and metrics, kept as totals that can be added up across clients."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Callable

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.learning import options
from fedexec.learning.batches import Batch
from fedexec.learning.tracing import PortableFunction

MetricsFn = Callable[[], Any]

_RESERVED_NAMES = (
    "aggregator",
    "client_id",
    "clients",
    "empty_clients",
    "loss",
    "non_finite_clients",
    "num_examples",
    "round",
)
_UNBATCHED = "Note that data and preprocess must give single examples, not batches."


class Objective:
    """Measures a model on batches. Trace `measure` first: Keras makes its variables then."""

    def __init__(self, model: tf.keras.Model, loss: Any, metrics_fn: MetricsFn | None) -> None:
        if loss is None or isinstance(loss, type):
            raise ArgumentError(
                "loss must be a Keras loss, such as tf.keras.losses.MeanSquaredError() with its "
                f"parentheses, but is {loss!r}."
            )
        options.optional_function(metrics_fn, "metrics_fn", (), "[tf.keras.metrics.AUC()]")
        metrics = metrics_fn() if metrics_fn else None
        for metric in tf.nest.flatten(metrics):
            if isinstance(metric, tf.keras.metrics.Metric) and metric.built:
                metric.reset_state()
        self._model = model
        # Compiling gives Keras's own treatment of masks, ranks and several outputs. An empty
        # model is compiled, so that the user's stays as it was.
        self._keras = tf.keras.Model()
        self._keras.output_names = model.output_names
        self._keras.compile(loss=loss, weighted_metrics=metrics)

    def measure(self, batch: Batch, *, training: bool) -> tf.Tensor:
        """Runs the model, adds the batch to the totals and returns its loss."""
        self._check_batched_once(batch)
        try:
            predicted = self._model(batch.x, training=training)
            loss = self._keras.compiled_loss(
                batch.y, predicted, batch.sample_weight, regularization_losses=self._model.losses
            )
            self._keras.compiled_metrics.update_state(batch.y, predicted, batch.sample_weight)
        except (TypeError, ValueError) as error:
            x, y = tf.nest.map_structure(tf.type_spec_from_value, (batch.x, batch.y))
            raise ArgumentError(
                f"The model, loss and metrics do not fit batches of x={x} and y={y}. "
                f"{_UNBATCHED} Keras says: {error}"
            ) from error
        return loss

    def totals(self) -> tuple[tf.Tensor, ...]:
        return tuple(variable.read_value() for variable in self._variables())

    def reporter(self) -> Callable[[Sequence[tf.Tensor], tf.Tensor], dict[str, Any]]:
        """Returns a function, for TFF's graphs, from totals and a count to named metrics."""
        loss, metrics = self._keras.compiled_loss.metrics[0], self._metrics()[1:]
        names = [metric.name for metric in metrics]
        for name in names:
            if name in _RESERVED_NAMES or names.count(name) > 1:
                raise ArgumentError(
                    f"The name {name!r} is already taken. Give that metric another with name=."
                )
        results = PortableFunction(lambda: [metric.result() for metric in (loss, *metrics)])

        def report(totals: Sequence[tf.Tensor], num_examples: tf.Tensor) -> dict[str, Any]:
            loss, *others = results(start=zip(self._variables(), totals))
            return collections.OrderedDict(
                [("loss", loss), ("num_examples", num_examples), *zip(names, others)]
            )

        return report

    def _check_batched_once(self, batch: Batch) -> None:
        # Dense layers take any rank, so Keras would train on batches of batches without a word.
        declared = [tensor.shape for tensor in self._model.inputs or ()]
        given = [tensor.shape for tensor in tf.nest.flatten(batch.x)]
        if not declared or any(shape.rank is None for shape in [*declared, *given]):
            return
        most = max(shape.rank for shape in declared)
        if all(shape.rank > most and shape[-1] != 1 for shape in given):
            raise ArgumentError(
                f"The model takes batches of the shape {declared[0]}, but would get {given[0]}. "
                f"{_UNBATCHED}"
            )

    def _metrics(self) -> list[tf.keras.metrics.Metric]:
        return [*self._keras.compiled_loss.metrics, *self._keras.compiled_metrics.metrics]

    def _variables(self) -> list[tf.Variable]:
        return [variable for metric in self._metrics() for variable in metric.variables]
