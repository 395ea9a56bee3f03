"""Constants of a graph that only the sites can give, once they have approved that very graph.

Until then the graph holds a placeholder: NaNs, which a site refuses, with random bits by which they
are found again. The real values take as many bytes, so they can be put into the serialised form.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable

import numpy as np

from fedexec._tff import ComputationProto, tff

_NAN = np.uint64(0x7FF8 << 48)
# Kept for good, since nothing tells when the last computation that holds one has gone.
_fetchers: dict[bytes, Callable[[], np.ndarray]] = {}
# By identity, since hashing a TFF computation serialises it. None if it has no placeholder.
_filled: dict[int, tff.Computation | None] = {}


def placeholder(size: int, fetch: Callable[[], np.ndarray]) -> np.ndarray:
    """Stands for two or more float64s, which `fetch` gives when a call first needs them."""
    values = (np.frombuffer(secrets.token_bytes(8 * size), np.uint64) | _NAN).view(np.float64)
    _fetchers[values.tobytes()] = fetch
    return values


def exist() -> bool:
    return bool(_fetchers)


def filled(computation: tff.Computation) -> tff.Computation:
    """The same with the real values. Blocks while they are fetched, in the current context."""
    if _fetchers and id(computation) not in _filled:
        _filled[id(computation)] = _fill(computation)
        weakref.finalize(computation, _filled.pop, id(computation), None)
    found = _filled.get(id(computation))
    return computation if found is None else found


def _fill(computation: tff.Computation) -> tff.Computation | None:
    serialized = tff.framework.ConcreteComputation.get_proto(computation).SerializeToString()
    if not (held := [mark for mark in list(_fetchers) if mark in serialized]):
        return None
    for mark in held:
        serialized = serialized.replace(mark, _fetchers[mark]().tobytes())
    return tff.framework.ConcreteComputation(
        computation_proto=ComputationProto.FromString(serialized),
        context_stack=tff.framework.get_context_stack(),
        annotated_type=computation.type_signature,
    )
