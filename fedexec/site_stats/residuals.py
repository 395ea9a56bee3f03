"""The step from which a model's robust errors come."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fedexec.site_stats import cox, glm
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows


def parts(rows: Rows, request: Request, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each term, each row's part of the gradient, or each person's. And whose each part is."""
    of_cox = cox.own_scores if request.step == "scores" else cox.shared_scores
    scores = (glm.scores if request.statistic == "glm" else of_cox)(rows, request, parameters)
    if not request.clustered:
        return scores, rows.people
    numbers, people = pd.factorize(rows.people)
    return np.array([np.bincount(numbers, term) for term in scores]), people


def products(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """How many parts there are, and the sums of their products."""
    found, owners = parts(rows, request, parameters)
    return np.append(len(owners), found @ found.T)
