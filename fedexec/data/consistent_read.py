"""Reads data that someone may be writing: tells whether it has changed, and never takes half."""

from __future__ import annotations

import fcntl
import hashlib
import os
import signal
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from fedexec.data.faults import Fault, located
from fedexec.data.sources.source import Table, has_changed

T = TypeVar("T")

_ATTEMPTS = 3
_CHANGING = (
    "it changed while it was being read. Try again; to update a file safely, write it under a "
    "name that starts with a dot and then rename it."
)
# Two writes within one tick of the file system's clock leave the same time stamp.
_TICK_SECONDS = 0.03
_COARSE_TICK_SECONDS = 2.0
# A program that keeps a file open is taken to have finished once it has been silent for this long.
_PAUSE_SECONDS = 2.0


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


class _Stamp(NamedTuple):
    is_file: bool
    inode: int
    size: int
    modified: int
    changed: int

    @property
    def age(self) -> float:
        return (time.time_ns() - self.changed) / 1e9


class Snapshot:
    """The state of some files and folders. Take it before reading them.

    Taking it blocks until the clock has ticked since the latest change, which is usually no time
    at all. From then on, every change shows. It also waits a little for a file that is being
    written, and is never current if that goes on.
    """

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self._stamps = {str(path): _stamp(str(path)) for path in paths}
        self._unfinished = not self._wait_for_writers()
        stamps = filter(None, self._stamps.values())
        if (latest := max(stamps, key=lambda stamp: stamp.changed, default=None)) is not None:
            tick = _TICK_SECONDS if latest.changed % 10**9 else _COARSE_TICK_SECONDS
            if (age := latest.age) < tick:
                time.sleep(min(tick, tick - age))  # A file server's clock may be ahead of ours.

    def __len__(self) -> int:
        return len(self._stamps)

    @property
    def version(self) -> bytes:
        return hashlib.sha256(ascii(self._stamps).encode()).digest()

    def is_current(self) -> bool:
        return not self._unfinished and all(
            _stamp(path) == stamp for path, stamp in self._stamps.items()
        )

    def _wait_for_writers(self) -> bool:
        deadline = time.monotonic() + _PAUSE_SECONDS
        for path in self._stamps:
            while _is_being_written(path, self._stamps[path]):
                if time.monotonic() > deadline:
                    return False
                time.sleep(_TICK_SECONDS)
                self._stamps[path] = _stamp(path)
        return True


def _stamp(path: str) -> _Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return _Stamp(is_file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _is_being_written(path: str, stamp: _Stamp | None) -> bool:
    """Linux denies a lease on a file that is open for writing. It tells only the file's owner."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    if stamp is None or not stamp.is_file or not -_TICK_SECONDS < stamp.age < _PAUSE_SECONDS:
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            # A writer that comes during the lease signals us, by default with a fatal signal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
