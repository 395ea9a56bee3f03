"""Values as they pass between executors, and as they reach the user.

Between executors a tensor is a NumPy array, a struct a tuple or `Struct`, a sequence one of the
forms in `datasets`, and a value that differs between clients a list.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tff import Struct, tf, tff
from fedexec.language import datasets, read_only
from fedexec.tensor_memory import aligned_bytes


class CheckedClients(list):
    """The clients' values once they fit their type, so that not every layer checks each again."""


def is_worth_sharing(array: np.ndarray) -> bool:
    """Whether TensorFlow should use an array's memory, in place of a copy."""
    return array.nbytes > 2**16 and array.dtype.kind in "fiu"


def is_per_client(type_: tff.Type) -> bool:
    return isinstance(type_, tff.FederatedType) and not type_.all_equal


@functools.lru_cache(128)
def contains(type_: tff.Type, kinds: type | tuple[type, ...]) -> bool:
    """Whether a value of this type is, or holds, a value of one of those kinds of type."""
    if isinstance(type_, kinds):
        return True
    if isinstance(type_, tff.FederatedType):
        return contains(type_.member, kinds)
    return isinstance(type_, tff.StructType) and any(contains(part, kinds) for part in type_)


def has_shape(shape: tuple[int, ...], type_: tff.TensorType) -> bool:
    wanted = type_.shape
    if wanted is None or shape == wanted:
        return True
    return len(shape) == len(wanted) and all(w in (None, size) for size, w in zip(shape, wanted))


def map_parts(value: Any, type_: tff.Type, kind: type, change: Callable[[Any, Any], Any]) -> Any:
    """Replaces each outermost part whose type is of a kind by `change(part, its_type)`."""
    if isinstance(type_, kind):
        return change(value, type_)
    if not contains(type_, kind):
        return value
    if is_per_client(type_):
        return [map_parts(member, type_.member, kind, change) for member in value]
    if isinstance(type_, tff.FederatedType):
        return map_parts(value, type_.member, kind, change)
    return tuple([map_parts(part, field, kind, change) for part, field in zip(value, type_)])


def flatten(value: Any) -> list[Any]:
    if not isinstance(value, (tuple, Struct)):
        return [value]
    return [leaf for element in value for leaf in flatten(element)]


def unflatten(leaves: Iterator[Any], type_: tff.Type) -> Any:
    if isinstance(type_, tff.StructType):
        return tuple([unflatten(leaves, element) for element in type_])
    return next(leaves)


def with_names(value: Any, type_: tff.Type) -> Any:
    """The form that TFF's contexts expect from `compute`."""
    if isinstance(value, read_only.ReadOnlyArgument):
        return value.original
    if isinstance(value, np.ndarray):
        return value if value.ndim else value[()]
    if isinstance(type_, tff.FederatedType):
        if type_.all_equal:
            return with_names(value, type_.member)
        return [with_names(member, type_.member) for member in value]
    if isinstance(type_, tff.StructType):
        fields = zip(tff.structure.iter_elements(type_), value)
        return Struct([(name, with_names(part, field)) for (name, field), part in fields])
    return value


def to_python(value: Any, type_: tff.Type) -> Any:
    """A result in the containers that the computation was written with.

    It shares no memory, except with the read-only arguments that were passed through.
    """
    if isinstance(type_, tff.FederatedType):
        if type_.all_equal:
            return to_python(value, type_.member)
        return [to_python(member, type_.member) for member in value]
    if isinstance(type_, tff.SequenceType):
        variant = tf.data.experimental.to_variant(value)
        return tf.data.experimental.from_variant(variant, datasets.element_spec(type_.element))
    if not isinstance(type_, tff.StructType):
        can_change = isinstance(value, np.ndarray) and not read_only.is_read_only(value)
        return _copy(value) if can_change else value
    parts = [to_python(part, field) for part, field in zip(value, type_)]
    names, container = tff.structure.name_list_with_nones(type_), type_.python_container
    if container is tf.SparseTensor:
        return tf.SparseTensor(*parts)
    if container is tf.RaggedTensor:
        return tf.RaggedTensor.from_nested_row_splits(*parts)
    if datasets.is_record(container):
        return container(**dict(zip(names, parts)))
    if not any(names) and container is not Struct:
        return (container or tuple)(parts)
    if not all(names) or container in (list, tuple):
        return Struct(zip(names, parts))
    return (container or collections.OrderedDict)(zip(names, parts))


def _copy(array: np.ndarray) -> np.ndarray:
    """A model's state comes back as the next call's argument, so it is laid out for TensorFlow."""
    if not is_worth_sharing(array):
        return array.copy()
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def struct_of(names: Sequence[str | None], values: Sequence[Any]) -> Any:
    """The argument for `create_struct`."""
    return Struct(zip(names, values)) if any(names) else list(values)
