"""Coefficients with Wald's tests and intervals, and the table that shows them."""

from __future__ import annotations

import html
import numbers
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from fedexec.errors import ArgumentError
from fedexec.stats.notes import NotedFrame, as_html, as_text, noted, untypeset


class Summary(NotedFrame):
    """A data frame that shows its heading."""

    def __repr__(self) -> str:
        table = self.to_string(float_format=_number) + as_text(self.attrs.get("notes", ()))
        return f"{self.attrs.get('heading', '')}\n{table}"

    def _repr_html_(self) -> str:
        heading = html.escape(self.attrs.get("heading", "")).replace("\n", "<br>")
        table = self.to_html(float_format=_number) + as_html(self.attrs.get("notes", ()))
        return untypeset(f"<p>{heading}</p>{table}")


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.2e}"


class Coefficients:
    """Some estimates, by name. `Fit` says what the attributes are."""

    def __init__(
        self,
        heading: str,
        names: Sequence[str],
        coefficients: np.ndarray,
        errors: np.ndarray,
        notes: Sequence[str],
    ) -> None:
        self.notes, self._heading = list(notes), heading
        self._z = coefficients / np.where(errors > 0, errors, np.nan)
        self.params, self.bse, self.pvalues = (
            noted(pd.Series(values, names), self.notes)
            for values in (coefficients, errors, 2 * stats.norm.sf(np.abs(self._z)))
        )

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower ends in column 0, and the upper ones in column 1."""
        if not isinstance(alpha, numbers.Real) or not 0 < alpha < 1:
            raise ArgumentError("alpha must be a number between 0 and 1, such as 0.05.")
        reach = stats.norm.isf(alpha / 2) * self.bse
        return noted(pd.DataFrame({0: self.params - reach, 1: self.params + reach}), self.notes)

    def summary(self) -> Summary:
        """A data frame with a row for each term, shown under a heading."""
        lower, upper = self.conf_int().T.to_numpy()
        table = {"coef": self.params, "std err": self.bse, "z": self._z}
        summary = Summary(table | {"P>|z|": self.pvalues, "[0.025": lower, "0.975]": upper})
        summary.attrs = {"heading": self._heading, "notes": self.notes}
        return summary

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
