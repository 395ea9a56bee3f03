"""The user's functions that are called after each round."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedexec.errors import ArgumentError
from fedexec.learning import options
from fedexec.learning.training_loop.metric_rows import Row, metrics_of

Callback = Callable[[int, dict[str, Any], Any], Any]


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise ArgumentError(f"callbacks must be a list of functions, but is {callbacks!r}.")
    listed = list(callbacks)
    for index, callback in enumerate(listed):
        name, parameters = f"callbacks[{index}]", ("round", "metrics", "weights")
        if callback is None or isinstance(callback, type):
            raise ArgumentError(
                f'{name} must be a function, or an object such as TensorBoard("logs") with its '
                f"parentheses, but is {callback!r}."
            )
        options.optional_function(callback, name, parameters, "print(metrics)")
    return listed


def any_says_stop(callbacks: Sequence[Callback], row: Row, weights: Any) -> bool:
    """Calls them all. Only a boolean counts, since a lambda returns whatever its last call does."""
    answers = [each(row["round"], copy.deepcopy(metrics_of(row)), weights) for each in callbacks]
    return any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)  # noqa: E721
