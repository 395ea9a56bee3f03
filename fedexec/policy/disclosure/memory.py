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
import itertools
import json
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
import pandas as pd

from fedexec.cache import Cache
from fedexec.data.holdout import mixed
from fedexec.errors import PolicyError, facts
from fedexec.limits import Limits
from fedexec.site_stats.rows import Rows, count_people


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)

VERSION = 1
BUCKETS = 256
# Above any number that `Secret` gives.
OF_PEOPLE = 2**62
_WAIT_SECONDS = 120
_SKETCH_BYTES = 800
_TABLES = (
    "CREATE TABLE secret (key BLOB NOT NULL)",
    "CREATE TABLE sketches (researcher TEXT, kind INTEGER, rows INTEGER, buckets BLOB,"
    " most INTEGER)",
    "CREATE TABLE questions (researcher TEXT, digest BLOB, horizon INTEGER,"
    " PRIMARY KEY (researcher, digest))",
    "CREATE INDEX by_researcher ON sketches (researcher)",
)


@dataclasses.dataclass(frozen=True)
class Sketch:
    """Of some `rows`, of which nobody has more than `most`.

    Attributes:
        kind: 0 for rows whose values are summed. Below 0 for rows that are only counted, with one
            number for each column: these are compared with each other, and with those of kind 0.
            From `OF_PEOPLE` on there is one for each table, and each person counts as one row:
            these are compared with those of the other tables. Any other kind is compared only
            with itself.
    """

    kind: int
    rows: int
    buckets: bytes
    most: int = dataclasses.field(compare=False)


class Sketches:
    """Some sketches in the order of their coming, after the first `horizon` of `earlier` ones."""

    def __init__(self, earlier: Sketches | None = None, horizon: int = 0) -> None:
        self._earlier, self._horizon = earlier, horizon
        self.own: list[Sketch] = []
        self._places: dict[Sketch, int] = {}
        # For each: its rows, by which these are sorted, its kind, its most and its place.
        self._sorted = np.empty((4, 0), np.int64)
        self._most = 1

    def __contains__(self, sketch: Sketch) -> bool:
        earlier = self._earlier._places if self._earlier else {}
        return sketch in self._places or earlier.get(sketch, self._horizon) < self._horizon

    def add(self, sketches: Iterable[Sketch]) -> None:
        new = [sketch for sketch in dict.fromkeys(sketches) if sketch not in self]
        self._places.update(zip(new, itertools.count(len(self.own))))
        self.own += new
        rows = [(s.rows, s.kind, s.most, self._places[s]) for s in new]
        joined = np.hstack([self._sorted, np.array(rows, np.int64).reshape(-1, 4).T])
        self._sorted = np.ascontiguousarray(joined[:, np.argsort(joined[0], kind="stable")])
        self._most = int(joined[2].max(initial=1))

    def near(self, sketch: Sketch, least: int) -> list[Sketch]:
        """The others that may be fewer than `least` people away."""
        others = self._alike(sketch, least, len(self.own))
        others += self._earlier._alike(sketch, least, self._horizon) if self._earlier else []
        buckets = np.frombuffer(b"".join(other.buckets for other in others), "<u2")
        differing = (buckets.reshape(-1, BUCKETS) != np.frombuffer(sketch.buckets, "<u2")).sum(1)
        close = (differing > 0) & (differing < min(least, BUCKETS // 2))
        is_counted = not differing.all()  # Its count is out already, so only its sums are new.
        return [o for o in itertools.compress(others, close) if o.kind >= 0 or not is_counted]

    def _alike(self, sketch: Sketch, least: int, horizon: int) -> list[Sketch]:
        """Those that its kind and its size do not tell from it."""
        reach = (least - 1) * max(self._most, sketch.most)
        ends = self._sorted[0].searchsorted([sketch.rows - reach, sketch.rows + reach + 1])
        rows, kinds, most, places = self._sorted[:, slice(*ends)]
        alike = (kinds == sketch.kind) | (np.maximum(kinds, sketch.kind) == 0)
        if sketch.kind >= OF_PEOPLE:
            alike = (kinds >= OF_PEOPLE) & (kinds != sketch.kind)
        alike &= np.abs(rows - sketch.rows) <= (least - 1) * np.maximum(most, sketch.most)
        return [self.own[place] for place in places[alike & (places < horizon)]]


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


def numbered(names: np.ndarray) -> np.ndarray:
    """A number for each row, from its name and from how many rows before it have that name."""
    if count_people(names) == len(names):
        return mixed(names)
    return mixed(names) + pd.Series(names).groupby(names, sort=False).cumcount().to_numpy(np.uint64)


def content_ids(rows: Rows) -> np.ndarray:
    """A number for each row, from its values alone."""
    hashes = np.zeros(len(rows), np.uint64)
    for name in sorted(rows.columns):
        hashes = mixed(hashes ^ np.fmin(rows.columns[name], np.inf).view(np.uint64))
    return numbered(hashes)


class Memory(Generic[T]):
    """A file under `--state-dir`, which processes may share. Or else it ends with the worker."""

    def __init__(self, state_dir: str | None, limits: Limits) -> None:
        self._path = None if state_dir is None else Path(state_dir).absolute() / "answers.sqlite"
        self._limits, self._lock = limits, threading.Lock()
        self._decided: Cache[T] = Cache(limits.data_cache_bytes // 4)
        self._sketches: Cache[Sketches] = Cache(_SKETCH_BYTES * limits.remembered_groups)
        self._unsaved = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._unsaved.close)

    def secret(self) -> Secret:
        with self._transaction() as store:
            return Secret(store.execute("SELECT key FROM secret").fetchone()[0])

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

            stored = self._stored(store, secret, who)
            if horizon is not None:
                decided = decide(secret, known := Sketches(stored, horizon))
                if all(sketch in stored for sketch in known.own):  # Or another version decided.
                    return self._decided.put((key, horizon), decided, decided.nbytes)

            decided = decide(secret, known := Sketches(stored, horizon := len(stored.own)))
            query = "SELECT count(*) + 1 FROM questions WHERE researcher = ?"
            count = horizon + len(known.own) + store.execute(query, [who]).fetchone()[0]
            what = "The number of groups that the site would have to remember for this researcher"
            self._limits.check("remembered_groups", count, what)
            new = [(who, *vars(sketch).values()) for sketch in known.own]
            store.executemany("INSERT INTO sketches VALUES (?, ?, ?, ?, ?)", new)
            store.execute("REPLACE INTO questions VALUES (?, ?, ?)", [who, digest, horizon])
            stored.add(known.own)
            self._sketches.put(secret.number(who), stored, _SKETCH_BYTES * len(stored.own))
        return self._decided.put((key, horizon), decided, decided.nbytes)

    def _stored(self, store: sqlite3.Connection, secret: Secret, who: str) -> Sketches:
        """They are read again only if another process has added some, or the file was restored."""
        query = "SELECT count(*) FROM sketches WHERE researcher = ?"
        stored = self._sketches.get(secret.number(who))
        if stored is None or len(stored.own) != store.execute(query, [who]).fetchone()[0]:
            query = "SELECT * FROM sketches WHERE researcher = ? ORDER BY rowid"
            (stored := Sketches()).add(Sketch(*row) for _, *row in store.execute(query, [who]))
        return stored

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
            # Neither the system's words nor SQLite's quote what is stored.
            why = getattr(cause, "strerror", None) or cause
            error = PolicyError(
                f"The site cannot use its record of earlier answers ({why}), so it gives no "
                "statistic. Its operator must fix that, or restore the record.",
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
