"""Turns batches of rows into the examples that a request describes, and those into datasets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from absl import logging

from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.data import holdout
from fedexec.data.batches import Batch, is_text, to_mask
from fedexec.data.convert import cells, levels, shapes
from fedexec.data.convert.spelling import GARBLED, garbled
from fedexec.data.faults import Fault
from fedexec.data.request import FLOATS, Field, Request
from fedexec.graphs.speed.columns import dataset_of_rows

_EMPTY_TEXT = 'the text is missing, and is read as empty. missing="drop" leaves out such rows.'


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
        text = (
            sum(map(len, self.data.flat)) + 16 * self.data.size if self.data.dtype == object else 0
        )
        return self.data.nbytes + text + (0 if self.shapes is None else 3 * self.shapes.nbytes)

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
    batches: Iterable[Batch], request: Request, client_id: str
) -> Iterator[list[Values]]:
    """Yields, for each batch, the values of each field. Raises a `Fault` at a bad cell."""
    return (fields for fields, _ in with_people(batches, request, client_id))


def with_people(
    batches: Iterable[Batch], request: Request, client_id: str
) -> Iterator[tuple[list[Values], np.ndarray]]:
    """The same, each beside the person of every example."""
    rows_before, sides = 0, holdout.Holdout(request, client_id)
    warned: set[str] = set()

    def warn(fault: Fault) -> None:
        if fault.reason not in warned:
            warned.add(fault.reason)
            logging.warning("%s", fault.to_note(client_id, None))

    for batch in batches:
        count = len(batch.rows)
        keep = np.ones(count, bool)
        fields = []
        for field in request.fields:
            values, missing = _read_field(batch, field, request.missing)
            fields.append(values)
            keep &= ~missing
        keep &= sides.keeps(batch, rows_before)
        people = holdout.people_of(batch, client_id, rows_before)[keep]
        rows_before += count
        for note in (*batch.notes, *_doubtful_cells(batch, request, fields, keep)):
            warn(note)
        yield fields if keep.all() else [values.keep(keep) for values in fields], people
    sides.finish()


def _doubtful_cells(
    batch: Batch, request: Request, fields: Sequence[Values], keep: np.ndarray
) -> Iterator[Fault]:
    """The first cell of each field that is passed on, though it is unlikely to be meant."""
    for field, values in zip(request.fields, fields):
        if field.dtype in FLOATS:
            reason, marked = cells.INFINITE, np.isinf(values.data).reshape(-1)
        elif field.dtype == "string" and request.missing == "error":
            reason, marked = _EMPTY_TEXT, (values.data == b"").reshape(-1)
        else:
            continue
        if not marked.any():
            continue
        sizes = values.shapes.prod(axis=1) if values.shapes is not None else field.size or 1
        owners = np.repeat(np.arange(len(keep)), sizes)
        if len(places := np.flatnonzero(marked & keep[owners])):
            name = field.columns[places[0] % len(field.columns)]
            yield batch.fault_at(owners[places[0]], reason, name)


def _read_field(batch: Batch, field: Field, missing: str) -> tuple[Values, np.ndarray]:
    """Returns a field's values, and a mask of the rows to drop."""
    if len(field.columns) == 1:
        return _Column(batch, field.columns[0]).read(field, field.shape, missing)
    data, dropped = _read_together(batch, field, missing) or _read_apart(batch, field, missing)
    if field.size is None:
        return Values(data.reshape(-1), np.full([len(data), 1], len(field.columns))), dropped
    return Values(data.reshape(len(data), *(size or 1 for size in field.shape))), dropped


