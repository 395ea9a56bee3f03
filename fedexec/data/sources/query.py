"""A table that is the result of a site's own query.

A database does not say when it has changed. So each round or statistic runs the query once, and
keeps to that result. While the rows stay the same, so does all that was made from them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from absl import logging

from fedexec.cache import Cache
from fedexec.concurrency.threads import start_thread
from fedexec.data.batches import Batch, Header, Style, in_pieces
from fedexec.data.dictionary import Dictionary
from fedexec.data.faults import Fault, afresh
from fedexec.data.readers.sql import CONNECT_SECONDS, Database
from fedexec.data.request import columns_of
from fedexec.data.settled import with_signs
from fedexec.data.sources.client_column import CutFile
from fedexec.data.sources.source import (
    Catalogue,
    Fields,
    Place,
    Source,
    Table,
    in_turn,
    require_train,
    unknown_client,
)
from fedexec.display import printable
from fedexec.errors import DataError, facts
from fedexec.limits import Limits

# Gives the place where the running call keeps its results, or None outside a call.
Pins = Callable[[], dict[Any, Any] | None]

_STYLE = Style(points_are_decimal=True, declares_types=True)
_LISTING_SECONDS = 5
# A coordinator says which steps go on, and must not keep rows that the site has since removed.
_STATISTIC_SECONDS = 3600
_ENTRY_BYTES = 2**10
_NO_CODE = re.compile(r"""(?s)'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""")
_INNERMOST = re.compile(r"\([^()]*\)")


class _Result(NamedTuple):
    """`version` stands for it in caches, which must not keep old rows alive."""

    rows: pa.Table
    whole: Table
    cut: CutFile | None
    version: object


