"""Training and evaluation with `privacy=`, in which each person takes a client's place."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, ComputationError, facts
from fedexec.language import syntax
from fedexec.learning.algorithms.aggregation import Aggregated
from fedexec.learning.algorithms.clients import ClientFormat
from fedexec.learning.algorithms.rounds import Report, Round, advanced
from fedexec.learning.keras import randomness
from fedexec.learning.keras.models import flat_weights
from fedexec.learning.keras.objective import Objective, Reporter
from fedexec.learning.measured import measured
from fedexec.learning.option_checks import ModelOptions
from fedexec.privacy import settings
from fedexec.privacy.person_graph import for_each_person, person_graph
from fedexec.privacy.settings import Privacy

# Keras's names for the totals to which an example adds at most 1.
_COUNTS = ("count", "true_", "false_", "accumulator", "total_confusion_matrix")
_OWN_NAMES = ("num_people", "capped_people")
# Of the square of `clip_norm`. The update is clipped to all of it, and then shrunk to make room.
_METRICS_SHARE = 0.1
_SHRINK = math.sqrt(1 - _METRICS_SHARE)
_LOSS_CAP = 10.0
_REASONS = {
    "aggregator": "the sites clip and add up the updates themselves",
    "compress": "a site's noised total leaves exactly as its own code has made it",
    "keep_optimizer_state": "it would carry one person's data into another's update",
    "local_layers": "what a client keeps would carry one person's data into another's update",
    "metadata_spec": "a person may be in several clients. Put those settings in the other options",
    "per_client": "only a site's noised total leaves. Use per_site",
}


class PersonMetrics:
    """A person's metrics as numbers of a known norm, so that they can join a private sum.

    Clipping them together would weigh a person by their loss, and so flatter every metric. Instead
    each total is averaged over the person's examples and capped by itself, and each person weighs
    the same. Half of the squared norm goes to the count of people, and the rest evenly to the
    totals.

    Args:
        share: The part of the square of `clip_norm` that they may take.
        cap: The most that a person's mean loss, or other unbounded metric, counts for.
    """

    def __init__(
        self, objective: Objective, report: Reporter, privacy: Privacy, share: float, cap: float
    ) -> None:
        sums = objective.sums_by_metric("privacy")
        for name in {name for name, _, _ in sums} & set(_OWN_NAMES):
            raise ArgumentError(f"The name {name!r} is already taken. Give that metric another.")
        self._report, self._cap = report, cap
        self._dtypes = [variable.dtype for _, variable, _ in sums]
        self._is_count = [_is_count(name, variable) for name, variable, _ in sums]
        self._caps = [1.0 if is_count else cap for is_count in self._is_count]
        self._people_scale = privacy.clip_norm * math.sqrt(share / 2)
        # One more for the count of those who were capped.
        self._scale = self._people_scale / math.sqrt(1 + sum(changes for _, _, changes in sums))
        self._scales = [
            changes * self._scale / (most * math.sqrt(max(1, variable.shape.num_elements())))
            for (_, variable, changes), most in zip(sums, self._caps)
        ]
        # What one site's noise is in people.
        self.people_noise = privacy.noise_multiplier * privacy.clip_norm / self._people_scale
        # Metrics of fewer people are noise divided by noise.
        self.fewest_people = max(0.5, 2 * self.people_noise)

    def of_person(self, totals: Sequence[tf.Tensor], examples: tf.Tensor) -> Any:
        """Returns what stands for the totals, and for the count."""
        divisor = tf.cast(tf.maximum(examples, 1), tf.float64)
        parts, excesses = [], []
        for total, most, scale in zip(totals, self._caps, self._scales):
            mean = tf.cast(total, tf.float64) / divisor
            parts.append(tf.clip_by_value(mean, -most, most) * scale)
            if scale:
                excesses.append(tf.reduce_max(tf.abs(mean)) / most)
        capped = tf.cast(tf.reduce_max(excesses) > 1.001, tf.float64) * self._scale
        return (*parts, capped), tf.cast(examples > 0, tf.float64) * self._people_scale

    def people(self, count: tf.Tensor) -> tf.Tensor:
        return count / self._people_scale

    def report(self, parts: Sequence[tf.Tensor], count: tf.Tensor) -> dict[str, Any]:
        """From the noised sums of what `of_person` gave."""
        totals = []
        for part, scale, dtype, is_count in zip(parts, self._scales, self._dtypes, self._is_count):
            total = part / (scale or 1)
            total = tf.maximum(total, 0) if is_count else total
            totals.append(tf.cast(total if dtype.is_floating else tf.round(total), dtype))
        named = self._report(totals, self.people(count))
        return collections.OrderedDict(
            (("num_people" if name == "num_examples" else name, v) for name, v in named.items()),
            capped_people=parts[-1] / self._scale,
        )

    def warnings(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        people, noise = metrics["num_people"], self.people_noise
        if people < self.fewest_people:
            yield (
                "Too few people counted for this result to stand out from its noise, so its "
                "metrics are NaN. Add clients or raise sampling_rate, and look in the sites' logs "
                "for people who were left out."
            )
        elif metrics["capped_people"] > people / 20 + 5 * noise * self._people_scale / self._scale:
            yield (
                f"The metrics are too low: many people's loss or metric is above {self._cap:g}, or "
                "their sample weights above 1, and is capped there. Scale the labels down; in an "
                "evaluation, raising clip_norm raises the cap."
            )


def _is_count(metric_name: str, variable: tf.Variable) -> bool:
    is_accuracy = "accuracy" in metric_name or metric_name == "acc"
    return is_accuracy or variable.name.rpartition("/")[2].startswith(_COUNTS)


@dataclasses.dataclass(frozen=True)
class PrivateRound(Round):
    """A round of DP-FedAvg (McMahan et al., 2018), in which each person trains as a client would.

    The update and the metrics leave in one sum, so a round is charged once.
    """

    privacy: Privacy
    metrics: PersonMetrics

    @classmethod
    def of(cls, plain: Round, objective: Objective, privacy: Privacy) -> PrivateRound:
        if plain.rule.variances:
            raise ArgumentError(
                "BatchNormalization cannot be trained with privacy, since a batch holds one "
                "person's examples. Freeze it, or use LayerNormalization or GroupNormalization."
            )
        metrics = PersonMetrics(objective, plain.report_metrics, privacy, _METRICS_SHARE, _LOSS_CAP)
        return cls(**vars(plain), privacy=privacy, metrics=metrics)

    def at_client(self, broadcast: Any, value: Any) -> Any:
        weights, finished, _, tuned = broadcast
        client = self.clients.open(value)
        before = [*tf.nest.flatten(weights), *self.training.optimizer.fresh()]
        seed = randomness.client_seed(tuned.seed, finished + 1, client.id_text)
        after, count, totals, _, drawn = self.training(before, client, tuned, finished, seed)
        update = self.rule.between(before, after)
        # The site clips again, but would shrink the count with the update.
        squares = [tf.reduce_sum(tf.square(tf.cast(part, tf.float64))) for part in update]
        excess = tf.maximum(tf.sqrt(tf.add_n(squares)) / self.privacy.clip_norm, 1)
        update = [part * tf.cast(_SHRINK / excess, part.dtype) for part in update]
        tally = self.metrics.of_person(totals, drawn.examples if drawn else count * tuned.epochs)
        return for_each_person(Report(tuple(update), tally), self.privacy)

    def at_server(self, state: Any, aggregated: Aggregated, *totals: Any) -> Any:
        parts, count = aggregated.tally
        # A count that is lost in its noise must not blow the update up, or turn it round.
        people = tf.maximum(self.metrics.people(count), max(1.0, self.metrics.people_noise))
        mean = [total / tf.cast(_SHRINK * people, total.dtype) for total in aggregated.update]
        before = flat_weights(state.global_model_weights)
        state = advanced(state, *self.rule.apply(before, state.optimizer, mean))
        return tff.learning.templates.LearningProcessOutput(
            state, self.metrics.report(parts, count)
        )

    def warnings(self, arguments: Mapping[str, Any], output: Any) -> Iterator[str]:
        return self.metrics.warnings(output.metrics)

    def finish(self, arguments: Mapping[str, Any], output: Any, calls: Any) -> Any:
        return output._replace(metrics=measured(output.metrics, self.metrics.fewest_people))


def check_options(options: ModelOptions, clients: ClientFormat) -> None:
    """Refuses, when a process is built, what its sites would refuse or could not do."""
    settings.checked(options.privacy)
    for name, reason in _REASONS.items():
        value = getattr(options, name, None)
        if value is not None and (name == "metadata_spec" or value):
            raise ArgumentError(f"{name} cannot be used with privacy: {reason}.")
    if clients.type != tff.TensorType(np.str_):
        raise ArgumentError(
            "With privacy, the site divides its own rows into people, so data must be a "
            "computation from a client's ID to examples, such as fedexec.client_dataset(spec)."
        )


def check_graphs(computation: tff.Computation) -> None:
    try:
        for part in syntax.walk(syntax.as_expression(computation)):  # type: ignore[arg-type]
            person_graph(part)
    except ComputationError as error:
        raise ArgumentError(facts(error).message) from None
