"""One table that is a folder of parts, as Spark, Dask and Arrow write them."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from fedexec.data.batches import Batch, name_key, with_late_columns
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, quote
from fedexec.data.readers import formats
from fedexec.data.readers.formats import as_text, is_stray, require_inside
from fedexec.data.request import Field, columns_of

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_REFUSED = {
    "_temporary": "its writer has not finished. Wait for it, or remove _temporary.",
    **dict.fromkeys(
        ["_delta_log", ".hoodie"],
        "it is a Delta or Hudi table, whose parts include deleted rows. Export it as Parquet.",
    ),
}


class PartsFolder:
    """Lists the folder when it is made. A folder in it, called `name=value`, adds a column.

    Attributes:
        paths: Every folder and part in it.
    """

    def __init__(self, folder: Path, root: Path, options: DataOptions) -> None:
        self._root, self._options = root, options
        self._name = as_text(os.path.relpath(folder, root))
        self.paths: list[str] = []
        self._parts: list[tuple[Path, dict[str, str | None]]] = []
        self._walk(folder, {})
        readers = {formats.reader_for(path) for path, _ in self._parts}
        if len(readers) > 1:
            raise Fault("its parts are in several formats. Keep those of one.")
        self.reader = readers.pop() if readers else formats.DELIMITED

    def _walk(self, folder: Path, values: dict[str, str | None]) -> None:
        self.paths.append(str(folder))
        for name in sorted(os.listdir(folder), key=_by_number):
            path = folder / name
            if name in _REFUSED:
                raise Fault(_REFUSED[name])
            if is_stray(name) or name == "metadata.json" or (name[0] == "_" and "=" not in name):
                continue
            require_inside(path, self._root, self._name)
            if not path.is_dir():
                if not formats.is_known(name):
                    formats.reader_for(path, formats.DELIMITED)  # Names a format that it knows.
                    raise Fault(
                        "it holds a file that is neither an image nor a table that fedexec reads. "
                        "Remove that, or save the parts as Parquet.",
                        detail=f"It is {quote(name)}.",
                    )
                self.paths.append(str(path))
                self._parts.append((path, values))
                continue
            key, equals, value = (urllib.parse.unquote(as_text(s)) for s in name.partition("="))
            if not equals or key in values:
                raise Fault(
                    "it holds no images, and a folder in it is not a partition called name=value. "
                    "Put the examples in one table, or its parts side by side.",
                    detail=f"The folder is {quote(name)}.",
                )
            self._walk(path, {**values, key: None if value == _NO_VALUE else value})

    def read(self, fields: Sequence[Field] | None) -> Iterator[Batch]:
        if self.reader in formats.KEYED:
            return with_late_columns(self._read, fields)
        return self._read(fields)

    def _read(self, fields: Sequence[Field] | None) -> Iterator[Batch]:
        first = None
        for path, values in self._parts:
            if path.is_file() and not path.stat().st_size and self.reader == formats.DELIMITED:
                continue  # Spark writes an empty part without even a header.
            # A partition's value is data, and stays at the site.
            file = f"{self._name}/{'*/' * len(values)}{as_text(path.name)}".removeprefix("./")
            read = functools.partial(formats.read_stored, path, self.reader, self._options)
            try:
                for batch in read(_without(fields, values)):
                    for name, value in values.items():
                        cells = pa.repeat(pa.scalar(value, pa.string()), len(batch.rows))
                        batch = batch.with_columns([name], cells)
                    first = first or batch.keys
                    if batch.keys != first and self.reader not in formats.KEYED:
                        raise Fault("its columns differ from the first part's. Make them alike.")
                    yield dataclasses.replace(batch, part=file)
            except Fault as fault:
                fault.file = file
                raise


def _without(fields: Sequence[Field] | None, values: dict[str, str | None]) -> list[Field] | None:
    """What is left to ask of a part. With nothing left it is read whole, to count its rows."""
    given = set(map(name_key, values))
    return [Field.any(name) for name in columns_of(fields) if name_key(name) not in given] or None


def _by_number(name: str) -> list[str | int]:
    """Puts part.2 before part.10."""
    return [int(s) if n % 2 else s for n, s in enumerate(re.split(r"([0-9]+)", name))]
