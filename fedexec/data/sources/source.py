"""What every layout of a site's data offers."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch
from fedexec.data.faults import Fault
from fedexec.data.request import Field
from fedexec.errors import UnknownClientError


@dataclass(frozen=True)
class Catalogue:
    """A site's clients, sorted. `version` changes when they do.

    `size_of` estimates a client's amount of data, in any one unit, if the layout shows it.
    """

    ids: Sequence[str]
    version: str
    size_of: Callable[[str], int] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, ids: Iterable[str], size_of: Callable[[str], int] | None = None) -> Catalogue:
        ordered = sorted(ids)
        return cls(ordered, hashlib.sha256(repr(ordered).encode()).hexdigest()[:32], size_of)


Fields = Sequence[Field] | None
Translate = Callable[[Batch], Batch]
# From the fields that are asked for to the stored ones, and the step that makes those of these.
View = Callable[[Fields], contextlib.AbstractContextManager[tuple[Fields, Translate]]]


@dataclass(frozen=True)
class Place:
    """The folder from which a table's paths start, and the one that they may not leave."""

    folder: Path
    root: Path


@dataclass(frozen=True)
class Table:
    """One split of one client, or its metadata, as it was when it was looked up.

    Attributes:
        file: Its name in errors, relative to the site's data.
        stored: Yields the rows with at least the columns that some fields need, or with all for
            `None`. The fields only save work: they change nothing in the rows.
        is_current: Whether it is unchanged. Where that cannot be known there is no such function,
            and nothing is cached.
        watched: The number of paths that `is_current` remembers.
        view: What a dictionary or `--person` makes of the stored rows.
    """

    file: str | None
    stored: Callable[[Fields], Iterator[Batch]]
    is_current: Callable[[], bool] | None
    watched: int = 1
    view: View = lambda fields: contextlib.nullcontext((fields, lambda batch: batch))
    place: Place | None = None

    def read(self, fields: Fields, broken: list[Fault] | None = None) -> Iterator[Batch]:
        """The rows as studies see them. With no fields, they are only to be counted.

        A row whose images cannot be read is an error, unless there is a list for those.
        """
        with self.view(fields) as (stored_fields, translate):
            for batch in self.stored(stored_fields or None):
                if batch.doubt is not None:
                    raise dataclasses.replace(batch.doubt, file=batch.doubt.file or batch.part)
                if batch.broken is None:
                    yield translate(batch)
                elif broken is None:
                    raise batch.broken
                else:
                    broken.append(batch.broken)

    def require(self, column: str) -> None:
        """Raises `NoSuchColumn` unless it stores one of that name."""
        for batch in itertools.islice(self.stored([Field.any(column)]), 1):
            batch.column(column)


def has_changed(table: Table) -> bool:
    return table.is_current is not None and not table.is_current()


class Source(abc.ABC):
    """Safe to use from many threads. Methods raise `Fault`, `OSError` or `UnknownClientError`."""

    @abc.abstractmethod
    def catalogue(self) -> Catalogue:
        """The clients now; or the last known ones, while the data cannot be listed."""

    @abc.abstractmethod
    def table(self, client_id: str, split: str) -> Table: ...

    def splits(self, client_id: str) -> Sequence[str]:
        return ["train"]

    def metadata(self, client_id: str) -> Table | None:
        return None


@contextlib.contextmanager
def in_turn(lock: threading.Lock) -> Iterator[None]:
    """Holds a lock. While another call is reading under it, this one must still be able to stop."""
    while not lock.acquire(timeout=0.1):
        cancellation.current().check()
    try:
        yield
    finally:
        lock.release()


def unknown_client(client_id: str) -> UnknownClientError:
    return UnknownClientError(
        f"The site has no client {client_id!r}. Check the ID against federation.client_ids.",
        client_id=client_id,
    )


def require_train(split: str) -> None:
    if split.casefold() != "train":
        raise Fault(
            f"it has no split {split!r}, only 'train'. Pass `holdout` to cut a test set from it."
        )
