"""Keeps TFF's test of Python numbers from changing which warnings are errors.

It swaps the filters of the whole process for each number. Two threads that do so at
once can leave every `RuntimeWarning` an error for good.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def cast_without_warning_filters(dtype_utils: Any) -> Iterator[None]:
    import numpy as np

    def can_cast(value: Any, dtype: Any) -> bool:
        try:
            with np.errstate(over="raise"):
                np.asarray(value, dtype)
        except (OverflowError, FloatingPointError):
            return False
        return True

    yield
    dtype_utils.can_cast = can_cast
