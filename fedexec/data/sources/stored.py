"""Opens what lies at one path as a table: a file, a folder of parts, or a folder of images."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault
from fedexec.data.readers import formats
from fedexec.data.readers.images import ImageFolder
from fedexec.data.readers.parts import PartsFolder
from fedexec.data.snapshots import Snapshot
from fedexec.data.sources.entries import as_text, is_stray
from fedexec.data.sources.source import Table


def data_table(path: Path, options: DataOptions) -> Table:
    """The table that `--data` itself is. A file is CSV unless its extension says otherwise."""
    name = as_text(path.name)
    if path.is_dir():
        return folder_table(path.resolve(), name, path.resolve(), options)
    return file_table(path, name, options, formats.DELIMITED)


def file_table(path: Path, name: str, options: DataOptions, default: str | None = None) -> Table:
    read = functools.partial(formats.read, path, formats.reader_for(path, default), options)
    return Table(name, read, Snapshot([path, *formats.catalogs(path)]).is_current)


def folder_table(path: Path, name: str, root: Path, options: DataOptions) -> Table:
    kind = PartsFolder if _holds_parts(path) else ImageFolder
    if kind is ImageFolder and options.dictionary is not None:
        raise Fault(
            "it is no table, and a site with a dictionary serves only tables. Serve images from a "
            "worker without --dictionary."
        )
    folder = kind(path, root, options)
    snapshot = Snapshot(folder.paths)
    if kind(path, root, options).paths != folder.paths:
        return Table(name, folder.read, lambda: False)
    return Table(name, folder.read, snapshot.is_current, len(snapshot))


def _holds_parts(path: Path) -> bool:
    """Whether it has tables and no images, beside which a table would be an annotation."""
    found = False
    for parent, folders, names in os.walk(path):
        if "_delta_log" in folders or "_temporary" in folders:
            return True
        folders[:] = [name for name in folders if not is_stray(name)]
        files = [name for name in names if not is_stray(name)]
        if any(map(formats.is_image, files)) or any(_is_label_link(parent, n) for n in folders):
            return False
        found = found or any(formats.is_known(n) or n.startswith("part-") for n in files)
    return found


def _is_label_link(parent: str, name: str) -> bool:
    return "=" not in name and os.path.islink(os.path.join(parent, name))
