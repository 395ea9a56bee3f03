"""Turns a column's single values into one dtype, and says which do not fit.

Every format, and every use of it, comes through here. A cell's value depends on no other cell.
Each function takes the cells, and the batch and the name of the column that they are from.
"""

from __future__ import annotations

import contextlib
import dataclasses
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import (
    Batch,
    Cells,
    is_bytes,
    is_text,
    matches,
    null_mask,
    plain,
    spell_floats,
    to_mask,
)
from fedexec.data.convert import dates, levels, numerals
from fedexec.data.convert.spelling import has_lost_digits, to_text, wrong_kind
from fedexec.data.request import FLOATS, Field

_AMBIGUOUS = (
    "the number's mark may be decimal or may group thousands. Give a CSV file's decimal mark as "
    "--csv-decimal, or write numbers with a decimal point and no grouping."
)
_OTHER_MARK = "the number's decimal mark is not that of --csv-decimal. Correct one of them."
NOT_A_NUMBER = (
    "the value is not a number. Correct it; or name it with --csv-missing if it marks a missing "
    "value, or in `classes` if it is a label."
)
NOT_A_BOOLEAN = "the value is not true, false, yes, no, 1 or 0. Correct it."
INFINITE = "the value is infinite. Correct it, or mark it as missing."
_DATE_AMONG_NUMBERS = (
    "the value is a date and not a number, as others in its column are. A spreadsheet may have "
    "turned 1.5 into the first of May, or a date into its serial number. Correct them."
)
_LOST_DIGITS = "the value is a long number that has lost digits. Store it as text."
TRUE = ("true", "yes", "t", "y")
FALSE = ("false", "no", "f", "n")

# A spreadsheet keeps 15 digits of a number, and a float64 hardly more.
_EXACT = 10**15
_USUAL_GAPS = pa.array(["", "NA", "NaN", "?", "."])


def as_meant(batch: Batch, name: str, field: Field) -> pa.Array:
    """A column, with its file's labels in the place of its codes if the field is for words."""
    if field.dtype == "string" or field.classes:
        return levels.labelled(batch, name, field.classes)
    return for_booleans(batch, name) if field.dtype == "bool" else batch.column(name)


def for_booleans(batch: Batch, name: str) -> pa.Array:
    """Labels that say yes and no count, whichever codes they have. Of 1 and 2, 1 may mean no."""
    labels = batch.labels(name)
    said = {label.strip().lower() for label in labels.values()} & {*TRUE, *FALSE}
    from_one = "2" in labels and "0" not in labels
    return levels.labelled(batch, name) if said or from_one else batch.column(name)


def convert(column: pa.Array, field: Field, batch: Batch, name: str) -> Cells:
    column = plain(column)
    if column.null_count == len(column):  # An empty column has no type.
        column = pa.nulls(len(column), pa.string())
    if field.dtype == "string":
        data = (column if is_bytes(column) else to_text(column)).cast(pa.large_binary())
        missing = data.is_null()
        if field.size in (1, len(field.columns)):  # A CSV file cannot tell empty text from none.
            missing = pc.or_kleene(missing, pc.equal(pc.binary_length(data), 0))
        refused = {} if is_bytes(column) else {_LOST_DIGITS: has_lost_digits(column)}
        values = data.fill_null(b"").to_numpy(zero_copy_only=False)
        return Cells(values, to_mask(missing), refused)
    if field.dtype == "bool":
        return to_booleans(column, batch, name)
    if field.classes:
        labels = _to_classes(column, field)
        # One of several fields that may be the label is so if its column holds names.
        if not field.numbers_too or (labels.values >= 0).any():
            if field.numbers_too and numerals.NUMBER in batch.signs(name):
                reason = "its column holds both numbers and the names of `classes`. Keep to one."
                labels.refused[reason] = labels.values >= 0
            return dataclasses.replace(labels, values=labels.values.astype(field.dtype))
    numbers = _to_numbers_or_days(column, batch, name, widen=field.dtype == "float64")
    if field.dtype in FLOATS:
        return _to_floats(numbers, field.dtype)
    return _to_integers(numbers, column, field.dtype, batch, name)


def _to_numbers_or_days(column: pa.Array, batch: Batch, name: str, widen: bool) -> Cells:
    if dates.is_typed(column):
        return dates.to_days(column)
    numbers = to_numbers(column, batch, name, widen)
    if not numbers.refused.get(NOT_A_NUMBER, np.False_).any():
        return numbers
    is_date = matches(to_text(column), f"{dates.ANY_ORDER}|^NaT$")
    if not is_date.any():
        return numbers
    days = dates.to_days(pc.if_else(is_date, to_text(column), None))
    refused = {reason: mask & ~is_date for reason, mask in numbers.refused.items()}
    if numerals.NUMBER in batch.signs(name):
        refused[_DATE_AMONG_NUMBERS] = ~days.missing
    missing = numbers.missing | (is_date & days.missing)
    return Cells(np.where(is_date, days.values, numbers.values), missing, refused | days.refused)


