"""The images that a table names, in the columns that its dictionary calls `image` or `mask`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from fedexec.data.batches import Batch, name_key
from fedexec.data.consistent_read import Snapshot
from fedexec.data.convert import levels
from fedexec.data.convert.spelling import to_text
from fedexec.data.dictionary import Column
from fedexec.data.faults import Fault
from fedexec.data.images.rows import ImageRows, Stored, series_files
from fedexec.data.readers.formats import is_inside
from fedexec.data.request import Field
from fedexec.data.sources.source import Fields, Place, Table
from fedexec.limits import Limits


def with_images(table: Table, columns: Sequence[Column], limits: Limits) -> Table:
    """Puts each image in the place of its path, for a field of numbers or for all of the table."""
    if (place := table.place) is None:
        raise Fault("a loader's rows lie in no folder, so they cannot name images. Return arrays.")

    def read(fields: Fields) -> Iterator[Batch]:
        asked = {name_key(f.columns[0]) for f in fields or () if f.dtype != "string"}
        wanted = [c for c in columns if fields is None or name_key(c.source) in asked]
        if not wanted:
            yield from table.stored(fields)
            return
        rows = ImageRows([column.source for column in wanted], fields, place.root, limits)
        keys = {name_key(column.source) for column in wanted}
        for batch in table.stored(fields and [Field.any(field.columns[0]) for field in fields]):
            paths = zip(*(_paths(batch, column, place) for column in wanted))
            images = (
                {c.source: Stored(path, c.type) for c, path in zip(wanted, row) if path}
                for row in paths
            )
            names = batch.table.column_names
            others = batch.table.select([n for n, s in enumerate(names) if name_key(s) not in keys])
            yield from rows.added(dataclasses.replace(batch, table=others), images)

    snapshot = Snapshot(path for column in columns for path in _files(table, column, place))
    unchanged = table.is_current  # A cache keeps this, and must not keep the rows with it.
    return dataclasses.replace(
        table,
        stored=read,
        is_current=lambda: (unchanged is None or unchanged()) and snapshot.is_current(),
        watched=table.watched + len(snapshot),
    )


def _paths(batch: Batch, column: Column, place: Place) -> list[str | None]:
    with batch.about(column.source):
        cells = to_text(batch.single_values(column.source).column(column.source))
    keys, rows = levels.distinct(cells)
    gaps = np.array([levels.is_marker(key) or key in column.missing for key in keys], bool)[rows]
    return [None if gap else _as_path(cell, place) for cell, gap in zip(cells.to_pylist(), gaps)]


def _as_path(cell: str, place: Place) -> str:
    """Windows writes backslashes. No name has a NUL, and each is UTF-8 whatever the locale."""
    name = cell.strip().replace("\\", "/").replace("\0", "\ufffd")
    # macOS writes an accent as a character of its own, which looks the same in a listing.
    names = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    paths = [os.path.join(place.folder, os.fsdecode(form.encode())) for form in names]
    return next(filter(os.path.lexists, paths), paths[0])


def _files(table: Table, column: Column, place: Place) -> Iterator[str]:
    """All that a column's images are read from. What is wrong is reported when they are."""
    with contextlib.suppress(Fault):
        for batch in table.stored([Field.any(column.source)]):
            for path in filter(None, _paths(batch, column, place)):
                yield path
                if os.path.isdir(path) and is_inside(path, place.root):
                    with contextlib.suppress(OSError):
                        yield from series_files(path)
