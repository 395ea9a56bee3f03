"""Which reader a file's name calls for."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedexec.data.batches import Batch
from fedexec.data.faults import Fault
from fedexec.data.options import DataOptions
from fedexec.data.request import Field

# A reader is a module of this package with a function `read(path, options, fields)`. It is
# imported when first needed, since some load TensorFlow or an extra.
DELIMITED = "delimited"
GRIDS = (DELIMITED, "excel")

_COMPRESSIBLE = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat"], DELIMITED),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json_records"),
    **dict.fromkeys([".tfrecord", ".tfrecords", ".tfrec"], "tfrecord"),
}
_READERS = {
    **_COMPRESSIBLE,
    **{f"{extension}.gz": reader for extension, reader in _COMPRESSIBLE.items()},
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "excel"),
    ".npz": "npz",
}


class UnknownFormat(Fault):
    """The file may be sound, but no reader knows its format."""


def split_extension(name: str) -> tuple[str, str]:
    """Returns a file's name less its extension, and the extension in lower case."""
    dot = name.rfind(".")
    if name[dot:].lower() == ".gz" and name.rfind(".", 0, dot) > 0:
        dot = name.rfind(".", 0, dot)
    return (name[:dot], name[dot:].lower()) if dot > 0 else (name, "")


def is_known(name: str) -> bool:
    return split_extension(name)[1] in _READERS


def reader_for(path: Path, default: str | None = None) -> str:
    reader = _READERS.get(split_extension(path.name)[1], default)
    if reader is None:
        raise UnknownFormat(
            "fedexec does not read this format. Save it as .csv, .tsv, .xlsx, .parquet, .jsonl, "
            ".npz or .tfrecord, or open it with your own TensorFlow ops."
        )
    return reader


def read(
    path: Path, reader: str, options: DataOptions, fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """Yields a file's rows, with at least the columns that `fields` need."""
    if path.exists() and not path.is_file():  # Opening a pipe would block for ever.
        raise Fault("it is not a regular file. Put the data itself there.")
    return importlib.import_module(f"{__package__}.{reader}").read(path, options, fields)
