"""A folder with one entry for each client."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, located
from fedexec.data.readers import formats
from fedexec.data.readers.json_records import read_metadata
from fedexec.data.snapshots import Snapshot
from fedexec.data.sources.entries import as_text, is_table, list_entries, require_inside
from fedexec.data.sources.sizes import stored_bytes
from fedexec.data.sources.source import Catalogue, Table, has_changed, require_train, unknown_client
from fedexec.data.sources.stored import file_table, folder_table


@dataclass(frozen=True)
class _Listing:
    snapshot: Snapshot
    entries: dict[str, tuple[str, ...]]
    catalogue: Catalogue


class Folder:
    """IDs and splits are looked up among the entries that exist, and never joined to a path."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        self._root = root
        self._options = options
        self._lock = threading.Lock()
        self._listing = self._list()

    def catalogue(self) -> Catalogue:
        return self._current().catalogue

    def splits(self, client_id: str) -> Sequence[str]:
        entry = self._data_entry(self._names(client_id))
        if not entry.is_dir() or is_table(entry):
            return ["train"]
        return sorted({name.casefold() for name in list_entries(entry)} - {"metadata"})

    def table(self, client_id: str, split: str) -> Table:
        names = self._names(client_id)
        path = entry = self._data_entry(names)
        with located(client_id, self._relative(entry)):
            named = entry.is_dir() and split.casefold() != "metadata"
            if inner := self._inside(entry, split) if named else []:
                path = self._only(inner)
            elif not entry.is_dir() or is_table(entry):
                require_train(split)
            else:
                raise Fault(
                    f"it has no split {split!r}. Add a file or a folder with that name, or pass "
                    "`holdout` to cut a test set from 'train'.",
                    detail=f"Its splits are {self.splits(client_id)}.",
                )
        name = self._relative(path)
        with located(client_id, name):
            self._require_inside(path)
            around = self._watch(client_id, names, Snapshot([] if path == entry else [entry]))
            if path.is_dir():
                table = folder_table(path, name, self._root, self._options)
            else:
                table = file_table(path, name, self._options)
        return dataclasses.replace(table, is_current=lambda: around() and not has_changed(table))

    def metadata(self, client_id: str) -> Table | None:
        names = self._names(client_id)
        paths = [self._root / name for name in names]
        folders = [path for path in paths if path.is_dir()]
        paths += [path for folder in folders for path in self._inside(folder, "metadata")]
        files = list(filter(_is_json, paths))
        if not files:
            return None
        path = self._only(files)
        self._require_inside(path)
        is_current = self._watch(client_id, names, Snapshot([*folders, path]))
        read = functools.partial(read_metadata, path, self._options)
        return Table(self._relative(path), read, is_current)

    def _watch(
        self, client_id: str, names: tuple[str, ...], snapshot: Snapshot
    ) -> Callable[[], bool]:
        return lambda: snapshot.is_current() and self._current().entries.get(client_id) == names

    def _names(self, client_id: str) -> tuple[str, ...]:
        try:
            return self._current().entries[client_id]
        except KeyError:
            raise unknown_client(client_id) from None

    def _data_entry(self, names: tuple[str, ...]) -> Path:
        paths = [self._root / name for name in names]
        # JSON is metadata when there is something for it to be beside.
        data = [path for path in paths if not _is_json(path)] or paths
        # A workbook's own notes, or an archive beside its contents, do not compete with data.
        known = [path for path in data if path.is_dir() or formats.is_known(path.name)]
        entry = self._only(known or data)
        self._require_inside(entry)
        return entry

    def _inside(self, folder: Path, stem: str) -> list[Path]:
        self._require_inside(folder)
        entries = list_entries(folder).items()
        wanted = stem.casefold()
        return [
            folder / name for key, names in entries if key.casefold() == wanted for name in names
        ]

    def _require_inside(self, path: Path) -> None:
        require_inside(path, self._root, self._relative(path))

    def _only(self, paths: list[Path]) -> Path:
        if len(paths) > 1:
            names = " and ".join(sorted(repr(self._relative(path)) for path in paths))
            raise Fault(f"{names} could each be meant. Keep one of them.")
        return paths[0]

    def _relative(self, path: Path) -> str:
        return as_text(str(path.relative_to(self._root)))

    def _current(self) -> _Listing:
        if not self._listing.snapshot.is_current():
            # A disk that has gone away must not look like a site without clients.
            with self._lock, contextlib.suppress(OSError):
                if not self._listing.snapshot.is_current():
                    self._listing = self._list()
        return self._listing

    def _list(self) -> _Listing:
        snapshot = Snapshot([self._root])
        entries = list_entries(self._root)
        root = self._root
        catalogue = Catalogue.of(entries, lambda client_id: stored_bytes(root, entries[client_id]))
        return _Listing(snapshot, entries, catalogue)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()
