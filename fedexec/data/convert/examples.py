"""Turns batches of rows into the examples that a request describes, and those into datasets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fedexec import _tensorflow
from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.data import holdout
from fedexec.data.batches import Batch, is_list, is_text, matches, to_mask
from fedexec.data.convert import cells, dates, shapes
from fedexec.data.faults import Fault
from fedexec.data.readers.formats import IMAGE_NAME
from fedexec.data.request import FLOATS, Field, Request
from fedexec.graphs.speed import calling_thread
from fedexec.graphs.speed.columns import remember_columns

# Every reply names the columns that may hold dates, so a wider vector is taken to hold none.
_MOST_DATES = 200

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Values:
    """One field of some examples.

    Attributes:
        data: The examples along the first axis; or, with `shapes`, all their values in a row.
        shapes: Each example's shape, for a field in which that varies.
    """

    data: np.ndarray
    shapes: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        # TensorFlow keeps 24 bytes for each string beside its text.
        data = self.data
        text = sum(map(len, data.flat)) + 16 * data.size if data.dtype == object else 0
        return data.nbytes + text + (0 if self.shapes is None else 3 * self.shapes.nbytes)

    def keep(self, rows: np.ndarray) -> Values:
        if self.shapes is None:
            return Values(self.data[rows])
        return Values(self.data[np.repeat(rows, self.shapes.prod(axis=1))], self.shapes[rows])

    @classmethod
    def join(cls, field: Field, parts: Sequence[Values]) -> Values:
        if len(parts) == 1:
            return parts[0]
        dtype = object if field.dtype == "string" else field.dtype
        sizes = [size for size in field.shape if size] if field.size else []
        data = np.concatenate([np.empty([0, *sizes], dtype), *(part.data for part in parts)])
        if field.size:
            return cls(data)
        none = np.empty([0, len(field.shape)], np.int64)
        return cls(data, np.concatenate([none, *(p.shapes for p in parts if p.shapes is not None)]))


def to_examples(
    batches: Iterable[Batch],
    request: Request,
    client_id: str,
    people: list[np.ndarray] | None = None,
) -> Iterator[list[Values]]:
    """Yields, for each batch, the values of each field. Raises a `Fault` at a bad cell.

    Args:
        people: If it is a list, it gets the person of each of those examples.
    """
    sides = holdout.Holdout(request, client_id)
    for batch, places in holdout.with_places(batches):
        fields, keep = read_fields(batch, request)
        keep &= sides.keeps(batch, places)
        if people is not None:
            people.append(holdout.people_of(batch, client_id, places)[keep])
        yield fields if keep.all() else [values.keep(keep) for values in fields]
    sides.finish()


def read_fields(batch: Batch, request: Request) -> tuple[list[Values], np.ndarray]:
    """The values of all the rows, and a mask of those that are not dropped for a gap."""
    fields, dropped = zip(*(read_field(batch, field, request.missing) for field in request.fields))
    return list(fields), ~np.logical_or.reduce(dropped)


def noting_dates(
    batches: Iterable[Batch], request: Request, dated: dict[str, bool]
) -> Iterator[Batch]:
    """Passes batches on, and fills `dated` for `dates.require_alike`."""
    numeric = (f for f in request.fields if f.dtype not in ("string", "bool") and not f.classes)
    names = [name for f in numeric if f.size == len(f.columns) <= _MOST_DATES for name in f.columns]
    for batch in batches:
        yield batch
        found = {name: dates.holds_dates(batch.column(name)) for name in names}
        dates.require_alike(dated, {n: told for n, told in found.items() if told is not None})


def read_field(batch: Batch, field: Field, missing: str) -> tuple[Values, np.ndarray]:
    """Returns a field's values, and a mask of the rows to drop."""
    if len(field.columns) == 1:
        return _read_column(batch, field.columns[0], field, field.shape, missing)
    data, dropped = _read_together(batch, field, missing) or _read_apart(batch, field, missing)
    if field.size is None:
        return Values(data.reshape(-1), np.full([len(data), 1], len(field.columns))), dropped
    return Values(data.reshape(len(data), *(size or 1 for size in field.shape))), dropped


