"""Clients that are files: a folder with one entry for each, or a single file that is one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedexec.data.consistent_read import Snapshot
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, located
from fedexec.data.images.folder import ImageFolder, holds_columns
from fedexec.data.readers import formats
from fedexec.data.readers.formats import as_text, is_stray, is_table, list_entries, require_inside
from fedexec.data.readers.json_records import read_metadata
from fedexec.data.readers.parts import PartsFolder
from fedexec.data.settled import with_signs
from fedexec.data.sources.source import (
    Catalogue,
    Place,
    Source,
    Table,
    has_changed,
    require_train,
    unknown_client,
)

# A guess is not worth a walk through a million images.
_MOST_FILES = 10_000
_SPLITS = ("train", "test")


@dataclass(frozen=True)
class _Listing:
    snapshot: Snapshot
    entries: dict[str, tuple[str, ...]]
    catalogue: Catalogue
    names_images: bool


class Folder(Source):
    """IDs and splits are looked up among the entries that exist, and never joined to a path.

    Args:
        names_images: Whether the tables name images now. Those are then neither clients nor splits.
    """

    def __init__(self, root: Path, options: DataOptions, names_images: Callable[[], bool]) -> None:
        self._root, self._options, self._names_images = root, options, names_images
        self._lock = threading.Lock()
        self._listing = self._list()

    def catalogue(self) -> Catalogue:
        return self._current().catalogue

    def splits(self, client_id: str) -> Sequence[str]:
        entry = self._data_entry(self._names(client_id))
        if not entry.is_dir() or self._is_one_split(entry):
            return ["train"]
        entries = _without_images(entry) if self._names_images() else list_entries(entry)
        return sorted({name.casefold() for name in entries} - {"metadata"})

    def _is_one_split(self, folder: Path) -> bool:
        has_no_tables = not self._options.dictionary
        return is_table(folder) or (has_no_tables and holds_columns(folder, self._options))

    def table(self, client_id: str, split: str) -> Table:
        names = self._names(client_id)
        path = entry = self._data_entry(names)
        with located(client_id, self._relative(entry)):
            inner = []
            if not entry.is_dir() or self._is_one_split(entry):
                require_train(split)
            elif inner := self._split_entries(entry, split):
                path = self._only(inner)
            else:
                raise Fault(
                    f"it has no split {split!r}. Add a file or a folder with that name, or pass "
                    "`holdout` to cut a test set from 'train'.",
                    detail=f"Its splits are {self.splits(client_id)}.",
                )
        name = self._relative(path)
        with located(client_id, name):
            if inner:
                self._require_inside(path)
            around = self._watch(client_id, names, Snapshot([entry] if inner else []))
            if path.is_dir():
                table = _folder_table(path, name, self._root, self._options)
            else:
                table = _file_table(path, name, self._options)
        return dataclasses.replace(
            table,
            is_current=lambda: around() and not has_changed(table),
            place=Place(path.parent, self._root),
        )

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
        known = [path for path in data if formats.is_known(path.name) or path.is_dir()]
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

    def _split_entries(self, folder: Path, split: str) -> list[Path]:
        paths = [] if split.casefold() == "metadata" else self._inside(folder, split)
        return list(filter(_has_a_table, paths)) if self._names_images() else paths

    def _require_inside(self, path: Path) -> None:
        require_inside(path, self._root, self._relative(path))

    def _only(self, paths: list[Path]) -> Path:
        if len(paths) > 1:
            names = " and ".join(sorted(repr(self._relative(path)) for path in paths))
            raise Fault(f"{names} could each be meant. Keep one of them.")
        return paths[0]

    def _relative(self, path: Path) -> str:
        return as_text(str(path).removeprefix(os.path.join(self._root, "")))

    def _current(self) -> _Listing:
        if not self._is_listed():
            # A disk that has gone away must not look like a site without clients.
            with self._lock, contextlib.suppress(OSError):
                if not self._is_listed():
                    self._listing = self._list()
        return self._listing

    def _is_listed(self) -> bool:
        listing = self._listing
        return listing.snapshot.is_current() and listing.names_images == self._names_images()

    def _list(self) -> _Listing:
        root, names_images = self._root, self._names_images()
        # A folder of images becomes a client when it gets a table.
        folders = [path for path in root.iterdir() if path.is_dir()] if names_images else []
        snapshot = Snapshot([root, *(folder for folder in folders if not _has_a_table(folder))])
        entries = _without_images(root) if names_images else list_entries(root)
        catalogue = Catalogue.of(entries, lambda client_id: _stored_bytes(root, entries[client_id]))
        return _Listing(snapshot, entries, catalogue, names_images)


def _without_images(folder: Path) -> dict[str, tuple[str, ...]]:
    """The entries that are tables or hold one. The others may be called after patients."""
    entries = {}
    for stem, names in list_entries(folder).items():
        kept = tuple(name for name in names if _has_a_table(folder / name))
        # JSON beside an image is about that image.
        if kept == names or not all(_is_json(folder / name) for name in kept):
            entries[stem] = kept
    return entries


def _has_a_table(path: Path) -> bool:
    if not path.is_dir():
        return formats.is_known(path.name)
    with contextlib.suppress(OSError):
        splits = [p for p in path.iterdir() if p.name.partition(".")[0].casefold() in _SPLITS]
        return is_table(path) or any(map(_has_a_table, splits)) or _holds_parts(path)
    return False


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


class SingleFile(Source):
    def __init__(
        self, path: Path, options: DataOptions, name: str | None, root: Path | None
    ) -> None:
        self._path, self._options, self._root = path, options, root
        self._stem = formats.split_extension(path.name)[0]
        self._catalogue = Catalogue.of([name or as_text(self._stem)])

    def catalogue(self) -> Catalogue:
        return self._catalogue

    def table(self, client_id: str, split: str) -> Table:
        self._require_known(client_id)
        with located(client_id, as_text(self._path.name)):
            require_train(split)
            return data_table(self._path, self._options, self._root)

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


def data_table(path: Path, options: DataOptions, root: Path | None = None) -> Table:
    """The table that `--data` itself is, or one inside it, which is then the `root`.

    A file is CSV unless its extension says otherwise.
    """
    name = as_text(path.name)
    if root is not None:
        require_inside(path, root, name)
    if path.is_dir():
        table = _folder_table(path.resolve(), name, path.resolve(), options)
    else:
        table = _file_table(path, name, options, formats.DELIMITED)
    beside = path.parent.resolve()
    return dataclasses.replace(table, place=Place(beside, root or beside))


def _file_table(path: Path, name: str, options: DataOptions, default: str | None = None) -> Table:
    read = functools.partial(formats.read, path, formats.reader_for(path, default), options)
    snapshot = Snapshot([path, *formats.catalogs(path)])
    return Table(name, with_signs(read, (snapshot.version, options)), snapshot.is_current)


def _folder_table(path: Path, name: str, root: Path, options: DataOptions) -> Table:
    kind = PartsFolder if _holds_parts(path) else ImageFolder
    if kind is ImageFolder and options.dictionary:
        raise Fault(
            "it is no table, and a site with a dictionary serves only tables. Name the images in "
            "a table's column of the type image, or serve them from a worker without --dictionary."
        )
    folder = kind(path, root, options)
    snapshot = Snapshot(folder.paths)
    if kind(path, root, options).paths != folder.paths:
        return Table(name, folder.read, lambda: False)
    read = with_signs(folder.read, (snapshot.version, options))
    return Table(name, read, snapshot.is_current, len(snapshot))


def _holds_parts(path: Path) -> bool:
    """Whether it has tables and no images, beside which a table would be an annotation."""
    found = False
    for parent, folders, names in os.walk(path):
        if "_delta_log" in folders or "_temporary" in folders:
            return True
        folders[:] = [name for name in folders if not is_stray(name)]
        files = [name for name in names if not is_stray(name)]
        images = (formats.is_image(n) or formats.is_dicom(os.path.join(parent, n)) for n in files)
        if any(images) or any(_is_label_link(parent, n) for n in folders):
            return False
        found = found or any(formats.is_known(n) or n.startswith("part-") for n in files)
    return found


def _is_label_link(parent: str, name: str) -> bool:
    return "=" not in name and os.path.islink(os.path.join(parent, name))


def _stored_bytes(root: os.PathLike, names: Iterable[str]) -> int:
    """The size of some files and folders. What cannot be seen counts as empty."""
    total = 0
    for name in names:
        for file in itertools.islice(_files(os.path.join(root, name)), _MOST_FILES):
            with contextlib.suppress(OSError):
                total += os.stat(file).st_size
    return total


def _files(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for parent, folders, names in os.walk(path):
        folders.sort()
        yield from (os.path.join(parent, name) for name in sorted(names))
