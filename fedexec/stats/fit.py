"""A fitted model."""

from __future__ import annotations

import html
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import stats

from fedexec.errors import ArgumentError
from fedexec.site_stats.steps import Header
from fedexec.stats.notes import (
    NotedFrame,
    as_html,
    as_text,
    label,
    noted,
    people_withheld,
    untypeset,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Fit:
    """What `Cohort.glm` and `Cohort.cox` return. Tests and intervals are Wald's, as in statsmodels.

    If anybody has several rows, the errors are clustered by person, and `summary` says so.

    Attributes:
        params: The coefficients, by term.
        bse: Their standard errors.
        pvalues: Two-sided, from the normal distribution.
        llf: The log-likelihood, which for Cox's model is the partial one.
        nobs: How many rows it was fitted to.
        notes: What the sites withheld, in sentences. Each table and plot of the fit shows them.
    """

    def __init__(
        self,
        title: str,
        names: Sequence[str],
        coefficients: np.ndarray,
        covariance: np.ndarray,
        likelihood: float,
        header: Header,
        ratio: str | None,
        notes: Sequence[str],
        legend: Sequence[str],
    ) -> None:
        self.notes = [*people_withheld(header), *map(label, notes)]
        errors = np.sqrt(np.maximum(np.diag(covariance), 0))
        pvalues = 2 * stats.norm.sf((pd.Series(coefficients) / errors).abs())
        self.params, self.bse, self.pvalues = (
            noted(pd.Series(values, names), self.notes)
            for values in (coefficients, errors, pvalues)
        )
        self.llf, self.nobs = float(likelihood), header.used
        self._title, self._ratio, self._legend = label(title), ratio, legend
        self._left_out = "an unknown number" if header.uncounted else header.rows - header.used

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower ends in column 0, and the upper ones in column 1."""
        if not isinstance(alpha, numbers.Real) or not 0 < alpha < 1:
            raise ArgumentError("alpha must be a number between 0 and 1, such as 0.05.")
        reach = stats.norm.isf(alpha / 2) * self.bse
        return noted(pd.DataFrame({0: self.params - reach, 1: self.params + reach}), self.notes)

    def summary(self) -> Summary:
        """A data frame with a row for each term, shown under the number of rows that were used."""
        lower, upper = self.conf_int().T.to_numpy()
        table = {"coef": self.params, "std err": self.bse, "z": self.params / self.bse}
        table.update({"P>|z|": self.pvalues, "[0.025": lower, "0.975]": upper})
        summary = Summary(table)
        summary.attrs["heading"] = (
            f"{self._title}\n{self.nobs} rows used, {self._left_out} left out for missing values. "
            f"Log-likelihood {self.llf:.3f}{as_text(self._legend)}"
        )
        summary.attrs["notes"] = self.notes
        return summary

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each term's 95% interval: as a ratio of odds, rates or hazards where it is one."""
        from fedexec.stats.plots import plot_intervals  # matplotlib is in an extra.

        return plot_intervals(self.params, self.conf_int(), self._ratio, ax)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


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
