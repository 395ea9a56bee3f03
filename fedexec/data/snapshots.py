"""Tells whether files have changed since they were read."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

# Two writes within one tick of the file system's clock leave the same time stamp.
_TICK_SECONDS = 0.03
_COARSE_TICK_SECONDS = 2.0


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


class Snapshot:
    """The state of some files and folders. Take it before reading them.

    Taking it blocks until the clock has ticked since the latest change, which is usually no time
    at all. From then on, every change shows.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._stamps = [(name, _stamp(name)) for name in map(os.fspath, paths)]
        latest = max((stamp.changed for _, stamp in self._stamps if stamp), default=0)
        tick = _TICK_SECONDS if latest % 10**9 else _COARSE_TICK_SECONDS
        age = (time.time_ns() - latest) / 1e9
        if age < tick:
            time.sleep(min(tick, tick - age))  # A file server's clock may be ahead of ours.

    def __len__(self) -> int:
        return len(self._stamps)

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self._stamps)


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
