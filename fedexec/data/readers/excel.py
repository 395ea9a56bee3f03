"""Excel and OpenDocument workbooks. Their cells become text, and go on as those of a CSV file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexec.data.batches import Batch, Header, name_key
from fedexec.data.faults import Fault, quote, reading
from fedexec.data.options import DataOptions
from fedexec.data.readers import delimited, grid
from fedexec.data.request import Field

# A zip archive, and the container of Excel 97 to 2003.
_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class _Sheet:
    name: str
    rows: list[list[Any]]
    layout: grid.Layout

    @property
    def keys(self) -> set[str]:
        return set(map(name_key, self.layout.names)) - {""}


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    if not _is_workbook(path):  # Many systems export a table in text under the name .xls.
        yield from delimited.read(path, options, fields)
        return
    wanted = grid.wanted_columns(options, fields)
    sheet = _choose(_sheets(path, options, wanted), wanted)
    Header(sheet.layout.names).select(fields)
    body = sheet.rows[sheet.layout.skip :]
    columns = [pa.array(list(map(_spell, cells)), pa.string()) for cells in zip(*body)]
    columns += [pa.repeat("", len(body))] * (sheet.layout.width - len(columns))
    rows = sheet.layout.skip + 1 + np.arange(len(body))
    mark = grid.decimal_mark([list(map(_spell, row)) for row in body[: grid.HEAD_ROWS]], ".")
    batch = grid.to_batch(columns, rows, sheet.layout, options, mark)
    grid.refuse_totals(batch)
    yield batch


def _is_workbook(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in _SIGNATURES


def _sheets(path: Path, options: DataOptions, wanted: set[str]) -> list[_Sheet]:
    """The visible sheets that have a header, the longest first."""
    contents = sorted(_contents(path).items(), key=lambda item: -len(item[1])) or [("", [])]
    sheets, faults = [], []
    for name, rows in contents:
        head = [list(map(_spell, row)) for row in rows[: grid.HEAD_ROWS]]
        try:
            sheets.append(_Sheet(name, rows, grid.find_layout(head, options, wanted)))
        except Fault as fault:
            faults.append(fault)
    if not sheets:
        raise faults[0]
    return sheets


def _contents(path: Path) -> dict[str, list[list[Any]]]:
    try:
        import python_calamine as calamine
    except ModuleNotFoundError:
        raise Fault("workbooks need a library. Run: pip install python-calamine") from None
    with (
        reading("a workbook without a password"),
        open(path, "rb") as file,
        contextlib.closing(calamine.CalamineWorkbook.from_filelike(file)) as book,
    ):
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        }
    return {name: rows for name, rows in sheets.items() if rows}


def _choose(sheets: list[_Sheet], wanted: set[str]) -> _Sheet:
    """The one sheet that has the columns. Notes and code books lack them, and so do not count."""
    wanted = wanted or sheets[0].keys
    fitting = [sheet for sheet in sheets if wanted <= sheet.keys]
    if len(fitting) > 1:
        raise Fault(
            f"{len(fitting)} of its sheets have the columns. Join them, or hide all but one.",
            detail=f"They are {', '.join(quote(sheet.name) for sheet in fitting)}.",
        )
    return (fitting or sheets)[0]


def _spell(cell: Any) -> str:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    # A workbook has only floats, but shows 7 and not 7.0, which matters in a label or an ID.
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
