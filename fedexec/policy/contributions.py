"""How a program tells a site how many of its clients contributed to an aggregate.

A site sees whose data was read, but not who was then left out, as for an update of NaN. So a
program may sum a count beside its values. The rule `min_clients` takes that count where it is lower
than the site's own, so a program gains nothing by claiming more.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fedexec._tff import Struct, tf, tff

# It is part of the protocol, and of the fingerprints that sites have approved.
_FIELD = "weighing_clients"


def declare(contributes: tf.Tensor) -> dict[str, Any]:
    """A client's count, as a field for any struct in the value that is summed."""
    return {_FIELD: tf.cast(contributes, tf.int64)}


def declared_in(total: Any) -> Iterator[int]:
    if isinstance(total, Struct):
        for name, part in tff.structure.iter_elements(total):
            if name == _FIELD:
                yield int(part)
            yield from declared_in(part)