def to_numbers(column: pa.Array, batch: Batch, name: str, widen: bool = True) -> Cells:
    """Integers stay so. With `widen` other numbers are float64, and as their owner sees them."""
    if column.null_count == len(column) or is_bytes(column):
        column = to_text(column)
    if is_text(column):
        return _parse_numbers(column, batch, name)
    if pa.types.is_decimal(column.type):
        column = to_text(column).cast(pa.float64())
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        if widen and values.dtype != np.float64:  # A plain cast makes 5.7 less than 5.7.
            shown = spell_floats(column).cast(pa.float64()).to_numpy(zero_copy_only=False)
            values = np.where(values == np.floor(values), values, shown)
        return Cells(values, np.isnan(values))
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    if not pa.types.is_integer(column.type):
        raise wrong_kind(column, "numbers")
    filled = column.fill_null(0) if column.null_count else column
    return Cells(filled.to_numpy(), null_mask(column))


def to_booleans(column: pa.Array, batch: Batch, name: str) -> Cells:
    if is_text(column) or is_bytes(column):
        column = _with_digits_for(to_text(column), TRUE, FALSE)
    numbers = to_numbers(column, batch, name, widen=False)
    refused = ~numbers.missing & (numbers.values != 0) & (numbers.values != 1)
    return Cells(numbers.values == 1, numbers.missing, {NOT_A_BOOLEAN: refused})


def respell(column: pa.Array, batch: Batch, name: str) -> numerals.Numerals:
    def shown() -> str:
        if not batch.style.points_are_decimal:
            return batch.decimal_mark(name)
        commas = to_mask(pc.match_substring(column, ",")).any()
        return "." + (batch.decimal_mark(name) if commas else "")

    return numerals.respell(column, batch.style.stated_mark, shown)


def mark_complaint(batch: Batch) -> str:
    return _OTHER_MARK if batch.style.stated_mark else _AMBIGUOUS


def _parse_numbers(column: pa.Array, batch: Batch, name: str) -> Cells:
    if batch.style.points_are_decimal:
        with contextlib.suppress(pa.ArrowInvalid):  # Most columns are clean, and need one cast.
            gaps = pc.is_in(column, _USUAL_GAPS)
            filled = pc.if_else(gaps, None, column) if gaps.true_count else column
            values = filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if np.isfinite(values).sum() + filled.null_count == len(values):
                return Cells(values, np.isnan(values))
    parsed = respell(_with_digits_for(column, ("true",), ("false",)), batch, name)
    values = parsed.floats
    refused = {
        mark_complaint(batch): parsed.ambiguous,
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
    infinite = np.isinf(numbers.values)
    refused = {_too_large(dtype): np.isinf(values) & ~infinite, **numbers.refused}
    return dataclasses.replace(numbers, values=values, refused=refused | {INFINITE: infinite})


def _to_integers(numbers: Cells, column: pa.Array, dtype: str, batch: Batch, name: str) -> Cells:
    limits = np.iinfo(dtype)
    values, refused = numbers.values, dict(numbers.refused)
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), 0, values).astype(np.float64)
        reason = f"the value is not a whole number, as {dtype} needs. Correct it or ask for floats."
        refused[reason] = values != np.floor(values)
        long = np.isfinite(values) & (np.abs(values) >= _EXACT)
        if long.any() and limits.bits == 64:
            digits = respell(to_text(column).filter(long), batch, name).text.to_pylist()
            refused[_LOST_DIGITS], values = long.copy(), values.astype(object)
            refused[_LOST_DIGITS][long] = ["e" in number for number in digits]
            values[long] = list(map(decimal.Decimal, digits))
            refused[reason][long] = [v != v.to_integral_value() for v in values[long]]
    outside = (values < limits.min) | (values > limits.max)
    if outside.any():
        refused = {_too_large(dtype): outside, **refused}
        values = np.where(outside, 0, values)
    return dataclasses.replace(numbers, values=values.astype(dtype, copy=False), refused=refused)


def _to_classes(column: pa.Array, field: Field) -> Cells:
    found = levels.positions(column, field.classes)
    reason = "the label is not one of `classes`. Add it there, or correct it."
    return Cells(found, found == levels.MISSING, {reason: found == levels.UNKNOWN})


def _too_large(dtype: str) -> str:
    return f"the value is outside the range of {dtype}. Correct it, or ask for a wider type."
