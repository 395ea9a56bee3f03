"""The computations through which a program reads a site's data."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from pydantic import ValidationError

from fedexec._tff import tf, tff
from fedexec.data.convert.levels import first_twins
from fedexec.data.request import (
    DATASET_SERVICE,
    INTEGERS,
    KERAS_NAMES,
    METADATA_SERVICE,
    Field,
    Request,
)
from fedexec.errors import ArgumentError
from fedexec.graphs.site_calls import site_call
from fedexec.language.arguments import to_type
from fedexec.validation import explain


class _SiteComputation(tff.framework.ConcreteComputation):
    """A function of a client's ID, which can also be called in a branch or a `tf.function`.

    TFF would put its ops in the outermost graph, where they run whichever branch is taken.
    """

    def __init__(self, function: Callable[[tf.Tensor], Any]) -> None:
        traced = tff.tensorflow.computation(function, np.str_)
        super().__init__(
            computation_proto=tff.framework.ConcreteComputation.get_proto(traced),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=traced.type_signature,
        )
        self._function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if tf.inside_function():
            return self._function(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def __getattr__(self, name: str) -> NoReturn:
        message = f"A computation has no attribute {name!r}."
        if not name.startswith("_") and hasattr(tf.data.Dataset, name):
            message += (
                " It gives a dataset only at the site. In a tff.tensorflow.computation, write "
                f"examples(client_id).{name}(...); in fedexec.learning, pass preprocess=."
            )
        raise AttributeError(message)


def client_dataset(
    element_spec: Any,
    *,
    split: str = "train",
    columns: Any = None,
    missing: str = "error",
    classes: Iterable[str] | None = None,
    holdout: float | None = None,
    seed: int = 0,
    holdout_by: str | None = None,
    table: str | None = None,
) -> tff.Computation:
    """Returns a computation from a client's ID to its examples, unbatched and in stored order.

    It runs on the worker that holds the client, and raises `DataError` there if the data does
    not fit. Call it inside your own TFF computations.

    Args:
        element_spec: One example: a TFF type, or a nest of `tf.TensorSpec`s and dtypes.
        split: Which of the client's splits to read.
        columns: Maps a field to a column, or to a list of columns that make a vector. By default
            names match, and the parts of a tuple are `x`, `y` and `sample_weight`.
        missing: What a missing value in a requested column does: `"error"`, `"drop"` its row, or
            become `"nan"`.
        classes: The label's names, in the order of their numbers.
        holdout: Makes `test` this share of the stored `train`, and `train` the rest.
        seed: Fixes who is held out: people, where the site's dictionary names them, or else rows.
        holdout_by: A column. Rows that have the same value in it stay on one side.
        table: Which of the site's tables to read. A site's only table needs no name.

    Raises:
        ArgumentError: If the spec or an option is wrong.
    """
    structure, fields = example_fields(element_spec, columns, classes)
    sides = {"holdout": holdout, "seed": seed, "holdout_by": holdout_by}
    rows = {"table": table, "split": split, "missing": missing}
    request = Request.of({"fields": fields, **rows, **sides}).to_json()

    @_SiteComputation
    def client_dataset(client_id: tf.Tensor) -> tf.data.Dataset:
        (variant,) = site_call(DATASET_SERVICE, [request, client_id], [tf.variant])
        variant.set_shape([])
        return tf.data.experimental.from_variant(variant, structure)

    return client_dataset


def client_metadata(spec: Any) -> tff.Computation:
    """Returns a computation from a client's ID to the metadata that its site keeps beside it.

    Args:
        spec: A mapping, perhaps nested, from the keys of the client's JSON file to their types.

    Raises:
        ArgumentError: If the spec is not such a mapping.
        DataError: From a call, if the client has no metadata or it does not fit.
    """
    structure = _structure(to_type(spec, "spec"))
    request = Request(fields=tf.nest.flatten(_metadata_fields(structure, ()))).to_json()
    leaves = tf.nest.flatten(structure)

    @_SiteComputation
    def client_metadata(client_id: tf.Tensor) -> Any:
        values = site_call(METADATA_SERVICE, [request, client_id], [leaf.dtype for leaf in leaves])
        shaped = [tf.ensure_shape(value, leaf.shape) for value, leaf in zip(values, leaves)]
        return tf.nest.pack_sequence_as(structure, shaped)

    return client_metadata


def example_fields(
    element_spec: Any, columns: Any, classes: Iterable[str] | None
) -> tuple[Any, tuple[Field, ...]]:
    """Returns an example's nest of `tf.TensorSpec`s, and a field for each of them."""
    structure = _structure(to_type(element_spec, "element_spec"))
    fields = tf.nest.flatten(_nested_fields(structure, columns, "x"))
    return structure, tuple(fields if classes is None else _with_classes(fields, classes))


