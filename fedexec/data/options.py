"""The settings that say where a site's data is and how to read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


def _option(metavar: str, text: str) -> Any:
    return field(default=None, metadata={"help": text, "metavar": metavar})


@dataclass(frozen=True)
class DataOptions:
    """Each field is a flag of `fedexec worker`."""

    data: str | None = _option("PATH", "a folder with one entry per client, or a single file")
    client_column: str | None = _option(
        "NAME", "cut the single file into one client for each value of this column"
    )
    csv_columns: str | None = _option("A,B,C", "the columns' names, for files without a header")
    csv_missing: str | None = _option(
        "TEXT", "a further way in which tables spell a missing value, such as -9"
    )
    loader: str | None = _option(
        "MODULE:OBJECT", "a Python object with client_ids and load(client_id, split)"
    )
