"""What a call gives a client: an ID or a dataset, perhaps metadata, and the tuned settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language.arguments import to_type
from fedexec.learning.keras.tracing import specs_of

# The metadata fields that override a setting, with the dtype that it has and its least value.
_SETTINGS = {
    "batch_size": (tf.int64, 1),
    "epochs": (tf.int64, 0),
    "learning_rate": (tf.float32, 0),
    "weight": (tf.float32, 0),
}


class Client(NamedTuple):
    """A client as a graph on its worker sees it."""

    id: tf.Tensor | None
    examples: tf.data.Dataset
    metadata: Any

    @property
    def id_text(self) -> tf.Tensor | None:
        if self.id is None or self.id.dtype == tf.string:
            return self.id
        return tf.strings.as_string(self.id)


class ClientFormat:
    """The meaning of the options `data` and `metadata_spec`."""

    def __init__(self, data: Any, metadata_spec: Any) -> None:
        self._load = data if isinstance(data, tff.Computation) else None
        data_type, examples_type = _data_types(data)
        self.has_ids = _is_scalar(data_type, np.str_, np.integer)
        self.examples_spec = specs_of(examples_type)
        self._paired = metadata_spec is not None
        if self._paired:
            metadata_type = to_type(metadata_spec, "metadata_spec")
            self.type = tff.to_type((data_type, metadata_type))
            self.metadata_spec = specs_of(metadata_type)
            self.settings = _check_settings(metadata_type)
        else:
            self.type, self.metadata_spec, self.settings = data_type, {}, set()

    def open(self, value: Any) -> Client:
        """Call this inside a TensorFlow computation, on a value of `self.type`."""
        data, metadata = value if self._paired else (value, {})
        examples = data if self._load is None else self._load(data)
        return Client(data if self.has_ids else None, examples, metadata)

    def setting(self, metadata: Any, name: str, default: Any) -> tf.Tensor:
        """The client's own value for a setting, checked, or else the default."""
        dtype, least = _SETTINGS[name]
        if name not in self.settings:
            return tf.cast(default, dtype)
        field = metadata[name] if isinstance(metadata, Mapping) else getattr(metadata, name)
        value = tf.cast(field, dtype)
        check = tf.debugging.Assert(
            tf.logical_and(value >= least, value <= dtype.max),
            [f"The metadata's {name} must be finite and at least {least}, but is", value],
        )
        with tf.control_dependencies([check]):
            return tf.identity(value)


def _data_types(data: Any) -> tuple[tff.Type, tff.Type]:
    """The type of a client's data in a call, and that of its examples."""
    if isinstance(data, tff.Computation):
        signature = data.type_signature
        if signature.parameter is None or not isinstance(signature.result, tff.SequenceType):
            raise ArgumentError(
                "data must be a computation from a client's ID to its examples, such as "
                f"fedexec.client_dataset(spec), but has the type {signature}."
            )
        return signature.parameter, signature.result
    if isinstance(data, tf.data.Dataset):
        raise ArgumentError(
            "data is a dataset. Pass its element_spec here, and the datasets as the clients."
        )
    if callable(data):
        raise ArgumentError(
            f"data is the function {getattr(data, '__name__', data)!r}. Pass "
            "fedexec.client_dataset(spec), or make your own loader a computation with "
            "@tff.tensorflow.computation(tf.string)."
        )
    given = to_type(data, "data")
    examples = given if isinstance(given, tff.SequenceType) else tff.SequenceType(given)
    return examples, examples


def _check_settings(metadata_type: tff.Type) -> set[str]:
    if not isinstance(metadata_type, tff.StructType):
        return set()
    fields = {k: v for k, v in tff.structure.iter_elements(metadata_type) if k in _SETTINGS}
    for name, field in fields.items():
        whole = _SETTINGS[name][0].is_integer
        if not (_is_scalar(field, np.integer) or (not whole and _is_scalar(field, np.floating))):
            raise ArgumentError(
                f"metadata_spec[{name!r}] overrides the setting of that name, so it must be a "
                f"scalar such as {'tf.int32' if whole else 'tf.float32'}, but is {field}."
            )
    return set(fields)


def _is_scalar(value_type: tff.Type, *kinds: type) -> bool:
    return (
        isinstance(value_type, tff.TensorType)
        and value_type.shape == ()
        and any(np.issubdtype(value_type.dtype, kind) for kind in kinds)
    )


class Settings(NamedTuple):
    """What a researcher tunes.

    These travel as values and are no part of the clients' graph, so they do not change its
    fingerprint, and a site that has approved a study need not approve it again.
    """

    batch_size: Any
    epochs: Any
    learning_rate: Any
    # Text, since any integer will do, however large.
    seed: Any


SETTINGS_SPEC = Settings(
    *(tf.TensorSpec([], d) for d in (tf.int64, tf.int64, tf.float64, tf.string))
)
