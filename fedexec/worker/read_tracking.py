"""Works out which client each read of a site's data belongs to."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from fedexec.data.site import Site
from fedexec.graphs import reads
from fedexec.graphs.site_calls import SiteServices


class ReadTracker:
    """Only an ID in the catalogue counts, so that spellings of one client cannot pass for many."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._known: tuple[str, frozenset[str]] = ("", frozenset())
        self.services: SiteServices = {
            name: functools.partial(self._serve, service) for name, service in site.services.items()
        }

    def note_file(self, path: str) -> None:
        reads.note(lambda: self._owner(Path(path)))

    def _serve(self, service: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
        results = service(*arguments)
        reads.note(lambda: self._held(arguments[-1].numpy().decode(errors="replace")))
        return results

    def _owner(self, path: Path) -> str | None:
        root = self._site.root
        if root is None or root not in path.parents or not path.is_file():
            return None
        name = path.relative_to(root).parts[0]
        while name and self._held(name) is None:
            name = name.rpartition(".")[0]
        return name or None

    def _held(self, client_id: str) -> str | None:
        catalogue = self._site.catalogue()
        if catalogue.version != self._known[0]:
            self._known = (catalogue.version, frozenset(catalogue.ids))
        return client_id if client_id in self._known[1] else None
