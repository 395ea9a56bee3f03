"""The settings that say where a site's data is and how to read it."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from fedexec.errors import ArgumentError
from fedexec.limits import WorkerLimits
from fedexec.validation import Flags, Items, PathText, Whole, must_be, option

# The options that say how a file is written.
FILE_OPTIONS = (
    "csv_columns",
    "csv_missing",
    "csv_separator",
    "csv_decimal",
    "csv_header_row",
    "csv_all_rows",
    "encoding",
    "sheet",
    "image_folders",
)
# What a person can be, other than the IDs in a column.
ROW, CLIENT = "row", "client"


def person_column(person: str | None) -> str | None:
    """Columns are found whatever their case, so `Client` names one that is called client."""
    return None if person in (ROW, CLIENT) else person


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)
    except LookupError:
        return False
    return True


def _not_empty(text: str) -> str:
    """An unset shell variable must not drop a safeguard."""
    if not text.strip():
        raise ValueError("the value is empty: give it one")
    return text


def _absolute(path: str) -> str:
    """No shell expands `~` in a variable, or in `--state-dir=~/state`."""
    return str(Path(os.path.expanduser(path)).absolute())


Filled = Annotated[str, AfterValidator(_not_empty)]
Place = Annotated[PathText, AfterValidator(_not_empty), AfterValidator(_absolute)]
_Places = Annotated[
    Items[Place],
    BeforeValidator(lambda v: v if isinstance(v, (list, tuple)) else (v,) * (v is not None)),
]
_Encoding = Annotated[str, must_be("the name of an encoding, such as cp1250", _is_encoding)]
_Separator = Annotated[
    str,
    must_be("text without quotes or line breaks", lambda t: t and not set(t) & set('"\r\n')),
]
_Mark = Annotated[str, must_be("a point or a comma", lambda mark: mark in (".", ","))]
_Row = Annotated[
    Whole,
    must_be(
        "a row that counts from 1 (for a file without a header, pass --csv-columns)",
        lambda row: 1 <= row < 2**31,
    ),
]


class DataOptions(Flags):
    """Each field is a flag of `fedexec worker`."""

    data: Place | None = option(
        None, "a folder with one entry per client, or a single file", "PATH"
    )
    client_column: str | None = option(
        None, "cut the single file into one client for each value of this column", "NAME"
    )
    csv_columns: str | None = option(
        None, "the columns' names, for files without a header", "A,B,C"
    )
    csv_missing: Items[str] = option(
        (), "a further way in which tables spell a missing value, such as -9", "TEXT"
    )
    loader: str | None = option(
        None, "a Python object with client_ids and load(client_id, split)", "MODULE:OBJECT"
    )
    encoding: _Encoding | None = option(None, "the encoding of text files, such as cp1250", "NAME")
    csv_separator: _Separator | None = option(
        None, r"what stands between cells; \t is a tab", "TEXT"
    )
    csv_decimal: _Mark | None = option(
        None, "the decimal mark of CSV files, which settles 1.234 and 1,234", ".|,"
    )
    csv_header_row: _Row | None = option(
        None, "the row of a CSV file or workbook that names the columns, from 1", "N"
    )
    csv_all_rows: bool = option(False, "read rows that look like totals or notes as people too")
    sheet: str | None = option(None, "which sheet of a workbook to read", "NAME")
    image_folders: Literal["labels", "columns"] | None = option(
        None, "what folders of images are: classes, or the parts of an example", "labels|columns"
    )
    dictionary: _Places = option(
        (),
        "what a table's columns mean and which can be read, as JSON; once for each table",
        "FILE",
    )
    person: Filled | None = option(
        None, "who a person is: each row, each client, or a column's IDs", "row|client|COLUMN"
    )
    limit: Items[str] = option((), "change one of the limits", "NAME=VALUE")

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        self.limits()
        return self

    def limits(self) -> WorkerLimits:
        return _limits(self.limit)


@functools.lru_cache(16)  # Each file that is read asks for them.
def _limits(settings: tuple[str, ...]) -> WorkerLimits:
    overrides: dict[str, int] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not value.isdecimal():
            raise ArgumentError(f"--limit takes NAME=NUMBER, as in clients=500, not {setting!r}.")
        if overrides.setdefault(name, int(value)) != int(value):
            raise ArgumentError(f"--limit {name} is given twice. Keep one.")
    return WorkerLimits.of(overrides)
