"""Writes floats as remainders, which a modular secure sum adds exactly.

A number becomes a whole count of 2**-200, and that its remainders by seven moduli. Unlike digits,
whose sums would show each site's carries and signs, their sums say nothing but the total.
"""

from __future__ import annotations

import math
import secrets

import numpy as np

from fedexec.errors import ComputationError

# No two have a common factor.
MODULI = tuple(2**63 - less for less in (1, 2, 3, 7, 9, 19, 21))
MAX_NUMBERS = 2**21
_PLACES = 200
_ALL = math.prod(MODULI)
# Each is 1 by its own modulus, and 0 by the others.
_UNITS = [_ALL // modulus * pow(_ALL // modulus, -1, modulus) for modulus in MODULI]


def encode(numbers: np.ndarray) -> list[np.ndarray]:
    """For each modulus, the remainders of a vector.

    What is too large or NaN becomes a random count. That makes the total NaN, in all but one of
    2**40 cases, and still hides the other sites' parts.
    """
    _check_size(numbers)
    is_held = np.abs(numbers) < 2.0**_PLACES
    # Rounded up, so that what is too small does not pass for 0.
    scaled = np.copysign(np.ceil(np.ldexp(np.abs(np.where(is_held, numbers, 0)), _PLACES)), numbers)
    counts = np.array([*map(int, scaled)], object)
    counts[~is_held] = [secrets.randbelow(_ALL) for _ in range(np.sum(~is_held))]
    return [(counts % modulus).astype(np.int64) for modulus in MODULI]


def decode(remainders: list[np.ndarray]) -> np.ndarray:
    """NaN for a total that is too large, or too small to have all its digits."""
    _check_size(remainders[0])
    counts = sum(part.astype(object) * unit for part, unit in zip(remainders, _UNITS))
    totals = np.asarray((counts + _ALL // 2) % _ALL - _ALL // 2, float)
    sizes = np.abs(totals)
    is_held = (sizes == 0) | ((sizes >= 2.0**53) & (sizes < 2.0 ** (2 * _PLACES)))
    return np.where(is_held, np.ldexp(totals, -_PLACES), np.nan)


def _check_size(numbers: np.ndarray) -> None:
    if numbers.size > MAX_NUMBERS:
        raise ComputationError(
            f"A secure statistic may take {MAX_NUMBERS:,} numbers from each site, and this needs "
            f"{numbers.size:,}. Use fewer columns, groups or distinct times."
        )
