"""The two halves of a round, as functions for TFF's TensorFlow computations."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from fedexec._tff import tf, tff
from fedexec.learning import result_warnings
from fedexec.learning.algorithms.aggregation import (
    Aggregated,
    FactoryAggregation,
    Tally,
    UpdateRule,
    WeightedSum,
)
from fedexec.learning.algorithms.clients import Client, ClientFormat, Settings
from fedexec.learning.algorithms.controls import Controls
from fedexec.learning.algorithms.local_training import LocalTraining
from fedexec.learning.algorithms.personal_layers import PersonalLayers
from fedexec.learning.keras import randomness


class FedAvgState(NamedTuple):
    """The server's state. `round` counts finished rounds; `run` is empty without local layers."""

    global_model_weights: Any
    round: Any
    run: Any
    optimizer: Any
    aggregator: Any


class ScaffoldState(NamedTuple):
    """FedAvg's, and the server's side of the control variates."""

    global_model_weights: Any
    round: Any
    run: Any
    optimizer: Any
    aggregator: Any
    control: Any


class Report(NamedTuple):
    update: Any
    tally: Any


@dataclasses.dataclass(frozen=True)
class Round:
    clients: ClientFormat
    training: LocalTraining
    personal: PersonalLayers
    rule: UpdateRule
    aggregation: WeightedSum | FactoryAggregation
    report_metrics: Callable[[Sequence[tf.Tensor], tf.Tensor], dict[str, Any]]
    settings: Settings
    controls: Controls | None

    def at_client(self, broadcast: Any, value: Any) -> Any:
        """Returns a `Report`; under SCAFFOLD, the change in the control variate before it."""
        client = self.clients.open(value)
        weights, finished, run, tuned = broadcast[:4]
        train = functools.partial(self._train, client, weights, finished, run, tuned)
        if self.controls is None:
            return train(())[-1]
        return self.controls.at_client(broadcast[4], client, train)

    def _train(
        self,
        client: Client,
        weights: Any,
        finished: tf.Tensor,
        run: Any,
        tuned: Settings,
        corrections: Any,
    ) -> tuple[Sequence[tf.Tensor], tf.Tensor, Report]:
        before = tf.nest.flatten(weights)
        if self.personal.positions:
            before = self.personal.load(before, client, run, finished)
        seed = randomness.client_seed(tuned.seed, finished + 1, client.id_text)
        after, count, totals, gradients = self.training(before, client, tuned, seed, corrections)

        weight = self.clients.setting(
            client.metadata, "weight", count if self.controls is None else 1
        )
        update = [
            self.aggregation.contribution(u, weight) for u in self.rule.between(before, after)
        ]
        empty = tf.equal(count, 0)
        finite = _all_finite([*update, *gradients, *(after[i] for i in self.personal.positions)])
        weight = tf.where(finite & ~empty, weight, 0.0)
        # A branch hands its tensors on untouched, where tf.where would copy the model.
        update = tf.cond(weight > 0, lambda: update, lambda: _zeros_like(update))
        count, totals = tf.cond(
            finite, lambda: (count, totals), lambda: _zeros_like((count, totals))
        )

        if self.personal.positions:
            kept = tf.cond(finite, lambda: after, lambda: before)
            with tf.control_dependencies([self.personal.save(kept, client, run, finished + 1)]):
                weight = tf.identity(weight)
        tally = Tally(
            weight=weight,
            clients=tf.constant(1, tf.int64),
            weighing_clients=tf.cast(weight > 0, tf.int64),
            empty_clients=tf.cast(empty, tf.int64),
            non_finite_clients=tf.cast(~finite & ~empty, tf.int64),
            num_examples=count,
            totals=totals,
        )
        counts = None if self.controls is None else tf.cast(tally.weighing_clients, tf.bool)
        return gradients, counts, Report(tuple(tf.nest.flatten(update)), tally)

    def find_trouble(self, arguments: Mapping[str, Any], output: Any) -> Iterator[str]:
        find = (
            result_warnings.in_round if self.controls is None else result_warnings.in_scaffold_round
        )
        return find(arguments, output)

    def at_scaffold_server(self, state: ScaffoldState, aggregated: Aggregated, changes: Any) -> Any:
        control = cast(Controls, self.controls).at_server(state.control, changes)
        return self.at_server(state._replace(control=control), aggregated)

    def at_server(self, state: Any, aggregated: Aggregated) -> Any:
        tally = aggregated.tally
        weights = state.global_model_weights
        # Not flattened: an empty tuple stands for each fixed weight.
        before = [*weights.trainable, *weights.non_trainable]

        def step() -> Any:
            mean = [self.aggregation.mean(update, tally) for update in aggregated.update]
            return self.rule.apply(before, state.optimizer, mean)

        after, optimizer = tf.cond(
            tally.weighing_clients > 0, step, lambda: (before, state.optimizer)
        )
        state = state._replace(
            global_model_weights=tf.nest.pack_sequence_as(weights, tf.nest.flatten(after)),
            round=state.round + 1,
            optimizer=optimizer,
            aggregator=aggregated.state,
        )
        metrics = collections.OrderedDict(
            self.report_metrics(tally.totals, tally.num_examples),
            empty_clients=tally.empty_clients,
            non_finite_clients=tally.non_finite_clients,
            aggregator=aggregated.measurements,
        )
        return tff.learning.templates.LearningProcessOutput(state, metrics)


def _all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    # Any NaN or infinity survives a sum, which reads the tensor once and allocates nothing.
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    return tf.math.is_finite(tf.add_n([tf.cast(tf.reduce_sum(t), tf.float64) for t in floats]))


def _zeros_like(tensors: Any) -> Any:
    # With a known shape, the zeros would be folded into a constant as large as the model.
    return tf.nest.map_structure(lambda t: tf.raw_ops.ZerosLike(x=t), tensors)