def _structure(type_spec: tff.Type) -> Any:
    """The nest of `tf.TensorSpec`s that `tf.data` uses for a type."""
    if isinstance(type_spec, tff.TensorType) and type_spec.shape is not None:
        dtype = tf.string if type_spec.dtype.kind in "SU" else type_spec.dtype
        return tf.TensorSpec(type_spec.shape, dtype)
    if not isinstance(type_spec, tff.StructType):
        raise ArgumentError(f"A spec holds only tensors of known rank, but has {type_spec}.")
    elements = tff.structure.to_elements(type_spec)
    names = [name for name, _ in elements]
    children = [_structure(child) for _, child in elements]
    if None in names:
        return tuple(children)
    if hasattr(type_spec.python_container, "_fields"):
        return type_spec.python_container(*children)
    return collections.OrderedDict(zip(names, children))


def _names(structure: Any) -> Sequence[str] | None:
    return (
        list(structure) if isinstance(structure, Mapping) else getattr(structure, "_fields", None)
    )


def _nested_fields(structure: Any, columns: Any, name: str) -> Any:
    """Puts a `Field` in the place of each spec. `columns` mirrors `structure`, or part of it."""
    if isinstance(structure, tf.TensorSpec):
        if columns is None:
            return _field(name, structure, [name])
        many = isinstance(columns, Iterable) and not isinstance(columns, (str, Mapping, set))
        return _field(name, structure, columns if many else [columns])
    names = _names(structure) or [*KERAS_NAMES, *map(str, range(3, len(structure)))]
    names = names[: len(structure)]
    if isinstance(columns, (list, tuple)) and len(columns) == len(names):
        columns = dict(zip(names, columns))
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not set(columns) <= set(names):
        raise ArgumentError(
            f"columns must map some of the fields {list(names)} to columns, but is {columns!r}."
        )
    children = structure.values() if isinstance(structure, Mapping) else structure
    fields = [_nested_fields(child, columns.get(key), key) for key, child in zip(names, children)]
    return dict(zip(names, fields)) if isinstance(structure, Mapping) else fields


def _metadata_fields(structure: Any, path: tuple[str, ...]) -> Any:
    if isinstance(structure, tf.TensorSpec) and path:
        return _field(".".join(path), structure, [".".join(path)])
    names = _names(structure)
    if names is None:
        raise ArgumentError(
            'spec must name the keys of the metadata, as in {"batch_size": tf.int32}.'
        )
    if isinstance(structure, Mapping):
        return {key: _metadata_fields(structure[key], (*path, key)) for key in names}
    return [_metadata_fields(child, (*path, key)) for key, child in zip(names, structure)]


def _field(name: str, spec: tf.TensorSpec, columns: Iterable[str]) -> Field:
    shape = spec.shape.as_list()
    return _checked({"name": name, "dtype": spec.dtype.name, "shape": shape, "columns": [*columns]})


def _checked(field: dict[str, Any]) -> Field:
    try:
        return Field.model_validate(field)
    except ValidationError as error:
        raise ArgumentError(f"In the field {field['name']!r}, {explain(error)}.") from None


def _with_classes(fields: list[Field], classes: Iterable[str]) -> list[Field]:
    ordered = isinstance(classes, Iterable) and not isinstance(classes, (str, bytes, set, Mapping))
    names = (
        tuple(c.decode() if isinstance(c, bytes) else str(c) for c in classes) if ordered else ()
    )
    if not names:
        raise ArgumentError(f"classes must list the label's names in order, but is {classes!r}.")
    if twins := first_twins(names):
        raise ArgumentError(f"No file could tell the classes {twins} apart. Keep one.")
    integers = [field for field in fields if field.dtype in INTEGERS]
    labels = [f for f in integers if {"y", "label"} & {f.name, *f.columns}] or integers
    # Among several integer fields the label shows by holding names, unless those are numbers.
    if not labels or (len(labels) > 1 and any(re.fullmatch(r"[-+\d.]+", n) for n in names)):
        raise ArgumentError(
            'classes needs one integer field to number. Give the spec one named "label" or "y".'
        )
    return [
        _checked(dict(field, classes=names, numbers_too=len(labels) > 1))
        if field in labels
        else field
        for field in fields
    ]
