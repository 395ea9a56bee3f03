"""The step from which a model's errors are clustered by person."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fedexec.site_stats import glm, survival
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows


def by_person(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """For each term, each person's part of the gradient."""
    of_cox = survival.own_scores if request.step == "scores" else survival.shared_scores
    scores = (glm.scores if request.statistic == "glm" else of_cox)(rows, request, parameters)
    people = pd.factorize(rows.people)[0]
    return np.array([np.bincount(people, term) for term in scores])


def products(rows: Rows, request: Request, parameters: np.ndarray) -> np.ndarray:
    """How many people there are, and the sums of the products of their parts."""
    parts = by_person(rows, request, parameters)
    return np.append(parts.shape[-1], parts @ parts.T)
