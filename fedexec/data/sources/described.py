"""A site's data seen through its dictionary, which hides whatever it does not list."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data import holdout
from fedexec.data.batches import Batch, Cells, NoSuchColumn, Style, name_key
from fedexec.data.convert import cells, dates, levels, numerals
from fedexec.data.convert.spelling import to_text
from fedexec.data.data_options import CLIENT, ROW, person_column
from fedexec.data.dictionary import Column, Dictionary, DictionaryFile
from fedexec.data.faults import Fault, Unread
from fedexec.data.images.named import with_images
from fedexec.data.request import Field, columns_of
from fedexec.data.sources.people import hide_column
from fedexec.data.sources.source import Catalogue, Fields, Source, Table, Translate
from fedexec.limits import Limits

# With a dictionary, that is where these are mended.
_REASONS = {
    cells.NOT_A_NUMBER: (
        "the value is not a number. Correct it, or list it under `missing` in the site's "
        "dictionary."
    ),
    cells.NOT_A_BOOLEAN: (
        "the value is not true, false, yes, no, 1 or 0. Correct it, or give the column `levels` "
        'in the site\'s dictionary, such as {"ja": true, "nein": false}.'
    ),
}
_NOT_A_LEVEL = (
    "the value is not one of the column's levels. Correct it, or add it to `levels` or `missing` "
    "in the site's dictionary."
)


class DescribedSource(Source):
    """Its tables and metadata raise `PolicyError` while the dictionary is wrong."""

    def __init__(self, stored: Source, file: DictionaryFile, limits: Limits) -> None:
        self.stored, self.file, self._limits = stored, file, limits

    def catalogue(self) -> Catalogue:
        return self.stored.catalogue()

    def splits(self, client_id: str) -> Sequence[str]:
        return self.stored.splits(client_id)

    def table(self, client_id: str, split: str) -> Table:
        dictionary = self.file.current()
        stored = self.stored.table(client_id, split)
        if dictionary.images:
            stored = with_images(stored, dictionary.images, self._limits)
        unchanged = stored.is_current  # A cache keeps this, and must not keep the rows with it.

        def is_current() -> bool:
            return self.file.still_is(dictionary) and (unchanged is None or unchanged())

        view = functools.partial(_view, stored, dictionary, client_id)
        return dataclasses.replace(stored, view=view, is_current=unchanged and is_current)

    def without_rows(self, client_id: str) -> Table:
        stored = Table(None, lambda fields: iter(()), None)
        view = functools.partial(_view, stored, self.file.current(), client_id)
        return dataclasses.replace(stored, view=view)

    def metadata(self, client_id: str) -> Table | None:
        self.file.current()
        if self.stored.metadata(client_id) is None:
            return None
        raise Unread(
            "the site has a dictionary, so only the columns in it can be read, and no metadata. "
            "Make the value a column."
        )


@contextlib.contextmanager
def _view(
    stored: Table, dictionary: Dictionary, client_id: str, fields: Fields
) -> Iterator[tuple[Fields, Translate]]:
    columns, named = _select(dictionary, fields), _person_in(stored, dictionary)
    person = person_column(named)
    sources = [column.source for column in columns if not column.is_image]
    asked = list(map(Field.any, dict.fromkeys(sources + ([person] if person else []))))
    asked += [field for column in columns if column.is_image for field in _images(column, fields)]

    def described(batch: Batch) -> Batch:
        translated = {}
        for column in columns:
            with batch.about(column.source):
                translated[column.name] = _translate(batch, column)
        people = holdout.people_named(batch, named, client_id)
        style = Style(batch.style.words, declares_types=True)
        return Batch(pa.table(translated), batch.rows, style, part=batch.part, people=people)

    try:
        if fields is None and dictionary.images:
            yield None, described  # Each image as it is stored.
        else:
            yield asked or [Field.any(dictionary.images[0].source)], described
    except Fault as fault:
        _rename(fault, columns, person)
        raise


def _images(column: Column, fields: Fields) -> Iterator[Field]:
    """The fields that ask for an image, under the site's name for its column."""
    for field in fields or ():
        if name_key(column.name) in map(name_key, field.columns):
            if field.dtype == "string" or len(field.columns) > 1:
                raise Fault(
                    "it holds images, whose paths and headers stay at the site. Read it with "
                    "client_dataset, as a field of numbers.",
                    column=column.name,
                )
            yield field.replace(columns=(column.source,))


