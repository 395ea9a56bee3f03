"""Reads dates, as days since 1970-01-01."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Cells, is_bytes, is_text, matches, to_mask
from fedexec.data.convert.numerals import MISSING
from fedexec.data.convert.spelling import local_clock, to_text
from fedexec.errors import DataError

AMBIGUOUS = (
    "the date does not start with its year, so its day and month are ambiguous. Write it as "
    '2024-01-31, or give the column a `format` such as "%d.%m.%Y" in the site\'s dictionary.'
)
_HAS_MONTH_NAME = (
    "the date gives its month by name. Write it as 2024-01-31, or give the column a `format` such "
    'as "%d %b %Y" in the site\'s dictionary.'
)
NOT_A_DATE = (
    "the value is not a date like 2024-01-31. Correct it, or give the column a `format` or "
    "`missing` in the site's dictionary."
)
_NOT_THE_FORMAT = (
    "the value is not a date in the `format` that the site's dictionary gives. Correct one of "
    "them, or list the value under `missing`."
)

# An offset is left aside: a date is the one on the clock at the place.
_ISO = (
    r"^\s*(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    r"(?:[T ](\d\d?):(\d\d)(?::(\d\d)(\.\d+)?)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?\s*$"
)
_YEAR_LAST = r"^\s*\d\d?[-/.] ?\d\d?[-/.] ?(\d\d|\d{4})([T ,].*)?$"
_MONTH = (
    "(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_NAMED_MONTH = (
    rf"^\s*(\d\d?[-/. ]*{_MONTH}[-/., ]*|{_MONTH}[-/. ]+\d\d?[-/, ]+)(\d\d|\d{{4}})([T ,:].*)?$"
)
ANY_ORDER = f"{_ISO}|{_YEAR_LAST}|{_NAMED_MONTH}"
_YEAR_FIRST = re.compile(_ISO)
# The formats that a dictionary's draft may give, and what their parts look like.
_FORMATS = frozenset(
    f"{mark.join(order)}{mark}%Y{time}"
    for order in (("%d", "%m"), ("%m", "%d"))
    for mark in "./-"
    for time in ("", " %H:%M", " %H:%M:%S")
)
_PARTS = {"%d": r"(0?[1-9]|[12]\d|3[01])", "%m": "(0?[1-9]|1[0-2])", "%Y": r"\d{4}"}
_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)


def is_typed(column: pa.Array) -> bool:
    return pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)


def fitting_formats(column: pa.Array) -> frozenset[str] | None:
    """Those that fit all of its dates that end in their year, or None if it has no such date."""
    cells = column.filter(pa.array(matches(column, _YEAR_LAST))).unique()

    def fits(format_: str) -> bool:
        pattern = re.sub("%.", lambda part: _PARTS.get(part[0], r"\d\d?"), re.escape(format_))
        return bool(matches(cells, rf"^\s*{pattern}\s*$").all())

    return frozenset(filter(fits, _FORMATS)) if len(cells) else None


def is_whole_date(format_: str) -> bool:
    """Whether a format keeps a date. With a year of two digits, 1951 would come back as 2051."""
    sample = datetime.datetime(1951, 11, 23, tzinfo=datetime.UTC)
    with contextlib.suppress(ValueError, re.error):
        return datetime.datetime.strptime(sample.strftime(format_), format_).date() == sample.date()
    return False


def to_days(column: pa.Array, format_: str | None = None) -> Cells:
    """Floats, in which a time of day is a fraction."""
    if is_typed(column):
        column = local_clock(column) if pa.types.is_timestamp(column.type) else column
        stamps = column.to_numpy(zero_copy_only=False)
        if stamps.dtype == "datetime64[ns]":  # More digits than a float64 has.
            stamps = stamps.astype("datetime64[us]")
        days = (stamps - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        return Cells(days, np.isnan(days))
    encoded = pc.utf8_trim_whitespace(to_text(column)).fill_null("").dictionary_encode()
    distinct, rows = encoded.dictionary, encoded.indices.to_numpy()
    days = np.array([_parse(cell, format_) for cell in distinct.to_pylist()], np.float64)
    missing = to_mask(pc.is_in(pc.utf8_lower(distinct), pa.array([*MISSING, "nat"])))
    wrong = np.isnan(days) & ~missing
    refused = {_NOT_THE_FORMAT: wrong}
    if format_ is None:
        refused = {
            AMBIGUOUS: wrong & matches(distinct, _YEAR_LAST),
            _HAS_MONTH_NAME: wrong & matches(distinct, _NAMED_MONTH),
            NOT_A_DATE: wrong,
        }
    return Cells(days[rows], missing[rows], {why: mask[rows] for why, mask in refused.items()})


def to_moments(days: Cells) -> pa.Array:
    micros = np.rint(np.nan_to_num(days.values) * (_DAY / _DAY.resolution)).astype(np.int64)
    return pa.array(micros, pa.timestamp("us"), mask=days.missing)


def holds_dates(column: pa.Array) -> bool | None:
    """Of a column that is read as numbers, so that any value tells. None if it has no value."""
    if not (is_text(column) or is_bytes(column)):
        return None if to_mask(column.is_null(nan_is_null=True)).all() else is_typed(column)
    cells = ((cell.as_py() or "").strip() for cell in to_text(column))
    first = next((cell for cell in cells if cell.lower() not in (*MISSING, "nat")), None)
    return None if first is None else _YEAR_FIRST.match(first) is not None


def require_alike(known: dict[str, bool], found: Mapping[str, bool]) -> None:
    """Adds to what a call knows of which columns hold dates, and which other numbers.

    Nothing marks 45322 as a day of Excel's, except that another client has dates in its place.
    """
    for name, is_date in found.items():
        if known.setdefault(name, is_date) != is_date:
            raise DataError(
                f"The column {name!r} holds dates at some clients or in some files, and "
                "plain numbers in others, which may count from another day. Have every site save "
                "its dates as 2024-01-31."
            )


def _parse(cell: str, format_: str | None) -> float:
    if format_ is not None:
        with contextlib.suppress(ValueError):
            return (datetime.datetime.strptime(cell, format_).replace(tzinfo=None) - _EPOCH) / _DAY
        if re.match(r"%Y.%d", format_):
            return math.nan
    # Also beside a format, since a workbook's own dates come year first whatever they show.
    if match := _YEAR_FIRST.match(cell):
        year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
        with contextlib.suppress(ValueError):
            moment = datetime.datetime(year, month, day, hour, minute, second)
            return (moment - _EPOCH + datetime.timedelta(seconds=float(match[7] or 0))) / _DAY
    return math.nan
