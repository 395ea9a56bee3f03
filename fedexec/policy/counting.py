"""Counts the clients and the people whose data a stage has read."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedexec._tff import tf
from fedexec.data.request import DATASET_SERVICE
from fedexec.data.site import Site
from fedexec.errors import DataError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.safety import reads
from fedexec.policy.rules import refusal
from fedexec.site_stats.request import STATISTIC_SERVICE
from fedexec.site_stats.service import Answer

_WITH_HEADER = (".csv", ".tsv")
_PEEK_BYTES = 2**20
_NOBODY = np.empty(0, np.uint64)


class ReadTracker:
    """Only an ID in the catalogue counts, so that spellings of one client cannot pass for many.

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

        def find_people(client_id: str) -> np.ndarray:
            if isinstance(results, Answer):
                return np.unique(results.selection.rows.people)
            if name == DATASET_SERVICE:
                return self._site.people(client_id, given[0].numpy())
            return self._everyone(client_id)

        if name == STATISTIC_SERVICE:
            _note_statistic(reads.observer_of(tag), results)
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

    def _everyone(self, client_id: str) -> np.ndarray:
        try:
            return self._site.people(client_id, None)
        except DataError:  # A graph can read files in which fedexec finds no rows.
            return np.empty(0, np.uint64)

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


def _note_statistic(observer: reads.Observer, answer: Sequence[tf.Tensor]) -> None:
    if observer.refuses_statistics:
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


class PeopleCount:
    """Of one executor. A value that a stage keeps is known by the people who were read for it."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[plan.Node, list[tuple[int, np.ndarray]]]
        self._kept = weakref.WeakKeyDictionary()

    def objection(
        self, stage: Stage, read: Sequence[tuple[int, np.ndarray]], clients: int, least: int
    ) -> str | None:
        """Why what the stage has made must not leave.

        Args:
            read: For each read, the position of the client whose work it was, and its people.
            clients: How many clients' work may read data: all of the stage's, or none.
        """
        inputs = {source for node in (*stage.steps, *stage.sinks) for source in node.inputs}
        earlier = [pair for node in inputs for pair in self._kept.get(node, ())]
        # Of a client's several reads, its value may rest on any one.
        fewest: dict[int, np.ndarray] = {}
        for position, people in (*read, *earlier):
            fewest[position] = min(fewest.get(position, people), people, key=len)
        fewest.pop(reads.NO_CLIENT, None)
        fewest = {**dict.fromkeys(range(clients), _NOBODY), **fewest}
        if not fewest:
            return None
        for node in stage.retained:
            self._kept[node] = [(position, people[:least]) for position, people in fewest.items()]
        if stage.gathers and any(len(people) < least for people in fewest.values()):
            return (
                f"it asks for a value for each client, and one has fewer than {least} people. "
                "Aggregate them, as with tff.federated_sum"
            )
        everyone = np.unique(np.concatenate([people[:least] for people in fewest.values()]))
        if stage.aggregates and len(everyone) < least:
            return f"an aggregate needs {least} people of this site, and has fewer. Add clients"
        return None
