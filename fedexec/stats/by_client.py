"""A model at each client, and a random-effects meta-analysis of those."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from fedexec.errors import ArgumentError, ComputationError, DataError, PolicyError, facts
from fedexec.stats import models, newton
from fedexec.stats.coefficients import Coefficients, Summary
from fedexec.stats.description import as_counts
from fedexec.stats.estimates import Estimate
from fedexec.stats.formulas import INTERCEPT, Design
from fedexec.stats.models import Model
from fedexec.stats.notes import label, listed, noted, people_withheld
from fedexec.stats.query import EmptyCohort, Query, RowsChanged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")


def attempt(query: Query, method: Callable[..., T], *arguments: Any) -> T | str:
    """The answer, or why these rows have none. A site's no to the question itself is raised."""
    try:
        return query.answer(method, *arguments)
    except EmptyCohort:
        raise
    except (ComputationError, DataError, PolicyError) as error:
        too_few = ["min_people"] + ["min_clients"] * (query.only is not None)
        if isinstance(error, PolicyError) and facts(error).rule not in too_few:
            raise
        return label(str(error))


def of_one_version(query: Query, step: str, work: Callable[[], T]) -> T:
    """Does work that has several answers, and again if the step shows other rows after it."""

    def version(own: Query) -> int:
        own.ask(step)
        return own.header.version

    def checked(_: Query) -> T:
        before, result = attempt(query, version), work()
        if attempt(query, version) != before:
            raise RowsChanged
        return result

    return query.answer(checked)


def at_each(query: Query, method: Callable[[Query], T]) -> dict[str, T]:
    """For each client that has rows in the cohort."""
    found = {}
    for client in query.clients:
        with contextlib.suppress(EmptyCohort):
            found[label(client)] = method(dataclasses.replace(query, only=client))
    return found


class ByClient(Coefficients):
    """What `Fit.by_client` returns. `params`, `bse` and `pvalues` are the pooled ones, by term.

    Attributes:
        tau2: By term, the variance of the clients' true coefficients, by REML.
        i2: The share of the estimates' variance which that is, from 0 to 1.
        estimates: The coefficients, by client and term. NaN where a client's rows do not give one.
        errors: Their standard errors.
        unfit: For each client at which the model has no answer, the reason.
    """

    def __init__(self, model: Model) -> None:
        design, self._ratio = model.design, model.ratio
        arguments = _partly, design, model.estimate.cov_type
        query = model.query.about(random=False)
        results = of_one_version(
            model.query, "versions", lambda: at_each(query, lambda own: attempt(own, *arguments))
        )
        self.unfit = {name: each for name, each in results.items() if isinstance(each, str)}
        fits = {name: each for name, each in results.items() if not isinstance(each, str)}
        notes = by_note({name: [f"No fit. {cause_in(why)}"] for name, why in self.unfit.items()})
        if not fits:
            raise DataError(" ".join(["The model has no answer at any one client.", *notes]))
        notes += by_note({name: people_withheld(each.header) for name, each in fits.items()})
        self._rows = pd.Series({name: each.header.used for name, each in fits.items()})
        self._common_notes = list(notes)
        coefficients = pd.DataFrame([e.coefficients for e in fits.values()], fits, design.names)
        errors = pd.DataFrame([each.errors for each in fits.values()], fits, design.names)
        # An error of 0 would give that client all the weight.
        coefficients, errors = coefficients.where(errors > 0), errors.where(errors > 0)
        notes += _lacking(errors)
        pooled = [_pooled(coefficients[t].dropna(), errors[t].dropna() ** 2) for t in design.names]
        means, deviations, tau2, i2 = np.array(pooled).T
        where = f"{len(fits)} of {len(results)} clients"
        heading = f"{label(model.title)}\nFitted at {where}, and pooled by random effects (REML)."
        super().__init__(heading, design.names, means, deviations, notes)
        self.tau2, self.i2 = (noted(pd.Series(each, design.names), notes) for each in (tau2, i2))
        self.estimates, self.errors = (
            noted(each.reindex(list(results)), notes) for each in (coefficients, errors)
        )

    def summary(self, term: str | None = None) -> Summary:
        """The pooled terms. Or for one `term`, each client's estimate and `share` of the weight."""
        table = super().summary()
        if term is None:
            table["tau2"], table["i2"], table["clients"] = self.tau2, self.i2, self.errors.count()
            return table
        self._check(term)
        own, errors = self.estimates[term], self.errors[term]
        heading = f"{self._heading}\n{term}: {self._spread(term)}"
        both = np.append(own, self.params[term]), np.append(errors, self.bse[term])
        notes = self._common_notes + _lacking(self.errors.loc[self._rows.index, [term]])
        table = Coefficients(heading, [*own.index, "pooled"], *both, notes).summary()
        weights = 1 / (errors**2 + np.nan_to_num(self.tau2[term]))
        rows = self._rows.reindex(own.index).where(own.notna())
        table["share"] = [*weights / weights.sum(), 1 if own.count() else np.nan]
        table.insert(0, "rows", as_counts(rows := np.append(rows, rows.sum()), np.isnan(rows)))
        return table

    def plot(self, term: str, ax: Axes | None = None) -> Axes:
        """A forest plot: each client's 95% interval, and the pooled one."""
        from fedexec.stats.plots import plot_forest  # matplotlib is in an extra.

        self._check(term)
        if np.isnan(self.params[term]):
            raise DataError(f"No one client can estimate {term}. The fit's own plot() shows it.")
        ratio = None if term == INTERCEPT else self._ratio
        return plot_forest(self.summary(term), term, ratio, self._spread(term), ax)

    def _spread(self, term: str) -> str:
        if np.isnan(tau2 := self.tau2[term]):
            return "τ² needs two clients"
        alike = ": the clients differ no more than by chance" * bool(tau2 == 0)
        return f"τ² = {tau2:.3g}, I² = {self.i2[term]:.0%}{alike}"

    def _check(self, term: Any) -> None:
        names = list(self.params.index)
        if term not in names:
            near = [name for name in names if str(term) in name]
            near = near or difflib.get_close_matches(str(term), names) or names
            raise ArgumentError(f"The model has no term {term!r}. It has {listed(near)}.")


