"""TFRecord files of `tf.train.Example`, in which each feature is a column of lists."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.data.batches import BATCH_BYTES, Batch, Style, name_key, rows_per_batch, wanted_keys
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.readers.in_memory import from_tensor, iterate
from fedexec.data.request import Field
from fedexec.limits import Limits

_DTYPES = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}
_SEQUENCES = "Its records are SequenceExamples, of which only the context is read."


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    with reading("a TFRecord file of tf.train.Example"):
        yield from _batches(path, options.limits(), wanted_keys(fields))


def _batches(path: Path, limits: Limits, wanted: set[str] | None) -> Iterator[Batch]:
    compression = _compression(path)
    longest = _longest_record(path, compression, limits)
    if longest is None:
        return
    rows_before = 0
    dataset = tf.data.TFRecordDataset(tf.constant(os.fsencode(path)), compression)
    dataset = dataset.batch(rows_per_batch(longest))
    # A feature that a record lacks must not depend on which others share its batch.
    kinds, words = {}, ""
    for records in iterate(dataset):
        # Protocol buffers merge when they are joined, so one parse names every feature.
        merged = tf.train.SequenceExample.FromString(b"".join(records.numpy()))
        kinds.update({name: f.WhichOneof("kind") for name, f in merged.context.feature.items()})
        words = _SEQUENCES if merged.feature_lists.feature_list else words
    if not kinds:
        raise Fault("its records have no features. Write each as a tf.train.Example.")
    for records in iterate(dataset):
        columns = {
            name: _column(records, name, kind)
            for name, kind in sorted(kinds.items())
            if wanted is None or name_key(name) in wanted
        }
        rows = rows_before + 1 + np.arange(len(records))
        yield Batch(pa.table(columns), rows, Style(words, words, declares_types=True))
        rows_before += len(records)


def _compression(path: Path) -> str:
    """Names do not show it. A plain file starts with a length, and the checksum of that."""
    with open(path, "rb") as file:
        head = file.read(12)
    if head[8:] == _checksum(head[:8]):
        return ""
    return "GZIP" if head.startswith(b"\x1f\x8b") else "ZLIB" if head else ""


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord does it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _longest_record(path: Path, compression: str, limits: Limits) -> int | None:
    """Walks the file first: TensorFlow takes records of any size, and may overlook a cut."""
    longest = None
    # Arrow's gzip takes zlib's format too.
    with open(path, "rb") as stored:
        file = pa.input_stream(stored, "gzip" if compression else None, BATCH_BYTES)
        while head := file.read(8):
            cancellation.current().check()
            length = int.from_bytes(head, "little")
            if length < 2**40:  # Anything longer is damage.
                check_limit(limits, "row_bytes", length, "the size of a record")
            if length >= 2**40 or len(file.read(length + 8)) < length + 8:
                raise EOFError("The last record is not whole.")
            longest = max(longest or 0, length)
    return longest


def _column(records: tf.Tensor, name: str, likely_kind: str | None) -> pa.Array:
    for kind in sorted(_DTYPES, key=lambda kind: kind != likely_kind):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            lists = tf.io.parse_example(records, {name: tf.io.RaggedFeature(_DTYPES[kind])})[name]
            # A record has no scalars, only lists of one.
            single = (np.diff(lists.row_splits.numpy()) == 1).all()
            return from_tensor(lists.values if single else lists)
    raise Fault("its kind differs from record to record. Write one kind of list.", column=name)
