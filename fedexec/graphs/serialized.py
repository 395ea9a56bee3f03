"""A dataset in the form in which it travels."""

from __future__ import annotations

import dataclasses
import functools
import hashlib


@dataclasses.dataclass(frozen=True)
class SerializedDataset:
    """A dataset's graph, which nothing has checked or run yet.

    Attributes:
        number: Above zero if this very object is likely to be sent again.
    """

    graph: bytes = dataclasses.field(repr=False)
    number: int = 0

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()
