"""A model's coefficients, and which kind of errors go with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.steps import Header
from fedexec.stats.newton import inverse, on_a_few
from fedexec.stats.notes import effective_rows
from fedexec.stats.query import Query

COV_TYPES = ("nonrobust", "HC0", "HC1", "cluster")
_IF_COUNTS = 'If weights are numbers of trials or of like rows, pass cov_type="nonrobust".'


@dataclasses.dataclass
class Estimate:
    """What fitting a design gives.

    Attributes:
        legend: Sentences on how the errors were found.
        notes: Sentences that every table of it must show.
        response: The mean of a `glm`'s.
        has_shares: Whether a binomial response is ever between 0 and 1.
    """

    coefficients: np.ndarray
    covariance: np.ndarray
    likelihood: float
    header: Header
    cov_type: str = "nonrobust"
    legend: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    random_sd: float | None = None
    response: float = np.nan
    has_shares: bool = False

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.diag(self.covariance), 0))


def with_errors(query: Query, cov_type: Any) -> Query:
    """Tells the sites from the first step, so that they withhold the same people in each."""
    if cov_type is not None and (not isinstance(cov_type, str) or cov_type not in COV_TYPES):
        raise ArgumentError(f"cov_type must be one of {', '.join(COV_TYPES)}, not {cov_type!r}.")
    is_robust = cov_type not in (None, "nonrobust") or query.fixed.get("weights") is not None
    return query.about(robust=is_robust or query.fixed.get("robust", False))


def chosen(cov_type: str | None, query: Query) -> str:
    """The one that was asked for, or else the right one for these rows."""
    usual = "nonrobust" if query.fixed.get("weights") is None else "HC0"
    return cov_type or ("cluster" if query.header.repeats else usual)


def mean_weight(header: Header, terms: int, cov_type: str) -> float:
    """By which a likelihood is divided, so that the weights' scale does not steer the search."""
    worth = effective_rows(header)
    if cov_type != "nonrobust" and worth < min(terms + 1, header.used / 2):
        raise DataError(
            f"The weights are so uneven that the cohort's {header.used:,} rows tell as much as "
            f"{worth:.1f} of equal weight, which is too few for {terms} terms. Cap the weights, or "
            f'for propensities use estimand="overlap". {_IF_COUNTS}'
        )
    return header.weight / header.used


def score_products(
    query: Query, cov_type: str, terms: int, ask: Callable[..., np.ndarray]
) -> tuple[np.ndarray, int]:
    """The middle of the sandwich, and of how many rows or people it is."""
    sums = ask(clustered=cov_type == "cluster")
    count, size = int(sums[0]), int((len(sums) - 1) ** 0.5)
    if query.header.concentrated:
        raise on_a_few()
    if count <= terms and cov_type == "cluster" and query.header.repeats:
        raise DataError(
            f"Some people have several rows, so errors are clustered by person, and {terms} terms "
            f"need more than the cohort's {count} people. Use fewer terms, or ask the sites "
            "whether their --person is right."
        )
    if count <= terms:
        raise DataError(
            f"Robust errors of {terms} terms need more than the cohort's {count} complete rows. "
            f"{_IF_COUNTS}"
        )
    return sums[1:].reshape(size, size), count


def make_robust(
    found: Estimate, query: Query, information: np.ndarray, ask: Callable[..., np.ndarray]
) -> None:
    """Puts the sandwich in place of the covariance, if `found.cov_type` asks for that."""
    cov_type, terms, rows = found.cov_type, len(information), query.header.used
    if cov_type == "nonrobust":
        return
    (middle, count), bread = score_products(query, cov_type, terms, ask), inverse(information)
    found.covariance = bread @ middle @ bread
    if cov_type == "cluster":
        found.legend.append(f"Standard errors are clustered by person, over {count:,} people.")
        if query.statistic == "glm":  # statsmodels makes no such correction for Cox's model.
            found.covariance *= count / (count - 1) * (rows - 1) / (rows - terms)
    else:
        found.legend.append(f"Standard errors are robust ({cov_type}).")
        found.covariance *= rows / (rows - terms) if cov_type == "HC1" else 1
