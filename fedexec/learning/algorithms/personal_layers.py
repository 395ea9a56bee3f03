"""Layers that each client keeps for itself, as client state that has no name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.language import client_state
from fedexec.learning.algorithms.clients import Client, ClientFormat
from fedexec.learning.keras.adapters import KerasAdapter


class PersonalWeights(NamedTuple):
    """A model's weights, with what a site needs to find a client's own layers.

    In those layers' places stand `model_fn`'s values, from which a new client starts.
    `attempts` says for each round whose writes count.
    """

    trainable: Any
    non_trainable: Any
    run: Any
    round: Any
    attempts: Any = np.zeros(0, np.int64)


# A state's `run` is a version of client state: the run's number, and then the attempts. It may have
# any rank, so that the first release's scalar is one too.
def new_run() -> tf.Tensor:
    return _of_any_rank(client_state.first_version())


def next_attempt(run: tf.Tensor, finished: tf.Tensor) -> tf.Tensor:
    return _of_any_rank(client_state.next_version(_version(run, finished)))


def split_run(run: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    version = tf.reshape(run, [-1])
    return version[0], version[1:]


def join_run(number: tf.Tensor, attempts: tf.Tensor) -> tf.Tensor:
    return _of_any_rank(tf.concat([[number], attempts], 0))


def _version(run: tf.Tensor, round_number: tf.Tensor) -> tf.Tensor:
    """Rounds that the first release ran have no attempt in `run`. Theirs is 0."""
    known = tf.reshape(run, [-1])[: round_number + 1]
    return tf.pad(known, [[0, round_number + 1 - tf.size(known, tf.int64)]])


def _of_any_rank(tensor: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=tf.TensorShape(None))


class PersonalLayers:
    """The meaning of the option `local_layers`. Weights are flat lists, trainable ones first."""

    def __init__(self, model: KerasAdapter, names: Iterable[str], clients: ClientFormat) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ArgumentError(
                f"local_layers must be a list of layers' names, such as [{names!r}]."
            )
        layers = [layer for layer in model.layers()[1:] if layer.weights]
        own: set[int] = set()
        for name in names:
            named = [layer for layer in layers if layer.name == name]
            if not named:
                raise ArgumentError(
                    f"local_layers names {name!r}, but the model's layers with weights are "
                    f"{[layer.name for layer in layers]}. Give the layer a name= in model_fn."
                )
            own.update(
                id(variable) for layer in named for variable in model.variables_of(layer.weights)
            )
        variables = tf.nest.flatten(model.variables())
        self.positions = [i for i, variable in enumerate(variables) if id(variable) in own]
        if self.positions and not clients.has_ids:
            raise ArgumentError(
                "local_layers are kept under each client's ID, so data must be a computation from "
                "an ID to examples, such as fedexec.client_dataset(spec)."
            )

    def load(
        self, weights: Sequence[tf.Tensor], client: Client, run: tf.Tensor, up_to_round: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns `weights` with the client's latest layers in their places, if it has any."""
        defaults = [weights[i] for i in self.positions]
        version = _version(run, up_to_round)
        loaded = client_state.load("", client.id_text, version, self.positions, defaults)
        result = list(weights)
        for position, value in zip(self.positions, loaded):
            result[position] = value
        return result

    def save(
        self, weights: Sequence[tf.Tensor], client: Client, run: tf.Tensor, round_number: tf.Tensor
    ) -> tf.Tensor:
        """Returns a tensor on which some result must depend, or nothing is saved."""
        own = [weights[i] for i in self.positions]
        version = _version(run, round_number)
        return client_state.save("", client.id_text, version, self.positions, own)
