"""A client's training: epochs of optimizer steps over its own examples."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.algorithms.clients import SETTINGS_SPEC, Client, ClientFormat, Settings
from fedexec.learning.algorithms.hook import Hook
from fedexec.learning.keras import batches, randomness
from fedexec.learning.keras.adapters import KerasAdapter, version_of
from fedexec.learning.keras.gradients import LossGradients
from fedexec.learning.keras.objective import Objective
from fedexec.learning.keras.tracing import PortableFunction, may_write

_RATE = "learning_rate"


class Trained(NamedTuple):
    weights: list[tf.Tensor]
    num_examples: tf.Tensor
    totals: tuple[tf.Tensor, ...]
    gathered: tuple[Any, ...]


class LocalTraining:
    """Traces the training once. Weights come and go as flat lists, the trainable ones first.

    Args:
        pulled: The weights that FedProx (Li et al., 2020) pulls back to where they began.
    """

    def __init__(
        self,
        model: KerasAdapter,
        objective: Objective,
        clients: ClientFormat,
        *,
        preprocess: batches.Preprocess | None,
        shuffle: bool,
        optimizer: tff.learning.optimizers.Optimizer,
        differentiate: LossGradients,
        pulled: Sequence[int],
        proximal_strength: float,
        hooks: Sequence[Hook],
    ) -> None:
        if shuffle and model.recurrent_states():
            raise ArgumentError(
                "The model has a stateful recurrent layer, which needs its examples in order. "
                "Pass shuffle=False."
            )
        self._objective = objective
        # Stays 0 for an optimizer that keeps its rate to itself, as one with a schedule does.
        self.learning_rate = 0.0
        self._variables = tf.nest.flatten(model.variables())
        trainable = list(model.variables().trainable)
        constraints = [weight.constraint for weight in model.model.trainable_weights]

        def train(
            examples: tf.data.Dataset,
            metadata: Any,
            tuned: Settings,
            seed: tf.Tensor,
            *given: Sequence[tf.Tensor],
        ) -> Trained:
            examples = batches.prepare(examples, metadata, preprocess)
            clients.check_is_read(metadata)
            if shuffle:
                examples = batches.shuffled(examples, seed)
            size = clients.setting(metadata, "batch_size", tuned.batch_size)
            passes = clients.setting(metadata, "epochs", tuned.epochs)
            state = optimizer.initialize([tf.TensorSpec(v.shape, v.dtype) for v in trainable])
            if _RATE in clients.settings:
                state = _with_rate(optimizer, state, clients.setting(metadata, _RATE, None))
            elif (rate := _own_rate(optimizer, state)) is not None:
                self.learning_rate = rate
                doubles = all(variable.dtype == tf.float64 for variable in trainable)
                rate = tf.cast(tuned.learning_rate, tf.float64 if doubles else tf.float32)
                state = _with_rate(optimizer, state, rate)
            anchors = {i: trainable[i].read_value() for i in pulled if proximal_strength}

            def step(carried: Any, batch: batches.Batch) -> Any:
                self._step_graph = tf.compat.v1.get_default_graph()
                seen, state, scale, *by_hook = carried
                if version_of(model.keras) == 2:
                    draws.count_by_step(seed, seen)
                gradients, scale = differentiate(batch, scale)
                for i, anchor in anchors.items():
                    if gradients[i] is not None:
                        pull = proximal_strength * (trainable[i].read_value() - anchor)
                        gradients[i] = tf.convert_to_tensor(gradients[i]) + pull
                for n, hook in enumerate(hooks):
                    gradients, by_hook[n] = hook.change_gradients(
                        gradients, trainable, given[n], by_hook[n]
                    )
                seen += batch.size
                state = _descend(optimizer, state, trainable, gradients)
                for variable, constraint in zip(trainable, constraints):
                    if constraint is not None:
                        variable.assign(constraint(variable), read_value=False)
                return seen, state, scale, *by_hook

            start = (
                tf.constant(0, tf.int64),
                tf.nest.map_structure(tf.convert_to_tensor, state),
                differentiate.start(),
                *(hook.start_steps(own) for hook, own in zip(hooks, given)),
            )
            seen, _, _, *by_hook = batches.fold(
                batches.batched(examples, size).repeat(passes), start, step
            )
            weights = [variable.read_value() for variable in self._variables]
            count = seen // tf.maximum(passes, 1)
            totals = objective.totals(count)
            gathered = tuple(hook.end_steps(own) for hook, own in zip(hooks, by_hook))
            return Trained(weights, count, totals, gathered)

        with randomness.seeded_layers() as draws:
            self._train = PortableFunction(
                train,
                clients.examples_spec,
                clients.metadata_spec,
                SETTINGS_SPEC,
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
            for position, variable in enumerate(self._variables)
            if may_write(self._step_graph, variable) and not self._objective.is_scratch(variable)
        ]

    def __call__(
        self,
        weights: Sequence[tf.Tensor],
        client: Client,
        tuned: Settings,
        seed: tf.Tensor,
        given: Sequence[Sequence[tf.Tensor]] = (),
    ) -> Trained:
        """`given` and the result's `gathered` have an entry for each hook."""
        pairs = [*zip(self._variables, weights), (randomness.seed_variable(), seed)]
        start = [pair for pair in pairs if not self._objective.is_scratch(pair[0])]
        return self._train(client.examples, client.metadata, tuned, seed, *given, start=start)


def _own_rate(optimizer: tff.learning.optimizers.Optimizer, state: Any) -> float | None:
    if (rate := optimizer.get_hparams(state).get(_RATE)) is None:
        return None
    value = tf.get_static_value(rate)
    return None if value is None or np.ndim(value) else float(value)


def _with_rate(optimizer: tff.learning.optimizers.Optimizer, state: Any, rate: tf.Tensor) -> Any:
    settings = optimizer.get_hparams(state)
    if _RATE not in settings:
        raise ArgumentError(
            "metadata_spec has a learning_rate, but client_optimizer has no such hyperparameter "
            "to override. Leave out the field, or the optimizer's schedule."
        )
    settings[_RATE] = rate
    return optimizer.set_hparams(state, settings)


def _descend(
    optimizer: tff.learning.optimizers.Optimizer,
    state: Any,
    variables: list[tf.Variable],
    gradients: list[Any],
) -> Any:
    """Takes one step, and returns the optimizer's next state."""
    plain_sgd = type(optimizer) is type(tff.learning.optimizers.build_sgdm()) and len(state) == 1
    if plain_sgd:
        # A variable that backpropagation still has to read would be copied before the update.
        flat = tf.nest.flatten(gradients, expand_composites=True)
        with tf.control_dependencies([tensor for tensor in flat if tensor is not None]):
            for variable, gradient in zip(variables, gradients):
                if gradient is not None:
                    _subtract_in_place(variable, tf.cast(state[_RATE], variable.dtype), gradient)
    else:
        state, weights = optimizer.next(state, [v.read_value() for v in variables], gradients)
        for variable, value in zip(variables, weights):
            variable.assign(value, read_value=False)
    return state


def _subtract_in_place(variable: tf.Variable, rate: tf.Tensor, gradient: Any) -> None:
    """One pass over the weights where TFF's SGD makes two, and none over unused embeddings."""
    if isinstance(gradient, tf.IndexedSlices):
        # Repeated rows would be subtracted in whatever order threads reach them.
        rows, positions = tf.unique(gradient.indices)
        sums = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
        tf.raw_ops.ResourceScatterSub(resource=variable.handle, indices=rows, updates=rate * sums)
    else:
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
