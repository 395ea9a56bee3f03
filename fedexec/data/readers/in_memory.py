"""Rows that are in memory or come through `tf.data`: what a loader returns, and parsed records."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedexec._tff import tf
from fedexec.data.batches import Batch, Header, from_numpy, from_objects, in_pieces, rows_per_batch
from fedexec.data.faults import Fault
from fedexec.data.request import KERAS_NAMES, Field


def read(examples: Any, fields: Sequence[Field] | None) -> Iterator[Batch]:
    if not isinstance(examples, (tf.data.Dataset, pd.DataFrame, Mapping, tuple, np.ndarray)):
        raise Fault(
            f"the site's loader returned a {type(examples).__name__}. Return a mapping or a tuple "
            "of arrays, a data frame or a tf.data.Dataset."
        )
    rows_before = 0
    for part in in_batches(examples) if isinstance(examples, tf.data.Dataset) else [examples]:
        table = _to_table(part, fields)
        yield from in_pieces(table, rows_before)
        rows_before += table.num_rows


def _to_table(part: Any, fields: Sequence[Field] | None) -> pa.Table:
    leaves = list(_leaves(part, ()))
    # A spec's fields go by their own names at any depth, so columns do where that is clear.
    uses = collections.Counter(path[-1] for path, _ in leaves)
    names = [path[-1] if uses[path[-1]] == 1 else ".".join(path) for path, _ in leaves]
    wanted = Header(names).select(fields)
    kept = set(wanted)
    columns = {n: _to_column(n, values) for n, (_, values) in zip(names, leaves) if n in kept}
    for name, column in columns.items():
        if len(column) != len(columns[wanted[0]]):
            raise Fault(
                f"it has {len(column)} rows, but {wanted[0]!r} has {len(columns[wanted[0]])}. "
                "Give each array one row for each example.",
                column=name,
            )
    return pa.table(columns)


def _leaves(part: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(part, Mapping) or (isinstance(part, pd.DataFrame) and not path):
        children = list(part.items())
    elif isinstance(part, tuple):
        names = getattr(part, "_fields", [*KERAS_NAMES, *range(len(KERAS_NAMES), len(part))])
        children = list(zip(names, part))
    elif isinstance(part, np.ndarray) and part.dtype.names:
        children = [(name, part[name]) for name in part.dtype.names]
    else:
        yield path or KERAS_NAMES[:1], part
        return
    for name, child in children:
        yield from _leaves(child, (*path, str(name)))


def _to_column(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, (tf.Tensor, tf.RaggedTensor)):
        return from_tensor(values)
    if isinstance(values, list):
        return from_objects(values)
    if isinstance(values, pd.Series) and values.dtype != object:
        return pa.array(values, from_pandas=True)
    if np.ma.isMaskedArray(values):
        values = np.array(values.tolist(), object)
    array = np.asarray(values)
    if not array.ndim:
        raise Fault("it is one value, not one for each example.", column=name)
    return from_numpy(array)


def iterate(dataset: tf.data.Dataset) -> Iterator[Any]:
    options = tf.data.Options()
    # The graph that waits for these rows may hold every thread of the shared pool.
    options.threading.private_threadpool_size = 1
    options.autotune.enabled = False
    return iter(dataset.with_options(options))


def in_batches(examples: tf.data.Dataset) -> Iterator[Any]:
    """Yields the examples' structure, with an Arrow column in the place of each tensor."""
    first = next(iterate(examples), None)
    if first is None:
        return
    leaves = tf.nest.flatten(first)
    specs = tf.nest.flatten(examples.element_spec)
    if any(spec.shape.rank is None for spec in specs):
        examples = examples.map(lambda *parts: _with_ranks_of(first, parts))
    size = rows_per_batch(sum(from_tensor(leaf[tf.newaxis]).nbytes for leaf in leaves))
    uniform = all(spec.shape.is_fully_defined() for spec in specs)
    for batch in iterate(examples.batch(size) if uniform else examples.ragged_batch(size)):
        yield tf.nest.map_structure(from_tensor, batch)


def _with_ranks_of(model: Any, example: Any) -> Any:
    pairs = zip(tf.nest.flatten(example), tf.nest.flatten(model))
    leaves = [tf.ensure_shape(leaf, [None] * known.shape.rank) for leaf, known in pairs]
    return tf.nest.pack_sequence_as(model, leaves)


def from_tensor(tensor: Any) -> pa.Array:
    """One row for each index of the first axis."""
    if isinstance(tensor, tf.RaggedTensor):
        starts = tensor.row_splits.numpy().astype("int64")
        return pa.LargeListArray.from_arrays(starts, from_tensor(tensor.values))
    return from_numpy(tensor.numpy())
