"""Layers that each client keeps for itself, as client state that has no name."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language import client_state
from fedexec.learning.algorithms import attendance
from fedexec.learning.algorithms.clients import Client, ClientFormat
from fedexec.learning.algorithms.hook import FedAvgState, Hook, Loaded, Outcome
from fedexec.learning.keras.adapters import Keras2, KerasAdapter
from fedexec.learning.keras.models import are_personal, flat_weights

# Layers' names, and classes of layers.
LocalLayers = Iterable[str | type]


class PersonalWeights(NamedTuple):
    """A model's weights, with what a site needs to find a client's own layers.

    In those layers' places stand `model_fn`'s values, from which a new client starts.
    `attempts` says for each round whose writes count. `register` goes to no site.
    """

    trainable: Any
    non_trainable: Any
    run: Any
    round: Any
    attempts: Any
    register: Any = attendance.EMPTY


PersonalState = collections.namedtuple("PersonalState", [*FedAvgState._fields, "run_register"])  # type: ignore[misc]


class PersonalLayers(Hook):
    """The meaning of the option `local_layers`.

    The server keeps a version of client state: the run's number, and then each round's attempt.
    """

    field = "run"
    state_class = PersonalState
    keeps = "personal layers"

    def __init__(self, model: KerasAdapter, chosen: LocalLayers, clients: ClientFormat) -> None:
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            shown = chosen.__name__ if isinstance(chosen, type) else repr(chosen)
            raise ArgumentError(
                f"local_layers must be a list of layers' names or classes, such as [{shown}]."
            )
        layers = [layer for each in chosen for layer in _layers_meant_by(each, model)]
        own = {id(variable) for layer in layers for variable in model.variables_of(layer.weights)}
        variables = tf.nest.flatten(model.variables())
        self.kept_weights = [i for i, variable in enumerate(variables) if id(variable) in own]
        if self.kept_weights:
            clients.require_ids("local_layers are kept under each client's ID")

    def initial(self) -> tf.Tensor:
        return client_state.first_version()

    def begin(self, server: tf.Tensor, finished_rounds: tf.Tensor) -> tf.Tensor:
        return client_state.next_version(_up_to(server, finished_rounds))

    def load(self, server: tf.Tensor, client: Client, weights: list[tf.Tensor]) -> Loaded:
        return Loaded(self._with_own(weights, client, client_state.previous_version(server)))

    def save(
        self, server: tf.Tensor, client: Client, loaded: Loaded, outcome: Outcome
    ) -> tuple[Any, list[tf.Tensor]]:
        weights = tf.cond(outcome.finite, lambda: outcome.weights, lambda: loaded.weights)
        own = [weights[i] for i in self.kept_weights]
        return (), [client_state.save("", client.id_text, server, self.kept_weights, own)]

    def give_weights(self, weights: Any, state: Any) -> PersonalWeights:
        split = tff.tensorflow.computation(lambda version: (version[0], version[1:]))
        run, attempts = split(state.run)
        return PersonalWeights(
            weights.trainable, weights.non_trainable, run, state.round, attempts, state.run_register
        )

    def take_weights(self, weights: PersonalWeights, state: Any) -> Any:
        version = tff.tensorflow.computation(_joined)(weights.run, weights.attempts)
        return state._replace(run=version, round=weights.round, run_register=weights.register)

    def for_evaluation(self, weights: Any, client: Client) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The flat weights, with the client's layers after the weights' round, and its report."""
        version = stored_version(weights)
        flat = self._with_own(flat_weights(weights), client, version)
        return flat, attendance.report(self.kept_name, client.id_text, version)

    def _with_own(
        self, weights: list[tf.Tensor], client: Client, version: tf.Tensor
    ) -> list[tf.Tensor]:
        defaults = [weights[i] for i in self.kept_weights]
        loaded = client_state.load("", client.id_text, version, self.kept_weights, defaults)
        own = dict(zip(self.kept_weights, loaded))
        return [own.get(position, weight) for position, weight in enumerate(weights)]


def _layers_meant_by(choice: Any, model: KerasAdapter) -> list[Any]:
    """At any depth. A class can mean the model itself, which may have weights in no layer."""
    layers = [layer for layer in model.layers() if layer.weights]
    if not isinstance(choice, type):
        if named := [layer for layer in layers[1:] if layer.name == choice]:
            return named
        raise ArgumentError(
            f"local_layers names {choice!r}, but the model's layers with weights are "
            f"{[layer.name for layer in layers[1:]]}. Give the layer a name= in model_fn."
        )
    if not issubclass(choice, model.keras.layers.Layer):
        raise ArgumentError(
            f"local_layers has the class {choice.__name__}, which is no layer of the model's "
            f"Keras. Take it from {'tf.' * isinstance(model, Keras2)}keras.layers."
        )
    if found := [layer for layer in layers if isinstance(layer, choice)]:
        return found
    raise ArgumentError(
        f"local_layers has the class {choice.__name__}, but the model's layers with weights are "
        f"of the classes {sorted({type(layer).__name__ for layer in layers[1:]})}."
    )


def check_weights(weights: Any, has_local_layers: bool) -> None:
    """Refuses weights of a run with personal layers for a model without, and the reverse."""
    if are_personal(weights) and not has_local_layers:
        raise ArgumentError(
            "These weights were trained with local_layers, whose values are at the sites. Build "
            "this with the same local_layers."
        )
    if has_local_layers and isinstance(weights, tff.learning.models.ModelWeights):
        raise ArgumentError(
            "This was built with local_layers, but the weights do not say where to find those. "
            "Pass history.weights of a process with the same local_layers, or leave them out here."
        )


def stored_version(weights: Any) -> tf.Tensor:
    """The version of client state under which the personal layers of these weights are kept."""
    return _up_to(_joined(weights.run, weights.attempts), weights.round)


def _joined(run: tf.Tensor, attempts: tf.Tensor) -> tf.Tensor:
    return tf.concat([[run], attempts], 0)


def _up_to(version: tf.Tensor, round_number: tf.Tensor) -> tf.Tensor:
    """A round that the version lacks is attempt 0, as layers that were stored in format 1 are."""
    known = version[: round_number + 1]
    return tf.pad(known, [[0, round_number + 1 - tf.size(known, tf.int64)]])
