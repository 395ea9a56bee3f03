"""A fitted model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import columns_in, evaluate
from fedexec.stats import cox, validation
from fedexec.stats.by_client import ByClient
from fedexec.stats.coefficients import Coefficients
from fedexec.stats.frames import columns_of
from fedexec.stats.models import Model
from fedexec.stats.notes import (
    as_text,
    effective_rows,
    label,
    noted,
    people_withheld,
    uneven_weights,
)
from fedexec.stats.weights import PropensityWeights, from_propensity, in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from fedexec.stats.cohort import Cohort

_MEANS = {"binomial": special.expit, "poisson": np.exp}


class Fit(Coefficients):
    """What `Cohort.glm` and `Cohort.cox` return. Tests and intervals are Wald's, as in statsmodels.

    `by_client`, `check_ph` and `validate` ask the sites again.

    Attributes:
        params: The coefficients, by term.
        bse: Their standard errors, of the kind `cov_type`.
        pvalues: Two-sided, from the normal distribution.
        llf: The log-likelihood, which for Cox's model is the partial one.
        nobs: How many rows it was fitted to.
        random_sd: The standard deviation of the random intercepts, or None.
        data_versions: For each client, a digest that changes when the columns that were read do. It
            is None for a client of fewer than `min_people`.
        notes: What the sites withheld, in sentences. Each table and plot of the fit shows them.
    """

    def __init__(self, model: Model, weights: str | PropensityWeights | None) -> None:
        found, header, self._model = model.estimate, model.estimate.header, model
        self.llf, self.nobs, self.cov_type = float(found.likelihood), header.used, found.cov_type
        self.random_sd, self.data_versions = found.random_sd, dict(model.versions)
        left_out = "an unknown number" if header.uncounted else header.rows - header.used
        legend, notes = list(found.legend), [*people_withheld(header), *map(label, found.notes)]
        if weights is not None and self.cov_type == "nonrobust":  # They are counts, or precisions.
            legend.append(f"Weighted by {in_words(weights)}. Standard errors are not robust.")
        elif weights is not None:
            worth = f"{effective_rows(header):,.0f}"
            legend.append(f"Weighted by {in_words(weights)}, for an effective sample of {worth}.")
            notes += uneven_weights(header)
        if self.random_sd is not None:
            legend.append(
                f"The random intercepts have a standard deviation of {self.random_sd:.4f}."
            )
        heading = (
            f"{label(model.title)}\n{self.nobs} rows used, {left_out} left out for missing values"
            f"{' or a weight of 0' * (weights is not None)}. Log-likelihood {self.llf:.3f}"
            f"{as_text(legend)}"
        )
        super().__init__(heading, model.design.names, found.coefficients, found.errors, notes)

    def cov_params(self) -> pd.DataFrame:
        """The coefficients' covariance."""
        names = self._model.design.names
        return noted(pd.DataFrame(self._model.estimate.covariance, names, names), self.notes)

    def predict(self, frame: pd.DataFrame) -> pd.Series:
        """For each row of your own data frame, the mean response, or NaN if a value is missing.

        Of Cox's model it is the log hazard ratio against a row of zeros. A random intercept is 0.
        """
        model, score = self._model, self._model.score()
        kinds = {name: model.query.names[name] for name in columns_in([score])}
        columns = columns_of(frame, kinds, "predict")
        for name, is_seen in model.design.seen.items():
            if np.any(evaluate(is_seen, columns) == 0):
                raise ArgumentError(
                    f"{name} has a level in this frame that the fit has no term for."
                )
        linear = np.full(len(frame), evaluate(score, columns))
        if np.isinf(linear).any():
            raise ArgumentError(
                f"In the frame's row {frame.index[np.isinf(linear)][0]}, a term is not a finite "
                "number, as with log(0) or a division by 0."
            )
        return pd.Series(_MEANS.get(model.family or "", np.asarray)(linear), frame.index)

    def propensity_weights(
        self, estimand: str = "ate", stabilized: bool = False
    ) -> PropensityWeights:
        """Of a binomial fit of who was treated, for any `weights=`. The sites work them out.

        Args:
            estimand: Whom both arms are made to resemble: everybody ("ate"), the treated ("att"),
                or those who could have had either ("overlap").
            stabilized: Scales each arm's weights, so that their total goes with its size.
        """
        return from_propensity(self._model, estimand, stabilized)

    def by_client(self) -> ByClient:
        """The model fitted at each client, and each term pooled by random effects."""
        return ByClient(self._model)

    def check_ph(self) -> pd.DataFrame:
        """Tests proportional hazards: `chisq`, `df` and `p` for each term, and `GLOBAL`."""
        if (model := self._model).family is not None:
            raise ArgumentError("check_ph is for a fit of cox.")
        return model.query.answer(cox.check_ph, model.design, model.estimate)

    def validate(self, cohort: Cohort | None = None) -> validation.Validation:
        """`concordance` and calibration, for each client and overall. `.plot()` draws them.

        Args:
            cohort: The rows to try the model on. By default, those that it was fitted to.
        """
        if cohort is not None and not hasattr(cohort, "_query"):
            raise ArgumentError("validate takes a Cohort. For a data frame, use predict.")
        own = self._model.query
        return validation.validate(self._model, cohort._query(own.statistic) if cohort else own)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each term's 95% interval: as a ratio of odds, rates or hazards where it is one."""
        from fedexec.stats.plots import plot_terms  # matplotlib is in an extra.

        return plot_terms(self.summary(), self._model.ratio, ax)
