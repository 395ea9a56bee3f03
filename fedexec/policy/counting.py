"""Counts the clients and the people whose data a stage has read."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.data.request import DATASET_SERVICE, Request
from fedexec.data.site import Site
from fedexec.errors import DataError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.safety import reads
from fedexec.policy import contributions
from fedexec.policy.analysis import reads_site
from fedexec.policy.rules import refusal
from fedexec.site_stats.request import STATISTIC_SERVICE
from fedexec.site_stats.rows import count_people
from fedexec.site_stats.service import Answer

_WITH_HEADER = (".csv", ".tsv")
_PEEK_BYTES = 2**20
_NOBODY = np.empty(0, np.uint64)
# For a value that a stage keeps: each client's position, and people who were read for it.
_Kept = weakref.WeakKeyDictionary[plan.Node, list[tuple[int, np.ndarray]]]


def people_in(*parts: np.ndarray) -> int:
    """How many different people there are. Each part has the person of each of some rows."""
    return count_people(np.concatenate([_NOBODY, *parts]))


def people_in_cells(cells: np.ndarray, people: np.ndarray) -> pd.Series:
    """The same for each cell that has any rows."""
    return pd.Series(people).groupby(cells, dropna=False).nunique()


class People(NamedTuple):
    in_smallest_client: int
    in_smallest_aggregate: int


class _Read(NamedTuple):
    """Its distinct `people`, and a function that gives the person of each of its rows."""

    people: np.ndarray
    by_row: Callable[[], np.ndarray]
    # Its table and its split.
    source: tuple[str | None, str] = (None, "train")

    def fewest_behind(self, rows: int) -> np.ndarray:
        """The site cannot see which rows were used, so it takes those who have the most."""
        people, counts = np.unique(self.by_row(), return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return people[order[np.cumsum(counts[order]) - counts[order] < rows]]


class Count:
    """Of one stage. It gets what a `reads.Observer` is told while the stage runs."""

    def __init__(self, stage: Stage, listed: int, kept: _Kept) -> None:
        self.seen: set[tuple[int, str, bool | None]] = set()
        self.found: list[tuple[int, _Read]] = []
        # By position, for the clients who declare that they have used only so many rows.
        self.rows_used: dict[int, int] = {}
        self.answers: list[Answer] = []
        self._stage, self._listed, self._kept = stage, listed, kept
        self._may_read = reads_site(stage)
        # The positions of the clients who add nothing to any aggregate, and to each.
        self._declining: set[int] = set()
        self._blank: list[set[int]] = [set() for _ in stage.aggregates]

    def watch(self, position: int, values: Sequence[Any]) -> None:
        if rows := [each for value in values for each in contributions.rows_used(value)]:
            self.rows_used[position] = min(rows)
        for blank, value in zip(self._blank, values):
            if contributions.declines(value):
                self._declining.add(position)
            elif contributions.is_blank(value):
                blank.add(position)

    def _idle(self) -> Iterator[set[int]]:
        """For each aggregate. One that is nothing but zeros shows nobody."""
        yield self._declining
        yield from (blank | self._declining for blank in self._blank if len(blank) < self._listed)

    def read_outside_clients(self) -> bool:
        return any(position == reads.NO_CLIENT for position, _, _ in self.seen)

    def read_across_clients(self) -> bool:
        """Whether one client's work has read the data of several."""
        return len({read[0] for read in self.seen}) < len({read[:2] for read in self.seen})

    def clients(self) -> int:
        """The fewest distinct clients who gave data to one of the aggregates."""
        giving: set[tuple[int, object]] = {(position, position) for position in range(self._listed)}
        if self.seen or self._may_read:
            # One that was listed twice is here twice.
            giving = {read[:2] for read in self.seen if read[2]}
            giving = {pair for pair in giving if (*pair, False) not in self.seen}
        return min(len({name for at, name in giving if at not in idle}) for idle in self._idle())

    def people(self, up_to: int) -> People | None:
        """Those behind the stage's values, exact as far as `up_to`. None if it rests on no data.

        With `rows_used`, this may read the site's files.
        """
        stage = self._stage
        inputs = {source for node in (*stage.steps, *stage.sinks) for source in node.inputs}
        earlier = [pair for node in inputs for pair in self._kept.get(node, ())]
        found = [
            (at, read.fewest_behind(self.rows_used[at]) if at in self.rows_used else read.people)
            for at, read in self.found
        ]
        # Of a client's several reads, its value may rest on any one.
        fewest = _smallest([*found, *earlier])
        fewest.pop(reads.NO_CLIENT, None)
        if self._may_read or self.found:
            fewest = {**dict.fromkeys(range(self._listed), _NOBODY), **fewest}
        if not fewest:
            return None
        few = {position: people[:up_to] for position, people in fewest.items()}
        for node in stage.retained:
            self._kept[node] = list(few.items())
        # The smallest may be of other people at each client, where one table's are the same few.
        by_source = collections.defaultdict(list)
        for (at, people), (_, read) in zip(found, self.found):
            if at in few:
                by_source[read.source].append((at, people[:up_to]))
        sources = by_source.values() if len(by_source) > 1 else ()
        behind = (
            people_in(*(people for at, people in chosen.items() if at not in idle))
            for chosen in (few, *(few | _smallest(alike) for alike in sources))
            for idle in self._idle()
        )
        return People(min(map(len, few.values())), min(behind))


def _smallest(found: Iterable[tuple[int, np.ndarray]]) -> dict[int, np.ndarray]:
    fewest: dict[int, np.ndarray] = {}
    for position, people in found:
        fewest[position] = min(fewest.get(position, people), people, key=len)
    return fewest


