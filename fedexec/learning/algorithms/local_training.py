"""A client's training: optimizer steps over its own examples."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.learning.algorithms.client_optimizers import ClientOptimizer
from fedexec.learning.algorithms.clients import SETTINGS_SPEC, Client, ClientFormat, Settings
from fedexec.learning.algorithms.hook import Hook
from fedexec.learning.keras import batches, randomness
from fedexec.learning.keras.adapters import KerasAdapter, version_of
from fedexec.learning.keras.gradients import LossGradients, OwnGradients
from fedexec.learning.keras.objective import Objective
from fedexec.learning.keras.tracing import PortableFunction, may_write
from fedexec.learning.option_checks import TrainingOptions


class Drawn(NamedTuple):
    """How many `examples` a client's steps took, and how many stored `rows` those stand for."""

    examples: tf.Tensor
    rows: tf.Tensor


class Trained(NamedTuple):
    """`drawn` is empty unless the round has a number of steps."""

    weights: list[tf.Tensor]
    num_examples: tf.Tensor
    totals: tuple[tf.Tensor, ...]
    gathered: tuple[Any, ...]
    drawn: Any


class LocalTraining:
    """Traces the training once. Weights come and go as flat lists, the trainable ones first.

    The optimizer's variables follow the model's in those lists.

    Args:
        pulled: The weights that FedProx (Li et al., 2020) pulls back to where they began.
    """

    def __init__(
        self,
        model: KerasAdapter,
        objective: Objective,
        clients: ClientFormat,
        options: TrainingOptions,
        optimizer: ClientOptimizer,
        hooks: Sequence[Hook],
        pulled: Sequence[int],
    ) -> None:
        shuffle, strength, in_steps = options.shuffle, options.proximal_strength, clients.in_steps
        if shuffle and model.recurrent_states():
            raise ArgumentError(
                "The model has a stateful recurrent layer, which needs its examples in order. "
                "Pass shuffle=False."
            )
        differentiate = LossGradients(model, objective)
        if options.local_step is not None:
            differentiate = OwnGradients(model, objective, options.local_step)
        self._objective, self.optimizer = objective, optimizer
        self._weights = tf.nest.flatten(model.variables())
        self._variables = [*self._weights, *optimizer.variables]
        # No argument, so that a program which has no use for it keeps its fingerprint.
        self._finished = tf.Variable(0, trainable=False, dtype=tf.int64)
        trainable = list(model.variables().trainable)

        def train(
            stored: tf.data.Dataset,
            metadata: Any,
            tuned: Settings,
            seed: tf.Tensor,
            *given: Sequence[tf.Tensor],
        ) -> Trained:
            examples = prepared = batches.prepare(stored, metadata, options.preprocess)
            clients.check_is_read(metadata)
            clients.check_length(metadata)
            if shuffle and not in_steps:
                examples = batches.shuffled(examples, seed)
            size = clients.setting(metadata, "batch_size", tuned.batch_size)
            unit = "steps_per_round" if in_steps else "epochs"
            length = clients.setting(metadata, unit, tuned.epochs)

            def progress() -> tuple[tf.Tensor, tf.Tensor]:
                each = 1 if in_steps else -(-batches.count_of(prepared) // size)
                return self._finished.read_value(), length * each

            own_rate = functools.partial(clients.setting, metadata, "learning_rate", None)
            overrides = "learning_rate" in clients.settings
            state = optimizer.begin(tuned.learning_rate, own_rate if overrides else None, progress)
            anchors = {i: trainable[i].read_value() for i in pulled if strength}

            def step(carried: Any, batch: batches.Batch) -> Any:
                self._step_graph = tf.compat.v1.get_default_graph()
                seen, state, scale, *by_hook = carried
                if version_of(model.keras) == 2:
                    draws.count_by_step(seed, seen)
                gradients, scale = differentiate(batch, scale)
                for i, anchor in anchors.items():
                    if gradients[i] is not None:
                        pull = strength * (trainable[i].read_value() - anchor)
                        gradients[i] = tf.convert_to_tensor(gradients[i]) + pull
                for n, hook in enumerate(hooks):
                    gradients, by_hook[n] = hook.change_gradients(
                        gradients, trainable, given[n], by_hook[n]
                    )
                seen += batch.size
                return seen, optimizer.step(state, gradients), scale, *by_hook

            start = (
                tf.constant(0, tf.int64),
                tf.nest.map_structure(tf.convert_to_tensor, state),
                differentiate.start(),
                *(hook.start_steps(own) for hook, own in zip(hooks, given)),
            )
            if in_steps:
                count = batches.count_of(examples)
                order = seed if shuffle else None
                fed = batches.for_steps(examples, count, size, length, order, self._finished)
            else:
                fed = batches.batched(examples, size).repeat(length)
            seen, state, _, *by_hook = batches.fold(fed, start, step)
            optimizer.end(state)
            weights = [variable.read_value() for variable in self._variables]
            drawn: Any = ()
            if in_steps:
                drawn = Drawn(seen, _rows_behind(seen, count, batches.count_of(stored)))
                count = tf.where(seen > 0, count, 0)
            else:
                count = seen // tf.maximum(length, 1)
            totals = objective.totals(count)
            gathered = tuple(hook.end_steps(own) for hook, own in zip(hooks, by_hook))
            return Trained(weights, count, totals, gathered, drawn)

        rate = tf.TensorSpec(optimizer.rate.shape, tf.float64)
        with randomness.seeded_layers() as draws:
            self._train = PortableFunction(
                train,
                clients.examples_spec,
                clients.metadata_spec,
                SETTINGS_SPEC._replace(learning_rate=rate),
                tf.TensorSpec([], tf.int64),
                *(hook.given_specs for hook in hooks),
            )
        self.draws = draws.happened
        for message in (*differentiate.doubts(), *randomness.doubts(self._train)):
            warnings.warn(message, stacklevel=6)

    def changed(self) -> list[int]:
        """The positions of the weights that training may change."""
        return [
            position
            for position, variable in enumerate(self._weights)
            if may_write(self._step_graph, variable) and not self._objective.is_scratch(variable)
        ]

    def __call__(
        self,
        weights: Sequence[tf.Tensor],
        client: Client,
        tuned: Settings,
        finished: tf.Tensor,
        seed: tf.Tensor,
        given: Sequence[Sequence[tf.Tensor]] = (),
    ) -> Trained:
        """`finished` counts the earlier rounds. `given` has an entry for each hook."""
        pairs = [*zip(self._variables, weights), (randomness.seed_variable(), seed)]
        pairs.append((self._finished, finished))
        start = [pair for pair in pairs if not self._objective.is_scratch(pair[0])]
        return self._train(client.examples, client.metadata, tuned, seed, *given, start=start)


def _rows_behind(seen: tf.Tensor, count: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`preprocess` has made `count` examples of the `rows`, perhaps many patches of each."""
    return -(-tf.minimum(seen, count) * tf.minimum(rows, count) // tf.maximum(count, 1))
