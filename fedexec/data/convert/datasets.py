"""Makes `tf.data` datasets, as variant tensors, from examples in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf
from fedexec.data.convert.examples import Values
from fedexec.data.request import Field
from fedexec.graphs.speed.columns import dataset_of_rows


class DatasetMaker:
    """Makes the datasets of one request. Graphs are traced once, not once for each client.

    Args:
        read: Yields a client's examples a batch at a time. A streamed dataset calls it on every
            pass, for as long as this object lives.
    """

    def __init__(
        self, fields: Sequence[Field], read: Callable[[str], Iterator[list[Values]]]
    ) -> None:
        self._fields = fields
        self._read = read
        self._batch_spec = tuple(map(_batch_spec, fields))

    def in_memory(self, examples: Sequence[Values]) -> tf.Tensor:
        if any(field.size is None for field in self._fields):
            return self._slice_ragged(
                *tf.nest.map_structure(_constant, _arrays(examples), self._batch_spec)
            )
        pairs = zip(self._fields, examples)
        columns = [tf.constant(values.data, field.dtype) for field, values in pairs]
        return dataset_of_rows(columns, sum(values.nbytes for values in examples))

    def streamed(self, client_id: str) -> tf.Tensor:
        return self._stream(tf.constant(client_id))

    @functools.cached_property
    def _slice_ragged(self) -> Any:
        return _traced(self._slices, self._batch_spec)

    @functools.cached_property
    def _stream(self) -> Any:
        def generate(client_id: np.ndarray) -> Iterator[tuple[Any, ...]]:
            yield from map(_arrays, self._read(np.asarray(client_id, object).item().decode()))

        def stream(client_id: tf.Tensor) -> tf.data.Dataset:
            batches = tf.data.Dataset.from_generator(
                generate, output_signature=self._batch_spec, args=[client_id]
            )
            return batches.flat_map(self._slices)

        # TensorFlow keeps a generator only while the Python function that wraps it lives.
        return _traced(stream, [tf.TensorSpec([], tf.string)])

    def _slices(self, *batch: Any) -> tf.data.Dataset:
        """The examples of one batch. A field of varying shape is cut from its row of values."""
        if all(field.size for field in self._fields):
            return tf.data.Dataset.from_tensor_slices(batch)

        def places(field: Field, part: Any) -> Any:
            if field.size:
                return part
            sizes = tf.reduce_prod(part[1], axis=1)
            return tf.cumsum(sizes, exclusive=True), sizes, part[1]

        def cut(field: Field, part: Any, place: Any) -> tf.Tensor:
            if field.size:
                return place
            start, size, shape = place
            value = tf.reshape(tf.slice(part[0], [start], [size]), shape)
            value.set_shape(field.shape)
            return value

        rows = tf.data.Dataset.from_tensor_slices(tuple(map(places, self._fields, batch)))
        return rows.map(lambda *row: tuple(map(cut, self._fields, batch, row)))


def _traced(make: Callable[..., tf.data.Dataset], signature: Sequence[Any]) -> Any:
    def make_variant(*arguments: Any) -> tf.Tensor:
        return tf.data.experimental.to_variant(make(*arguments))

    return tf.function(make_variant, autograph=False).get_concrete_function(*signature)


def _batch_spec(field: Field) -> Any:
    if field.size:
        return tf.TensorSpec([None, *field.shape], field.dtype)
    return tf.TensorSpec([None], field.dtype), tf.TensorSpec([None, len(field.shape)], tf.int64)


def _constant(array: np.ndarray, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.constant(array, spec.dtype)


def _arrays(examples: Sequence[Values]) -> tuple[Any, ...]:
    return tuple(v.data if v.shapes is None else (v.data, v.shapes) for v in examples)
