"""Holds a result to the sizes that its description gave.

They come from the types that graphs declare, and TensorFlow does not hold a graph to those.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import cachetools
import numpy as np

from fedexec._tff import Struct, tff
from fedexec.executors.strategies import plan
from fedexec.language import values
from fedexec.policy.consent.description.tensors import Tensors
from fedexec.policy.outputs import Leaving
from fedexec.policy.rules import refusal


class DescribedSizes:
    """Make it before the plan runs, and call `check` after."""

    def __init__(self, fingerprint: str, roots: Sequence[plan.Node]) -> None:
        self._fingerprint, self._root = fingerprint, roots[0]
        self._described = _described(fingerprint, roots)

    def check(self) -> None:
        """Raises `PolicyError`. A description that could not tell what leaves promised nothing."""
        if self._described is not None and not _fits(plan.value_of(self._root), self._described):
            reason = "its result does not have the shape that its graphs declare. Mend their types"
            raise refusal("approved", reason, self._fingerprint)


@cachetools.cached(
    cachetools.LRUCache(256), key=lambda fingerprint, _: fingerprint, lock=threading.Lock()
)
def _described(fingerprint: str, roots: Sequence[plan.Node]) -> Any:
    return Leaving(roots, functools.cache(Tensors.of)).result


def _fits(value: Any, held: Any) -> bool:
    if isinstance(value, list):
        return all(_fits(member, held) for member in value)
    is_struct = isinstance(value, (tuple, Struct))
    if type(held) is tuple:
        return is_struct and len(value) == len(held) and all(map(_fits, value, held))
    if not isinstance(held.type, tff.TensorType) or held.type.shape is None:
        return True
    return not is_struct and values.has_shape(np.shape(value), held.type)
