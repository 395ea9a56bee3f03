"""The two halves of a round, as functions for TFF's TensorFlow computations."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.coordinator.reports import CallReport
from fedexec.errors import ArgumentError
from fedexec.language import client_state
from fedexec.learning import result_warnings
from fedexec.learning.algorithms import attendance
from fedexec.learning.algorithms.aggregation import (
    Aggregated,
    FactoryAggregation,
    StepTally,
    Tally,
    UpdateRule,
    WeightedSum,
)
from fedexec.learning.algorithms.clients import Client, ClientFormat, Settings
from fedexec.learning.algorithms.compression import Compression
from fedexec.learning.algorithms.hook import FedAvgState, Hook, Outcome
from fedexec.learning.algorithms.local_training import LocalTraining, Trained
from fedexec.learning.keras import randomness
from fedexec.learning.keras.models import flat_weights
from fedexec.learning.keras.tracing import checked
from fedexec.learning.measured import measured
from fedexec.policy import contributions


class Report(NamedTuple):
    update: Any
    tally: Any


@dataclasses.dataclass(frozen=True)
class Round:
    clients: ClientFormat
    training: LocalTraining
    rule: UpdateRule
    aggregation: WeightedSum | FactoryAggregation
    report_metrics: Callable[[Sequence[tf.Tensor], tf.Tensor], dict[str, Any]]
    settings: Settings
    hooks: Sequence[Hook]
    compression: Compression | None

    @property
    def senders(self) -> list[Hook]:
        return [hook for hook in self.hooks if hook.sends]

    @property
    def keepers(self) -> list[Hook]:
        return [hook for hook in self.hooks if hook.keeps]

    @property
    def state_class(self) -> Any:
        classes = [FedAvgState, *(hook.state_class for hook in self.hooks)]
        return max(classes, key=lambda kind: len(kind._fields))

    @property
    def _added_fields(self) -> Sequence[str]:
        added = self.state_class._fields[len(FedAvgState._fields) :]
        return [field for field in added if not field.endswith(attendance.REGISTER)]

    def begin(self, state: Any) -> Any:
        own = {h.field: h.begin(getattr(state, h.field), state.round) for h in self.hooks}
        return state._replace(**own)

    def for_clients(self, state: Any, weights: Any) -> Any:
        """What `at_client` is sent. For use in a federated computation."""
        if self.compression:
            weights = self.compression.for_clients(weights)
        head = (weights, state.round, state.run, tff.federated_value(self.settings, tff.SERVER))
        added = [getattr(state, field) for field in self._added_fields]
        return (*head, *(map(self.compression.rounded, added) if self.compression else added))

    def at_client(self, broadcast: Any, value: Any) -> Any:
        """Returns a `Report`, after what any `senders` send and what any `keepers` found."""
        client = self.clients.open(value)
        weights, finished, run, tuned, *added = broadcast
        server = {"run": run, **dict(zip(self._added_fields, added))}
        before = self.compression.opened(weights) if self.compression else tf.nest.flatten(weights)
        before += self.training.optimizer.fresh()
        loaded = []
        for hook in self.hooks:
            loaded.append(hook.load(server[hook.field], client, before))
            before = loaded[-1].weights

        seed = randomness.client_seed(
            tuned.seed, finished + 1, client.seed_text(self.training.draws)
        )
        given = [own.given for own in loaded]
        trained = self.training(before, client, tuned, finished, seed, given)
        report, finite = self._report(client, before, trained)

        sent, writes = [], []
        for hook, own, gathered in zip(self.hooks, loaded, trained.gathered):
            counts = tf.cast(report.tally.weighing_clients, tf.bool)
            outcome = Outcome(trained.weights, gathered, finite, counts)
            extra, written = hook.save(server[hook.field], client, own, outcome)
            if hook.sends:
                sent.append(extra)
            writes += written
        for hook in self.keepers:
            version = client_state.previous_version(hook.version(server[hook.field]))
            sent.append(attendance.report(hook.kept_name, client.id_text, version))
        answer = (*sent, report) if sent else report
        if not writes:
            return answer
        with tf.control_dependencies(writes):
            return tf.nest.map_structure(tf.identity, answer)

    def _report(
        self, client: Client, before: list[tf.Tensor], trained: Trained
    ) -> tuple[Report, tf.Tensor]:
        """Also returns whether the training's results are finite."""
        after, count, totals, gathered, drawn = trained
        equally = any(hook.weighs_equally for hook in self.hooks)
        weight = self.clients.setting(client.metadata, "weight", 1 if equally else count)
        if "weight" in self.clients.settings and not self.aggregation.weighted:
            weight = _if_zero_or_one(weight)
        update = [
            self.aggregation.contribution(u, weight) for u in self.rule.between(before, after)
        ]
        empty = tf.equal(count, 0)
        kept = [after[i] for hook in self.hooks for i in hook.kept_weights]
        finite = _all_finite([*update, *tf.nest.flatten(gathered), *kept])
        weight = tf.where(finite & ~empty, weight, 0.0)
        # A branch hands its tensors on untouched, where tf.where would copy the model.
        update = tf.cond(weight > 0, lambda: update, lambda: _zeros_like(update))
        count, totals = tf.cond(
            finite, lambda: (count, totals), lambda: _zeros_like((count, totals))
        )
        tally: Any = Tally(
            weight=weight,
            clients=tf.constant(1, tf.int64),
            **contributions.declare(weight > 0),
            empty_clients=tf.cast(empty, tf.int64),
            non_finite_clients=tf.cast(~finite & ~empty, tf.int64),
            num_examples=count,
            totals=totals,
        )
        if drawn:
            tally = StepTally._make([*tally, drawn.rows])
        return Report(tuple(tf.nest.flatten(update)), tally), finite

    def warnings(self, arguments: Mapping[str, Any], output: Any) -> Iterator[str]:
        # Where each client trains alone, no shared weight is meant to change.
        return result_warnings.in_round(arguments if self.rule.positions else {}, output)

    def prepare(self, arguments: dict[str, Any]) -> None:
        for hook in self.keepers:
            self.clients.check_list(arguments)
            listed = collections.Counter(self.clients.ids(arguments) if hook.once_a_round else ())
            if twice := [each for each, count in listed.items() if count > 1]:
                raise ArgumentError(
                    f"The client {twice[0]!r} is listed twice. List each client once in a round of "
                    f"{hook.once_a_round}."
                )

    def finish(self, arguments: Mapping[str, Any], output: Any, calls: list[CallReport]) -> Any:
        state, ids = output.state, attendance.present(self.clients.ids(arguments), calls)
        for hook, found in zip(self.keepers, output.metrics.pop(attendance.FOUND, ())):
            server, field = getattr(state, hook.field), hook.field + attendance.REGISTER
            number, register = len(hook.version(server)) - 1, getattr(state, field)
            attendance.check(register, ids, found, number - 1, hook.keeps)
            hook.check_round(server)
            state = state._replace(**{field: attendance.entered(register, ids, number)})
        return output._replace(state=state, metrics=measured(output.metrics))

    def at_server(self, state: Any, aggregated: Aggregated, *totals: Any) -> Any:
        """`totals` are the sums of what the `senders` sent, and the `keepers` found."""
        for hook, total in zip(self.senders, totals):
            state = state._replace(**{hook.field: hook.update(getattr(state, hook.field), total)})
        tally, before = aggregated.tally, flat_weights(state.global_model_weights)

        def step() -> Any:
            mean = [self.aggregation.mean(update, tally) for update in aggregated.update]
            return self.rule.apply(before, state.optimizer, mean)

        after, optimizer = tf.cond(
            tally.weighing_clients > 0, step, lambda: (before, state.optimizer)
        )
        state = advanced(state, after, optimizer)._replace(aggregator=aggregated.state)
        metrics = collections.OrderedDict(
            self.report_metrics(tally.totals, tally.num_examples),
            empty_clients=tally.empty_clients,
            non_finite_clients=tally.non_finite_clients,
            aggregator=aggregated.measurements,
        )
        if self.keepers:
            metrics[attendance.FOUND] = totals[len(self.senders) :]
        return tff.learning.templates.LearningProcessOutput(state, metrics)


def advanced(state: Any, after: Sequence[Any], optimizer: Any) -> Any:
    """The state once a round has ended with these flat weights."""
    weights = tf.nest.pack_sequence_as(state.global_model_weights, tf.nest.flatten(after))
    return state._replace(global_model_weights=weights, round=state.round + 1, optimizer=optimizer)


def _if_zero_or_one(weight: tf.Tensor) -> tf.Tensor:
    message = (
        "This aggregator weights clients equally, so the metadata's weight must be 1, or 0 to "
        "leave a client out. For other weights, choose a weighted aggregator."
    )
    return checked(weight, tf.equal(weight, 0) | tf.equal(weight, 1), message)


def _all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    # Any NaN or infinity survives a sum, which reads the tensor once and allocates nothing.
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    return tf.math.is_finite(tf.add_n([tf.cast(tf.reduce_sum(t), tf.float64) for t in floats]))


def _zeros_like(tensors: Any) -> Any:
    # With a known shape, the zeros would be folded into a constant as large as the model.
    return tf.nest.map_structure(lambda t: tf.raw_ops.ZerosLike(x=t), tensors)
