"""The files of Stata, SPSS and SAS, whose codes may have labels. They are read whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from fedexec.data.batches import Batch, in_pieces
from fedexec.data.data_options import DataOptions
from fedexec.data.readers import apart
from fedexec.data.request import Field, columns_of


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    return in_pieces(_parse_apart(path, options, fields))


def _parse_apart(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> pa.Table:
    columns = None if fields is None else columns_of(fields)
    request = [str(path), options.encoding, list(options.limit), columns]
    return pa.ipc.open_stream(apart.parse("labelled_parser.py", "pyreadstat", request)).read_all()