class Counter:
    """Of one executor, for which the coordinator has `listed` that many clients."""

    def __init__(self, listed: int) -> None:
        self.listed, self._observer = listed, reads.Observer()
        self.dated = self._observer.dated
        self._kept: _Kept = weakref.WeakKeyDictionary()
        self._is_statistic = False

    def allow_statistic(self, allowed: bool) -> None:
        """Whether the coming plan is a built-in statistic. No other may make their site call."""
        self._is_statistic, self._observer.refuses_statistics = allowed, not allowed

    def begin(self, researcher: str, *, one_call: bool) -> None:
        """Before each request. An executor that outlives a call must see a database's changes."""
        pins = self._observer.pins if one_call else None
        self._observer.researcher, self._observer.pins = researcher, pins or {}

    def watch(self) -> None:
        """Is told of this task's reads from now on."""
        self._observer.stop = cancellation.current()
        reads.observer.set(self._observer.number)

    @contextlib.contextmanager
    def counting(self, stage: Stage, *, clients: bool, people: bool) -> Iterator[Count]:
        count, observer = Count(stage, self.listed, self._kept), self._observer
        observer.seen = count.seen if clients else None
        observer.people = count.found if people and not self._is_statistic else None
        observer.answers = count.answers if people or self._is_statistic else None
        if stage.aggregates and not self._is_statistic:
            stage.watch = count.watch
        try:
            yield count
        finally:
            stage.watch = None  # The count holds the stage, and a cycle would keep its values.
            observer.seen = observer.people = observer.answers = None

    @staticmethod
    def behind_private_sum(people: Sequence[np.ndarray]) -> tuple[int, int]:
        """How many clients and how many people, from the people of each client's rows."""
        return sum(len(own) > 0 for own in people), people_in(*people)


class ReadTracker:
    """Works out whose data each read gives, and whether it gives any.

    Only an ID in the catalogue counts, so that spellings of one client cannot pass for many.

    Args:
        is_cut: Whether the data is one table, perhaps in parts, that is cut into clients.
    """

    def __init__(self, site: Site, *, is_cut: bool) -> None:
        self._site, self._is_cut = site, is_cut
        self._known: tuple[str, frozenset[str]] = ("", frozenset())

    def note_service(
        self, tag: tf.Tensor, name: str, given: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
    ) -> None:
        def find() -> dict[str, bool | None]:
            client_id = given[-1].numpy().decode(errors="replace")
            if client_id not in self._ids():
                return {}
            if isinstance(results, Answer):
                return {client_id: len(results.selection.rows) > 0}
            if name != DATASET_SERVICE:
                return {client_id: True}
            # Only a client too large for memory has an unknown number of examples.
            return {client_id: bool(tf.raw_ops.DatasetCardinality(input_dataset=results[0]) != 0)}

        def find_people(client_id: str) -> _Read:
            if isinstance(results, Answer):
                people = results.selection.rows.people
                return _Read(np.unique(people), lambda: people, (results.request.table, "train"))
            if name == DATASET_SERVICE:
                return self._behind(client_id, given[0].numpy())
            return self._everyone(client_id)

        if isinstance(results, Answer):
            _note_answer(reads.observer_of(tag), name, results)
        if name in self._site.services or isinstance(results, Answer):
            reads.note(tag, find, find_people)

    def note_files(self, tag: tf.Tensor, paths: Sequence[str]) -> None:
        def find() -> dict[str, bool | None]:
            ids = self._ids()
            found: dict[str, bool | None] = {}
            for path in map(Path, paths):
                for owner in self._owners(path, ids):
                    # An empty file may be a mere marker, beside others that hold the data.
                    found[owner] = found.get(owner) or _has_data(path) or None
            return found

        reads.note(tag, find, self._everyone)

    def _behind(self, client_id: str, request: bytes | None) -> _Read:
        asked = None if request is None else Request.from_json(request)
        people = functools.partial(self._site.people, client_id, asked)
        source = (asked.table, asked.split) if asked else (None, "train")
        return _Read(people(), functools.partial(people, each_row=True), source)

    def _everyone(self, client_id: str) -> _Read:
        try:
            return self._behind(client_id, None)
        except DataError:  # A graph can read files in which fedexec finds no rows.
            return _Read(_NOBODY, lambda: _NOBODY)

    def _owners(self, path: Path, ids: frozenset[str]) -> frozenset[str]:
        root = self._site.root
        if root is None or not path.is_relative_to(root) or not path.is_file():
            return frozenset()
        if self._is_cut or path == root:  # It holds all the clients. Two are enough to show it.
            return frozenset(itertools.islice(ids, 2))
        name = path.relative_to(root).parts[0]
        while name and name not in ids:
            name = name.rpartition(".")[0]
        return ids & {name}

    def _ids(self) -> frozenset[str]:
        catalogue = self._site.catalogue()
        if catalogue.version != self._known[0]:
            self._known = (catalogue.version, frozenset(catalogue.ids))
        return self._known[1]


def _note_answer(observer: reads.Observer, service: str, answer: Answer) -> None:
    if service == STATISTIC_SERVICE and observer.refuses_statistics:
        reason = "it does more with a statistic's site call than sum it. Use fedexec.stats.Cohort"
        raise refusal("statistics", reason)
    if observer.answers is not None:
        observer.answers.append(answer)


def _has_data(path: Path) -> bool:
    try:
        if path.suffix.lower() not in _WITH_HEADER:
            return path.stat().st_size > 0
        with path.open("rb") as file:
            start = file.read(_PEEK_BYTES)
    except OSError:  # TensorFlow is about to say why.
        return False
    return len(start) == _PEEK_BYTES or len(start.strip().splitlines()) > 1
