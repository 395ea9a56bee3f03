"""Turns batches of rows into the examples that a request describes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fedexec.data import cells, shapes
from fedexec.data.batches import Batch, is_text
from fedexec.data.faults import Fault, quote
from fedexec.data.request import FLOATS, Field, Request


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
    rows_before = 0
    for batch in batches:
        count = len(batch.rows)
        keep = np.ones(count, bool)
        fields = []
        for field in request.fields:
            values, missing = _read_field(batch, field, request.missing)
            fields.append(values)
            keep &= ~missing
        if request.holdout is not None:
            draws = _draws(request.seed, client_id, np.arange(rows_before, rows_before + count))
            keep &= (draws < request.holdout) == (request.split == "test")
        rows_before += count
        yield fields if keep.all() else [values.keep(keep) for values in fields]


def _draws(seed: int, client_id: str, rows: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each row. It is SplitMix64, which no NumPy release can change."""
    key = hashlib.sha256(f"{seed}/{client_id}".encode()).digest()
    bits = np.frombuffer(key, "<u8")[0] + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> 31)) >> 11) / 2.0**53


def _read_field(batch: Batch, field: Field, missing: str) -> tuple[Values, np.ndarray]:
    """Returns a field's values, and a mask of the rows to drop."""
    if len(field.columns) == 1:
        return _Column(batch, field.columns[0]).read(field, field.shape, missing)
    parts = [_Column(batch, name).read(field, (), missing) for name in field.columns]
    data = np.stack([values.data for values, _ in parts], axis=1)
    dropped = np.logical_or.reduce([rows for _, rows in parts])
    if field.size is None:
        return Values(data.reshape(-1), np.full([len(data), 1], len(parts))), dropped
    return Values(data.reshape(len(data), *(size or 1 for size in field.shape))), dropped


class _Column:
    """One column of a batch, which knows how to say where a fault is."""

    def __init__(self, batch: Batch, name: str) -> None:
        self._batch = batch
        self._name = name
        self._cells = batch.column(name)

    def read(
        self, field: Field, shape: tuple[int | None, ...], missing: str
    ) -> tuple[Values, np.ndarray]:
        nested = shapes.unnest(self._as_lists(field, shape))
        self._refuse(nested.uneven, shapes.UNEVEN)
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
        try:
            converted = cells.convert(nested.values, field, self._batch.decimal_mark)
        except Fault as fault:
            fault.column = self._name
            raise
        for reason, refused in converted.refused.items():
            self._refuse(nested.rows_with(refused), reason)

        gaps = absent | nested.rows_with(converted.missing)
        if missing == "error":
            self._refuse(gaps, 'the value is missing. Fill it in, or pass missing="drop" or "nan".')
        elif missing == "nan":
            reason = f'the value is missing, and {field.name!r} holds no NaN. Pass missing="drop".'
            if field.dtype not in FLOATS:
                self._refuse(gaps, reason)
            elif None in shape:
                self._refuse(absent, reason)
            gaps = np.zeros_like(gaps)
        if None in shape:
            fitted[absent] = 0
            return Values(converted.values, fitted), gaps
        return Values(_with_placeholders(converted.values, absent, shape)), gaps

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
        if rows.any():
            index = int(rows.argmax())
            raise Fault(
                reason,
                row=int(self._batch.rows[index]),
                column=self._name,
                detail=f"The cell holds {quote(self._cells[index].as_py())}.",
                file=self._batch.files[index] if self._batch.files else None,
            )


def _with_placeholders(
    values: np.ndarray, absent: np.ndarray, shape: tuple[int | None, ...]
) -> np.ndarray:
    present = values.reshape(-1, *(size or 1 for size in shape))
    if not absent.any():
        return present
    filler = np.nan if values.dtype.kind == "f" else 0
    data = np.full((len(absent), *present.shape[1:]), filler, values.dtype)
    data[~absent] = present
    return data
