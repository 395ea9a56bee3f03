"""Generalised linear models, and Cox's with Efron's ties. Both are fitted by Newton's method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from fedexec.errors import ArgumentError, ComputationError, DataError, PolicyError
from fedexec.policy.rules import refusal
from fedexec.site_stats.request import FAMILIES
from fedexec.site_stats.steps import Header
from fedexec.site_stats.survival import Efron
from fedexec.stats.fit import Fit
from fedexec.stats.formulas import INTERCEPT, Formula
from fedexec.stats.notes import people_withheld
from fedexec.stats.query import Query, grid_of

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio"}
MAX_STEPS = 60
_MOST_WITHHELD = 15
_BY_SITE = (
    "Each site has a baseline hazard of its own, since one for all would need people's times."
)
# The square of the step that is left, in standard errors.
_SETTLED = 1e-14
# The share of a term's variance that the terms before it must leave unexplained.
_LEAST_OWN_VARIANCE = 1e-11
# With separation, the information along the step falls towards nothing.
_LEAST_INFORMATION = 1e-9


def fit_glm(query: Query, text: Any, family: Any) -> Fit:
    if not isinstance(family, str) or family not in FAMILIES:
        raise ArgumentError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    formula = Formula(text, query.kinds)
    if formula.response is None:
        raise ArgumentError('The formula needs a response, as in "ill ~ age + sex".')
    fields = {"outcome": formula.response, "offset": formula.offset, "family": family}
    query = query.about(factors=formula.factors, terms=formula.terms, **fields)
    names, design = formula.design(query)
    size = len(design)
    # The intercept, which comes first, makes up for the centring of the others.
    centres = np.zeros(size)
    if names[0] == INTERCEPT:
        centres[1:] = query.means(design=design)[0, 1:]

    def at(coefficients: np.ndarray, is_start: bool = False) -> _Point:
        sums = query.ask("glm", [is_start, centres, coefficients], design=design)
        information = sums[1 + size :].reshape(size, size)
        return _Point(sums[0], sums[1 : 1 + size], information, query.header.concentrated > 0)

    guess = at(np.zeros(size), is_start=True)
    rows = query.header.used
    if rows < size + (family == "gaussian"):  # Which needs a row for its variance too.
        raise DataError(f"{size} terms need more than the cohort's {rows} complete rows.")
    _refuse_collinear(guess.information, np.diag(guess.information), names, query.header)
    start = guess.step()
    point, scale = at(start), 1.0
    if family == "gaussian":  # The start is the answer, and one step takes out its rounding.
        found = start + point.step()
        squares = max(-2 * point.likelihood - point.step() @ point.gradient, np.finfo(float).tiny)
        likelihood = -rows / 2 * (np.log(2 * np.pi * squares / rows) + 1)
        scale = squares / (rows - size)
    else:
        found, point = _maximise(at, start, point, guess.information, names, query.header)
        likelihood = point.likelihood
    covariance, legend = scale * _inverse(point.information), _references(formula)
    if query.header.repeats:
        sums = query.ask("scores", [centres, found], design=design)
        covariance, said = _clustered(point.information, sums, query.header)
        # statsmodels' correction for small samples, which it does not make for Cox's model.
        covariance *= sums[0] / (sums[0] - 1) * (rows - 1) / (rows - size)
        legend += [said]
    uncentre = np.eye(size)
    uncentre[0] -= centres
    title = f"{family.capitalize()} model {text}"
    return Fit(
        title,
        names,
        uncentre @ found,
        uncentre @ covariance @ uncentre.T,
        likelihood,
        query.header,
        _RATIOS.get(family),
        formula.notes,
        legend,
    )


def fit_cox(query: Query, text: Any, strata: str | None) -> Fit:
    formula = Formula(text, query.kinds)
    if formula.response is not None or formula.offset != 0:
        raise ArgumentError('cox takes only a right-hand side, without offset, as in "age + sex".')
    query = query.within(strata).about(factors=formula.factors, terms=formula.terms)
    # The baseline hazard stands for an intercept, so a category loses its first level.
    (_, *names), (_, *design) = formula.design(query, force_intercept=True)
    if not design:
        raise ArgumentError("cox needs at least one term.")
    (centres,) = query.means(design=design)
    layers, notes = [strata] if strata else [], formula.notes
    # One baseline for several sites takes sums for each time, which show single people.
    if query.header.guarded and strata != "client":
        layers, notes = [*layers, "site"], [*notes, _BY_SITE]
    is_shared = not query.header.guarded and strata != "client"
    model = _Cox(query, design, centres, query.distinct("event_times") if is_shared else {})

    likelihood, gradient, second, outer = model.halves(np.zeros(len(design)))
    if not likelihood and not second.any():
        raise DataError("The cohort has no events.")
    absorbed = _absorbed(formula, design, second, outer) & bool(layers)
    legend, kept = _references(formula), ~absorbed
    if absorbed.any() and kept.any():
        legend += [f"The strata stand for {', '.join(compress(names, absorbed))}."]
        names, gradient = list(compress(names, kept)), gradient[kept]
        second, outer = second[kept][:, kept], outer[kept][:, kept]
        model = _Cox(query, list(compress(design, kept)), centres[kept], model.times)
        model.halves(np.zeros(len(names)))
    first = _Point(likelihood, gradient, second - outer)
    _refuse_collinear(first.information, np.diag(second), names, query.header)
    start = np.zeros(len(names))
    found, point = _maximise(model.at, start, first, first.information, names, query.header)
    covariance = _inverse(point.information)
    if query.header.repeats:
        covariance, said = _clustered(point.information, model.scores(found), query.header)
        legend += [said]
    title = f"Cox model {text}" + (
        f", stratified by {' and '.join(dict.fromkeys(layers))}" if layers else ""
    )
    return Fit(
        title,
        names,
        found,
        covariance,
        point.likelihood,
        query.header,
        "hazard ratio",
        notes,
        legend,
    )


def _absorbed(formula: Formula, design: list, second: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """The columns for which strata stand: site's in `arm * site`, and as many in `arm / site`."""
    within, sizes = second - outer, np.diag(second)
    is_constant = np.diag(within) <= _LEAST_OWN_VARIANCE * sizes
    # Backwards, so that it is the first level's columns that go.
    follows, anyway = (_dependent(np.flip(each), sizes[::-1])[::-1] for each in (within, second))
    is_nested = follows & ~anyway & [len(column) > 1 for column in design]
    return np.where(is_constant, list(map(formula.is_in_interaction, design)), is_nested)


