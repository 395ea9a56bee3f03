"""Takes rows out of `tf.data`, for the sources that come through it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from fedexec._tff import tf
from fedexec.data.batches import from_numpy, rows_per_batch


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
