"""Edges and times, as their asker gave them and as the sites count them."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import Expression

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "us")
# As days since 1970, numbers in these ranges are surely years, or ticks or YYYYMMDD.
_NOT_DAYS = ((1800, 2200), (3e6, np.inf))


def days_of(moments: Any) -> Any:
    """Since 1970, of dates or of their ISO text. Raises `ValueError` if they have a time zone."""
    found = pd.DatetimeIndex(pd.to_datetime(moments, format="ISO8601"))
    if found.tz is not None:
        raise ValueError("they have a time zone")
    return (found.to_numpy("datetime64[us]") - _EPOCH) / _DAY


def rising(
    given: Any, what: str, tree: Expression, is_date: bool, least: int
) -> tuple[np.ndarray, pd.Index]:
    """In the unit of the expression `tree`, and as they are to be shown."""
    given = given.numpy() if tf.is_tensor(given) else given
    values, shown = np.array([np.nan]), pd.Index([])
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(given, Iterable) and not isinstance(given, (str, bytes, dict, set)):
            values, shown = _converted(list(given), is_date, _is_in_days(tree))
    if len(values) >= least and not np.isnan(values).any() and np.all(values[1:] > values[:-1]):
        return values, shown
    wanted = "dates without a time zone, as in ['2024-01-01', '2024-07-01', '2025-01-01']"
    if not is_date:
        wanted = (
            "numbers that a float can hold, as in [0, 30, 365]. Text and dates are not numbers, "
            "and timedeltas are only for one date minus another"
        )
    raise ArgumentError(f"{what} must be a rising list of {least} or more {wanted}.")


def _converted(items: list, is_date: bool, is_in_days: bool) -> tuple[np.ndarray, pd.Index]:
    def all_are(*types: type) -> bool:
        return all(isinstance(item, types) for item in items)

    if is_date and all_are(datetime.date, np.datetime64):
        items = [pd.Timestamp(item).isoformat() for item in items]
    if is_date and all_are(str):
        for item in items:  # pandas would take "2020" and "now" too.
            datetime.datetime.fromisoformat(item)
        return days_of(items), pd.to_datetime(items, format="ISO8601")
    if is_in_days and all_are(datetime.timedelta, np.timedelta64):
        spans = pd.TimedeltaIndex(list(map(pd.Timedelta, items)))
        return spans.to_numpy() / _DAY, spans
    # Booleans and NumPy's timedelta pass for integers.
    has_other_meaning = any(isinstance(item, (bool, np.timedelta64)) for item in items)
    if has_other_meaning or not all_are(numbers.Real, decimal.Decimal):
        raise TypeError
    values = np.array(items, float)
    finite = values[np.isfinite(values)]
    is_not_days = any(np.all((low < finite) & (finite < high)) for low, high in _NOT_DAYS)
    if is_date and len(finite) and is_not_days:
        raise ValueError
    is_whole = all_are(numbers.Integral) and np.all(np.abs(values) < 2**53)
    return values, pd.Index(values.astype(int) if is_whole else values)


def _is_in_days(tree: Expression) -> bool:
    if not isinstance(tree, list):
        return False
    if tree[0] in ("if", "abs", "floor", "ceil"):
        return all(map(_is_in_days, tree[2:] if tree[0] == "if" else tree[1:]))
    return tree[0] == "days"
