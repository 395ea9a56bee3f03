"""Finds where a likelihood is greatest, or says why there is no such place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from fedexec.errors import ComputationError, PolicyError
from fedexec.policy.rules import refusal
from fedexec.site_stats.steps import Header
from fedexec.stats.formulas import INTERCEPT
from fedexec.stats.notes import people_withheld
from fedexec.stats.query import OutOfRange

MAX_STEPS = 60
_MOST_WITHHELD = 15
# The square of the step that is left, in standard errors: where it is small, and where it is none.
_SETTLED, _ROUNDING = 1e-14, 1e-26
# The share of a term's variance that the terms before it must leave unexplained.
LEAST_OWN_VARIANCE = 1e-11
# With separation, the information along the step falls towards nothing.
_LEAST_INFORMATION = 1e-9
# Beside a variance that is so many times as large, another is lost in rounding.
_MOST_VARIANCE = 1e24


class CollinearTerms(ComputationError):
    """The model can be fitted without the `dependent` terms, but the `involved` then mean less."""

    dependent: np.ndarray
    involved: np.ndarray


class Point(NamedTuple):
    likelihood: float
    gradient: np.ndarray
    information: np.ndarray
    is_withheld: bool = False

    def step(self) -> np.ndarray:
        return inverse(self.information) @ self.gradient

    def over(self, unit: float) -> Point:
        """With every weight divided by `unit`."""
        return Point(self[0] / unit, self[1] / unit, self[2] / unit, self.is_withheld)


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Scaled first, since terms come in any unit."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 1e-300))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(matrix / scales, 1e-15, hermitian=True) / scales


def dependent(information: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which terms follow from those before. Rounding is judged against their own `sizes`."""
    if not np.isfinite(information).all():
        raise ComputationError("The model's terms are too large to square. Rescale them.")
    left, found = information.copy(), np.zeros(len(sizes), bool)
    for index, size in enumerate(sizes):
        found[index] = left[index, index] <= LEAST_OWN_VARIANCE * size
        if not found[index]:
            left -= np.outer(left[index], left[index]) / left[index, index]
    return found


def refuse_collinear(
    information: np.ndarray, sizes: np.ndarray, names: Sequence[str], header: Header
) -> None:
    found = dependent(information, sizes)
    if not found.any():
        return
    kept, first = information[~found][:, ~found], int(found.argmax())
    # For each dependent term, which of the others it is made of.
    parts = np.zeros((found.sum(), len(names)), bool)
    if len(kept):
        shares = np.abs(information[found][:, ~found] @ inverse(kept)) * np.sqrt(np.diag(kept))
        parts[:, ~found] = shares > 1e-5 * np.sqrt(sizes[found, None])
    others = [name for name, is_part in zip(names, parts[0]) if is_part]
    cause = f"follows from {', '.join(others)}" if others else "does not vary"
    error = CollinearTerms(
        f"The terms are collinear: in the cohort's complete rows, {names[first]} {cause}. "
        f"Leave it out.{_perhaps_withheld(header)}"
    )
    error.dependent, error.involved = found, found | parts.any(0)
    raise error


def maximise(
    at: Callable[[np.ndarray], Point],
    start: np.ndarray,
    point: Point,
    usual: np.ndarray,
    names: Sequence[str],
    header: Header,
) -> tuple[np.ndarray, Point]:
    """`point` is `at(start)`, and `usual` the information where no row is certain."""
    best, step = start, point.step() if _is_usable(point) else None
    withheld, left = int(point.is_withheld), np.inf
    for _ in range(MAX_STEPS):
        if step is None:
            break
        if step @ point.information @ step < _LEAST_INFORMATION * (step @ usual @ step):
            raise _separated(np.abs(step) * np.sqrt(np.diag(usual)), names, header)
        before, left = left, point.step() @ point.gradient
        # A term whose rows have little weight may be far from settled when the likelihood is.
        is_still = np.all(np.abs(step) <= 1e-7 * np.abs(best)) or not _ROUNDING < left < before
        if left <= _SETTLED and is_still:
            return best + step, point
        if _is_usable(tried := _tried(at, best + step)) and _is_higher(tried, point, step):
            best, point, step = best + step, tried, tried.step()
        else:
            step = step / 2
            if (withheld := withheld + tried.is_withheld) > _MOST_WITHHELD:
                break
    if withheld:
        raise on_a_few()
    raise ComputationError(
        f"The model did not converge in {MAX_STEPS} steps. Look for outliers and nearly collinear "
        "terms, or use fewer terms."
    )


def _tried(at: Callable[[np.ndarray], Point], coefficients: np.ndarray) -> Point:
    try:
        return at(coefficients)
    except OutOfRange:
        return Point(np.nan, np.empty(0), np.empty(0))


def _is_higher(tried: Point, point: Point, step: np.ndarray) -> bool:
    """Large counts leave the likelihood few digits, but the slope still shows the top."""
    if abs(tried.gradient @ step) <= 0.01 * point.gradient @ step:
        return True
    return tried.likelihood >= point.likelihood - 1e-9 * (1 + abs(point.likelihood))


def _separated(moves: np.ndarray, names: Sequence[str], header: Header) -> ComputationError:
    moving = [n for n, move in zip(names, moves) if move > 0.01 * moves.max() and n != INTERCEPT]
    cause = (
        "of separation: some outcomes are predicted perfectly, and "
        f"{', '.join(moving)} would grow without end. Leave the term out, or merge its levels"
        if moving
        else "every complete row has the same outcome. Check the response, and where="
    )
    return ComputationError(
        f"The model has no finite answer, because {cause}.{_perhaps_withheld(header)}"
    )


def on_a_few() -> PolicyError:
    return refusal(
        "min_people",
        "the model's weight comes to rest on a few people, as when a term has outliers or "
        "predicts the outcome almost perfectly, or weights are extreme. Leave that term out, "
        "take its logarithm, cap the weights, or leave out a very small site",
    )


def _perhaps_withheld(header: Header) -> str:
    return "".join(f" {note} That may be the cause." for note in people_withheld(header))


def _is_usable(point: Point) -> bool:
    return not point.is_withheld and all(np.isfinite(part).all() for part in point)


def best_variance(deviance: Callable[[float], float], scale: float) -> float:
    """Where `deviance` is least: from 0 to infinity. It may have several dips.

    A millionth of `scale` must make no difference.
    """
    grid = [0.0, *scale * 10.0 ** np.arange(-6, 10)]
    values = list(map(deviance, grid))
    while (best := int(np.argmin(values))) == len(grid) - 1:
        if grid[-1] > _MOST_VARIANCE * scale:
            return np.inf
        grid.append(10 * grid[-1])
        values.append(deviance(grid[-1]))
    if not best:
        return 0.0
    ends = grid[best - 1], grid[best + 1]
    return optimize.minimize_scalar(deviance, bounds=ends, options={"xatol": 1e-9 * ends[1]}).x