def by_note(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """From each client's notes. Each is said once, after the names of those who have it."""
    names: dict[str, list[str]] = {}
    for name, own in notes.items():
        for note in dict.fromkeys(own):
            names.setdefault(note, []).append(name)
    return [f"{listed(each)}: {note}" for note, each in names.items()]


def cause_in(error: str) -> str:
    """Without the advice that follows it, which a table has no room for."""
    return error.partition(". ")[0].removesuffix(".") + "."


def _lacking(errors: pd.DataFrame) -> list[str]:
    nowhere, notes = listed(errors.columns[errors.count() == 0]), {}
    for name, own in errors.dropna(axis=1, how="all").iterrows():
        if terms := listed(own.index[own.isna()]):
            notes[name] = [
                f"No estimate of {terms}: a level is absent, or terms do not vary apart."
            ]
    return [f"No one client can estimate {nowhere}."] * bool(nowhere) + by_note(notes)


def _partly(query: Query, design: Design, cov_type: str) -> Estimate:
    """With NaN for the terms that these rows cannot tell apart, such as a level that they lack."""
    with contextlib.suppress(newton.CollinearTerms, DataError):  # Fewer terms may need fewer rows.
        return models.estimate(query, design, cov_type)
    zeros = np.zeros((1, len(design.names)))
    (means,), (squares,) = query.sums(zeros, design=design.products).moments(zeros)
    kept = (means != 0) | (squares != 0)
    if not kept.any():
        raise DataError("No term varies.")
    known = kept.copy()
    try:
        found = models.estimate(query, design.only(kept), cov_type)
    except newton.CollinearTerms as error:
        if error.dependent.all():
            raise
        present = np.flatnonzero(kept)
        known[present], kept[present] = ~error.involved, ~error.dependent
        known[0] &= design.names[0] != INTERCEPT  # It takes up the mean of what is left out.
        found = models.estimate(query, design.only(kept), cov_type)
    placed, unknown = np.eye(len(kept))[kept], np.where(known, 0, np.nan)
    found.coefficients = found.coefficients @ placed + unknown
    found.covariance = placed.T @ found.covariance @ placed + np.diag(unknown)
    return found


def _pooled(values: pd.Series, variances: pd.Series) -> tuple[float, ...]:
    """The mean, its error, tau² and I², as metafor's `rma` gives them."""
    y, v = values.to_numpy(), variances.to_numpy()
    if len(y) < 2:
        return (y[0], v[0] ** 0.5, np.nan, np.nan) if len(y) else (np.nan,) * 4

    def deviance(tau2: float) -> float:
        w = 1 / (v + tau2)
        return np.log(w.sum()) - np.log(w).sum() + w @ (y - np.average(y, weights=w)) ** 2

    tau2 = newton.best_variance(deviance, v.min())
    weights = 1 / (v + tau2)
    typical = (len(y) - 1) / ((1 / v).sum() - (v**-2).sum() / (1 / v).sum())
    return np.average(y, weights=weights), weights.sum() ** -0.5, tau2, tau2 / (tau2 + typical)
