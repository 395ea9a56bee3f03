"""What private sums cost, by `dp-accounting`'s Rényi accountant.

A cost is a Rényi divergence at each of `ORDERS`. Costs add up, so a total never grows in size.

A site holds the total to its budget at one order, which it fixes before any result has left. That
is a Rényi filter (Feldman and Zrnic, 2021), which holds however each call's settings are chosen.
Taking the best order afterwards would not.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math

import numpy as np

# The accountant's defaults. Ledgers store a number for each, so they may not change.
ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)
# In place of infinity, which JSON lacks and which cannot be multiplied by zero.
_UNBOUNDED = 1e100
# Each call shows how long it took, so none may be nearly free.
LEAST_CHARGE = 5e-5

Cost = tuple[float, ...]
_FREE: Cost = (0.0,) * len(ORDERS)


@functools.lru_cache(maxsize=256)
def cost(noise_multiplier: float, sampling_rate: float) -> Cost:
    """Of one sum, for adding or removing one person."""
    import dp_accounting  # It takes a second, and most workers have no budget.

    def is_news(record: logging.LogRecord) -> bool:
        """It leaves out the orders whose series do not converge, which is safe and common."""
        return "failed to converge" not in str(record.msg)

    accountant, log = dp_accounting.rdp.RdpAccountant(ORDERS), logging.getLogger("absl")
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    log.addFilter(is_news)
    try:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(sampling_rate, noise))
    finally:
        log.removeFilter(is_news)
    found = accountant._rdp  # It has no public name in the version that TFF asks for.
    return tuple(np.clip(np.nan_to_num(found, nan=_UNBOUNDED), LEAST_CHARGE, _UNBOUNDED).tolist())


def order_for(epsilon: float, delta: float) -> float:
    """The order that a budget calls for."""
    return ORDERS[np.count_nonzero(_thresholds(delta) > epsilon)]


def _thresholds(delta: float) -> np.ndarray:
    """For each order but the last, the epsilon from which it allows more calls than the next.

    Without sampling, a cost is in proportion to the order. With it, the cost soars above some
    order, so it is taken to grow faster: that loses a sixth of the plain calls, where the best
    order for those can lose all sampled ones. The highest orders are too far apart for that.
    """
    orders, offsets = np.array(ORDERS), _offsets(delta)
    growth = (orders[1:] / orders[:-1]) ** np.where(orders[1:] < 128, 2.5, 1)
    even = (growth * offsets[:-1] - offsets[1:]) / (growth - 1)
    return np.maximum.accumulate(even.clip(0)[::-1])[::-1]


def _offsets(delta: float) -> np.ndarray:
    """What turns a divergence into an epsilon, as in `dp_accounting.rdp.compute_epsilon`."""
    orders = np.array(ORDERS)
    return np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1)


@dataclasses.dataclass(frozen=True)
class Spending:
    """The latest cost is kept apart with its `repeats`, so that equal rounds add no rounding.

    Attributes:
        order: The one at which a site holds it to a budget, once that is fixed.
    """

    earlier: Cost = _FREE
    latest: Cost = _FREE
    repeats: int = 0
    sums: int = 0
    order: float | None = None

    def after(self, charge: Cost) -> Spending:
        if charge == self.latest:
            return Spending(self.earlier, charge, self.repeats + 1, self.sums + 1, self.order)
        return Spending(self._total(), charge, 1, self.sums + 1, self.order)

    def least_budget(self, delta: float) -> float:
        """The epsilon from which every budget covers it, each at the order that it calls for."""
        found, thresholds = self._epsilons(delta), _thresholds(delta)
        starts, ends = np.append(thresholds, 0), np.append(math.inf, thresholds)
        return float(np.minimum(found, ends)[found > starts].max(initial=0))

    def suits(self, epsilon: float, delta: float) -> bool:
        """False if the order was fixed for a budget that called for another."""
        return self.order in (None, order_for(epsilon, delta))

    def spent_of(self, epsilon: float, delta: float) -> float:
        """At most `epsilon` only if that budget covers it at the fixed order."""
        if self.suits(epsilon, delta):
            return self.least_budget(delta)
        return float(self._epsilons(delta)[ORDERS.index(self.order)])

    def _epsilons(self, delta: float) -> np.ndarray:
        if not self.repeats:
            return np.zeros(len(ORDERS))
        # No divergence exceeds that at a higher order, which fills in those that were left out.
        total = np.minimum.accumulate(self._total()[::-1])[::-1]
        return np.where(total < _UNBOUNDED, (total + _offsets(delta)).clip(0), math.inf)

    def _total(self) -> Cost:
        return tuple(a + self.repeats * b for a, b in zip(self.earlier, self.latest))