def _read_together(
    batch: Batch, field: Field, missing: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Converts many columns as one. It gives `None` where one of them needs its own reading."""
    if field.classes or batch.files or any(map(batch.labels, field.columns)):
        return None
    columns = [batch.column(name) for name in field.columns]
    if any(column.type != columns[0].type or pa.types.is_nested(column.type) for column in columns):
        return None

    def signs(name: str | None) -> frozenset[str]:
        raise Fault("Each column shows its own.")

    joined, rows = pa.table({"": pa.concat_arrays(columns)}), np.tile(batch.rows, len(columns))
    one = dataclasses.replace(batch, table=joined, rows=rows, signs=signs)
    with contextlib.suppress(Fault):
        values, gaps = _read_column(one, "", field, (), missing)
        shape = (len(columns), len(batch.rows))
        return np.ascontiguousarray(values.data.reshape(shape).T), gaps.reshape(shape).any(axis=0)
    return None


def _read_apart(batch: Batch, field: Field, missing: str) -> tuple[np.ndarray, np.ndarray]:
    parts = [_read_column(batch, name, field, (), missing) for name in field.columns]
    data = np.stack([values.data for values, _ in parts], axis=1)
    return data, np.logical_or.reduce([rows for _, rows in parts])


def _read_column(
    batch: Batch, name: str, field: Field, shape: Shape, missing: str
) -> tuple[Values, np.ndarray]:
    cancellation.current().check()
    nested = shapes.unnest(_as_lists(batch, name, field, shape))
    batch.refuse(nested.uneven, shapes.UNEVEN, name)
    fitted, misfit = shapes.fit(nested.shapes, shape)
    # A tf.train.Example has no null, only an empty list.
    absent = nested.absent | (misfit & (nested.sizes == 0))
    if (misfit := misfit & ~absent).any():
        reason = (
            f"the value has the shape {nested.shapes[misfit.argmax()].tolist()}, but field "
            f"{field.name!r} needs {list(shape)}. "
            "Change the spec, with None for a size that varies."
        )
        batch.refuse(misfit, reason, name)
    with batch.about(name):
        converted = cells.convert(nested.values, field, batch, name)
    gaps = absent | nested.rows_with(converted.missing)
    for reason, refused in converted.refused.items():
        if reason == cells.INFINITE and missing == "drop":
            gaps |= nested.rows_with(refused)
        else:
            batch.refuse(nested.rows_with(refused), reason, name)
    if missing != "drop":
        _refuse_gaps(batch, name, field, missing, gaps, absent & (None in shape))
        gaps = np.zeros_like(gaps)
    if None in shape:
        fitted[absent] = 0
        return Values(converted.values, fitted), gaps
    return Values(_with_placeholders(converted.values, absent, shape)), gaps


def _refuse_gaps(
    batch: Batch, name: str, field: Field, missing: str, gaps: np.ndarray, shapeless: np.ndarray
) -> None:
    """Under `"nan"` a missing float is NaN and missing text is empty, if it has a shape to fill."""
    reason = 'the value is missing. Fill it in, or pass missing="drop"'
    # An image without a label is no empty cell.
    has_gaps = field.dtype in FLOATS or (field.dtype == "string" and not batch.files)
    if missing == "nan" and not has_gaps:
        reason = f'the value is missing, and {field.name!r} holds no NaN. Pass missing="drop"'
    batch.refuse(shapeless if has_gaps else gaps, f"{reason}.", name)
    if missing == "error":
        empty = ", which makes it empty text" * (field.dtype == "string")
        batch.refuse(gaps, f'{reason} or "nan"{empty}.', name)


def _as_lists(batch: Batch, name: str, field: Field, shape: Shape) -> pa.Array:
    column = cells.as_meant(batch, name, field)
    if all(size == 1 for size in shape) or is_list(column):
        return column
    if not is_text(column) or field.dtype == "string":
        # Each value is a list of one, so that a gap is the same whatever its column holds.
        present = np.append(0, np.cumsum(to_mask(column.is_valid())))
        return pa.LargeListArray.from_arrays(present, column.drop_null(), mask=column.is_null())
    reason = "the value is a path. Give its column the type image or mask in the site's dictionary."
    batch.refuse(matches(column, IMAGE_NAME), reason, name)
    lists, unclear = shapes.split_lists(column)
    batch.refuse(unclear, "its commas may be decimal. Write a list as [1, 2.5] or as 1 2.5.", name)
    return lists


def _with_placeholders(values: np.ndarray, absent: np.ndarray, shape: Shape) -> np.ndarray:
    present = values.reshape(-1, *(size or 1 for size in shape))
    if not absent.any():
        return present
    filler = {"f": np.nan, "O": b""}.get(values.dtype.kind, 0)
    data = np.full((len(absent), *present.shape[1:]), filler, values.dtype)
    data[~absent] = present
    return data


class DatasetMaker:
    """Makes the datasets of one request. Graphs are traced once, not once for each client.

    Args:
        read: Yields a client's examples a batch at a time. A streamed dataset calls it on every
            pass, for as long as this object lives.
    """

    def __init__(
        self, fields: Sequence[Field], read: Callable[[str], Iterator[list[Values]]]
    ) -> None:
        self._fields, self._read = fields, read
        self._batch_spec = tuple(map(_batch_spec, fields))

    def in_memory(self, examples: Sequence[Values]) -> tf.Tensor:
        arrays = zip(tf.nest.flatten(_arrays(examples)), tf.nest.flatten(self._batch_spec))
        tensors = [_tensorflow.to_tensor(array, spec.dtype) for array, spec in arrays]
        dataset = self._slice(*tensors)
        if all(field.size for field in self._fields):
            remember_columns(dataset, tensors, sum(values.nbytes for values in examples))
        return dataset

    def streamed(self, client_id: str) -> tf.Tensor:
        return self._stream(tf.constant(client_id))

    @functools.cached_property
    def _slice(self) -> _Traced:
        return _Traced(self._slices, self._batch_spec)

    @functools.cached_property
    def _stream(self) -> _Traced:
        def generate(client_id: np.ndarray) -> Iterator[tuple[Any, ...]]:
            yield from map(_arrays, self._read(np.asarray(client_id, object).item().decode()))

        def stream(client_id: tf.Tensor) -> tf.data.Dataset:
            batches = tf.data.Dataset.from_generator(
                generate, output_signature=self._batch_spec, args=[client_id]
            )
            return batches.flat_map(self._slices)

        # TensorFlow keeps a generator only while the Python function that wraps it lives.
        return _Traced(stream, [tf.TensorSpec([], tf.string)])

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


class _Traced:
    """Makes a dataset's variant tensor from flat arguments, on the calling thread.

    Outside a function, TensorFlow builds a dataset op's kernel anew in every call. And a function
    that is called as usual waits for its pool, all of whose threads may be asking for data.
    """

    def __init__(self, make: Callable[..., tf.data.Dataset], signature: Sequence[Any]) -> None:
        def make_variant(*arguments: Any) -> tf.Tensor:
            return tf.data.experimental.to_variant(make(*arguments))

        function = tf.function(make_variant, autograph=False)
        self._function = function.get_concrete_function(*signature)
        self._call = calling_thread.OpCall(self._function.function_def)
        weakref.finalize(self, self._call.release).atexit = False

    def __call__(self, *tensors: tf.Tensor) -> tf.Tensor:
        attrs = (*self._call.attrs, "executor_type", calling_thread.SINGLE_THREADED)
        manager = _tensorflow.CancellationManager()
        with tf.device("/cpu:0"), self._call.running():
            return _tensorflow.execute(calling_thread.OP, 1, [*tensors], attrs, manager)[0]


def _batch_spec(field: Field) -> Any:
    if field.size:
        return tf.TensorSpec([None, *field.shape], field.dtype)
    return tf.TensorSpec([None], field.dtype), tf.TensorSpec([None, len(field.shape)], tf.int64)


def _arrays(examples: Sequence[Values]) -> tuple[Any, ...]:
    return tuple(v.data if v.shapes is None else (v.data, v.shapes) for v in examples)
