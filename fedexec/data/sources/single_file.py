"""One file that is one client."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from fedexec.data.data_options import DataOptions
from fedexec.data.faults import located
from fedexec.data.readers import formats
from fedexec.data.readers.json_records import read_metadata
from fedexec.data.snapshots import Snapshot
from fedexec.data.sources.entries import as_text, require_inside
from fedexec.data.sources.source import Catalogue, Table, require_train, unknown_client
from fedexec.data.sources.stored import data_table


class SingleFile:
    def __init__(self, path: Path, options: DataOptions, name: str | None) -> None:
        self._path = path
        self._options = options
        self._stem = formats.split_extension(path.name)[0]
        self._catalogue = Catalogue.of([name or as_text(self._stem)])

    def catalogue(self) -> Catalogue:
        return self._catalogue

    def splits(self, client_id: str) -> Sequence[str]:
        return ["train"]

    def table(self, client_id: str, split: str) -> Table:
        self._require_known(client_id)
        with located(client_id, as_text(self._path.name)):
            require_train(split)
            return data_table(self._path, self._options)

    def metadata(self, client_id: str) -> Table | None:
        self._require_known(client_id)
        path = self._path.with_name(f"{self._stem}.json")
        if path == self._path or not path.is_file():
            return None
        require_inside(path, path.parent.resolve(), as_text(path.name))
        read = functools.partial(read_metadata, path, self._options)
        return Table(as_text(path.name), read, Snapshot([path]).is_current)

    def _require_known(self, client_id: str) -> None:
        if client_id not in self._catalogue.ids:
            raise unknown_client(client_id)
