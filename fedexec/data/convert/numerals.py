"""Reads numbers as people write them, a column at a time."""

from __future__ import annotations

import string
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import to_mask

MISSING = (
    *("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "\\n"),
    # Stata's and SAS's.
    *(f".{letter}" for letter in ("", *string.ascii_lowercase)),
    # The errors that Excel writes to a CSV file. In a workbook they are missing too.
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)

_PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_SPACES = r"[ '\x{a0}\x{202f}\x{2019}]"


def _with_decimal(mark: str, grouping: str) -> str:
    whole = rf"\d*|[1-9]\d{{0,2}}(({grouping}|{_SPACES})\d{{3}})+"
    return rf"^[-+]?({whole})({mark}\d+(e[-+]?\d+)?)?$"


_POINT_STYLE = _with_decimal(r"\.", ",")
_COMMA_STYLE = _with_decimal(",", r"\.")
# Either a thousand and more, or a little over one.
_EITHER_STYLE = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


@dataclass(frozen=True)
class Numerals:
    """A column of text, respelled. Masks say why a cell is null in `text`."""

    text: pa.Array
    unreadable: np.ndarray
    ambiguous: np.ndarray

    @property
    def floats(self) -> np.ndarray:
        return self.text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def respell(cells: pa.Array, decimal_mark: str, alone: bool) -> Numerals:
    """Rewrites each number with a decimal point and no grouping.

    A lone mark before three digits is never taken to group thousands. It is a decimal mark where
    the column or the file shows that it is one, and otherwise ambiguous. If each cell is read
    `alone`, the column shows nothing.
    """
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")
    missing = to_mask(pc.or_kleene(text.is_null(), pc.is_in(text, pa.array(MISSING))))
    readable = _matches(text, _PLAIN)
    ambiguous = np.zeros(len(text), bool)
    if decimal_mark != "." or not (readable | missing).all():
        either, point_style, comma_style = _styles(text)
        point, comma = _has(text, "."), _has(text, ",")
        marks = {decimal_mark} if alone else _marks(text) or {decimal_mark}
        ambiguous = either & ((point & (marks != {"."})) | (comma & (marks != {","})))
        comma_style &= ~(either & point)
        point_style &= ~(either & comma)
        digits = pc.replace_substring_regex(text, _SPACES, "")
        as_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
        text = pc.if_else(point_style, pc.replace_substring(digits, ",", ""), text)
        text = pc.if_else(comma_style, as_comma, text)
        readable = _matches(text, _PLAIN) & ~ambiguous
    text = pc.if_else(readable, pc.utf8_ltrim(text, "+"), None)
    return Numerals(text, ~(readable | missing | ambiguous), ambiguous)


def decimal_marks(cells: pa.Array) -> set[str]:
    """The marks that some cell uses in a way that can only be decimal."""
    return _marks(pc.utf8_lower(pc.utf8_trim_whitespace(cells)))


def _marks(text: pa.Array) -> set[str]:
    either, point_style, comma_style = _styles(text)
    styles = {".": point_style, ",": comma_style}
    return {mark for mark, style in styles.items() if (style & ~either & _has(text, mark)).any()}


def _styles(text: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _matches(text, _EITHER_STYLE), _matches(text, _POINT_STYLE), _matches(text, _COMMA_STYLE)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return to_mask(pc.match_substring_regex(text, pattern))


def _has(text: pa.Array, mark: str) -> np.ndarray:
    return to_mask(pc.match_substring(text, mark))
