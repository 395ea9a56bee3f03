"""Turns a column of single values into one dtype, and says which values do not fit."""

from __future__ import annotations

import contextlib
import dataclasses
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Cells, is_bytes, is_text, plain, to_mask
from fedexec.data.convert import dates, numerals
from fedexec.data.convert.spelling import label_key, to_text, wrong_kind
from fedexec.data.request import FLOATS, Field

AMBIGUOUS = (
    "the number's mark may be decimal or may group thousands. Name the decimal mark with "
    "--csv-decimal, or save the file with commas between cells, decimal points, and no thousands "
    "separators."
)
NOT_A_NUMBER = (
    "the value is not a number. Correct it; or name it with --csv-missing if it marks a missing "
    "value, or in `classes` if it is a label."
)
NOT_A_BOOLEAN = "the value is not true, false, yes, no, 1 or 0. Correct it."
INFINITE = (
    "the value is infinite, so training gets nothing from this client. Correct it, or name it "
    "with --csv-missing."
)
TRUE = ("true", "yes", "t", "y")
FALSE = ("false", "no", "f", "n")

# Above this a float64 no longer tells neighbouring integers apart.
_EXACT = 2**53


def convert(column: pa.Array, field: Field, decimal_mark: str, alone: bool) -> Cells:
    """The last two are those of the column's `Batch`."""
    column = plain(column)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if field.dtype == "string":
        data = (column if is_bytes(column) else to_text(column)).cast(pa.large_binary())
        missing = data.is_null()
        if field.size in (1, len(field.columns)):  # A CSV file cannot tell empty text from none.
            missing = pc.or_kleene(missing, pc.equal(pc.binary_length(data), 0))
        return Cells(data.fill_null(b"").to_numpy(zero_copy_only=False), to_mask(missing))
    if field.classes:
        labels = _to_classes(column, field)
        if not field.numbers_too or (labels.values >= 0).any():
            return dataclasses.replace(labels, values=labels.values.astype(field.dtype))
    if field.dtype == "bool":
        return to_booleans(column, alone)
    numbers = _to_numbers_or_days(column, decimal_mark, alone)
    if field.dtype in FLOATS:
        return _to_floats(numbers, field.dtype)
    return _to_integers(numbers, column, field.dtype, decimal_mark, alone)


def _to_numbers_or_days(column: pa.Array, decimal_mark: str, alone: bool) -> Cells:
    if dates.is_typed(column):
        return dates.to_days(column)
    numbers = to_numbers(column, decimal_mark, alone)
    # A date among numbers is a mistake, as when a spreadsheet has taken 1.5 for the first of May.
    has_no_number = numbers.refused and np.isnan(numbers.values).all()
    if has_no_number and not alone and dates.spelled_as(column, dates.ANY_ORDER).any():
        return dates.to_days(column)
    return numbers


def to_numbers(column: pa.Array, decimal_mark: str, alone: bool) -> Cells:
    """Numbers in the type that they are stored in, or as float64 if they are text."""
    if is_bytes(column) or pa.types.is_decimal(column.type):
        column = to_text(column)
    if is_text(column):
        return _parse_numbers(column, decimal_mark, alone)
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        return Cells(values, np.isnan(values))
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    if not pa.types.is_integer(column.type):
        raise wrong_kind(column, "numbers")
    if not column.null_count:
        return Cells(column.to_numpy(), np.zeros(len(column), bool))
    return Cells(column.fill_null(0).to_numpy(), to_mask(column.is_null()))


def to_booleans(column: pa.Array, alone: bool) -> Cells:
    if is_text(column) or is_bytes(column):
        column = _with_digits_for(to_text(column), TRUE, FALSE)
    numbers = to_numbers(column, ".", alone)
    refused = ~numbers.missing & (numbers.values != 0) & (numbers.values != 1)
    return Cells(numbers.values == 1, numbers.missing, {NOT_A_BOOLEAN: refused})


def _parse_numbers(column: pa.Array, decimal_mark: str, alone: bool) -> Cells:
    if decimal_mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # Most columns are clean, and need one cast.
            values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            # Arrow knows more spellings of NaN than the code below, to which one cell can lead.
            spells_nan = alone and np.isnan(values).sum() > column.null_count
            if not (spells_nan or np.isinf(values).any()):
                return Cells(values, np.isnan(values))
    parsed = numerals.respell(_with_digits_for(column, ("true",), ("false",)), decimal_mark, alone)
    values = parsed.floats
    refused = {
        AMBIGUOUS: parsed.ambiguous,
        NOT_A_NUMBER: parsed.unreadable,
        _too_large("float64"): np.isinf(values) & ~to_mask(pc.match_substring(parsed.text, "inf")),
    }
    return Cells(values, np.isnan(values) & ~parsed.ambiguous & ~parsed.unreadable, refused)


def _with_digits_for(column: pa.Array, ones: tuple[str, ...], zeros: tuple[str, ...]) -> pa.Array:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    words = pc.if_else(pc.is_in(words, pa.array(ones)), "1", words)
    return pc.if_else(pc.is_in(words, pa.array(zeros)), "0", words)


def _to_floats(numbers: Cells, dtype: str) -> Cells:
    with np.errstate(over="ignore"):
        values = numbers.values.astype(dtype)
    values[numbers.missing] = np.nan
    overflowed = np.isinf(values) & ~np.isinf(numbers.values)
    return Cells(values, numbers.missing, {_too_large(dtype): overflowed, **numbers.refused})


def _to_integers(
    numbers: Cells, column: pa.Array, dtype: str, decimal_mark: str, alone: bool
) -> Cells:
    limits = np.iinfo(dtype)
    values, refused = numbers.values, dict(numbers.refused)
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), 0, values).astype(np.float64)
        reason = f"the value is not a whole number, as {dtype} needs. Correct it or ask for floats."
        refused[reason] = values != np.floor(values)
        rounded = np.flatnonzero(np.isfinite(values) & (np.abs(values) >= _EXACT))
        if len(rounded) and limits.bits == 64:
            if pa.types.is_floating(column.type):
                reason = "the value is stored as a float that has lost digits. Store integers."
                refused[reason] = np.abs(values) >= _EXACT
            else:
                digits = numerals.respell(to_text(column).take(rounded), decimal_mark, alone).text
                values = values.astype(object)
                values[rounded] = list(map(decimal.Decimal, digits.to_pylist()))
                refused[reason][rounded] = [v != v.to_integral_value() for v in values[rounded]]
    outside = (values < limits.min) | (values > limits.max)
    if outside.any():
        refused[_too_large(dtype)] = outside
        values = np.where(outside, 0, values)
    return Cells(values.astype(dtype, copy=False), numbers.missing, refused)


def _to_classes(column: pa.Array, field: Field) -> Cells:
    """Numbers the labels, with -1 for a missing one and -2 for an unknown one."""
    numbers = {label_key(name): number for number, name in enumerate(field.classes)}

    def number(label: str) -> int:
        label = label_key(label)
        for spelling in (label, label.removesuffix(".0")):
            if spelling in numbers:
                return numbers[spelling]
        return -1 if label.lower() in numerals.MISSING else -2

    encoded = to_text(column).fill_null("").dictionary_encode()
    distinct = np.array([number(label) for label in encoded.dictionary.to_pylist()], np.int64)
    values = distinct[encoded.indices.to_numpy()]
    reason = "the label is not one of `classes`. Add it there, or correct it."
    return Cells(values, values == -1, {reason: values == -2})


def _too_large(dtype: str) -> str:
    return f"the value is outside the range of {dtype}. Correct it, or ask for a wider type."
