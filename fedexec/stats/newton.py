"""Newton's method, and the reasons for which a model has no answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedexec.errors import ComputationError
from fedexec.stats.formulas import INTERCEPT

MAX_STEPS = 60
# The square of the step that is left, in standard errors.
_SETTLED = 1e-14
# The share of a term's variance that the terms before it must leave unexplained.
_LEAST_OWN_VARIANCE = 1e-11
# With separation, the information along the step falls towards nothing.
_LEAST_INFORMATION = 1e-9


class Point(NamedTuple):
    likelihood: float
    gradient: np.ndarray
    information: np.ndarray

    def step(self) -> np.ndarray:
        return inverse(self.information) @ self.gradient


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Scaled first, since terms come in any unit."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 1e-300))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(matrix / scales, 1e-15, hermitian=True) / scales


def refuse_collinear(information: np.ndarray, sizes: np.ndarray, names: Sequence[str]) -> None:
    """`sizes` is each term's own second moment, against which rounding is judged."""
    if not np.isfinite(information).all():
        raise ComputationError("The model's terms are too large to square. Rescale them.")
    left = information.copy()
    for index, name in enumerate(names):
        if left[index, index] <= _LEAST_OWN_VARIANCE * sizes[index]:
            before = information[:index, :index]
            weights = inverse(before) @ information[:index, index] if index else np.empty(0)
            shares = np.abs(weights) * np.sqrt(np.diag(before))
            others = [n for n, share in zip(names, shares) if share > 1e-5 * sizes[index] ** 0.5]
            cause = f"follows from {', '.join(others)}" if others else "does not vary"
            raise ComputationError(
                f"The terms are collinear: in the cohort's complete rows, {name} {cause}. Leave "
                "it out."
            )
        left -= np.outer(left[index], left[index]) / left[index, index]


def maximise(
    at: Callable[[np.ndarray], Point],
    start: np.ndarray,
    point: Point,
    usual: np.ndarray,
    names: Sequence[str],
) -> tuple[np.ndarray, Point]:
    """`point` is `at(start)`, and `usual` the information where no row is certain."""
    best, step = start, point.step() if _is_finite(point) else None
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
                "term out, or merge its levels."
            )
        if point.step() @ point.gradient <= _SETTLED:
            return best + step, point
        tried = at(best + step)
        slack = 1e-9 * (1 + abs(point.likelihood))
        if _is_finite(tried) and tried.likelihood >= point.likelihood - slack:
            best, point, step = best + step, tried, tried.step()
        else:
            step = step / 2
    raise ComputationError(
        f"The model did not converge in {MAX_STEPS} steps. Look for outliers and nearly collinear "
        "terms, or use fewer terms."
    )


def _is_finite(point: Point) -> bool:
    return all(np.isfinite(part).all() for part in point)
