"""What a table shows only as a whole: its decimal marks, and which columns hold numbers.

No cell's value rests on this. It only decides whether a cell is refused: `1,234`, a date among
numbers, or a label among codes. So it is worked out when such a cell is met, from all the rows
and once for each version of a file, whichever rows and columns were asked for.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from fedexec.cache import Cache
from fedexec.data.batches import Batch, is_bytes, is_text, name_key, plain
from fedexec.data.convert import numerals, shapes
from fedexec.data.request import Field

Read = Callable[[Sequence[Field] | None], Iterator[Batch]]
# From the key of a column's name, or from None for all of them, to `numerals.signs`.
_Signs = dict[str | None, frozenset[str]]
# Its capacity is in columns.
_VERSIONS: Cache[_Signs] = Cache(2**18)


def with_signs(read: Read, version: Hashable | None) -> Read:
    """Lets each batch ask about the whole. `version` is of the file and the flags, if known."""
    own: _Signs = {}

    def signs(fields: Sequence[Field] | None, name: str | None) -> frozenset[str]:
        key = name and name_key(name)
        if key not in own:
            own.update(_VERSIONS.get(version) or {})
        if key not in own:
            own.update({key: frozenset(), **_scan(read(fields))})
            if version is not None:
                _VERSIONS.put(version, dict(own), len(own))
        return own[key]

    def read_with_signs(fields: Sequence[Field] | None) -> Iterator[Batch]:
        ask = functools.partial(signs, fields)
        return (dataclasses.replace(batch, signs=ask) for batch in read(fields))

    return read_with_signs


def _scan(batches: Iterator[Batch]) -> _Signs:
    found: _Signs = {}
    for batch in batches:
        for name, column in zip(batch.table.column_names, batch.table.columns):
            cells = shapes.unnest(plain(column)).values
            if not is_bytes(cells) and cells.null_count < len(cells):
                shown = numerals.signs(cells.unique()) if is_text(cells) else {numerals.NUMBER}
                for key in (name_key(name), None):
                    found[key] = found.get(key, frozenset()) | shown
    return found
