"""Reads data that someone may be writing, and never takes half of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from fedexec.data.faults import Fault, located
from fedexec.data.sources.source import Table, has_changed

T = TypeVar("T")

_ATTEMPTS = 3
_CHANGING = (
    "it changed while it was being read. Try again; to update a file safely, write it under a "
    "name that starts with a dot and then rename it."
)


def read_steadily(
    client_id: str | None, find: Callable[[], Table], load: Callable[[Table], T]
) -> T:
    """Loads a table again if it changed meanwhile. Raises `DataError` if it keeps changing."""
    for _ in range(_ATTEMPTS):
        with located(client_id):
            table = find()
        with located(client_id, table.file):
            try:
                result = load(table)
            except (Fault, OSError):
                if not has_changed(table):  # Otherwise the fault may be only that of half a file.
                    raise
            else:
                if not has_changed(table):
                    return result
    raise Fault(_CHANGING).to_error(client_id, table.file)


def while_unchanged(table: Table, parts: Iterable[T]) -> Iterator[T]:
    """Passes on parts that cannot be taken back, and raises a `Fault` if the table changes."""
    # Looking at every image of a folder after each part would take longer than reading them.
    interval = 1 + table.watched // 1000
    try:
        for number, part in enumerate(parts):
            if number % interval == 0 and has_changed(table):
                break
            yield part
    except (Fault, OSError):
        if not has_changed(table):
            raise
    if has_changed(table):
        raise Fault(_CHANGING)
