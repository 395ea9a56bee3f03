"""What a call gives a client: an ID or a dataset, perhaps metadata, and the tuned settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedexec._tensorflow import flatten_with_tuple_paths
from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language.arguments import conform, to_type
from fedexec.language.values import CheckedClients
from fedexec.learning.keras.randomness import REDRAWN
from fedexec.learning.keras.tracing import checked, specs_of, unconverted

# The metadata fields that override a setting, with the dtype that it has and its least value.
_SETTINGS = {
    "batch_size": (tf.int64, 1),
    "epochs": (tf.int64, 0),
    "learning_rate": (tf.float32, 0),
    "steps_per_round": (tf.int64, 0),
    "weight": (tf.float32, 0),
}
_EXAMPLES_IN_A_SEED = 64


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

    def seed_text(self, draws: bool) -> tf.Tensor | None:
        """Sets its random numbers apart from others'. Without an ID, its first examples do."""
        if self.id is not None or not draws:
            return self.id_text

        def absorb(text: tf.Tensor, example: Any) -> tf.Tensor:
            parts = map(tf.io.serialize_tensor, tf.nest.flatten(example, expand_composites=True))
            joined = tf.strings.join([text, *parts])
            return tf.strings.as_string(tf.strings.to_hash_bucket_fast(joined, tf.int64.max))

        first = self.examples.take(_EXAMPLES_IN_A_SEED)
        return first.reduce(tf.constant("", name=REDRAWN), unconverted(absorb))


class ClientFormat:
    """The meaning of the options `data` and `metadata_spec`, for rounds of epochs or `in_steps`."""

    def __init__(self, data: Any, metadata_spec: Any, *, in_steps: bool = False) -> None:
        self._load = data if isinstance(data, tff.Computation) else None
        data_type, examples_type = _data_types(data)
        self.has_ids = _is_scalar(data_type, np.str_, np.integer)
        self.examples_spec = specs_of(examples_type)
        self._paired, self.in_steps = metadata_spec is not None, in_steps
        if self._paired:
            metadata_type = to_type(metadata_spec, "metadata_spec")
            self.type = tff.to_type((data_type, metadata_type))
            self.metadata_spec = specs_of(metadata_type)
            self.settings = _check_settings(metadata_type, in_steps)
        else:
            self.type, self.metadata_spec, self.settings = data_type, {}, set()

    def require_ids(self, reason: str) -> None:
        if not self.has_ids:
            raise ArgumentError(
                f"{reason}, so data must be a computation from an ID to examples, such as "
                "fedexec.client_dataset(spec)."
            )

    def open(self, value: Any) -> Client:
        """Call this inside a TensorFlow computation, on a value of `self.type`."""
        data, metadata = value if self._paired else (value, {})
        examples = data if self._load is None else self._load(data)
        return Client(data if self.has_ids else None, examples, metadata)

    def check_list(self, arguments: dict[str, Any]) -> None:
        """Before a call: puts the clients into the form in which `ids` can read them."""
        given = arguments["client_data"]
        if isinstance(given, Iterable) and not isinstance(given, tff.Value):
            placed = tff.FederatedType(self.type, tff.CLIENTS)
            arguments["client_data"] = conform(given, placed, "argument.client_data")

    def ids(self, arguments: Mapping[str, Any]) -> list[str]:
        """As the caller wrote them. None are known of a list that is made during the call."""
        if not isinstance(listed := arguments.get("client_data"), CheckedClients):
            return []
        items = [(each[0] if self._paired else each).item() for each in listed]
        return [i.decode(errors="replace") if isinstance(i, bytes) else str(i) for i in items]

    def check_is_read(self, metadata: Any) -> None:
        """Once `preprocess` is traced: refuses a field that neither it nor a setting reads."""
        for path, value in flatten_with_tuple_paths(metadata):
            is_ours = path[:1] and path[0] in (*_SETTINGS, "client_id")
            if not is_ours and isinstance(value, tf.Tensor) and not value.consumers():
                raise ArgumentError(
                    f"Nothing reads metadata_spec{''.join(f'[{key!r}]' for key in path)}, so it "
                    "would be ignored. Use it in preprocess, or leave it out. The fields that "
                    f"override a setting are {', '.join(_SETTINGS)}."
                )

    def check_length(self, metadata: Any) -> None:
        """Once `preprocess` is traced: refuses a field for the length that the round lacks."""
        if self.in_steps and "epochs" in self.settings:
            raise ArgumentError(
                "metadata_spec has epochs, but steps_per_round takes their place. Call the field "
                "steps_per_round, or leave it out."
            )
        field = dict(flatten_with_tuple_paths(metadata)).get(("steps_per_round",))
        if not self.in_steps and isinstance(field, tf.Tensor) and not field.consumers():
            raise ArgumentError(
                "metadata_spec has steps_per_round, but a round is in epochs. Pass the option "
                "steps_per_round too, which the field then overrides."
            )

    def setting(self, metadata: Any, name: str, default: Any) -> tf.Tensor:
        """The client's own value for a setting, checked, or else the default."""
        dtype, least = _SETTINGS[name]
        if name not in self.settings:
            return tf.cast(default, dtype)
        field = metadata[name] if isinstance(metadata, Mapping) else getattr(metadata, name)
        value = tf.cast(field, dtype)
        message = f"The metadata's {name} must be finite and at least {least}."
        return checked(value, (value >= least) & (value <= dtype.max), message, value)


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


def _check_settings(metadata_type: tff.Type, in_steps: bool) -> set[str]:
    if not isinstance(metadata_type, tff.StructType):
        return set()
    fields = {k: v for k, v in tff.structure.iter_elements(metadata_type) if k in _SETTINGS}
    if not in_steps:
        fields.pop("steps_per_round", None)  # It may be `preprocess`'s own.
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
    # Or the steps, if a round is in those. The name is part of approved fingerprints.
    epochs: Any
    # Or a vector with the numbers of a schedule.
    learning_rate: Any
    # Text, since any integer will do, however large.
    seed: Any


SETTINGS_SPEC = Settings(
    *(tf.TensorSpec([], d) for d in (tf.int64, tf.int64, tf.float64, tf.string))
)
