"""The chance in a private sum: who is drawn, and the noise on the clipped total.

Sums are clipped, added and noised in integers, where no rounding can show what they were made of.
The floor of an integer plus a normal draw is that integer plus the draw's floor. So what leaves is
a function of the Gaussian mechanism's output, and that mechanism's accounting holds for it.

The noise is algorithm N of Karney, "Sampling exactly from the normal distribution" (2016), for many
draws at once. A uniform deviate is 64 of the system's random bits. The steps' names are Karney's.
"""

from __future__ import annotations

import decimal
import math
import os
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedexec.concurrency import cancellation
from fedexec.privacy.settings import Privacy

# `clip_norm` is at most 2**31 steps, so 2**31 people and their noise fit an int64.
_STEP_BITS = 31
# More than a float64's rounding can take from the norm of 2**31 values.
_MARGIN = 1 - 2.0**-21
_EXP_MINUS_HALF = np.uint64(int(decimal.Context(prec=40).exp(decimal.Decimal("-0.5")) * 2**64))
_LARGEST = np.uint64(2**64 - 1)
_AT_ONCE = 2**16


class FixedPoint:
    """Counts in steps of which the noise's standard deviation is a power of two."""

    def __init__(self, privacy: Privacy) -> None:
        self._clip_norm, self._multiplier = privacy.clip_norm, privacy.noise_multiplier
        multiplier = self._multiplier or 1.0
        self._bits = _STEP_BITS + math.floor(math.log2(multiplier))
        self._steps_in_norm = 2.0**self._bits / multiplier

    def clipped(self, values: np.ndarray) -> np.ndarray | None:
        """One person's float64 result in steps, or None if it is not finite."""
        with np.errstate(all="ignore"):
            norm = math.sqrt(values @ values)
            if not math.isfinite(norm):
                if not np.isfinite(values).all():
                    return None
                values = values / np.abs(values).max() * self._clip_norm
                norm = math.sqrt(values @ values)
            return self.scaled(values, norm)

    def scaled(self, values: np.ndarray, norms: Any) -> np.ndarray:
        """Values in steps, given the norm of each one's person. Rounding is towards zero."""
        factors = self._steps_in_norm / np.maximum(norms / _MARGIN, self._clip_norm)
        return (values * factors).astype(np.int64)

    def noised(self, total: np.ndarray) -> np.ndarray:
        """From a sum in steps to what may leave, in the results' own unit."""
        if self._multiplier:
            total = (total + floored_gaussian(len(total), self._bits)) + 0.5
        return total * (self._clip_norm / self._steps_in_norm)


def floored_gaussian(count: int, bits: int) -> np.ndarray:
    """The floors of normal draws whose standard deviation is `2**bits`, for 0 < bits < 50."""
    noise, filled = np.empty(count, np.int64), 0
    while filled < count:
        cancellation.current().check()
        # About half of the tries succeed.
        whole, fraction = _half_normal(min(_AT_ONCE, 64 + 5 * (count - filled) // 2))
        size = (whole << bits) + (fraction >> np.uint64(64 - bits)).astype(np.int64)
        negative = np.frombuffer(os.urandom(len(size)), np.int8) < 0
        drawn = np.where(negative, -1 - size, size)[: count - filled]
        noise[filled : filled + len(drawn)] = drawn
        filled += len(drawn)
    return noise


def _uniform(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def _half_normal(tries: int) -> tuple[np.ndarray, np.ndarray]:
    """The whole parts and the fractions of the tries that succeed, in their order."""
    whole, going = np.zeros(tries, np.int64), np.arange(tries)
    while len(going := going[_uniform(len(going)) < _EXP_MINUS_HALF]):  # N1
        whole[going] += 1

    kept, needed = np.ones(tries, bool), whole * (whole - 1)
    going = np.flatnonzero(needed)
    while len(going):  # N2
        kept[going] = _uniform(len(going)) < _EXP_MINUS_HALF
        needed[going] -= 1
        going = going[kept[going] & (needed[going] > 0)]
    whole = whole[kept]

    fraction = _uniform(len(whole))  # N3
    kept, going, done = np.ones(len(whole), bool), np.arange(len(whole)), 0
    while len(going):  # N4
        kept[going] = _trial(whole[going], fraction[going])
        done += 1
        going = going[kept[going] & (whole[going] >= done)]
    return whole[kept], fraction[kept]


def _trial(k: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Algorithm B: true with the probability exp(-x (2k + x) / (2k + 2))."""
    parts = (2 * k + 2).astype(np.uint64)
    bound = (parts - np.uint64(2)) * (_LARGEST // parts) + x // parts
    is_even, going, previous = np.ones(len(k), bool), np.arange(len(k)), x
    while len(going):
        drawn = _uniform(len(going))
        goes_on = drawn < previous
        goes_on[goes_on] = _uniform(int(goes_on.sum())) < bound[going[goes_on]]
        going, previous = going[goes_on], drawn[goes_on]
        is_even[going] ^= True
    return is_even


class Sample:
    """One call's Poisson draw. A person's lot is a keyed hash: the same in every client."""

    def __init__(self, rate: float) -> None:
        self._highest = np.uint64(int(rate * 2**64) - 1)
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.ECB())

    def has(self, people: np.ndarray) -> np.ndarray:
        blocks = np.zeros((len(people), 2), np.uint64)
        blocks[:, 0] = people
        lots = np.frombuffer(self._cipher.encryptor().update(blocks.tobytes()), np.uint64)
        return lots[::2] <= self._highest
