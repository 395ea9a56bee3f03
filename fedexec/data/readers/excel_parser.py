"""The program that unpacks one workbook for `excel.py`. It imports little, so as to start soon.

It writes lines of JSON: for each sheet an object, and then a list for each of its rows.
"""

from __future__ import annotations

import json
import resource
import sys
from typing import Any

import python_calamine as calamine

# What Python and the library take by themselves.
_OWN_BYTES = 2**27
# A spreadsheet keeps 15 digits of a number.
_INEXACT = 1e15


def main() -> None:
    path, chosen, most_bytes = json.load(sys.stdin)
    if sys.platform == "linux":  # Other systems do not enforce it.
        cap, hard = most_bytes + _OWN_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(path, "rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    for about in book.sheets_metadata:
        # Excel does not let two sheets' names differ only in case.
        named = chosen is not None and about.name.casefold() == chosen.casefold()
        visible = chosen is None and about.visible == calamine.SheetVisibleEnum.Visible
        if about.typ == calamine.SheetTypeEnum.WorkSheet and (named or visible):
            sheet = book.get_sheet_by_name(about.name)
            print(json.dumps({"name": about.name, "merged": sheet.merged_cell_ranges or []}))
            for row in sheet.iter_rows() if sheet.start else ():
                line = json.dumps([""] * (sheet.start or [0, 0])[1] + list(map(_spell, row)))
                if (most_bytes := most_bytes - len(line)) < 0:
                    raise MemoryError
                sys.stdout.write(f"{line}\n")


def _spell(cell: Any) -> str | float:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, (int, float)):
        # A formula's 5.699999999999999 shows as 5.7.
        shown = float(f"{cell:.15g}") if f"{cell:.15g}" == f"{cell:.12g}" else cell
        return shown if abs(cell) < _INEXACT else f"{cell:.15e}"
    return str(cell)


if __name__ == "__main__":
    main()
