"""Reads numbers as people write them, a column at a time."""

from __future__ import annotations

import string
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import matches, to_mask

MISSING = (
    *("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "\\n"),
    # Stata's and SAS's.
    *(f".{letter}" for letter in ("", *string.ascii_lowercase)),
    # The errors that Excel writes to a CSV file. In a workbook they are missing too.
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)

NUMBER = "number"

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


def respell(cells: pa.Array, stated: str, shown: Callable[[], str]) -> Numerals:
    """Rewrites each number with a decimal point and no grouping.

    Args:
        stated: The decimal mark, if a flag names it. Only then may a lone mark group thousands.
        shown: Gives the marks that may be taken as decimal in `1.234` and `1,234`.
    """
    text = _tidied(cells)
    missing = to_mask(pc.or_kleene(text.is_null(), pc.is_in(text, pa.array(MISSING))))
    either, point_style, comma_style = _styles(text)
    point, comma = _has(text, "."), _has(text, ",")
    if stated:
        ambiguous = point & ~comma_style if stated == "," else comma & ~point_style
        ambiguous &= point_style | comma_style | matches(text, _PLAIN)
        as_commas = comma_style & (stated == ",")
    else:
        marks = shown() if either.any() else ""
        ambiguous = either & ~(point & ("." in marks)) & ~(comma & ("," in marks))
        as_commas = comma_style & ~(either & point)
    if not (matches(text, _PLAIN) & ~(as_commas & point) | missing).all():
        digits = pc.replace_substring_regex(text, _SPACES, "")
        text = pc.if_else(point_style, pc.replace_substring(digits, ",", ""), text)
        with_point = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
        text = pc.if_else(as_commas, with_point, text)
    readable = matches(text, _PLAIN) & ~ambiguous
    text = pc.if_else(readable, pc.utf8_ltrim(text, "+"), None)
    return Numerals(text, ~(readable | missing | ambiguous), ambiguous)


def signs(cells: pa.Array) -> set[str]:
    """`NUMBER` if there is one, and each mark that can only be decimal in some cell."""
    text = _tidied(cells)
    either, point_style, comma_style = _styles(text)
    styles = {".": point_style, ",": comma_style}
    marks = {mark for mark, style in styles.items() if (style & ~either & _has(text, mark)).any()}
    numbers = (point_style | comma_style | matches(text, _PLAIN)) & matches(text, r"\d")
    return marks | ({NUMBER} if numbers.any() else set())


def has_doubtful(cells: pa.Array) -> bool:
    return bool(matches(_tidied(cells), _EITHER_STYLE).any())


def _tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")


def _styles(text: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return matches(text, _EITHER_STYLE), matches(text, _POINT_STYLE), matches(text, _COMMA_STYLE)


def _has(text: pa.Array, mark: str) -> np.ndarray:
    return to_mask(pc.match_substring(text, mark))
