"""Metrics that measured nothing are NaN. Keras would give 0, which passes for a perfect loss."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

_COUNTS = ("num_examples", "num_people")
_NO_METRICS = (*_COUNTS, "capped_people", "aggregator")


def measured(metrics: Any, least: float = 0.5, *, void: bool = False) -> Any:
    """Each group of metrics whose count is below `least` is NaN, and so is one whose loss is.

    An accuracy stays finite when the predictions are NaN, and could then be the best.
    """
    if isinstance(metrics, dict):
        count = next((metrics[name] for name in _COUNTS if name in metrics), None)
        if isinstance(count, (int, float, np.number)):
            void = bool(count < least or np.any(metrics.get("loss") != metrics.get("loss")))
        group = copy.copy(metrics)
        for name in metrics.keys() - _NO_METRICS:
            group[name] = measured(metrics[name], least, void=void)
        return group
    if isinstance(metrics, list):
        return [measured(each, least, void=void) for each in metrics]
    is_real = isinstance(metrics, (float, np.floating, np.ndarray))
    return (
        metrics * np.nan if void and is_real and np.asarray(metrics).dtype.kind == "f" else metrics
    )
