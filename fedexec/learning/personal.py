"""Layers that each client keeps for itself. `fedexec.worker.client_state` stores them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.graphs.site_calls import site_call
from fedexec.learning.clients import Client, ClientFormat
from fedexec.learning.models import layers_of, variables_of


class PersonalWeights(NamedTuple):
    """A model's weights, with what a site needs to find a client's own layers.

    In those layers' places stand `model_fn`'s values, from which a new client starts.
    """

    trainable: Any
    non_trainable: Any
    run: Any
    round: Any


def new_run() -> tf.Tensor:
    # Never from a seed: two studies with the same one would overwrite each other's layers.
    return tf.random.uniform([], maxval=tf.int64.max, dtype=tf.int64)


class PersonalLayers:
    """The meaning of the option `local_layers`. Weights are flat lists, trainable ones first."""

    def __init__(self, model: tf.keras.Model, names: Iterable[str], clients: ClientFormat) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ArgumentError(
                f"local_layers must be a list of layers' names, such as [{names!r}]."
            )
        layers = [layer for layer in layers_of(model)[1:] if layer.weights]
        own: set[int] = set()
        for name in names:
            named = [layer for layer in layers if layer.name == name]
            if not named:
                raise ArgumentError(
                    f"local_layers names {name!r}, but the model's layers with weights are "
                    f"{[layer.name for layer in layers]}. Give the layer a name= in model_fn."
                )
            own.update(id(variable) for layer in named for variable in layer.weights)
        variables = tf.nest.flatten(variables_of(model))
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
        loaded = site_call(
            "state.load/1",
            [run, client.id_text, up_to_round, self.positions, *defaults],
            [default.dtype for default in defaults],
        )
        result = list(weights)
        for position, value in zip(self.positions, loaded):
            result[position] = tf.ensure_shape(value, weights[position].shape)
        return result

    def save(
        self, weights: Sequence[tf.Tensor], client: Client, run: tf.Tensor, round_number: tf.Tensor
    ) -> tf.Tensor:
        """Returns a tensor on which some result must depend, or nothing is saved."""
        own = [weights[i] for i in self.positions]
        inputs = [run, client.id_text, round_number, self.positions, *own]
        return site_call("state.save/1", inputs, [tf.bool])[0]
