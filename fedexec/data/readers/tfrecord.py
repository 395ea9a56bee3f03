"""TFRecord files of `tf.train.Example`, in which each feature is a column of lists."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexec._tff import tf
from fedexec.data.batches import Batch, rows_per_batch, with_late_columns
from fedexec.data.faults import Fault, reading
from fedexec.data.options import DataOptions
from fedexec.data.readers.tensors import from_tensor, iterate
from fedexec.data.request import Field

_DTYPES = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("a TFRecord file of tf.train.Example"):
        yield from with_late_columns(lambda: _batches(path), fields)


def _batches(path: Path) -> Iterator[Batch]:
    rows_before = 0
    for records in _records(path):
        # Protocol buffers merge when they are joined, so one parse names every feature.
        merged = tf.train.Example.FromString(b"".join(records.numpy()))
        if not merged.features.feature:
            raise Fault("its records have no features. Write each as a tf.train.Example.")
        columns = {
            name: _column(records, name, feature.WhichOneof("kind"))
            for name, feature in sorted(merged.features.feature.items())
        }
        yield Batch.following(rows_before, pa.table(columns))
        rows_before += len(records)


def _records(path: Path) -> Iterator[tf.Tensor]:
    with open(path, "rb") as file:  # TensorFlow would not say why it cannot open it.
        if not file.read(1):
            return
    # Names do not show the compression, and a wrong guess fails the first record's checksum.
    for compression in ("", "GZIP", "ZLIB"):
        records = tf.data.TFRecordDataset(tf.constant(os.fsencode(path)), compression)
        try:
            first = next(iterate(records), None)
        except tf.errors.DataLossError:
            if compression == "ZLIB":
                raise
            continue
        if first is not None:
            yield from iterate(records.batch(rows_per_batch(len(first.numpy()))))
        return


def _column(records: tf.Tensor, name: str, likely_kind: str | None) -> pa.Array:
    for kind in sorted(_DTYPES, key=lambda kind: kind != likely_kind):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return _parse(records, name, _DTYPES[kind])
    raise Fault("its kind differs from record to record. Write one kind of list.", column=name)


def _parse(records: tf.Tensor, name: str, dtype: Any) -> pa.Array:
    lists = tf.io.parse_example(records, {name: tf.io.RaggedFeature(dtype)})[name]
    # A record has no scalars, only lists of one.
    single = (np.diff(lists.row_splits.numpy()) == 1).all()
    return from_tensor(lists.values if single else lists)
