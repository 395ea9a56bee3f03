"""The files of Stata, SPSS and SAS, whose codes may have labels. They are read whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from fedexec.data.batches import Batch, rows_per_batch
from fedexec.data.data_options import DataOptions
from fedexec.data.readers import apart
from fedexec.data.request import Field


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    table = _parse_apart(path, options, fields)
    step = rows_per_batch(table.nbytes // max(1, table.num_rows), table.num_columns)
    for start in range(0, max(1, table.num_rows), step):
        yield Batch.following(start, table.slice(start, step))


def _parse_apart(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> pa.Table:
    columns = None if fields is None else [name for field in fields for name in field.columns]
    request = [str(path), options.encoding, list(options.limit), columns]
    return pa.ipc.open_stream(apart.parse("labelled_parser.py", "pyreadstat", request)).read_all()
