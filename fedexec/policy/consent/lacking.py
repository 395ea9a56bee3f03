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


def lacking(store: Store, study: Study) -> list[str]:
    """By the dictionaries of the site's last worker. It tells nothing that the schema does not."""
    # A file that cannot be used is reported where it is needed.
    with contextlib.suppress(Unreadable, OSError, ValueError):
        if site := store.worker_paths().get("site"):
            parsed = [_parse(Path(path).read_bytes()) for path in site["dictionaries"]]
            found = _not_in({each.table: each for each in parsed}, store.descriptions(study))
            return [f"{each}, so what asks for that cannot run here." for each in found]
    return []


@functools.lru_cache(maxsize=64)
def _parse(content: bytes) -> Any:
    from fedexec.data.dictionary import Dictionary  # It would slow `fedexec --help` down.

    return Dictionary.parse(content)


def _not_in(tables: dict[str | None, Any], descriptions: list[dict[str, Any]]) -> Iterator[str]:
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
