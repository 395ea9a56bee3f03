"""Matches cells to the levels of a category."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa

from fedexec.data.batches import Batch
from fedexec.data.convert import numerals
from fedexec.data.convert.spelling import label_key, to_text

MISSING, UNKNOWN = -1, -2
# "None" is too often a level, as of a treatment, to be taken for a gap.
_MARKERS = frozenset(numerals.MISSING) - {"none"}
# Three zeros may be a thousand.
_WHOLE = re.compile(r"(-?\d+)[.,](?!000$)0+")


def level_key(cell: str) -> str:
    """What the spellings of one level have in common. A column of floats writes 2 as 2.0."""
    if cell.isdecimal():  # As most IDs are, of which there may be millions.
        return cell
    key = label_key(cell)
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def is_marker(key: str) -> bool:
    return key.lower() in _MARKERS


def distinct(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """The `level_key` of each distinct cell, and each row's position among those."""
    encoded = to_text(column).fill_null("").dictionary_encode()
    return list(map(level_key, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()


def positions(column: pa.Array, levels: Sequence[str]) -> np.ndarray:
    """Each cell's position among some levels, or else `MISSING` or `UNKNOWN`.

    A level outranks a spelling of a gap, such as NA.
    """
    known = {level_key(level): position for position, level in enumerate(levels)}
    found, rows = distinct(column)
    numbers = [known.get(key, MISSING if is_marker(key) else UNKNOWN) for key in found]
    return np.array(numbers, np.int32)[rows]


def is_among(column: pa.Array, keys: Collection[str]) -> np.ndarray:
    found, rows = distinct(column)
    return np.array([key in keys for key in found], bool)[rows]


def labelled(batch: Batch, name: str, expected: Collection[str] = ()) -> pa.Array:
    """A column with its file's labels in place of its codes, unless more codes are expected."""
    column, labels = batch.column(name), batch.labels(name)
    keys = set(map(level_key, expected)) if labels else set()
    named = len(keys & set(map(level_key, labels.values())))
    if not labels or (keys and named < max(1, len(keys & set(labels)))):
        return column
    found, rows = distinct(column)
    return pa.array([labels.get(key, key) or None for key in found], pa.string()).take(rows)


def first_twins(levels: Iterable[str]) -> str | None:
    """Names two levels that no cell could tell apart, if there are any."""
    seen: dict[str, str] = {}
    for level in levels:
        if (other := seen.setdefault(level_key(level), level)) != level:
            return f"{other!r} and {level!r}"
    return None
