"""Finds what a study reads and a site's dictionaries lack, for its operator and the researcher.

Such a study is still kept: that part may be meant for another site, and a dictionary can grow.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedexec.policy.consent.study import Store, Study, Unreadable
from fedexec.policy.consent.wording import listed, quoted


class Dictionaries:
    """Those that a site's worker last started with, as they are when first asked."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def lacking(self, study: Study) -> list[str]:
        """It tells nothing that the site's schema does not."""
        # The site's own page names a file that cannot be used, and every call is refused for it.
        with contextlib.suppress(Unreadable, OSError, ValueError):
            if self._tables is not None:
                found = _lacking(self._store.descriptions(study), self._tables)
                return [f"{each}, so what asks for that cannot run here." for each in found]
        return []

    @functools.cached_property
    def _tables(self) -> dict[str | None, Any] | None:
        """From each table's name to its `Dictionary`. None if the worker has noted nothing."""
        from fedexec.data.dictionary import Dictionary  # It is slow to load, for `--help`.

        if (site := self._store.worker_paths().get("site")) is None:
            return None
        parsed = [Dictionary.parse(Path(path).read_bytes()) for path in site["dictionaries"]]
        return {each.table: each for each in parsed}


def _lacking(descriptions: list[dict[str, Any]], tables: dict[str | None, Any]) -> Iterator[str]:
    from fedexec.data.batches import name_key

    # A cohort's description is itself one read.
    reads = [read for each in descriptions for read in each.get("reads", [each])]
    if tables and any(read.get("kind") == "metadata" for read in reads):
        yield "The site has a dictionary, which hides its clients' metadata"
    asked: dict[str | None, set[str]] = {}
    for read in reads:
        if read.get("columns") is not None and read.get("kind") != "metadata":
            asked.setdefault(read.get("table"), set()).update(read["columns"])
    for name, columns in asked.items():
        if name in tables:
            if unknown := [each for each in columns if name_key(each) not in tables[name].columns]:
                owner = "site's dictionary" if name is None else f"site's table {quoted(name)}"
                yield f"The {owner} has no column {listed(unknown)}"
        elif name is not None:
            yield f"The site has no table {quoted(name)}"
