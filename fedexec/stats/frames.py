"""A researcher's own data frame, as the numbers that expressions work on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import CLIENT
from fedexec.stats import parsing, units
from fedexec.stats.columns import Kind
from fedexec.stats.notes import label


def columns_of(frame: Any, kinds: Mapping[str, Kind], method: str) -> dict[str, np.ndarray]:
    """It must have the study's names, units and levels."""
    names = {name: "client" if name == CLIENT else name for name in kinds}
    if not isinstance(frame, pd.DataFrame) or not set(names.values()) <= set(frame.columns):
        raise ArgumentError(label(f"{method} takes a data frame with {', '.join(names.values())}."))
    for shown in names.values():
        if list(frame.columns).count(shown) > 1:
            raise ArgumentError(f"The frame has two columns called {label(shown)}.")
    return {name: _floats(frame[shown], shown, kinds[name]) for name, shown in names.items()}


def _floats(column: pd.Series, name: str, kind: Kind) -> np.ndarray:
    if isinstance(kind, list):
        codes, levels = pd.factorize(column)
        return np.array([*(parsing.position_of(v, kind, name) for v in levels), np.nan])[codes]
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if kind == "date" and not pd.api.types.is_numeric_dtype(column):
            return units.days_of(column)
        values = column.astype("Float64").to_numpy(float, na_value=np.nan)
        known = values[~np.isnan(values)]
        fits = np.isin(known, (0, 1)) if kind == "boolean" else np.isfinite(known)
        if fits.all() and column.dtype.kind not in "mM":
            return values
    raise ArgumentError(f"Every value of {label(name)} must be a {kind}, or missing.")
