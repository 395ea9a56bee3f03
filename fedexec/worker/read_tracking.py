"""Works out whose data each read gives, and whether it gives any."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedexec._tff import tf
from fedexec.data.request import DATASET_SERVICE
from fedexec.data.site import Site
from fedexec.errors import DataError
from fedexec.graphs.safety import reads
from fedexec.policy.rules import refusal
from fedexec.site_stats.request import STATISTIC_SERVICE
from fedexec.site_stats.service import Answer

_WITH_HEADER = (".csv", ".tsv")
_PEEK_BYTES = 2**20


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
