"""A value that each client keeps at its site. `fedexec.worker.client_state` stores it.

A version is a vector: the run's number, and then a random number for each round. A call that is run
again draws another, so the server's state names the one attempt at each round that counted.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.graphs import failures
from fedexec.graphs.site_calls import site_call
from fedexec.language import datasets
from fedexec.language.arguments import to_type

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


def client_state(name: str, spec: Any) -> ClientState:
    """Returns a typed value that each client keeps under its worker's `--state-dir`.

    The server holds only a version, which says whose writes count. Begin with `initialize`, call
    `advance` at the server in each round, and give the new version to the clients, who call
    `update`. Then a round that is run again, or that drops a client, leaves no trace.

    Args:
        name: Tells it from other values under one version. Lower-case letters, digits and `_`.
        spec: Its type: numbers or booleans, of fixed shapes. A new client's value is all zeros.

    Raises:
        ArgumentError: If the name or the spec is wrong.
    """
    return ClientState(name, spec)


class ClientState:
    """From `fedexec.client_state`. Call `read` and `update` inside TensorFlow computations.

    Attributes:
        version_type: The TFF type of a version.
    """

    version_type = tff.TensorType(np.int64, [None])

    def __init__(self, name: str, spec: Any) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ArgumentError(
                "name must be a lower-case letter and up to 63 more, digits or underscores, but "
                f"is {name!r}."
            )
        self._name, self._type = name, to_type(spec, "spec")
        leaves = datasets.leaf_types(self._type)
        if not leaves or not all(map(_can_be_stored, leaves)):
            raise ArgumentError(
                f"spec must hold numbers or booleans of fixed shapes, but is {self._type}."
            )
        self._specs = tff.types.structure_from_tensor_type_tree(
            lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), self._type
        )

    @functools.cached_property
    def initialize(self) -> tff.Computation:
        """A computation that returns the version of a new run, in which nothing is written."""
        return tff.tensorflow.computation(first_version)

    @functools.cached_property
    def advance(self) -> tff.Computation:
        """A computation from a version to that of the next round."""
        return tff.tensorflow.computation(next_version, self.version_type)

    def read(self, client_id: tf.Tensor, version: tf.Tensor) -> Any:
        """The client's value after the version's round."""
        zeros = [tf.zeros(spec.shape, spec.dtype) for spec in tf.nest.flatten(self._specs)]
        stored = load(self._name, client_id, version, range(len(zeros)), zeros)
        return tf.nest.pack_sequence_as(self._specs, stored)

    def update(
        self, client_id: tf.Tensor, version: tf.Tensor, function: Callable[[Any], tuple[Any, Any]]
    ) -> Any:
        """Calls `function(value)`, which returns `(new_value, result)`, and returns the result.

        `value` is from before the version's round. `new_value` is written when the result is used.
        """
        returned = function(self.read(client_id, previous_version(version)))
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise ArgumentError(
                f"update's function must return (new_value, result), but returned {returned!r}."
            )
        saved, result = self._write(client_id, version, returned[0]), returned[1]
        if not tf.nest.flatten(result) or any(part is None for part in tf.nest.flatten(result)):
            raise ArgumentError(
                "update's function must return tensors as its result, since the value is written "
                "when they are used. Return a count of 1, for example, and sum it."
            )
        with tf.control_dependencies([saved]):
            return tf.nest.map_structure(tf.identity, result)

    def _write(self, client_id: tf.Tensor, version: tf.Tensor, value: Any) -> tf.Tensor:
        """The second half of `update`, for a round that reads and writes in separate steps."""
        try:
            tf.nest.assert_same_structure(self._specs, value, check_types=False)
            new = [
                tf.ensure_shape(tf.convert_to_tensor(part, spec.dtype), spec.shape)
                for part, spec in zip(tf.nest.flatten(value), tf.nest.flatten(self._specs))
            ]
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"The new value of {self._name!r} must have the type {self._type}, but is {value}."
            ) from error
        return save(self._name, client_id, version, range(len(new)), new)


def first_version() -> tf.Tensor:
    return _of_any_length(_unrepeatable())


def next_version(version: tf.Tensor) -> tf.Tensor:
    return _of_any_length(tf.concat([version, _unrepeatable()], axis=0))


def previous_version(version: tf.Tensor) -> tf.Tensor:
    message = "update needs the version of a round. Call advance at the server first."
    with tf.control_dependencies([failures.check(tf.size(version) > 1, message)]):
        return version[:-1]


def load(
    name: str,
    client_id: tf.Tensor,
    version: tf.Tensor,
    positions: Sequence[int],
    defaults: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """The client's latest tensors under the version, or else the defaults."""
    inputs = [name, _as_text(client_id), version, list(positions), *defaults]
    loaded = site_call("state.load/2", inputs, [default.dtype for default in defaults])
    return [tf.ensure_shape(value, default.shape) for value, default in zip(loaded, defaults)]


def latest_round(name: str, client_id: tf.Tensor, version: tf.Tensor) -> tf.Tensor:
    """The round whose tensors `load` gives, or 0."""
    inputs = [name, _as_text(client_id), version, tf.zeros([0], tf.int32)]
    return tf.ensure_shape(site_call("state.round/2", inputs, [tf.int64])[0], [])


def save(
    name: str,
    client_id: tf.Tensor,
    version: tf.Tensor,
    positions: Sequence[int],
    tensors: Sequence[tf.Tensor],
) -> tf.Tensor:
    """Returns a tensor on which some result must depend, or nothing is saved."""
    inputs = [name, _as_text(client_id), version, list(positions), *tensors]
    return site_call("state.save/2", inputs, [tf.bool])[0]


def _unrepeatable() -> tf.Tensor:
    # The bare op, which no global seed reaches: two studies with one seed must not share files.
    least, most = tf.constant(1, tf.int64), tf.constant(tf.int64.max, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=[1], minval=least, maxval=most)


def _of_any_length(vector: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.PlaceholderWithDefault(input=vector, shape=[None])


def _as_text(client_id: tf.Tensor) -> tf.Tensor:
    client_id = tf.convert_to_tensor(client_id)
    return client_id if client_id.dtype == tf.string else tf.strings.as_string(client_id)


def _can_be_stored(leaf: tff.Type) -> bool:
    return (
        isinstance(leaf, tff.TensorType)
        and leaf.dtype.kind in "biufc"
        and tff.types.is_shape_fully_defined(leaf.shape)
    )
