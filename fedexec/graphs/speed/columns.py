"""Remembers the tensors whose rows are a dataset's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf


class Columns(NamedTuple):
    """If the elements are batches of the rows, the last of the `tensors` is their size."""

    tensors: Sequence[tf.Tensor]
    dtypes: list[int]
    nbytes: float
    are_batched: bool = False


_UNKNOWN = Columns((), [], math.inf)


def remember_columns(
    dataset: tf.Tensor, tensors: Sequence[tf.Tensor], nbytes: int, batch_size: Any = None
) -> None:
    """`dataset` is the variant tensor of their `from_tensor_slices`, or of its `batch`."""
    dtypes, are_batched = [t.dtype.as_datatype_enum for t in tensors], batch_size is not None
    tensors = [*tensors, *[batch_size] * are_batched]
    dataset.fedexec_columns = Columns(tensors, dtypes, nbytes, are_batched)


def columns_of(dataset: tf.Tensor) -> Columns:
    """There are none, unless this very object was given to `remember_columns`."""
    return getattr(dataset, "fedexec_columns", _UNKNOWN)
