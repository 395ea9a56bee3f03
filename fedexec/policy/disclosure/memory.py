"""Remembers which rows were behind each figure that a researcher has had.

A set of rows is kept as a sketch of a fixed size. Each person falls into one of its buckets by the
site's secret key, and a bucket holds the sum of its rows' hashes. So two sets differ by at least as
many people as their sketches have buckets that differ, and the sketches of two parts add up to that
of the whole. Stored sketches rest on these hashes, so none of them may change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from fedexec.cache import Cache
from fedexec.errors import PolicyError, facts
from fedexec.limits import Limits
from fedexec.site_stats.distinct import mixed


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)

VERSION = 1
BUCKETS = 256
_WAIT_SECONDS = 120
_TABLES = (
    "CREATE TABLE secret (key BLOB NOT NULL)",
    "CREATE TABLE sketches (researcher TEXT, kind INTEGER, rows INTEGER, buckets BLOB,"
    " most INTEGER)",
    "CREATE TABLE questions (researcher TEXT, digest BLOB, horizon INTEGER,"
    " PRIMARY KEY (researcher, digest))",
)


@dataclasses.dataclass(frozen=True, order=True)
class Sketch:
    """Only those of one `kind` are compared. Nobody has more than `most` of its `rows`."""

    kind: int
    rows: int
    buckets: bytes
    most: int = dataclasses.field(compare=False)


class Sketches:
    """Some sketches, in the order in which they came."""

    def __init__(self, sketches: Iterable[Sketch] = ()) -> None:
        self.all: list[Sketch] = []
        self._set: set[Sketch] = set()
        self._sizes = np.empty((0, 3), np.int64)
        self.add(sketches)

    def __contains__(self, sketch: Sketch) -> bool:
        return sketch in self._set

    def add(self, sketches: Iterable[Sketch]) -> None:
        new = [sketch for sketch in dict.fromkeys(sketches) if sketch not in self._set]
        self.all += new
        self._set.update(new)
        sizes = np.array([(s.kind, s.rows, s.most) for s in new], np.int64).reshape(-1, 3)
        self._sizes = np.concatenate([self._sizes, sizes])

    def near(self, sketch: Sketch, least: int) -> list[Sketch]:
        """The others that may be fewer than `least` people away."""
        kinds, rows, most = self._sizes.T
        reach = (least - 1) * np.maximum(most, sketch.most)
        alike = (kinds == sketch.kind) & (np.abs(rows - sketch.rows) <= reach)
        others = [self.all[place] for place in np.flatnonzero(alike)]
        buckets = np.frombuffer(b"".join(other.buckets for other in others), "<u2")
        differing = (buckets.reshape(-1, BUCKETS) != np.frombuffer(sketch.buckets, "<u2")).sum(1)
        close = differing < min(least, BUCKETS // 2)
        return [other for other, is_close in zip(others, close) if is_close and other != sketch]

    def latest(self, kind: int) -> Sketch | None:
        places = np.flatnonzero(self._sizes[:, 0] == kind)
        return self.all[places[-1]] if len(places) else None


class Secret:
    """The site's key. Nothing that it gives can be foreseen without it."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def number(self, purpose: object) -> int:
        return int.from_bytes(hashlib.sha256(self._key + repr(purpose).encode()).digest()[:7])

    def hashes(self, purpose: object, numbers: np.ndarray) -> np.ndarray:
        return mixed(mixed(numbers) ^ np.uint64(self.number(purpose)))

    def entries(self, people: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Two rows: the bucket of each person, and what the row of each ID adds to it."""
        hashes = self.hashes("row", ids).astype(np.uint16) | 1  # Odd, so that no row adds nothing.
        return np.array([self.hashes("bucket", people) % np.uint64(BUCKETS), hashes], np.uint16)


class Memory(Generic[T]):
    """A file under `--state-dir`, which processes may share. Or else it ends with the worker."""

    def __init__(self, state_dir: str | None, limits: Limits) -> None:
        self._path = None if state_dir is None else Path(state_dir).absolute() / "answers.sqlite"
        self._limits, self._lock = limits, threading.Lock()
        self._decided: Cache[T] = Cache(limits.data_cache_bytes // 4)
        self._unsaved = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._unsaved.close)

    def answer(
        self, researcher: str | None, digest: bytes, decide: Callable[[Secret, Sketches], T]
    ) -> T:
        """Returns what `decide` does, once the sketches that it has added are on disk.

        A question that comes again is shown only what was known the first time, and so is decided
        in the same way.

        Raises:
            PolicyError: If the file cannot be used, or is full.
        """
        who = json.dumps(researcher)
        with self._transaction() as store:
            secret = Secret(store.execute("SELECT key FROM secret").fetchone()[0])
            query = "SELECT horizon FROM questions WHERE researcher = ? AND digest = ?"
            (horizon,) = store.execute(query, [who, digest]).fetchone() or [None]
            key = secret.number([who, digest])
            if horizon is not None and (decided := self._decided.get((key, horizon))):
                return decided

            query = "SELECT * FROM sketches WHERE researcher = ? ORDER BY rowid"
            stored = [Sketch(*row) for _, *row in store.execute(query, [who])]
            if horizon is not None:
                decided = decide(secret, known := Sketches(stored[:horizon]))
                if set(stored).issuperset(known.all):  # Another version may decide otherwise.
                    return self._decided.put((key, horizon), decided, decided.nbytes)

            decided = decide(secret, known := Sketches(stored))
            query = "SELECT count(*) + 1 FROM questions WHERE researcher = ?"
            count = len(known.all) + store.execute(query, [who]).fetchone()[0]
            what = "The number of groups that the site would have to remember for this researcher"
            self._limits.check("remembered_groups", count, what)
            new = [(who, *vars(sketch).values()) for sketch in known.all[len(stored) :]]
            store.executemany("INSERT INTO sketches VALUES (?, ?, ?, ?, ?)", new)
            store.execute("REPLACE INTO questions VALUES (?, ?, ?)", [who, digest, len(stored)])
        return self._decided.put((key, len(stored)), decided, decided.nbytes)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._opened() as store, store:
                store.execute("BEGIN IMMEDIATE")
                if (version := store.execute("PRAGMA user_version").fetchone()[0]) == 0:
                    for table in _TABLES:
                        store.execute(table)
                    store.execute("INSERT INTO secret VALUES (?)", [secrets.token_bytes(32)])
                    store.execute(f"PRAGMA user_version = {VERSION}")
                elif version != VERSION:
                    raise sqlite3.DatabaseError(f"its version is {version}, and not {VERSION}")
                yield store
        except (OSError, sqlite3.Error) as cause:
            error = PolicyError(
                "The site cannot use its record of earlier answers, so it gives no statistic. Its "
                "operator must restore that.",
                _detail=f"Cannot use {self._path}: {cause}.",
            )
            facts(error).rule = "min_people"
            raise error from None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """A file is opened each time, since its operator may have restored it."""
        if self._path is None:
            yield self._unsaved
            return
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        with contextlib.closing(sqlite3.connect(self._path, timeout=_WAIT_SECONDS)) as store:
            yield store
