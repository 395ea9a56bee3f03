"""Read-only arrays, which are known by their content so that they travel and are stored once.

The flag alone proves nothing, since an array's owner can lift it, write and set it again. So the
content is hashed anew for each call, unless the array is `sealed`.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from typing import Any

import numpy as np

_digests_of_sealed: dict[int, bytes] = {}
_hashed: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


def sealed(array: np.ndarray, *, copy: bool = True) -> np.ndarray:
    """A read-only array that can never be made writable, and so is hashed only once.

    Without `copy`, the caller knows that nothing will write to the array's memory.
    """
    memory = array.tobytes() if copy else content(array).data.toreadonly()
    made = np.frombuffer(memory, array.dtype).reshape(array.shape)
    _digests_of_sealed[id(made)] = b""
    weakref.finalize(made, _digests_of_sealed.pop, id(made))
    return made


def in_memory(hashed: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray | None:
    """A sealed array with that digest, if one has been hashed and is still held."""
    return _hashed.get((hashed, dtype, shape))


def is_read_only(value: Any) -> bool:
    """Whether it is an array of numbers that is read-only, as are all that it is a view of."""
    if not isinstance(value, np.ndarray) or not value.ndim or value.dtype.kind in "OSU":
        return False
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return True


def content(array: np.ndarray) -> np.ndarray:
    """Its bytes, without a copy if they lie in order."""
    return np.asarray(array, order="C").reshape(-1).view(np.uint8)


def digest(array: np.ndarray) -> bytes:
    found = _digests_of_sealed.get(id(array)) or hashlib.sha256(content(array).data).digest()
    if id(array) in _digests_of_sealed:
        _digests_of_sealed[id(array)] = found
        _hashed.setdefault((found, array.dtype, array.shape), array)
    return found


class ReadOnlyArgument(np.ndarray):
    """A view of a read-only array that lasts for one call, so that all its workers share a hash."""

    original: np.ndarray
    _digest: bytes
    _lock: threading.Lock

    @classmethod
    def of(cls, array: np.ndarray) -> ReadOnlyArgument:
        view = array.view(cls)
        view.original, view._digest, view._lock = array, b"", threading.Lock()
        return view

    def digest(self) -> bytes:
        with self._lock:
            self._digest = self._digest or digest(self.original)
        return self._digest
