"""A client's training: epochs of optimizer steps over its own examples."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.algorithms.aggregation import update_spec
from fedexec.learning.algorithms.clients import (
    SETTINGS_SPEC,
    Client,
    ClientFormat,
    Settings,
)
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
    mean_gradients: tuple[tf.Tensor, ...]


class LocalTraining:
    """Traces the training once. Weights come and go as flat lists, the trainable ones first."""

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
        drift: Drift,
    ) -> None:
        self._model, self._objective = model, objective
        # Stays 0 for an optimizer that keeps its rate to itself, as one with a schedule does.
        self.learning_rate = 0.0
        self._variables = tf.nest.flatten(model.variables())
        trainable = list(model.variables().trainable)
        constraints = [weight.constraint for weight in model.model.trainable_weights]
        self.correction_specs = tuple(
            update_spec(trainable[i]) for i in drift.positions if drift.corrected
        )

        def train(
            examples: tf.data.Dataset,
            metadata: Any,
            tuned: Settings,
            seed: tf.Tensor,
            *corrections: tf.Tensor,
        ) -> Trained:
            examples = batches.prepare(examples, metadata, preprocess)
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
                given = tf.cast(tuned.learning_rate, tf.float64 if doubles else tf.float32)
                state = _with_rate(optimizer, state, given)
            terms = DriftTerms(drift, trainable, corrections)

            def step(carried: Any, batch: batches.Batch) -> Any:
                self._step_graph = tf.compat.v1.get_default_graph()
                seen, state, scale, sums = carried
                if version_of(model.keras) == 2:
                    draws.count_by_step(seed, seen)
                gradients, scale = differentiate(batch, scale)
                gradients, sums = terms.add(gradients, sums)
                seen += batch.size
                state = _descend(optimizer, state, trainable, gradients)
                for variable, constraint in zip(trainable, constraints):
                    if constraint is not None:
                        variable.assign(constraint(variable), read_value=False)
                return seen, state, scale, sums

            start = (
                tf.constant(0, tf.int64),
                tf.nest.map_structure(tf.convert_to_tensor, state),
                differentiate.start(),
                terms.start(),
            )
            seen, *_, sums = batches.fold(
                batches.batched(examples, size).repeat(passes), start, step
            )
            weights = [variable.read_value() for variable in self._variables]
            count = seen // tf.maximum(passes, 1)
            return Trained(weights, count, objective.totals(count), terms.mean_gradients(sums))

        with randomness.seeded_layers() as draws:
            self._train = PortableFunction(
                train,
                clients.examples_spec,
                clients.metadata_spec,
                SETTINGS_SPEC,
                tf.TensorSpec([], tf.int64),
                *self.correction_specs,
            )
        for message in (*differentiate.doubts(), *self._doubts(shuffle)):
            warnings.warn(message, stacklevel=5)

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
        corrections: Sequence[tf.Tensor] = (),
    ) -> Trained:
        pairs = [*zip(self._variables, weights), (randomness.seed_variable(), seed)]
        start = [pair for pair in pairs if not self._objective.is_scratch(pair[0])]
        return self._train(client.examples, client.metadata, tuned, seed, *corrections, start=start)

    def _doubts(self, shuffle: bool) -> Iterator[str]:
        if ops := randomness.unseeded_ops(self._train):
            yield (
                f"seed does not reach the {' and '.join(ops)} in the model or preprocess, so runs "
                "will not repeat exactly. It reaches Keras's random layers and keras.random."
            )
        if shuffle and self._model.recurrent_states():
            yield (
                "The model has a stateful recurrent layer, which needs its examples in order. "
                "Pass shuffle=False."
            )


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


class Drift(NamedTuple):
    """The terms of FedProx (Li et al., 2020) and of SCAFFOLD (Karimireddy et al., 2020).

    Attributes:
        positions: Those of the trainable weights that clients share.
        corrected: Whether training takes a correction for each, and returns its mean gradient.
    """

    positions: Sequence[int]
    proximal_strength: float
    corrected: bool


class DriftTerms:
    """For one client's training. Make it before the first step."""

    def __init__(
        self, drift: Drift, variables: Sequence[tf.Variable], corrections: Sequence[tf.Tensor]
    ) -> None:
        self._drift, self._variables = drift, variables
        self._corrections = dict(zip(drift.positions, corrections))
        pulled = drift.positions if drift.proximal_strength else ()
        self._anchors = {i: variables[i].read_value() for i in pulled}

    def start(self) -> Any:
        """What the steps carry: their number, and the sums of their gradients."""
        if not self._drift.corrected:
            return ()
        sums = [tf.raw_ops.ZerosLike(x=c) for c in self._corrections.values()]
        return tf.constant(0, tf.int64), sums

    def add(self, gradients: Sequence[Any], carried: Any) -> tuple[list[Any], Any]:
        result = list(gradients)
        for i, anchor in self._anchors.items():
            if result[i] is not None:
                pull = self._drift.proximal_strength * (self._variables[i].read_value() - anchor)
                result[i] = tf.convert_to_tensor(result[i]) + pull
        if not self._drift.corrected:
            return result, carried
        steps, sums = carried[0], list(carried[1])
        for index, (i, correction) in enumerate(self._corrections.items()):
            if result[i] is not None:
                dense = tf.convert_to_tensor(result[i])
                sums[index] += tf.ensure_shape(tf.cast(dense, correction.dtype), correction.shape)
                result[i] = dense + tf.cast(correction, dense.dtype)
        return result, (steps + 1, sums)

    def mean_gradients(self, carried: Any) -> tuple[tf.Tensor, ...]:
        if not self._drift.corrected:
            return ()
        steps, sums = carried
        return tuple(total / tf.cast(tf.maximum(steps, 1), total.dtype) for total in sums)