class QuerySource(Source):
    """With a client column, raises `DataError` if the database answers and the query fails.

    Args:
        client_id: That of the only client, if there is no client column.
        place: Where the images are, if its cells name any.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        column: str | None,
        client_id: str,
        place: Place | None,
        limits: Limits,
        cache_bytes: int,
        pins: Pins,
    ) -> None:
        self.database = Database(dictionary.database or "")
        self._name, self._sql = dictionary.table, dictionary.sql or ""
        self._column, self._place, self._pins = column, place, pins
        self._limits, self._cache_bytes = limits, cache_bytes
        self._refresh_seconds = dictionary.refresh_seconds
        self._catalogue = Catalogue.of([client_id] if column is None else [])
        self._lock = threading.Lock()
        self._good: _Result | None = None
        self._of_statistics: Cache[tuple[_Result, float]] = Cache(limits.expanded_bytes)
        # When the query last began, and how that ended.
        self._began = -math.inf
        self._latest: _Result | DataError | None = None
        if column is not None and not self._down_at_first and (cut := self._result().cut):
            cut.checked()

    @functools.cached_property
    def _down_at_first(self) -> DataError | None:
        try:
            self.database.read("SELECT 1", Limits(query_seconds=CONNECT_SECONDS + 1))
        except Fault as fault:
            return self._error(fault)
        return None

    def warn_if_down(self) -> None:
        if error := self._down_at_first:
            logging.warning("%s", printable(str(error)))

    def look_for_clients(self) -> None:
        """Waits only a little: a slow database must not keep a coordinator from the site."""
        if self._column is not None:
            start_thread(self._outcome, {}).join(_LISTING_SECONDS)
        self.require_clients()

    def require_clients(self) -> None:
        """Raises `DataError` until they have been listed once, or a study would go without them."""
        if self._column is None or self._good is not None:
            return
        if isinstance(cause := self._latest or self._down_at_first, DataError):
            error = afresh(cause)
            facts(error).message += " Until it has been read, the site cannot list its clients."
            raise error

    def begin_step(self, researcher: str, goes_on: bool) -> None:
        """A statistic's later steps read the result of its first, whatever others have fetched."""
        pins, kept = self._pins(), self._of_statistics.get(researcher) if goes_on else None
        if pins is not None and kept and time.monotonic() < kept[1]:
            pins.setdefault(self, kept[0])
        elif isinstance(result := self._outcome(pins), _Result):
            until = time.monotonic() + _STATISTIC_SECONDS
            self._of_statistics.put(researcher, (result, until), result.rows.nbytes + _ENTRY_BYTES)

    def catalogue(self) -> Catalogue:
        return self._catalogue

    def table(self, client_id: str, split: str) -> Table:
        if self._column is None and client_id not in self._catalogue.ids:
            raise unknown_client(client_id)
        require_train(split)
        result = self._result(client_id)
        table = result.cut.table(client_id, split) if result.cut else result.whole
        return dataclasses.replace(
            table, is_current=functools.partial(self._is_current, result.version)
        )

    def _is_current(self, version: object) -> bool:
        outcome = self._outcome(self._pins())
        return isinstance(outcome, _Result) and outcome.version is version

    def _result(self, client_id: str | None = None) -> _Result:
        if isinstance(outcome := self._outcome(self._pins()), DataError):
            raise afresh(outcome, client_id)
        return outcome

    def _outcome(self, pins: dict[Any, Any] | None) -> _Result | DataError:
        """A failure counts for the whole call too, or each client would wait for its own."""
        if pins is None:
            return self._good or self._outcome({})
        if self in pins:
            return pins[self]
        asked = time.monotonic()
        with in_turn(self._lock):
            leeway = self._refresh_seconds if isinstance(self._latest, _Result) else 0
            if self not in pins and self._began < asked - leeway:
                self._began, self._latest = time.monotonic(), self._run()
            return pins.setdefault(self, self._latest)

    def _run(self) -> _Result | DataError:
        try:
            rows, old = self.database.read(self._sql, self._limits), self._good
            if old is not None and _are_same(rows, old.rows):
                return old
            # A row's place decides its side of a holdout, so it may not be left to the database.
            rows = rows if _has_order(self._sql) else rows.take(_order(rows))
            read = with_signs(functools.partial(_batches, rows), None)
            whole, cut = Table(None, read, lambda: True, place=self._place), None
            if self._column is not None:
                cut = CutFile(None, lambda: whole, list, self._column, self._cache_bytes)
                self._catalogue = cut.catalogue()
        except Fault as fault:
            return self._error(fault)
        except DataError as error:
            return afresh(error)
        self._good = _Result(rows, whole, cut, object())
        return self._good

    def _error(self, fault: Fault) -> DataError:
        message = f"Cannot read the table {self._name!r}: {fault.reason}"
        return DataError(message, _detail=fault.detail)


def _batches(rows: pa.Table, fields: Fields) -> Iterator[Batch]:
    header = Header(rows.column_names)
    if fields is not None:
        rows = rows.select(sorted(set(map(header.find, columns_of(fields)))))
    return (dataclasses.replace(batch, style=_STYLE) for batch in in_pieces(rows))


def _has_order(sql: str) -> bool:
    """An ORDER BY in brackets, as a window's is, does not order the result."""
    outermost, found = _NO_CODE.sub(" ", sql), 1
    while found:
        outermost, found = _INNERMOST.subn(" ", outermost)
    return re.search(r"(?i)\border\s+by\b", outermost) is not None


def _order(rows: pa.Table) -> pa.Array:
    places = list(map(str, range(rows.num_columns)))  # Two columns may have one name.
    return pc.sort_indices(rows.rename_columns(places), [(name, "ascending") for name in places])


def _are_same(new: pa.Table, old: pa.Table) -> bool:
    """In whichever order, since even ORDER BY may leave some of that open."""
    if (new.schema, new.num_rows) != (old.schema, old.num_rows):
        return False
    if new.equals(old):
        return True
    first, second = _order(new), _order(old)
    return all(a.take(first).equals(b.take(second)) for a, b in zip(new.columns, old.columns))
