"""The `fedexec` command, and the one layout of the tables that it prints."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fedexec.display import printable


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate

    # The header goes in as a row, or its columns would be padded. Parsing would turn 007 into 7.
    cells = [[printable(str(cell), keep="") for cell in row] for row in (header, *rows)]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)
