"""A site's data with the person of each row, where `--person` says who that is."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from fedexec.data import holdout
from fedexec.data.batches import Batch, NoSuchColumn
from fedexec.data.data_options import person_column
from fedexec.data.dictionary import is_person_column
from fedexec.data.faults import Fault, quote
from fedexec.data.request import Field, columns_of
from fedexec.data.sources.source import Catalogue, Fields, Source, Table, Translate


def hide_column(fault: Fault, named_by: str) -> None:
    """Moves its name to the detail, which stays at the site."""
    words = "The file's column is"
    if isinstance(fault, NoSuchColumn):
        words = "The file has no column"
        fault.reason = (
            f"it lacks the column that {named_by}. Correct that; `fedexec data check` at the site "
            "lists the file's columns."
        )
    fault.detail, fault.column = f"{words} {quote(fault.column)}. {fault.detail}".strip(), None


class PeopleSource(Source):
    """Hides the column of people's IDs, as a dictionary would, and no other."""

    def __init__(self, stored: Source, person: str) -> None:
        self.stored, self._person, self._column = stored, person, person_column(person)

    def catalogue(self) -> Catalogue:
        return self.stored.catalogue()

    def splits(self, client_id: str) -> Sequence[str]:
        return self.stored.splits(client_id)

    def table(self, client_id: str, split: str) -> Table:
        stored = self.stored.table(client_id, split)
        return dataclasses.replace(stored, view=functools.partial(self._view, client_id))

    def metadata(self, client_id: str) -> Table | None:
        @contextlib.contextmanager
        def view(fields: Fields) -> Iterator[tuple[Fields, Translate]]:
            self._check(fields)
            yield fields, self._without_ids

        stored = self.stored.metadata(client_id)
        return stored and dataclasses.replace(stored, view=view)

    @contextlib.contextmanager
    def _view(self, client_id: str, fields: Fields) -> Iterator[tuple[Fields, Translate]]:
        self._check(fields)
        if fields is not None and self._column is not None:
            fields = [*fields, Field.any(self._column)]

        def with_people(batch: Batch) -> Batch:
            people = holdout.people_named(batch, self._person, client_id)
            return dataclasses.replace(self._without_ids(batch), people=people)

        try:
            yield fields, with_people
        except Fault as fault:
            if self._is_hidden(fault.column):
                hide_column(fault, "the site names as --person")
            raise

    def _is_hidden(self, name: str | None) -> bool:
        return is_person_column(name, self._person)

    def _check(self, fields: Fields) -> None:
        if name := next(filter(self._is_hidden, columns_of(fields)), None):
            raise Fault(
                "it holds people's IDs, which no study may read. The site's holdouts are by "
                "person without holdout_by.",
                column=name,
            )

    def _without_ids(self, batch: Batch) -> Batch:
        names = batch.table.column_names
        shown = [position for position, name in enumerate(names) if not self._is_hidden(name)]
        return dataclasses.replace(batch, table=batch.table.select(shown))
