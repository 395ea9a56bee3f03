"""A dictionary's JSON form. Nothing in it is guessed, since it also decides what can be read."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

from fedexec.data.batches import name_key
from fedexec.data.convert.dates import is_whole_date
from fedexec.data.convert.levels import level_key
from fedexec.operator_file import check_names, once_each, versioned_object

VERSION = 1
_ALWAYS = ("type", "from", "missing", "unit")
# What each type takes beside those.
_KEYS = {
    "number": ("scale", "offset"),
    "category": ("levels",),
    "boolean": ("levels",),
    "date": ("format",),
    "text": (),
}


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of the study.

    Attributes:
        source: Its name in the site's files.
        missing: The `level_key` of each further spelling of a missing value.
        codes: From the `level_key` of a cell to its level, or to a boolean.
    """

    name: str
    type: str
    source: str
    unit: str | None = None
    missing: tuple[str, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    codes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    format: str | None = None

    @property
    def levels(self) -> list[str] | None:
        return list(dict.fromkeys(self.codes.values())) if self.type == "category" else None


@dataclasses.dataclass(frozen=True)
class Dictionary:
    columns: tuple[Column, ...]
    person: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Dictionary:
        """Raises `ValueError`, with what to fix."""
        given = versioned_object(content, VERSION)
        check_names(given, ("version", "person", "columns"), "key")
        if not isinstance(entries := given.get("columns"), dict) or not entries:
            raise ValueError('columns must describe some, as in {"age": {"type": "number"}}')
        person = _text(given, "person")
        columns: dict[str, Column] = {}
        for name, entry in entries.items():
            try:
                column = _column(name, entry)
                if columns.setdefault(name_key(name), column) is not column:
                    raise ValueError("another has the same name but for case or spaces")
                if person is not None and name_key(column.source) == name_key(person):
                    raise ValueError("it is the person's, which no study may read: remove it")
            except ValueError as error:
                raise ValueError(f"in the column {name!r}, {error}") from None
        return cls(tuple(columns.values()), person)


def _column(name: str, entry: Any) -> Column:
    if not name.strip() or not name.isprintable():
        raise ValueError("the name must be printable text")
    kind = entry.get("type") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f"type must be one of {', '.join(_KEYS)}, not {json.dumps(kind)}")
    check_names(entry, (*_ALWAYS, *_KEYS[kind]), "key")
    if not isinstance(missing := entry.get("missing", []), list):
        raise ValueError('missing must be a list, such as ["-9"]')
    column = Column(
        name,
        kind,
        source=_text(entry, "from") or name,
        unit=_text(entry, "unit"),
        missing=tuple(level_key(_spelled(code, "missing")) for code in missing),
        scale=_number(entry, "scale", 1.0),
        offset=_number(entry, "offset", 0.0),
        codes=_codes(entry.get("levels"), kind) if "levels" in entry or kind == "category" else {},
        format=_text(entry, "format"),
    )
    if column.scale == 0:
        raise ValueError("scale must not be 0")
    if both := set(column.missing) & set(column.codes):
        raise ValueError(f"{min(both)!r} is both missing and one of the levels")
    if column.format is not None and not is_whole_date(column.format):
        raise ValueError('format must give the day, the month and the whole year, as "%d.%m.%Y"')
    return column


def _codes(levels: Any, kind: str) -> dict[str, Any]:
    if kind == "boolean":
        if not isinstance(levels, dict) or {type(value) for value in levels.values()} != {bool}:
            raise ValueError('levels must map cells to true or false, as in {"ja": true}')
        pairs = list(levels.items())
    elif isinstance(levels, (dict, list)) and levels:
        given = levels.items() if isinstance(levels, dict) else zip(levels, levels)
        pairs = [(_spelled(cell, "levels"), _spelled(level, "levels")) for cell, level in given]
        if not all(level.strip() for _, level in pairs):
            raise ValueError("a level must not be empty")
    else:
        raise ValueError('levels must list them, or map cells to them as in {"w": "female"}')
    return once_each((level_key(cell), level) for cell, level in pairs)


def _text(given: Mapping[str, Any], key: str) -> str | None:
    if key in given and not (isinstance(given[key], str) and given[key].strip()):
        raise ValueError(f"{key} must be text, not {json.dumps(given[key])}")
    return _spelled(given[key], key) if key in given else None


def _number(given: Mapping[str, Any], key: str, default: float) -> float:
    value = given.get(key, default)
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise ValueError(f"{key} must be a number, not {json.dumps(value)}")
    return float(value)


def _spelled(value: Any, key: str) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"{key} takes text or numbers, not {json.dumps(value)}")
    # JSON can spell half of a character, which could not be sent.
    return str(value).encode().decode()
