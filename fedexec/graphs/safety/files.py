"""Confines the paths that a graph opens, also those that it computes while running."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedexec._tff import tf
from fedexec.errors import PolicyError
from fedexec.graphs.safety import reads

# For each op that opens a path: which of its inputs that is, and the guard that it passes through.
READS = {
    "ReadFile": (0, "open"),
    "TextLineDataset": (0, "open"),
    "TFRecordDataset": (0, "open"),
    "TFRecordDatasetV2": (0, "open"),
    "FixedLengthRecordDataset": (0, "open"),
    "FixedLengthRecordDatasetV2": (0, "open"),
    "CSVDataset": (0, "open"),
    "CSVDatasetV2": (0, "open"),
    "InitializeTableFromTextFileV2": (1, "open"),
    "MatchingFiles": (0, "match"),
    "MatchingFilesDataset": (0, "match"),
}
CACHES = {"CacheDataset": (1, "cache"), "CacheDatasetV2": (1, "cache")}

_GLOB_CHARACTERS = re.compile(r"[*?\[\\]")


class FileAccess:
    """What graphs may read. Relative paths open inside `base`.

    Args:
        described: Data that has a dictionary. No graph opens it, even inside a readable folder.
    """

    def __init__(
        self,
        readable: Sequence[Path],
        base: Path | None = None,
        tracker: reads.Tracker | None = None,
        described: Path | None = None,
    ) -> None:
        self._readable = [Path(os.path.realpath(path)) for path in readable]
        self._base, self.tracker = base, tracker
        self._described = described

    def open(self, paths: tf.Tensor, tag: tf.Tensor | None = None) -> list[tf.Tensor]:
        given = np.asarray(paths.numpy(), dtype=object)
        real = [self._real(os.fsdecode(path)) for path in given.flat]
        self._note(tag, real)
        return [tf.constant([os.fsencode(path) for path in real], tf.string, given.shape)]

    def match(self, patterns: tf.Tensor, tag: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Expands globs into patterns that each match one readable file."""
        found: list[str] = []
        for pattern in map(os.fsdecode, np.asarray(patterns.numpy(), dtype=object).flat):
            fixed = os.path.dirname(_GLOB_CHARACTERS.split(pattern)[0])
            if ".." in pattern[len(fixed) :].split("/"):
                raise self._refusal(pattern)
            anchored = os.path.join(_escape(self._real(fixed)), pattern[len(fixed) :].lstrip("/"))
            found += filter(self._may_read, tf.io.gfile.glob(anchored))
        self._note(tag, map(os.path.realpath, found))
        return [tf.constant([os.fsencode(_escape(path)) for path in found], tf.string)]

    def cache(self, filename: tf.Tensor) -> list[tf.Tensor]:
        if np.any(filename.numpy() != b""):
            raise PolicyError("A dataset may be cached in memory, but not in a file: use cache().")
        return [filename]

    def _note(self, tag: tf.Tensor | None, paths: Iterable[str]) -> None:
        if self.tracker is not None:
            self.tracker.note_files(tag, list(paths))

    def _real(self, path: str) -> str:
        if "://" in path or "\0" in path:
            raise self._refusal(path)
        real = os.path.realpath(os.path.join(self._base or "", path))
        if self._is_described(Path(real)):
            raise PolicyError(
                "The site has a dictionary or a --person column, so a graph may not open its "
                "files. Read their columns with fedexec.client_dataset."
            )
        if not self._may_read(real):
            raise self._refusal(path)
        return real

    def _may_read(self, path: str) -> bool:
        real = Path(os.path.realpath(path))
        inside = any(real.is_relative_to(root) for root in self._readable)
        return inside and not self._is_described(real)

    def _is_described(self, real: Path) -> bool:
        return self._described is not None and real.is_relative_to(self._described)

    def _refusal(self, path: str) -> PolicyError:
        # A computed path can hold data, so it is a detail.
        return PolicyError(
            "A graph tried to read a path that is not inside the worker's --data or --allow-read.",
            _detail=f"The path was {path!r}.",
        )


def _escape(path: str) -> str:
    return _GLOB_CHARACTERS.sub(lambda match: "\\" + match[0], path)