def _read_together(
    batch: Batch, field: Field, missing: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Converts many columns as one. It gives `None` where one of them needs its own reading."""
    if field.classes or batch.files or batch.decimal_mark != ".":
        return None
    if field.dtype in ("string", "bool") and any(map(batch.labels, field.columns)):
        return None
    columns = [batch.column(name) for name in field.columns]
    if any(column.type != columns[0].type or pa.types.is_nested(column.type) for column in columns):
        return None
    joined = pa.concat_arrays(columns)
    # What a comma means is settled for each column by itself.
    if is_text(joined) and to_mask(pc.match_substring(joined, ",")).any():
        return None
    rows = np.tile(batch.rows, len(columns))
    one = dataclasses.replace(batch, table=pa.table({"": joined}), rows=rows)
    with contextlib.suppress(Fault):
        values, gaps = _Column(one, "").read(field, (), missing)
        shape = (len(columns), len(batch.rows))
        return np.ascontiguousarray(values.data.reshape(shape).T), gaps.reshape(shape).any(axis=0)
    return None


def _read_apart(batch: Batch, field: Field, missing: str) -> tuple[np.ndarray, np.ndarray]:
    parts = [_Column(batch, name).read(field, (), missing) for name in field.columns]
    data = np.stack([values.data for values, _ in parts], axis=1)
    return data, np.logical_or.reduce([rows for _, rows in parts])


class _Column:
    """One column of a batch, which knows how to say where a fault is."""

    def __init__(self, batch: Batch, name: str) -> None:
        self._batch = batch
        self._name = name
        self._cells = batch.column(name)

    def read(
        self, field: Field, shape: tuple[int | None, ...], missing: str
    ) -> tuple[Values, np.ndarray]:
        cancellation.current().check()
        if words := field.dtype == "string" or field.classes:
            self._cells = levels.labelled(self._batch, self._name, field.classes)
        elif field.dtype == "bool":
            self._cells = levels.for_booleans(self._batch, self._name)
        nested = shapes.unnest(self._as_lists(field, shape))
        self._refuse(nested.uneven, shapes.UNEVEN)
        if words and self._batch.garbled and is_text(nested.values):
            self._refuse(nested.rows_with(garbled(self._batch, nested.values)), GARBLED)
        fitted, misfit = shapes.fit(nested.shapes, shape)
        # A tf.train.Example has no null, only an empty list.
        absent = nested.absent | (misfit & (nested.sizes == 0))
        if (misfit := misfit & ~absent).any():
            stored = nested.shapes[misfit.argmax()].tolist()
            self._refuse(
                misfit,
                f"the value has the shape {stored}, but field {field.name!r} needs {list(shape)}. "
                "Change the spec, with None for a size that varies.",
            )
        with self._batch.about(self._name):
            converted = cells.convert(
                nested.values, field, self._batch.decimal_mark, self._batch.alone
            )
        for reason, refused in converted.refused.items():
            self._refuse(nested.rows_with(refused), reason)

        gaps = absent | nested.rows_with(converted.missing)
        if missing != "drop":
            self._refuse_gaps(gaps, absent, field, shape, missing)
            gaps = np.zeros_like(gaps)
        if None in shape:
            fitted[absent] = 0
            return Values(converted.values, fitted), gaps
        return Values(_with_placeholders(converted.values, absent, shape)), gaps

    def _refuse_gaps(
        self,
        gaps: np.ndarray,
        absent: np.ndarray,
        field: Field,
        shape: tuple[int | None, ...],
        missing: str,
    ) -> None:
        """Missing text stays, as empty text, and so does a missing float under `"nan"`."""
        reason = 'the value is missing. Fill it in, or pass missing="drop"'
        if missing == "nan":
            reason = f'the value is missing, and {field.name!r} holds no NaN. Pass missing="drop"'
        # An image without a label is no empty cell.
        is_text_cell = field.dtype == "string" and not self._batch.files
        if not is_text_cell and field.dtype not in FLOATS:
            self._refuse(gaps, f"{reason}.")
        if None in shape or is_text_cell:
            self._refuse(absent, f"{reason}.")
        if missing == "error" and not is_text_cell:
            self._refuse(gaps, f'{reason} or "nan".')

    def _as_lists(self, field: Field, shape: tuple[int | None, ...]) -> pa.Array:
        if all(size == 1 for size in shape):
            return self._cells
        if pa.types.is_null(self._cells.type):
            return pa.nulls(len(self._cells), pa.list_(pa.null()))
        if not is_text(self._cells) or field.dtype == "string":
            return self._cells
        lists, unclear = shapes.split_lists(self._cells)
        self._refuse(unclear, "its commas may be decimal. Write a list as [1, 2.5] or as 1 2.5.")
        return lists

    def _refuse(self, rows: np.ndarray, reason: str) -> None:
        self._batch.refuse(rows, reason, self._name)


def _with_placeholders(
    values: np.ndarray, absent: np.ndarray, shape: tuple[int | None, ...]
) -> np.ndarray:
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
