"""What every layout of a site's data offers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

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


@dataclass(frozen=True)
class Table:
    """One split of one client, or its metadata, as it was when it was looked up.

    Attributes:
        file: Its name in errors, relative to the site's data.
        read: Yields the rows with the columns that some fields need, or with all for `None`.
        is_current: Whether it is unchanged. Where that cannot be known there is no such function,
            and nothing is cached.
        watched: The number of paths that `is_current` remembers.
        levels: Those that a dictionary declares for each category, by the key of its name.
        read_with: Like `read`, where a dictionary translates the rows. Its second argument is given
            each stored batch and the function that translates one, and yields what is to be read.
    """

    file: str | None
    read: Callable[[Sequence[Field] | None], Iterator[Batch]]
    is_current: Callable[[], bool] | None
    watched: int = 1
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    read_with: Callable[..., Iterator[Batch]] | None = None


def has_changed(table: Table) -> bool:
    return table.is_current is not None and not table.is_current()


class Source(Protocol):
    """Safe to use from many threads. Methods raise `Fault`, `OSError` or `UnknownClientError`."""

    def catalogue(self) -> Catalogue:
        """The clients now; or the last known ones, while the data cannot be listed."""

    def splits(self, client_id: str) -> Sequence[str]: ...

    def table(self, client_id: str, split: str) -> Table: ...

    def metadata(self, client_id: str) -> Table | None: ...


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
