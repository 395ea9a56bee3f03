"""A site's tables, and which of them a request means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fedexec.data.data_options import DataOptions
from fedexec.data.dictionary import DictionaryFile
from fedexec.data.request import table_meant
from fedexec.data.sources.choose import data_path, dictionary_files, open_source
from fedexec.data.sources.described import DescribedSource
from fedexec.data.sources.query import Pins, QuerySource
from fedexec.data.sources.source import Catalogue, Source, Table
from fedexec.errors import DataError, UnknownClientError, facts


class SiteTable(NamedTuple):
    """`options` are those by which it is read, without `data` if it is not all of that."""

    source: Source
    options: DataOptions


class Tables:
    """They stay the same while the worker runs, so a call reads those that the guard was told.

    Raises `ArgumentError` for bad options, and `DataError` if the clients cannot be listed.

    Args:
        name: The worker's `--name`.
        known_as: What else it is called. A table without a client column is called after it.

    Attributes:
        each: By name. A site's only table may have the name None.
        queries: By name, the sources of those that are queries, without their dictionaries.
        files: The others' sources, likewise.
        own_bytes: How much of `cache_bytes` they keep for themselves.
    """

    def __init__(
        self,
        options: DataOptions,
        *,
        name: str | None,
        cache_bytes: int,
        known_as: str | None = None,
        pins: Pins = lambda: None,
    ) -> None:
        files: Sequence[DictionaryFile | None] = [*dictionary_files(options)] or [None]
        if any(file and file.first.is_located for file in files):
            path = data_path(options)
            name = name or known_as or (path.stem if path else "site")
        own = [file.options if file else options for file in files]
        cut = sum(each.client_column is not None for each in own)
        self.own_bytes = cache_bytes // 2 if cut else 0
        share = self.own_bytes // max(1, cut)
        self.each: dict[str | None, SiteTable] = {}
        for file, flags in zip(files, own):
            try:
                source = open_source(flags, file, name, share, pins)
            except DataError as error:
                if file and len(files) > 1:
                    facts(error).message += f" That is the table of {file.path}."
                raise
            flags = flags.replace(data=None) if file and file.first.is_located else flags
            self.each[file.first.table if file else None] = SiteTable(source, flags)
        stored = {n: getattr(source, "stored", source) for n, (source, _) in self.each.items()}
        self.queries = {n: each for n, each in stored.items() if isinstance(each, QuerySource)}
        self.files = [each for name, each in stored.items() if name not in self.queries]
        self._united: tuple[list[str], Catalogue] = [], Catalogue.of([])

    def meant(self, name: str | None) -> str | None:
        return table_meant(name, self.each)

    def catalogue(self) -> Catalogue:
        """The clients of all of them."""
        parts = [table.source.catalogue() for table in self.each.values()]
        if len(parts) == 1:
            return parts[0]
        versions, united = [part.version for part in parts], self._united
        if versions != united[0]:
            united = self._united = versions, Catalogue.of({c for part in parts for c in part.ids})
        return united[1]

    def find(self, name: str | None, client_id: str, split: str) -> Table:
        """A client that only the site's other tables have has no rows in this one."""
        source = self.each[self.meant(name)].source
        try:
            return source.table(client_id, split)
        except UnknownClientError:
            if not isinstance(source, DescribedSource) or client_id not in self.catalogue().ids:
                raise
        return source.without_rows(client_id)