def _person_in(stored: Table, dictionary: Dictionary) -> str | None:
    """A dictionary's "row" or "client" names a column if there is one, as any other word does."""
    if dictionary.person in (ROW, CLIENT) and "person" in dictionary.model_fields_set:
        with contextlib.suppress(NoSuchColumn):
            stored.require(dictionary.person)
            return dictionary.person.title()
    return dictionary.person


def _select(dictionary: Dictionary, fields: Fields) -> list[Column]:
    known = dictionary.columns
    if fields is None:
        return list(known.values())
    wanted = {name_key(name): name for name in columns_of(fields)}
    for key, name in wanted.items():
        if key not in known:
            names_people = dictionary.person not in (None, ROW)
            hint = " Its holdouts are by person without holdout_by." if names_people else ""
            raise Fault(
                "the site's dictionary has no such column. federation.schema() lists those that "
                f"can be read.{hint}",
                column=name,
            )
    # Where only the rows are to be counted, no image is needed.
    return [known[key] for key in wanted] or [c for c in known.values() if not c.is_image]


def _rename(fault: Fault, columns: Sequence[Column], person: str | None) -> None:
    """The site's own names for its columns stay at the site."""
    if (source := fault.column) is None:
        return
    key = "person" if person and name_key(person) == name_key(source) else "from"
    hide_column(fault, f"the site's dictionary names as `{key}`")
    fault.column = next((c.name for c in columns if name_key(c.source) == name_key(source)), None)


def _translate(batch: Batch, column: Column) -> pa.Array:
    """Missing values are null. Raises a `Fault`, under the site's name for the column."""
    name = column.source
    if column.is_image:
        return batch.column(name)
    batch = batch.single_values(name)
    stored = batch.column(name)
    if column.type == "text":
        stored = levels.labelled(batch, name)
    elif column.codes:
        stored = levels.labelled(batch, name, column.codes)
    elif column.type == "boolean":
        stored = cells.for_booleans(batch, name)
    if column.missing:
        gaps = levels.is_among(batch.column(name), column.missing)
        if batch.labels(name):
            gaps |= levels.is_among(levels.labelled(batch, name), column.missing)
        stored = pc.if_else(gaps, None, stored)
    if column.type == "text":
        return to_text(stored)
    if column.codes:
        positions = levels.positions(stored, list(column.codes))
        batch.refuse(positions == levels.UNKNOWN, _NOT_A_LEVEL, name)
        return pa.array(column.codes.values()).take(pa.array(positions, mask=positions < 0))
    if column.type == "boolean":
        found = batch.accepted(cells.to_booleans(stored, batch, name), name, _REASONS)
        return pa.array(found.values, mask=found.missing)
    if column.type == "date":
        found = batch.accepted(dates.to_days(stored, column.format), name)
        codes = dates.to_days(pa.array(column.missing, pa.string()), column.format).values
        gaps = found.missing | np.isin(np.floor(found.values), codes)
        return dates.to_moments(Cells(found.values, gaps))
    return _numbers(batch, stored, column)


def _numbers(batch: Batch, stored: pa.Array, column: Column) -> pa.Array:
    found = batch.accepted(cells.to_numbers(stored, batch, column.source), column.source, _REASONS)
    values = found.values.astype(np.float64)
    # A code of 0 also stands for 0,00 and 0e0.
    codes = numerals.respell(pa.array(column.missing, pa.string()), "", lambda: ".").floats
    missing = found.missing | np.isin(values, codes)
    return pa.array(values * column.scale + column.offset, mask=missing)
