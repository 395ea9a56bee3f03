"""The settings that say where a site's data is and how to read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedexec.errors import ArgumentError
from fedexec.limits import Limits

# The options that say how a file is written.
FILE_OPTIONS = (
    "csv_columns",
    "csv_missing",
    "csv_separator",
    "csv_header_row",
    "encoding",
    "sheet",
)


def option(default: Any, text: str, metavar: str | None = None, **extra: Any) -> Any:
    """A field of an options class, from which `cli.flags` makes a flag and a variable."""
    return field(default=default, metadata={"help": text, "metavar": metavar, **extra})


@dataclass(frozen=True)
class DataOptions:
    """Each field is a flag of `fedexec worker`."""

    data: str | None = option(None, "a folder with one entry per client, or a single file", "PATH")
    client_column: str | None = option(
        None, "cut the single file into one client for each value of this column", "NAME"
    )
    csv_columns: str | None = option(
        None, "the columns' names, for files without a header", "A,B,C"
    )
    csv_missing: str | None = option(
        None, "a further way in which tables spell a missing value, such as -9", "TEXT"
    )
    loader: str | None = option(
        None, "a Python object with client_ids and load(client_id, split)", "MODULE:OBJECT"
    )
    encoding: str | None = option(None, "the encoding of text files, such as cp1250", "NAME")
    csv_separator: str | None = option(None, r"what stands between cells; \t is a tab", "TEXT")
    csv_header_row: int | None = option(
        None, "the row of a CSV file or workbook that names the columns, from 1", "N", type=int
    )
    sheet: str | None = option(None, "which sheet of a workbook to read", "NAME")
    dictionary: str | None = option(
        None, "what the columns mean and which of them can be read, as JSON", "FILE"
    )
    limit: Sequence[str] = option((), "change one of the limits", "NAME=VALUE")

    def __post_init__(self) -> None:
        self.limits()
        if self.dictionary == "":  # An unset shell variable must not drop a safeguard.
            raise ArgumentError("--dictionary is empty. Give it a value.")
        if self.csv_header_row is not None and not 1 <= self.csv_header_row < 2**31:
            raise ArgumentError(
                f"--csv-header-row counts from 1, but is {self.csv_header_row}. For a file without "
                "a header, pass --csv-columns."
            )
        separator = self.csv_separator
        if separator is not None and (not separator or set(separator) & set('"\r\n')):
            raise ArgumentError(
                f"--csv-separator must be text without quotes or line breaks, not {separator!r}."
            )
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise ArgumentError(
                f"--encoding must name an encoding, such as cp1250, not {self.encoding!r}."
            ) from None

    def limits(self) -> Limits:
        overrides = {}
        for setting in self.limit:
            name, _, value = setting.partition("=")
            if not value.isdecimal():
                raise ArgumentError(
                    f"--limit takes NAME=NUMBER, as in clients=500, not {setting!r}."
                )
            overrides[name] = int(value)
        return Limits.for_worker(overrides)
