"""What SCAFFOLD needs to send its control variates through a secure sum.

The aggregator itself cannot carry them. It may clip what it is given, and a client that did not
know by how much would keep another variate than the server has counted, for good. So a client
limits and rounds its variate before it keeps it, and the sum changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.graphs import failures
from fedexec.learning.algorithms.aggregation import measured_by, process_of
from fedexec.learning.loop.identity import digest_of

# A change, in units and from `_ZERO`, has `BITS` bits. The other 15 are room for the clients.
BITS = 48
_UNIT, _BOUND, _ZERO = 2.0**-26, 2.0**20, 2 ** (BITS - 1)
Variate = tuple[tf.Tensor, ...]


class Limit(NamedTuple):
    """Follows a quantile of the variates' norms (Andrew et al., 2021)."""

    first: float
    quantile: float
    rate: float

    def next(self, estimate: tf.Tensor, within: tf.Tensor, clients: tf.Tensor) -> tf.Tensor:
        share = tf.where(clients > 0, within / clients, self.quantile)
        return estimate * tf.exp(self.rate * (self.quantile - share))


# With the settings that `tff.learning.secure_aggregator` has for the updates.
LIMITS = {"zeroing": Limit(10.0, 0.98, math.log(10)), "clipping": Limit(1.0, 0.8, 0.2)}


def limits_of(aggregator: Any) -> list[str]:
    """Which of `LIMITS` it puts on the updates. Refuses one that does any more than that."""
    is_mean = type(aggregator) in (
        tff.aggregators.MeanFactory,
        tff.aggregators.UnweightedMeanFactory,
    )
    summer = aggregator._value_sum_factory if is_mean else aggregator
    if type(summer) is tff.aggregators.SecureSumFactory:
        return []
    # Other factories hide their parts, so they are known by what they build.
    probe = tff.types.tensorflow_to_type((tf.TensorSpec([2]),))
    given = process_of(aggregator, probe)
    used = {name: f"{name}_norm" in measured_by(given) for name in LIMITS}
    weighted = isinstance(aggregator, tff.aggregators.WeightedAggregationFactory)
    known = process_of(tff.learning.secure_aggregator(**used, weighted=weighted), probe)
    pairs = (given.initialize, known.initialize), (given.next, known.next)
    if any(digest_of(one) != digest_of(other) for one, other in pairs):
        raise ArgumentError(
            "build_scaffold cannot take this aggregator, since the control variates would bypass "
            "its clipping, noise or other protection. Pass tff.learning.secure_aggregator(), or a "
            "MeanFactory of a SecureSumFactory, or use build_fed_avg."
        )
    return [name for name in LIMITS if used[name]]


def limited(
    variate: Variate, counts: tf.Tensor, estimates: dict[str, tf.Tensor]
) -> tuple[Variate, tf.Tensor, dict[str, tf.Tensor]]:
    """Returns the variate to keep, whether to keep it, and which estimates it was within."""
    parts, keeps, within = [tf.cast(part, tf.float64) for part in variate], counts, {}
    if "zeroing" in estimates:
        largest = _largest(parts)
        within["zeroing"] = counts & (largest <= estimates["zeroing"])
        keeps &= largest <= 2 * estimates["zeroing"] + 1
    parts = [tf.where(keeps, part, tf.zeros([], tf.float64)) for part in parts]
    if "clipping" in estimates:
        parts, norm = tf.clip_by_global_norm(parts, estimates["clipping"])
        within["clipping"] = counts & (norm <= estimates["clipping"])
    check = failures.check(
        _largest(parts) < _BOUND,
        f"A client's mean gradient is {_BOUND:,.0f} or more, which SCAFFOLD's secure sum cannot "
        "hold. Standardise the inputs and labels, or lower the learning rate.",
    )
    with tf.control_dependencies([check]):
        rounded = [tf.round(part / _UNIT) * _UNIT for part in parts]
    return tuple(tf.cast(new, old.dtype) for new, old in zip(rounded, variate)), keeps, within


def encoded(change: Variate) -> Variate:
    return tuple(tf.cast(tf.round(part / _UNIT), tf.int64) + _ZERO for part in change)


def decoded(total: Variate, clients: tf.Tensor, like: Variate) -> Variate:
    return tuple(tf.cast(t - clients * _ZERO, old.dtype) * _UNIT for t, old in zip(total, like))


def _largest(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_max([tf.reduce_max(tf.abs(part)) for part in parts])