class _Cox:
    """The sums of one design. Its first coefficients must be 0.

    Args:
        times: Those of the events in each stratum, if the sites have their strata in common.
    """

    def __init__(
        self, query: Query, design: list, centres: np.ndarray, times: dict[int, np.ndarray]
    ) -> None:
        self._query, self._design, self._centres, self.times = query, design, centres, times
        self._grids = [grid_of(own, layer) for layer, own in times.items()]
        self._event_sums: np.ndarray | None = None

    def at(self, coefficients: np.ndarray) -> _Point:
        with np.errstate(all="ignore"):
            likelihood, gradient, second, outer = self.halves(coefficients)
            return _Point(likelihood, gradient, second - outer, self._query.header.concentrated > 0)

    def halves(self, coefficients: np.ndarray) -> tuple[Any, ...]:
        """The likelihood, its gradient, and two matrices whose difference is the information."""
        size = len(coefficients)
        if not self.times:
            sums = self._ask("own_cox", coefficients)
            return (sums[0], sums[1 : 1 + size], *sums[1 + size :].reshape(2, size, size))
        strata = self._strata(coefficients)
        if self._event_sums is None:  # Every risk is 1.
            self._event_sums = np.concatenate(strata)[:, 1, 2 : 2 + size].sum(0)
        log_risk, mean, second, outer = map(sum, zip(*(_stratum(each, size) for each in strata)))
        return coefficients @ self._event_sums - log_risk, self._event_sums - mean, second, outer

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        if not self.times:
            return self._ask("scores", coefficients)
        width = 2 + len(coefficients)
        tables = [Efron.of(each[..., :width]).for_scores() for each in self._strata(coefficients)]
        return self._ask("shared_scores", coefficients, *tables)

    def _strata(self, coefficients: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum(list(map(len, self._grids)))
        return np.split(self._ask("risk_sets", coefficients), ends[:-1])

    def _ask(self, step: str, coefficients: np.ndarray, *more: np.ndarray) -> np.ndarray:
        parameters = [self._centres, coefficients, *self._grids, *more]
        length = sum(map(len, self._grids)) or 1
        return self._query.ask(step, parameters, design=self._design, length=length)


def _stratum(cells: np.ndarray, size: int) -> tuple[Any, ...]:
    sets, squares = Efron.of(cells[..., : 2 + size]), cells[..., 2 + size :]
    second = np.zeros((size, size))
    second[np.triu_indices(size)] = sets.hazards() @ squares.reshape(2 * len(cells), -1)
    second += np.triu(second, 1).T
    return np.log(sets.risk).sum(), sets.means.sum(0), second, sets.means.T @ sets.means


def _references(formula: Formula) -> list[str]:
    return [f"Reference levels: {'; '.join(formula.references)}"] * bool(formula.references)


def _clustered(information: np.ndarray, sums: np.ndarray, header: Header) -> tuple[np.ndarray, str]:
    """The sandwich estimate of the covariance, and a sentence that says so."""
    people, size = int(sums[0]), len(information)
    if header.concentrated:
        raise _on_a_few()
    if people <= size:
        raise DataError(
            f"Some people have several rows, so errors are clustered by person, and {size} terms "
            f"need more than the cohort's {people} people. Use fewer terms, or ask the sites "
            "whether their --person is right."
        )
    bread = _inverse(information)
    said = f"Standard errors are clustered by person, over {people:,} people."
    return bread @ sums[1:].reshape(size, size) @ bread, said


class _Point(NamedTuple):
    likelihood: float
    gradient: np.ndarray
    information: np.ndarray
    is_withheld: bool = False

    def step(self) -> np.ndarray:
        return _inverse(self.information) @ self.gradient


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Scaled first, since terms come in any unit."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 1e-300))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(matrix / scales, 1e-15, hermitian=True) / scales


def _dependent(information: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which terms follow from those before. Rounding is judged against their own `sizes`."""
    if not np.isfinite(information).all():
        raise ComputationError("The model's terms are too large to square. Rescale them.")
    left, found = information.copy(), np.zeros(len(sizes), bool)
    for index, size in enumerate(sizes):
        found[index] = left[index, index] <= _LEAST_OWN_VARIANCE * size
        if not found[index]:
            left -= np.outer(left[index], left[index]) / left[index, index]
    return found


def _refuse_collinear(
    information: np.ndarray, sizes: np.ndarray, names: Sequence[str], header: Header
) -> None:
    for index in np.flatnonzero(_dependent(information, sizes)).tolist():
        before = information[:index, :index]
        weights = _inverse(before) @ information[:index, index] if index else np.empty(0)
        shares = np.abs(weights) * np.sqrt(np.diag(before))
        others = [n for n, share in zip(names, shares) if share > 1e-5 * sizes[index] ** 0.5]
        cause = f"follows from {', '.join(others)}" if others else "does not vary"
        raise ComputationError(
            f"The terms are collinear: in the cohort's complete rows, {names[index]} {cause}. "
            f"Leave it out.{_perhaps_withheld(header)}"
        )


def _maximise(
    at: Callable[[np.ndarray], _Point],
    start: np.ndarray,
    point: _Point,
    usual: np.ndarray,
    names: Sequence[str],
    header: Header,
) -> tuple[np.ndarray, _Point]:
    """`point` is `at(start)`, and `usual` the information where no row is certain."""
    best, step = start, point.step() if _is_usable(point) else None
    withheld = int(point.is_withheld)
    for _ in range(MAX_STEPS):
        if step is None:
            break
        if step @ point.information @ step < _LEAST_INFORMATION * (step @ usual @ step):
            moves = np.abs(step) * np.sqrt(np.diag(usual))
            moving = [name for name, move in zip(names, moves) if move > 0.01 * moves.max()]
            moving = [name for name in moving if name != INTERCEPT] or moving
            raise ComputationError(
                "The model has no finite answer, because of separation: some outcomes are "
                f"predicted perfectly, and {', '.join(moving)} would grow without end. Leave the "
                f"term out, or merge its levels.{_perhaps_withheld(header)}"
            )
        if point.step() @ point.gradient <= _SETTLED:
            return best + step, point
        tried = at(best + step)
        slack = 1e-9 * (1 + abs(point.likelihood))
        if _is_usable(tried) and tried.likelihood >= point.likelihood - slack:
            best, point, step = best + step, tried, tried.step()
        else:
            step = step / 2
            if (withheld := withheld + tried.is_withheld) > _MOST_WITHHELD:
                break
    if withheld:
        raise _on_a_few()
    raise ComputationError(
        f"The model did not converge in {MAX_STEPS} steps. Look for outliers and nearly collinear "
        "terms, or use fewer terms."
    )


def _on_a_few() -> PolicyError:
    return refusal(
        "min_people",
        "the model's weight comes to rest on a few people, as when a term has outliers or "
        "predicts the outcome almost perfectly. Leave that term out, take its logarithm, "
        "or leave out a very small site",
    )


def _perhaps_withheld(header: Header) -> str:
    return "".join(f" {note} That may be the cause." for note in people_withheld(header))


def _is_usable(point: _Point) -> bool:
    return not point.is_withheld and all(np.isfinite(part).all() for part in point)
