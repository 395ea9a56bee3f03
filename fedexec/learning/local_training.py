"""A client's training: epochs of optimizer steps over its own examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning import batches, randomness
from fedexec.learning.clients import Client, ClientFormat
from fedexec.learning.models import variables_of
from fedexec.learning.objective import Objective
from fedexec.learning.tracing import PortableFunction, may_write

_RATE = "learning_rate"


class Trained(NamedTuple):
    weights: list[tf.Tensor]
    num_examples: tf.Tensor
    totals: tuple[tf.Tensor, ...]


class LocalTraining:
    """Traces the training once. Weights come and go as flat lists, the trainable ones first."""

    def __init__(
        self,
        model: tf.keras.Model,
        objective: Objective,
        clients: ClientFormat,
        *,
        preprocess: batches.Preprocess | None,
        batch_size: int,
        epochs: int,
        shuffle: bool,
        optimizer: tff.learning.optimizers.Optimizer,
    ) -> None:
        self._variables = tf.nest.flatten(variables_of(model))
        trainable = model.trainable_weights

        def train(examples: tf.data.Dataset, metadata: Any, seed: tf.Tensor) -> Trained:
            examples = batches.prepare(examples, metadata, preprocess)
            if shuffle:
                examples = batches.shuffled(examples, seed)
            size = clients.setting(metadata, "batch_size", batch_size)
            passes = clients.setting(metadata, "epochs", epochs)
            state = optimizer.initialize([tf.TensorSpec(v.shape, v.dtype) for v in trainable])
            if _RATE in clients.settings:
                state = _with_rate(optimizer, state, clients.setting(metadata, _RATE, None))

            def step(carried: Any, batch: batches.Batch) -> Any:
                self._step_graph = tf.compat.v1.get_default_graph()
                seen, state = carried
                with tf.GradientTape() as tape, randomness.seeded_layers(model, seed, seen):
                    loss = objective.measure(batch, training=True)
                gradients = tape.gradient(loss, trainable)
                return seen + batch.size, _descend(optimizer, state, trainable, gradients)

            start = (tf.constant(0, tf.int64), tf.nest.map_structure(tf.convert_to_tensor, state))
            seen, _ = batches.fold(batches.batched(examples, size).repeat(passes), start, step)
            weights = [variable.read_value() for variable in self._variables]
            return Trained(weights, seen // tf.maximum(passes, 1), objective.totals())

        self._train = PortableFunction(
            train, clients.examples_spec, clients.metadata_spec, tf.TensorSpec([], tf.int64)
        )

    def changed(self) -> list[int]:
        """The positions of the weights that training may change."""
        return [i for i, v in enumerate(self._variables) if may_write(self._step_graph, v)]

    def __call__(self, weights: Sequence[tf.Tensor], client: Client, seed: tf.Tensor) -> Trained:
        return self._train(
            client.examples, client.metadata, seed, start=zip(self._variables, weights)
        )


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
    for variable in variables:
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable), read_value=False)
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
