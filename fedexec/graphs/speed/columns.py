"""Remembers the tensors whose rows are a dataset's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedexec._tff import tf


class Columns(NamedTuple):
    """If the elements are batches of the rows, the last of the `tensors` is their size."""

    tensors: Sequence[tf.Tensor]
    dtypes: list[int]
    nbytes: float
    are_batched: bool = False


_UNKNOWN = Columns((), [], math.inf)


def dataset_of_rows(tensors: Sequence[tf.Tensor], nbytes: int) -> tf.Tensor:
    """The variant tensor of `from_tensor_slices`. It shares the columns' memory."""
    shapes = [tensor.shape[1:] for tensor in tensors]
    dataset = tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes)
    dataset.fedexec_columns = Columns(tensors, [t.dtype.as_datatype_enum for t in tensors], nbytes)
    return dataset


def batches_of(rows: tf.Tensor, size: tf.Tensor, drop_remainder: tf.Tensor) -> tf.Tensor:
    tensors, dtypes, nbytes, _ = columns_of(rows)
    dataset = tf.raw_ops.BatchDatasetV2(
        input_dataset=rows,
        batch_size=size,
        drop_remainder=drop_remainder,
        output_types=dtypes,
        output_shapes=[[None, *tensor.shape[1:]] for tensor in tensors],
    )
    dataset.fedexec_columns = Columns([*tensors, size], dtypes, nbytes, are_batched=True)
    return dataset


def columns_of(dataset: tf.Tensor) -> Columns:
    """There are none, unless this very object came from one of the functions above."""
    return getattr(dataset, "fedexec_columns", _UNKNOWN)
