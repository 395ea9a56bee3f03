"""Memory that TensorFlow can use where it lies."""

from __future__ import annotations

import numpy as np

ALIGNMENT = 64


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]
